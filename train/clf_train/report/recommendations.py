"""Recommended next steps after training a single-label classifier.

The web UI shows them, so each must be possible there as well as in a terminal.
"""

from collections.abc import Iterator

import numpy as np

from clf_runtime.text import format_truncated_list
from clf_train.data.audit import (
    DATA_LEAKS,
    LABEL_CONFLICTS,
    UNREADABLE_FILES,
    format_anomaly_detection_hint,
)
from clf_train.evaluation.label_issues import LabelIssue, count_confident_issues
from clf_train.evaluation.metrics import HeldOutEvaluations, SingleLabelEvaluation
from clf_train.report.alternatives import suggest_preset
from clf_train.report.interface import ReportInputs

GENERAL_RECOMMENDATIONS = (
    "Test the model with the target camera in the deployment environment.",
    "Label the uncertain frames that gather under Unlabelled in the web UI, and train again.",
)

_RECOMMENDED_CLASS_SIZE = 50
_TARGET_RECALL, _MIN_MISCLASSIFICATIONS = 0.95, 2
_MIN_AUGMENTATION_DROP = 0.1


def generate_recommendations(
    inputs: ReportInputs,
    evaluations: HeldOutEvaluations[SingleLabelEvaluation],
    label_issues: list[LabelIssue],
) -> Iterator[str]:
    """Yield by priority: fixes for unreliable metrics, then ways to improve accuracy."""
    dataset, labels, validation = (
        inputs.dataset,
        inputs.checkpoint.spec.labels,
        evaluations.splits["val"],
    )
    case_counts = {issue.key: len(issue.cases) for issue in inputs.issues}
    if hint := format_anomaly_detection_hint(dataset):
        yield hint
    if sparse_labels := validation.metrics.underrepresented_labels:
        names = format_truncated_list(sparse_labels)
        if any(sample.split == "val" for sample in dataset.manifest.samples):
            advice = f"Add validation images of {names}"
        else:
            advice = f"Add images of {names}: about {_RECOMMENDED_CLASS_SIZE} per class"
        yield f"{advice}. There are too few to estimate recall."
    if dataset.divided_classes:
        yield (
            "Record every class again on another day, as validation images: select Validation "
            "beside Record in the web UI, or use a val directory. The images of "
            f"{format_truncated_list(dataset.divided_classes)} are near-duplicates, so validation "
            "is optimistic."
        )
    if leak_count := case_counts.get(DATA_LEAKS.key):
        yield f"Remove the held-out images that also occur in training ({leak_count})."
    confident_count = count_confident_issues(label_issues)
    if suspect_count := confident_count + case_counts.get(LABEL_CONFLICTS.key, 0):
        yield f"Review the suspected label errors ({suspect_count}), and correct the actual ones."

    label, recall = next(iter(validation.recalls.items()))
    class_index = labels.index(label)
    counts = validation.metrics.confusion[class_index]
    if recall < _TARGET_RECALL and counts.sum() - counts[class_index] >= _MIN_MISCLASSIFICATIONS:
        confused_index = np.where(np.arange(len(counts)) == class_index, -1, counts).argmax()
        yield (
            f"Add images of {label}, especially ones that resemble {labels[confused_index]}. Only "
            f"{counts[class_index]} of its {counts.sum()} validation images are correct."
        )
    if suggestion := suggest_preset(inputs, evaluations.is_correct_by_sample):
        yield f"If latency allows, train with Accurate in the web UI, or with {suggestion}."
    name, augmented = min(evaluations.augmentations.items(), key=lambda item: item[1].usable_rate)
    if validation.usable_rate - augmented.usable_rate >= _MIN_AUGMENTATION_DROP:
        yield (
            f"Add images captured in other conditions. Under the hardest augmentation ({name}), "
            f"{augmented.usable_rate:.0%} of predictions are correct and not unknown."
        )
    if unreadable_count := case_counts.get(UNREADABLE_FILES.key):
        yield f"Replace or remove the unreadable files ({unreadable_count})."
