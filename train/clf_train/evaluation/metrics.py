"""Predictions and metrics of a trained classifier on its held-out images."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clf_runtime.images.decode import Pixels
from clf_runtime.metrics import (
    ClassificationMetrics,
    MultiLabelMetrics,
    compute_multi_label_metrics,
)
from clf_runtime.outcomes import OutcomeCounts, Outcomes, classify_outcomes, count_outcomes
from clf_runtime.postprocessing import compute_predicted_labels, find_unknown_reason
from clf_train.augmentation.variants import (
    UNAUGMENTED,
    Variant,
    create_unaugmented_variants,
    read_variants,
)
from clf_train.checkpoint import Checkpoint
from clf_train.data.dataset import Dataset
from clf_train.training.features import compute_logits, extract_features
from clf_train.training.stages import TrainingResult
from clf_train.training.validation import ValidationSet

_CALIBRATION_BIN_COUNT = 15


@dataclass(frozen=True)
class Evaluation:
    """One row per variant."""

    variants: list[Variant]
    probabilities: Tensor
    is_correct: NDArray[np.bool_]
    """For multi-label data, whether all labels are correct."""
    is_unknown: NDArray[np.bool_]

    @property
    def outcomes(self) -> Outcomes:
        return classify_outcomes(self.is_correct, self.is_unknown)

    @property
    def outcome_counts(self) -> OutcomeCounts:
        return count_outcomes(self.outcomes)


@dataclass(frozen=True)
class MultiLabelEvaluation(Evaluation):
    metrics: MultiLabelMetrics


@dataclass(frozen=True)
class SingleLabelEvaluation(Evaluation):
    metrics: ClassificationMetrics

    @property
    def unknown_rate(self) -> float:
        return float(self.is_unknown.mean())

    @property
    def usable_rate(self) -> float:
        return float((self.is_correct & ~self.is_unknown).mean())

    @property
    def recalls(self) -> dict[str, float]:
        """The recall of each class that has images, in ascending order."""
        metrics = self.metrics
        rows = zip(metrics.labels, metrics.correct_counts, metrics.class_sizes, strict=True)
        recalls = {label: correct_count / size for label, correct_count, size in rows if size}
        return dict(sorted(recalls.items(), key=lambda item: item[1]))


EvaluationT = TypeVar("EvaluationT", bound=Evaluation, covariant=True)


@dataclass(frozen=True)
class HeldOutEvaluations(Generic[EvaluationT]):
    splits: dict[str, EvaluationT]
    """The keys are "val", and "test" if that split exists."""
    augmentations: dict[str, EvaluationT]
    """The validation images under each augmentation."""

    @property
    def is_correct_by_sample(self) -> dict[int, bool]:
        return {
            variant.sample_index: bool(is_correct)
            for evaluation in self.splits.values()
            for variant, is_correct in zip(evaluation.variants, evaluation.is_correct, strict=True)
        }

    @property
    def outcome_by_sample(self) -> dict[int, int]:
        return {
            variant.sample_index: int(outcome)
            for evaluation in self.splits.values()
            for variant, outcome in zip(evaluation.variants, evaluation.outcomes, strict=True)
        }


@torch.no_grad()
def find_unknown_images(
    checkpoint: Checkpoint, features: Tensor, images: Iterable[Pixels]
) -> NDArray[np.bool_]:
    """Apply the runtime's novelty and quality checks. `features` has one row per image."""
    model, spec = checkpoint.model, checkpoint.spec
    is_unfamiliar = [False] * len(features)
    if model.novelty:
        novelty_scores = model.novelty(model.select_novelty_input(features).to(model.device))
        is_unfamiliar = (novelty_scores > spec.novelty_threshold).tolist()
    reasons = (find_unknown_reason(*row, spec) for row in zip(images, is_unfamiliar, strict=True))
    return np.array([reason is not None for reason in reasons], bool)


