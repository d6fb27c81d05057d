"""Multi-label classification: any number of labels apply to each image."""

from dataclasses import replace

import numpy as np

from clf_runtime.metrics import compute_multi_label_metrics
from clf_runtime.prediction import Prediction
from clf_runtime.spec import ModelSpec
from clf_runtime.tasks.definition import (
    EvaluationSummary,
    LabeledPrediction,
    Probabilities,
    TaskDecision,
    TaskDefinition,
)

_HEADER = ["label", "images", "average precision", "precision", "recall"]


class MultiLabelTask(TaskDefinition):
    is_multi_label = True

    def decide_labels(
        self, probabilities: Probabilities, novelty_ratio: float, spec: ModelSpec
    ) -> TaskDecision:
        """The confidence is that of the least confident binary decision."""
        indices = np.flatnonzero(probabilities >= spec.thresholds)
        confidence = float(np.maximum(probabilities, 1 - probabilities).min())
        labels = tuple(spec.labels[index] for index in indices)
        return TaskDecision(probabilities, confidence, novelty_ratio > 1, labels)

    def get_recall_score(self, prediction: Prediction, label: str) -> float:
        return dict(prediction.top)[label]

    def lower_threshold(
        self, spec: ModelSpec, label_index: int, score: float
    ) -> tuple[ModelSpec, float]:
        thresholds = list(spec.thresholds)
        thresholds[label_index] = min(thresholds[label_index], score)
        return replace(spec, thresholds=tuple(thresholds)), thresholds[label_index]

    def evaluate_predictions(
        self, results: list[LabeledPrediction], labels: tuple[str, ...], scope: str
    ) -> EvaluationSummary:
        """Each prediction's `top` must list all `labels`."""
        predictions = [result.prediction for result in results]
        metrics = compute_multi_label_metrics(
            labels,
            np.array([list(map(dict(prediction.top).get, labels)) for prediction in predictions]),
            np.array([[label in (row.labels or ()) for label in labels] for row in predictions]),
            np.array([[label in result.targets for label in labels] for result in results]),
        )
        rows = [
            [label, str(image_count), *(f"{value:.1%}" for value in values)]
            for label, image_count, *values in metrics.labels
            if image_count
        ]
        line = f"{metrics.format_summary()}, on {len(results)} images{scope}"
        return EvaluationSummary(metrics.to_record(), _HEADER, rows, [line])
