"""Evaluation of a model on a labeled dataset."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from clf_runtime.classifier import Classifier
from clf_runtime.dataset.manifest import DatasetManifest, Sample, Split, count_labels
from clf_runtime.diagnostics.training_overlap import find_training_samples
from clf_runtime.errors import DataError
from clf_runtime.outcomes import OutcomeCounts, count_outcomes
from clf_runtime.prediction import Prediction
from clf_runtime.tasks import TASKS
from clf_runtime.tasks.definition import EvaluationSummary, LabeledPrediction, classify_results
from clf_runtime.text import format_truncated_list

_SPLIT_PREFERENCE: tuple[Split, ...] = ("test", "val", "train")


class Misclassification(NamedTuple):
    file_name: str
    target_label: str
    predicted_label: str
    confidence: float
    is_unknown: bool

    def format_line(self) -> str:
        return (
            f"{self.file_name}: {self.target_label}, predicted {self.predicted_label} "
            f"{self.confidence:.1%}{' (unknown)' if self.is_unknown else ''}"
        )

    def to_record(self) -> dict[str, Any]:
        return dict(zip(("file", "label", "answer", "confidence", "unknown"), self, strict=True))


@dataclass(frozen=True)
class Evaluation:
    split: Split
    results: dict[Sample, LabeledPrediction]
    summary: EvaluationSummary
    misclassifications: list[Misclassification]
    decode_failures: list[Prediction]
    unmatched_classes: list[str]
    """Classes that the model does not have. They are not scored."""
    is_held_out: bool | None
    """None if the model's training images are not known."""
    excluded_count: int
    """The number of training images that were not scored."""

    @property
    def outcome_counts(self) -> OutcomeCounts:
        return count_outcomes(classify_results(list(self.results.values())))

    def describe_overlap(self) -> str | None:
        """Say how the images relate to the model's training images, unless all are held out."""
        if self.excluded_count:
            return f"images not scored, as the model was trained on them: {self.excluded_count}"
        if self.is_held_out is False:
            return "not held out: the model was trained on all of these images"
        if self.is_held_out is None and self.split == "train":
            return (
                "possibly not held out: there is no test or val split, so every image was scored; "
                "if the model was trained on them, this score is too high"
            )
        return None

    def format_summary(self) -> list[str]:
        lines = [*self.summary.lines, self.outcome_counts.format_summary(), self.describe_overlap()]
        return list(filter(None, lines))

    def to_record(self) -> dict[str, Any]:
        return {
            "split": self.split,
            **self.summary.record,
            **self.outcome_counts.to_record(),
            "pictures": len(self.results),
            "held_out": self.is_held_out,
            "excluded_pictures": self.excluded_count,
            "mistakes": [item.to_record() for item in self.misclassifications],
        }


def select_split(manifest: DatasetManifest) -> Split:
    splits = {sample.split for sample in manifest.samples}
    return next((split for split in _SPLIT_PREFERENCE if split in splits), "train")


def evaluate_classifier(
    classifier: Classifier,
    manifest: DatasetManifest,
    on_misclassification: Callable[[Prediction, str], None] | None = None,
) -> Evaluation:
    """Score the test split, or else the validation split, or else every labeled image.

    The model's training images are excluded, unless there are no others.
    `on_misclassification` receives each wrong prediction, with its images, and the target label.
    """
    spec, source, task = classifier.spec, manifest.source, TASKS[classifier.spec.task]
    if task.is_multi_label:
        classifier = classifier.copy_with_all_labels()
    elif manifest.is_multi_label:
        raise DataError(f"{source} is a multi-label dataset, and this model is single-label")
    split = select_split(manifest)
    find_label = task.build_label_lookup(spec)
    samples = [sample for sample in manifest.samples if sample.split == split]
    class_names = count_labels(name for sample in samples for name in sample.class_names)
    unmatched_classes = [name for name in class_names if not find_label(name)]
    if not manifest.is_multi_label:
        samples = [sample for sample in samples if find_label(sample.label or "")]

    training_samples = find_training_samples(classifier, samples)
    held_out = [sample for sample in samples if sample not in (training_samples or ())]
    is_held_out = None if training_samples is None else bool(held_out)
    excluded_count = len(samples) - len(held_out) if held_out else 0
    samples = held_out or samples

    results, misclassifications, decode_failures = {}, [], []
    paths = (sample.path for sample in samples)
    predictions = classifier.predict_many(paths, keep_pictures=bool(on_misclassification))
    for sample, prediction in zip(samples, predictions, strict=True):
        prediction = replace(prediction, source=sample.name)
        if prediction.label is None:
            decode_failures.append(prediction)
            continue
        targets = tuple(filter(None, map(find_label, sample.class_names)))
        result = results[sample] = LabeledPrediction(targets, prediction.drop_images())
        if not result.is_correct:
            target_text, predicted_text = map(_join_labels, (targets, result.predicted_labels))
            misclassifications.append(
                Misclassification(
                    sample.name,
                    target_text,
                    predicted_text,
                    prediction.confidence,
                    prediction.unknown,
                )
            )
            if on_misclassification:
                on_misclassification(prediction, target_text)
    if not any(result.targets for result in results.values()):
        raise DataError(
            f"{source} has no readable image of one of the model's classes "
            f"({format_truncated_list(spec.labels)})"
        )
    scope = f" in {source}" if split == "train" else f" in the {split} split of {source}"
    if is_held_out is False:
        scope += ", all used in training"
    summary = task.evaluate_predictions(list(results.values()), spec.labels, scope)
    misclassifications.sort(key=lambda item: -item.confidence)
    return Evaluation(
        split,
        results,
        summary,
        misclassifications,
        decode_failures,
        unmatched_classes,
        is_held_out,
        excluded_count,
    )


def _join_labels(labels: Iterable[str]) -> str:
    return ",".join(labels) or "none"