@torch.no_grad()
def evaluate_single_label(
    dataset: Dataset, result: TrainingResult
) -> HeldOutEvaluations[SingleLabelEvaluation]:
    model, spec = result.checkpoint.model, result.checkpoint.spec

    def evaluate_features(variants: list[Variant], features: Tensor) -> SingleLabelEvaluation:
        images = (read_variants(dataset.image_cache, [variant])[0] for variant in variants)
        is_unknown = find_unknown_images(result.checkpoint, features, images)
        probabilities = model.compute_probabilities(compute_logits(model, features))
        predictions = probabilities.argmax(dim=1).numpy()
        targets = dataset.class_indices[[variant.sample_index for variant in variants]]
        metrics = ClassificationMetrics(spec.labels, targets, predictions)
        return SingleLabelEvaluation(
            variants, probabilities, predictions == targets, is_unknown, metrics
        )

    evaluations = _evaluate_validation(evaluate_features, result.validation, result.val_features)
    if variants := create_unaugmented_variants(dataset.test_indices):
        features = extract_features(model, dataset.image_cache, variants)
        evaluations.splits["test"] = evaluate_features(variants, features)
    return evaluations


def evaluate_multi_label(
    dataset: Dataset, result: TrainingResult
) -> tuple[HeldOutEvaluations[MultiLabelEvaluation], MultiLabelMetrics]:
    """Also return the metrics of all augmented validation images, pooled."""
    model, spec, validation = result.checkpoint.model, result.checkpoint.spec, result.validation

    def compute_metrics(
        variants: list[Variant], probabilities: Tensor
    ) -> tuple[NDArray[np.bool_], MultiLabelMetrics]:
        predictions = compute_predicted_labels(probabilities.numpy(), spec.thresholds)
        targets = dataset.build_multi_hot_targets([variant.sample_index for variant in variants])
        metrics = compute_multi_label_metrics(
            spec.labels, probabilities.numpy(), predictions, targets
        )
        return (predictions == targets).all(axis=1), metrics

    def evaluate_features(variants: list[Variant], features: Tensor) -> MultiLabelEvaluation:
        images = (read_variants(dataset.image_cache, [variant])[0] for variant in variants)
        is_unknown = find_unknown_images(result.checkpoint, features, images)
        probabilities = model.compute_probabilities(compute_logits(model, features))
        is_correct, metrics = compute_metrics(variants, probabilities)
        return MultiLabelEvaluation(variants, probabilities, is_correct, is_unknown, metrics)

    evaluations = _evaluate_validation(evaluate_features, validation, result.val_features)
    if variants := create_unaugmented_variants(dataset.test_indices):
        features = extract_features(model, dataset.image_cache, variants)
        evaluations.splits["test"] = evaluate_features(variants, features)
    groups = evaluations.augmentations.values()
    variants = [variant for group in groups for variant in group.variants]
    probabilities = torch.cat([group.probabilities for group in groups])
    return evaluations, compute_metrics(variants, probabilities)[1]


def _evaluate_validation(
    evaluate: Callable[[list[Variant], Tensor], EvaluationT],
    validation: ValidationSet,
    model_outputs: Tensor,
) -> HeldOutEvaluations[EvaluationT]:
    evaluations = {}
    for name in dict.fromkeys(validation.augmentation_names.tolist()):
        rows = np.flatnonzero(validation.augmentation_names == name).tolist()
        evaluations[name] = evaluate(
            [validation.variants[row] for row in rows], model_outputs[rows]
        )
    return HeldOutEvaluations({"val": evaluations.pop(UNAUGMENTED)}, evaluations)


def compute_calibration_error(probabilities: Tensor, class_indices: Tensor) -> float:
    """Return the expected calibration error (ECE), over equal-width confidence bins."""
    confidences, predictions = probabilities.max(dim=1)
    gaps = confidences - (predictions == class_indices).float()
    bin_indices = (
        (confidences * _CALIBRATION_BIN_COUNT).long().clamp(max=_CALIBRATION_BIN_COUNT - 1)
    )
    bin_gaps = torch.zeros(_CALIBRATION_BIN_COUNT).index_add_(0, bin_indices, gaps)
    return float(bin_gaps.abs().sum() / len(class_indices))
