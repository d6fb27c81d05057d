"""The interface of a task: postprocessing and evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clf_runtime.images.heatmap import Heatmap
from clf_runtime.name_matching import build_name_lookup
from clf_runtime.outcomes import Outcomes, classify_outcomes
from clf_runtime.prediction import Prediction
from clf_runtime.spec import ModelSpec

Probabilities = NDArray[np.float32]


class TaskDecision(NamedTuple):
    probabilities: Probabilities
    confidence: float
    """The value that `--threshold` is compared with."""
    is_unfamiliar: bool
    labels: tuple[str, ...] | None = None
    needs_review: bool = False
    """Whether a class with a recall target is too probable to be ruled out."""


class LabeledPrediction(NamedTuple):
    targets: tuple[str, ...]
    prediction: Prediction

    @property
    def predicted_labels(self) -> tuple[str, ...]:
        labels = self.prediction.labels
        return (self.prediction.label or "",) if labels is None else labels

    @property
    def is_correct(self) -> bool:
        """Whether the labels match, even if the prediction is unknown."""
        return set(self.predicted_labels) == set(self.targets)


def classify_results(results: list[LabeledPrediction]) -> Outcomes:
    return classify_outcomes(
        [result.is_correct for result in results], [result.prediction.unknown for result in results]
    )


class EvaluationSummary(NamedTuple):
    """The same metrics as a JSON record, a table and text lines."""

    record: dict[str, Any]
    header: list[str]
    rows: list[list[str]]
    lines: list[str]


class TaskDefinition(ABC):
    is_multi_label = False
    """Whether the outputs are independent sigmoids, and predictions have `labels`."""
    is_anomaly = False
    """Whether the novelty score decides the label."""

    @abstractmethod
    def decide_labels(
        self, probabilities: Probabilities, novelty_ratio: float, spec: ModelSpec
    ) -> TaskDecision:
        """`novelty_ratio` is the novelty score divided by the threshold in effect."""

    @abstractmethod
    def evaluate_predictions(
        self, results: list[LabeledPrediction], labels: tuple[str, ...], scope: str
    ) -> EvaluationSummary:
        """`scope` names the images, as in " in the test split"."""

    @abstractmethod
    def get_recall_score(self, prediction: Prediction, label: str) -> float:
        """Return the score that must reach a threshold for `label` not to be missed.

        `prediction.top` must list all labels.
        """

    @abstractmethod
    def lower_threshold(
        self, spec: ModelSpec, label_index: int, score: float
    ) -> tuple[ModelSpec, float]:
        """Return a spec that misses no image with a recall score above `score`, and its threshold.

        A threshold that is already lower is kept.
        """

    def normalize_heatmap(self, heatmap: Heatmap, spec: ModelSpec) -> Heatmap:
        return np.asarray((heatmap - heatmap.min()) / (np.ptp(heatmap) + 1e-9), np.float32)

    def build_label_lookup(self, spec: ModelSpec) -> Callable[[str], str | None]:
        """Return a function from a dataset's class name to the model's label, if it has one."""
        # A class name from training takes precedence over an equal display name.
        find_index = build_name_lookup(spec.folders, spec.labels)
        return lambda name: None if (index := find_index(name)) is None else spec.labels[index]
