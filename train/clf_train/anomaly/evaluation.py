"""The metrics of an anomaly detector on one split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clf_runtime.metrics import Estimate, compute_auroc, estimate_proportion
from clf_runtime.outcomes import OutcomeCounts, Outcomes, classify_outcomes, count_outcomes
from clf_runtime.postprocessing import find_unknown_reason
from clf_runtime.spec import ModelSpec
from clf_train.anomaly.memory_bank import PatchDistances
from clf_train.anomaly.threshold import Scores, compute_positive_rates
from clf_train.data.dataset import Dataset


@dataclass(frozen=True)
class AnomalyEvaluation:
    """The arrays have one row per image of `distances`."""

    distances: PatchDistances
    scores: Scores
    """Relative to the threshold: above 1 is anomalous."""
    is_anomalous: NDArray[np.bool_]
    is_unknown: NDArray[np.bool_]

    @property
    def normal_scores(self) -> Scores:
        return self.scores[~self.is_anomalous]

    @property
    def anomalous_scores(self) -> Scores:
        return self.scores[self.is_anomalous]

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        return np.asarray((self.scores > 1) == self.is_anomalous)

    @property
    def auroc(self) -> float | None:
        return compute_auroc(self.scores, self.is_anomalous)

    @property
    def outcomes(self) -> Outcomes:
        return classify_outcomes(self.is_correct, self.is_unknown)

    def count_outcomes_by_class(self) -> dict[str, OutcomeCounts]:
        """A class without images is omitted."""
        masks = {"normal": ~self.is_anomalous, "anomalous": self.is_anomalous}
        return {
            name: count_outcomes(self.outcomes[mask]) for name, mask in masks.items() if mask.any()
        }

    def compute_roc_curve(
        self, thresholds: NDArray[np.floating]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the false positive rates and the recalls. Requires images of both classes."""
        return (
            compute_positive_rates(self.normal_scores, thresholds),
            compute_positive_rates(self.anomalous_scores, thresholds),
        )


def evaluate_distances(
    distances: PatchDistances, dataset: Dataset, spec: ModelSpec
) -> AnomalyEvaluation:
    assert spec.novelty_threshold is not None
    is_unknown = [
        find_unknown_reason(dataset.image_cache.read_input(index), False, spec) is not None
        for index in distances.sample_indices
    ]
    return AnomalyEvaluation(
        distances,
        np.asarray(distances.scores / spec.novelty_threshold),
        dataset.class_indices[distances.sample_indices] != 0,
        np.array(is_unknown, bool),
    )


def estimate_positive_rate(scores: Scores) -> Estimate | None:
    return estimate_proportion(float(np.mean(scores > 1)), len(scores)) if len(scores) else None
