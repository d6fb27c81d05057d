"""The report of a multi-label classifier."""

import numpy as np

from clf_runtime.metrics import MIN_CLASS_SAMPLES, MultiLabelMetrics
from clf_runtime.text import format_truncated_list
from clf_train.evaluation.metrics import evaluate_multi_label
from clf_train.report.alternatives import compare_alternatives
from clf_train.report.interface import ReportInputs, TrainingReport
from clf_train.report.metrics_file import (
    build_multi_label_record,
    build_overview_record,
    build_training_record,
)
from clf_train.report.plots import draw_learning_curves, draw_precision_by_coverage
from clf_train.report.rendering import SPLIT_TITLES, create_misclassification_cards, render_report
from clf_train.report.validation_scope import format_validation_size

_TARGET_AVERAGE_PRECISION = 0.9


def build_multi_label_report(inputs: ReportInputs) -> TrainingReport:
    dataset, spec = inputs.dataset, inputs.checkpoint.spec
    evaluations, augmented_metrics = evaluate_multi_label(dataset, inputs.result)
    comparison, comparison_lines = compare_alternatives(inputs, evaluations)
    lines = []
    for split, evaluation in evaluations.splits.items():
        text = f"{evaluation.metrics.format_summary()}, on {len(evaluation.variants)} images"
        lines += [(SPLIT_TITLES[split], text), ("", evaluation.outcome_counts.format_summary())]
    lines.append(("robustness", f"augmented validation {augmented_metrics.format_summary()}"))
    lines += comparison_lines

    validation = evaluations.splits["val"]
    recommendations = _list_recommendations(validation.metrics)
    targets = dataset.build_multi_hot_targets(dataset.val_indices)
    ranked_rows = np.argsort(-np.abs(validation.probabilities.numpy() - targets).max(axis=1))
    html = render_report(
        "multi_label.html",
        dataset,
        spec,
        inputs.issues,
        splits=evaluations.splits,
        comparison=comparison,
        recommendations=recommendations,
        thresholds=dict(zip(spec.labels, spec.thresholds, strict=True)),
        augmentations=sorted(
            evaluations.augmentations.items(), key=lambda item: item[1].metrics.f1
        ),
        coverage_plot_url=draw_precision_by_coverage(validation, spec),
        recipe=inputs.recipe,
        # A training batch is too small to compute mAP on.
        curves=draw_learning_curves(inputs.result, "mAP", has_training_metric=False),
        misclassifications=create_misclassification_cards(inputs, validation, ranked_rows, targets),
    )
    headline = f"On {format_validation_size(dataset)}: {validation.metrics.format_summary()}."
    metrics = build_overview_record(dataset, inputs.issues, headline, recommendations)
    metrics |= build_multi_label_record(spec, evaluations) | build_training_record(
        inputs, comparison
    )
    return TrainingReport(metrics, html, lines, validation.metrics.accuracy, comparison is not None)


def _list_recommendations(metrics: MultiLabelMetrics) -> list[str]:
    recommendations = []
    if rare_labels := [row.label for row in metrics.labels if row.image_count < MIN_CLASS_SAMPLES]:
        names = format_truncated_list(rare_labels)
        recommendations.append(f"Add images with {names}: validation has too few to evaluate.")
    reliable_rows = [row for row in metrics.labels if row.image_count >= MIN_CLASS_SAMPLES]
    weakest = min(reliable_rows, key=lambda row: row.average_precision, default=None)
    if weakest and weakest.average_precision < _TARGET_AVERAGE_PRECISION:
        recommendations.append(
            f"Add images with {weakest.label}, and check that every image that shows it has the "
            f"label. Its average precision is {weakest.average_precision:.0%}."
        )
    return [*recommendations, "Review the worst misclassifications for missing labels."]
