"""Single-label classification: exactly one class applies to each image."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from clf_runtime.metrics import ClassificationMetrics
from clf_runtime.prediction import Prediction
from clf_runtime.spec import ModelSpec
from clf_runtime.tasks.definition import (
    EvaluationSummary,
    LabeledPrediction,
    Probabilities,
    TaskDecision,
    TaskDefinition,
)

_HEADER = ["class", "images", "accuracy", "unknown", "confused with", "wrong"]


class SingleLabelTask(TaskDefinition):
    def decide_labels(
        self, probabilities: Probabilities, novelty_ratio: float, spec: ModelSpec
    ) -> TaskDecision:
        needs_review = False
        if spec.review_thresholds:
            indices = np.flatnonzero(probabilities >= spec.review_thresholds)
            needs_review = bool((indices != probabilities.argmax()).any())
        confidence = float(probabilities.max())
        return TaskDecision(probabilities, confidence, novelty_ratio > 1, None, needs_review)

    def get_recall_score(self, prediction: Prediction, label: str) -> float:
        return 1.0 if prediction.label == label else dict(prediction.top)[label]

    def lower_threshold(
        self, spec: ModelSpec, label_index: int, score: float
    ) -> tuple[ModelSpec, float]:
        thresholds = list(spec.review_thresholds or [1.0] * len(spec.labels))
        thresholds[label_index] = min(thresholds[label_index], score)
        return replace(spec, review_thresholds=tuple(thresholds)), thresholds[label_index]

    def evaluate_predictions(
        self, results: list[LabeledPrediction], labels: tuple[str, ...], scope: str
    ) -> EvaluationSummary:
        errors: dict[str, Counter[str | None]] = defaultdict(Counter)
        unknown_counts: Counter[str] = Counter()
        wrong_counts: Counter[str] = Counter()
        for (target,), prediction in results:
            unknown_counts[target] += prediction.unknown
            if prediction.label != target:
                errors[target][prediction.label] += 1
                wrong_counts[target] += not prediction.unknown
        # Only classes with images are listed. A prediction of any other class has index -1.
        labels = tuple(label for label in dict.fromkeys(labels) if label in unknown_counts)
        indices: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
        metrics = ClassificationMetrics(
            labels,
            np.array([indices[result.targets[0]] for result in results]),
            np.array([indices.get(result.prediction.label, -1) for result in results]),
        )
        classes, rows = [], []
        for index, label in enumerate(labels):
            size, correct_count = metrics.class_sizes[index], metrics.correct_counts[index]
            confused_label = max(errors[label], key=errors[label].__getitem__, default=None)
            classes.append(
                {
                    "label": label,
                    "pictures": size,
                    "correct": correct_count,
                    "unknown": unknown_counts[label],
                    "wrong": wrong_counts[label],
                    "mistaken_for": confused_label,
                }
            )
            recall = f"{correct_count / size:.1%}"
            cells = label, size, recall, unknown_counts[label], confused_label or ""
            rows.append([*map(str, cells), str(wrong_counts[label])])
        record = {
            "accuracy": metrics.accuracy.value,
            "interval": metrics.accuracy[1:],
            "mean_recall": metrics.mean_recall.value,
            "classes": classes,
        }
        return EvaluationSummary(record, _HEADER, rows, metrics.format_summary(scope))
