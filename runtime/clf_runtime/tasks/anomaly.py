"""Anomaly detection: the novelty score decides between the normal class and `anomaly`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from clf_runtime.images.heatmap import Heatmap
from clf_runtime.metrics import compute_auroc
from clf_runtime.name_matching import is_normal_class
from clf_runtime.prediction import Prediction
from clf_runtime.spec import ANOMALY, ANOMALY_SHARPNESS, ModelSpec
from clf_runtime.tasks.definition import (
    EvaluationSummary,
    LabeledPrediction,
    Probabilities,
    TaskDecision,
)
from clf_runtime.tasks.single_label import SingleLabelTask

# The multiples of the threshold that the heatmap maps to 0 and 1, so a normal part stays near 0.
_HEATMAP_MIN, _HEATMAP_MAX = 0.6, 1.2


class AnomalyTask(SingleLabelTask):
    is_anomaly = True

    def decide_labels(
        self, probabilities: Probabilities, novelty_ratio: float, spec: ModelSpec
    ) -> TaskDecision:
        """Recompute the probabilities, since `--novelty-limit` may have moved the threshold."""
        normal_probability = 1 / (1 + min(novelty_ratio, 1e3) ** ANOMALY_SHARPNESS)
        values = normal_probability, 1 - normal_probability
        return TaskDecision(np.array(values, np.float32), max(values), is_unfamiliar=False)

    def get_recall_score(self, prediction: Prediction, label: str) -> float:
        return prediction.novelty or 0.0

    def lower_threshold(
        self, spec: ModelSpec, label_index: int, score: float
    ) -> tuple[ModelSpec, float]:
        """`score` is relative to the current threshold, as `Prediction.novelty` is."""
        assert spec.novelty_threshold
        threshold = spec.novelty_threshold * min(1.0, score)
        return replace(spec, novelty_threshold=threshold), threshold

    def evaluate_predictions(
        self, results: list[LabeledPrediction], labels: tuple[str, ...], scope: str
    ) -> EvaluationSummary:
        summary = super().evaluate_predictions(results, labels, scope)
        auroc = compute_auroc(
            np.array([result.prediction.novelty for result in results]),
            np.array([result.targets == (ANOMALY,) for result in results]),
        )
        summary.record["auroc"] = auroc
        if auroc is not None:
            summary.lines.append(f"AUROC {auroc:.2%}")
        return summary

    def normalize_heatmap(self, heatmap: Heatmap, spec: ModelSpec) -> Heatmap:
        ratios = heatmap / (spec.novelty_threshold or 1)
        return np.asarray((ratios - _HEATMAP_MIN) / (_HEATMAP_MAX - _HEATMAP_MIN), np.float32)

    def build_label_lookup(self, spec: ModelSpec) -> Callable[[str], str | None]:
        return lambda name: spec.labels[0] if is_normal_class(name) else ANOMALY
