"""The default threshold on the anomaly score."""

import numpy as np
from numpy.typing import NDArray

from clf_train.training.ood import compute_quantile_threshold

# Bounds the effect of a mislabeled or invisible defect among a few validation images.
MAX_FALSE_POSITIVE_RATE = 0.1
_SMALL_SAMPLE_MARGIN = 12

Scores = NDArray[np.float32]


def compute_anomaly_threshold(normal_scores: Scores, anomalous_scores: Scores) -> float:
    """Return the threshold that maximizes recall minus the false positive rate (Youden's J).

    `normal_scores` alone set its upper bound, at about 2% false positives. `anomalous_scores` can
    only lower it, because conspicuous defects are no evidence that all defects are conspicuous.
    """
    upper_bound = compute_quantile_threshold(
        normal_scores.astype(np.float64), len(normal_scores), _SMALL_SAMPLE_MARGIN, ddof=1
    )
    if not len(anomalous_scores):
        return upper_bound
    # The factor keeps rounding errors from flagging the normal image that sets the threshold.
    candidates = np.sort(1.001 * normal_scores.astype(np.float64))[::-1]
    candidates = np.r_[upper_bound, candidates[candidates < upper_bound]]
    false_positive_rates = compute_positive_rates(normal_scores, candidates)
    youden_indices = compute_positive_rates(anomalous_scores, candidates) - false_positive_rates
    youden_indices[false_positive_rates > MAX_FALSE_POSITIVE_RATE] = -np.inf
    return float(candidates[youden_indices.argmax()])


def compute_positive_rates(scores: Scores, thresholds: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return the fraction of `scores` above each of `thresholds`."""
    positive_counts = len(scores) - np.sort(scores).searchsorted(thresholds, "right")
    return np.asarray(positive_counts / len(scores), np.float64)
