"""The report of a single-label classifier."""

from typing import Any

import cv2
import numpy as np

from clf_runtime.images.encode import encode_data_url
from clf_runtime.images.resize import create_thumbnail
from clf_train.augmentation.variants import (
    UNAUGMENTED,
    Variant,
    create_unaugmented_variants,
    read_variants,
)
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices
from clf_train.evaluation.label_issues import LabelIssue, count_confident_issues, find_label_issues
from clf_train.evaluation.metrics import (
    HeldOutEvaluations,
    SingleLabelEvaluation,
    evaluate_single_label,
)
from clf_train.report.alternatives import compare_alternatives
from clf_train.report.interface import ReportInputs, TrainingReport
from clf_train.report.metrics_file import (
    build_overview_record,
    build_single_label_record,
    build_training_record,
)
from clf_train.report.plots import draw_learning_curves, draw_precision_by_coverage
from clf_train.report.recommendations import GENERAL_RECOMMENDATIONS, generate_recommendations
from clf_train.report.rendering import (
    CARD_IMAGE_SIZE,
    MAX_GALLERY_CARDS,
    SPLIT_TITLES,
    create_card,
    create_misclassification_cards,
    render_report,
)
from clf_train.report.validation_scope import (
    count_correlated_groups,
    estimate_validation_accuracy,
    format_validation_size,
)
from clf_train.training.validation import FINE_TUNED, INTERPOLATED, LINEAR_PROBE

_MAX_RECOMMENDATIONS = 3
_MAX_LABEL_ISSUE_CARDS = 60
_MAX_CONFUSED_PAIRS = 12
_MAX_FULL_MATRIX_CLASSES, _MAX_MATRIX_CLASSES = 30, 120
_EXAMPLE_SEED_COUNT = 6
_SAMPLE_IMAGE_SIZE = 160
_SELECTION_DESCRIPTIONS = {
    LINEAR_PROBE: "The linear probe on the frozen backbone was selected.",
    INTERPOLATED: "The best epoch was interpolated with the pretrained weights, for robustness.",
    FINE_TUNED: "The best epoch was selected.",
}

Evaluations = HeldOutEvaluations[SingleLabelEvaluation]


def build_single_label_report(inputs: ReportInputs) -> TrainingReport:
    dataset, spec, result = inputs.dataset, inputs.checkpoint.spec, inputs.result
    evaluations = evaluate_single_label(dataset, result)
    label_issues = find_label_issues(
        dataset, result.labeled_features, evaluations.splits.get("test")
    )
    recommendations = list(generate_recommendations(inputs, evaluations, label_issues))
    comparison, comparison_lines = compare_alternatives(inputs, evaluations)

    # The details use only validation images: acting on test images would bias the test metrics.
    validation = evaluations.splits["val"]
    targets = validation.metrics.targets
    accuracy = estimate_validation_accuracy(dataset, validation.metrics.accuracy.value)
    ranked_rows = validation.probabilities.numpy()[np.arange(len(targets)), targets].argsort()
    html = render_report(
        "single_label.html",
        dataset,
        spec,
        inputs.issues,
        splits=evaluations.splits,
        val_accuracy=accuracy,
        validation_size=format_validation_size(dataset),
        has_correlated_groups=bool(count_correlated_groups(dataset)),
        comparison=comparison,
        recommendations=[*recommendations, *GENERAL_RECOMMENDATIONS][:_MAX_RECOMMENDATIONS],
        label_issues=[
            (create_card(issue.sample_index, dataset, spec), issue)
            for issue in label_issues[:_MAX_LABEL_ISSUE_CARDS]
        ],
        label_issue_count=len(label_issues),
        confident_issue_count=count_confident_issues(label_issues),
        augmentation_examples=_create_augmentation_examples(inputs, evaluations),
        restricted_augmentations=result.augmentation_policy.get_restricted_augmentations(
            spec.labels
        ),
        recipe=inputs.recipe,
        selection_description=_SELECTION_DESCRIPTIONS[result.selected_checkpoint],
        curves=draw_learning_curves(result, "Accuracy"),
        coverage_plot_url=draw_precision_by_coverage(validation, spec),
        recalls=list(validation.recalls.items()),
        class_sizes=dict(zip(spec.labels, validation.metrics.class_sizes, strict=True)),
        misclassifications=create_misclassification_cards(inputs, validation, ranked_rows),
        training_samples=_create_training_samples(inputs),
        **_build_confusion_context(validation.metrics.confusion, spec.labels),
    )
    headline = (
        f"Correct on {accuracy.value:.1%} of {format_validation_size(dataset)} "
        f"({accuracy.format_interval()})."
    )
    metrics = build_overview_record(
        dataset, inputs.issues, headline, recommendations[:_MAX_RECOMMENDATIONS]
    )
    metrics |= build_single_label_record(dataset, evaluations, label_issues)
    metrics["val_interval"] = [accuracy.low, accuracy.high]
    metrics |= build_training_record(inputs, comparison)
    lines = _format_summary_lines(dataset, evaluations, label_issues) + comparison_lines
    return TrainingReport(metrics, html, lines, accuracy.value, comparison is not None)


