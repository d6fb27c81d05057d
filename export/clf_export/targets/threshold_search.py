"""The search for a threshold whose exact one-sided confidence bound meets a target.

Every function takes one entry per independent image.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

from clf_runtime.outcomes import SIGNIFICANCE_LEVEL

# Each sequence of tests: the coverage at which it starts, and its part of the significance level.
_SEQUENCES = ((1 / 2, 0.8), (1 / 8, 0.2))


class ThresholdFit(NamedTuple):
    threshold: float
    bound: float
    image_count: int
    """The number of images behind `bound`."""


def compute_lower_bounds(
    success_counts: ArrayLike, counts: ArrayLike, significance_level: float = SIGNIFICANCE_LEVEL
) -> NDArray[np.float64]:
    """Return the one-sided Clopper-Pearson bounds of binomial proportions."""
    successes = np.asarray(success_counts)
    bounds = betaincinv(np.maximum(successes, 1), counts - successes + 1, significance_level)
    return np.asarray(np.where(successes > 0, bounds, 0.0))


def compute_min_count(target: float, significance_level: float = SIGNIFICANCE_LEVEL) -> int:
    """Return the number of images whose bound meets `target` if none is an error."""
    return math.ceil(math.log(significance_level) / math.log(target))


def estimate_required_count(target: float, observed_rate: float) -> int | None:
    """Return about how many images would meet `target` at `observed_rate`, if any number would."""
    counts = np.geomspace(compute_min_count(target), 1e7, 2000).round()
    is_met = compute_lower_bounds(np.floor(observed_rate * counts), counts) >= target
    return int(counts[is_met.argmax()]) if is_met.any() else None


def fit_recall_threshold(scores: NDArray[np.float64], target: float) -> ThresholdFit | None:
    """Return the highest threshold that `target` of all positive images reach.

    It is an order statistic of `scores`. Its rank depends only on their count, so nothing is
    selected by its result.
    """
    count = len(scores)
    bounds = compute_lower_bounds(count - np.arange(count), count)
    if not len(miss_counts := np.flatnonzero(bounds >= target)):
        return None
    return ThresholdFit(
        float(np.sort(scores)[miss_counts[-1]]), float(bounds[miss_counts[-1]]), count
    )


def fit_precision_threshold(
    confidences: NDArray[np.float64], is_correct: NDArray[np.bool_], target: float
) -> ThresholdFit | None:
    """Return the lowest threshold from which `target` of all predictions are correct.

    This is fixed-sequence testing (Angelopoulos et al., Learn then Test, 2021): thresholds are
    tested in descending order until the first failure, which needs no multiplicity correction.
    The top thresholds accept too few images to pass, so a sequence starts at a fixed coverage.
    A large sample adds a sequence at a low coverage, with a Bonferroni correction.
    """
    count = len(confidences)
    # Ties are broken at random, since the order of the images may depend on their labels.
    order = np.lexsort((np.random.default_rng(0).random(count), -confidences))
    confidences, correct_counts = confidences[order], np.cumsum(is_correct[order])
    accepted_counts = np.arange(1, count + 1)
    is_last_of_tie = np.diff(confidences, append=-1) != 0

    low_coverage, low_weight = _SEQUENCES[-1]
    is_large = low_coverage * count >= compute_min_count(target, low_weight * SIGNIFICANCE_LEVEL)
    fits = []
    for coverage, weight in _SEQUENCES if is_large else ((_SEQUENCES[0][0], 1.0),):
        level = weight * SIGNIFICANCE_LEVEL
        start = max(compute_min_count(target, level), math.ceil(coverage * count)) - 1
        bounds = compute_lower_bounds(correct_counts, accepted_counts, level)
        has_passed = np.logical_and.accumulate(bounds[start:] >= target)
        if len(rows := start + np.flatnonzero(has_passed & is_last_of_tie[start:])):
            row = int(rows[-1])
            threshold = math.nextafter(confidences[row + 1], 1) if row + 1 < count else 0.0
            fits.append(ThresholdFit(threshold, float(bounds[row]), row + 1))
    return min(fits, default=None)