def _format_summary_lines(
    dataset: Dataset, evaluations: Evaluations, label_issues: list[LabelIssue]
) -> list[tuple[str, str]]:
    lines = []
    for split, evaluation in evaluations.splits.items():
        accuracy_line, *detail_lines = evaluation.metrics.format_summary()
        if split == "val" and count_correlated_groups(dataset):  # Its intervals do not apply.
            accuracy = estimate_validation_accuracy(dataset, evaluation.metrics.accuracy.value)
            text = f"accuracy {accuracy.value:.2%} on {format_validation_size(dataset)}"
            accuracy_line, detail_lines = f"{text} ({accuracy.format_interval()})", []
        detail_lines = [evaluation.outcome_counts.format_summary(), *detail_lines]
        lines += [(SPLIT_TITLES[split], accuracy_line), *(("", line) for line in detail_lines)]
    is_correct = np.concatenate([group.is_correct for group in evaluations.augmentations.values()])
    text = f"augmented validation accuracy {is_correct.mean():.2%} on {len(is_correct)} images"
    lines.append(("robustness", text))
    recalls = evaluations.splits["val"].recalls
    if low_recalls := [f"{label} {recall:.0%}" for label, recall in recalls.items() if recall < 1]:
        lines.append(("low recall", ", ".join(low_recalls[:3])))
    if confident_count := count_confident_issues(label_issues):
        lines.append(("label noise", f"suspected label errors: {confident_count}; see the report"))
    return lines


def _create_augmentation_examples(
    inputs: ReportInputs, evaluations: Evaluations
) -> list[tuple[str, str, SingleLabelEvaluation]]:
    """Show each augmentation on the highest-contrast image, with the strongest of several seeds."""
    dataset, image_cache = inputs.dataset, inputs.dataset.image_cache
    contrasts = image_cache.thumbnails[dataset.val_indices].std(axis=1)
    sample_index = int(dataset.val_indices[contrasts.argmax()])
    original = image_cache.read_input(sample_index)
    class_magnitudes = inputs.result.augmentation_policy.class_magnitudes[
        dataset.class_indices[sample_index]
    ]
    ranked_evaluations = sorted(
        evaluations.augmentations.items(), key=lambda item: item[1].usable_rate
    )
    examples = []
    for name, evaluation in [(UNAUGMENTED, evaluations.splits["val"]), *ranked_evaluations]:
        magnitudes = evaluation.variants[0].magnitudes
        if name in class_magnitudes:
            magnitudes = {name: class_magnitudes[name]}
        variants = [Variant(sample_index, magnitudes, seed) for seed in range(_EXAMPLE_SEED_COUNT)]
        images = read_variants(image_cache, variants)
        strongest = max(images, key=lambda pixels: cv2.norm(pixels, original, cv2.NORM_L1))
        examples.append(
            (name, encode_data_url(create_thumbnail(strongest, CARD_IMAGE_SIZE)), evaluation)
        )
    return examples


def _create_training_samples(inputs: ReportInputs) -> list[tuple[str, str]]:
    """Return the URL and label of random training images, augmented as in training."""
    dataset, recipe = inputs.dataset, inputs.recipe
    rng, needs_repeats = (
        np.random.default_rng(recipe.seed),
        len(dataset.train_indices) < MAX_GALLERY_CARDS,
    )
    sample_indices = rng.choice(dataset.train_indices, MAX_GALLERY_CARDS, replace=needs_repeats)
    class_indices = dataset.class_indices[sample_indices]
    if recipe.freeze:
        images = read_variants(dataset.image_cache, create_unaugmented_variants(sample_indices))
    else:
        images = inputs.result.augmentation_policy.augment_batch(
            list(map(dataset.image_cache.read_cached, sample_indices)),
            class_indices,
            dataset.image_cache.input_spec,
            recipe.size,
            rng,
        ).pixels
    return [
        (
            encode_data_url(create_thumbnail(pixels, _SAMPLE_IMAGE_SIZE)),
            inputs.checkpoint.spec.labels[index],
        )
        for pixels, index in zip(images, class_indices, strict=True)
    ]


def _build_confusion_context(confusion: Indices, labels: tuple[str, ...]) -> dict[str, Any]:
    errors = confusion - np.diag(confusion.diagonal())
    errors_per_class = errors.sum(axis=0) + errors.sum(axis=1)
    class_count = len(labels)
    if class_count > _MAX_FULL_MATRIX_CLASSES:  # Omit error-free classes, to fit the page.
        class_count = min(_MAX_MATRIX_CLASSES, int(np.count_nonzero(errors_per_class)))
    class_indices = np.sort(np.argsort(-errors_per_class, kind="stable")[:class_count])
    pairs = sorted(
        ((errors[row, column], row, column) for row, column in np.argwhere(errors)), reverse=True
    )
    return {
        "matrix_labels": [labels[index] for index in class_indices],
        "matrix": confusion[np.ix_(class_indices, class_indices)].tolist(),
        "confused_pairs": pairs[:_MAX_CONFUSED_PAIRS],
    }
