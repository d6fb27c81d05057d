"""The weights that each stage proposes, their features, and the selection among them."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clf_train.augmentation.variants import Variant, create_unaugmented_variants
from clf_train.data.sampling import Indices
from clf_train.models.introspection import is_transformer
from clf_train.models.state_dict import StateDict
from clf_train.training.context import StageContext
from clf_train.training.features import extract_cached_features, extract_features
from clf_train.training.validation import FINE_TUNED, INTERPOLATED, LINEAR_PROBE, ValidationMetrics

_WISE_FT_ALPHA = 0.7
# A preferred candidate may have this much more error than the best: relative plus absolute.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.25, 0.003
# With fewer training images per class, the linear probe usually generalizes best.
_MIN_FINE_TUNING_CLASS_SIZE = 12
# With more, it is selected only if it is within this much of the best accuracy.
_MAX_PROBE_TOLERANCE = 0.02


class SplitFeatures(NamedTuple):
    """One row per variant of `StageContext.train_variants` and `StageContext.validation`."""

    train: Tensor
    validation: Tensor


class Candidate(NamedTuple):
    stage: str
    weights: StateDict
    metrics: ValidationMetrics
    features: SplitFeatures | None = None
    """None if the stage did not need them. They are then extracted only if it is selected."""


def interpolate_weights(pretrained: StateDict, fine_tuned: StateDict) -> StateDict:
    """Apply WiSE-FT (Wortsman et al., 2022) to the backbone, and keep the fine-tuned head."""
    weights = dict(fine_tuned)
    for key, tensor in fine_tuned.items():
        if key.startswith("backbone.") and tensor.is_floating_point():
            weights[key] = pretrained[key].lerp(tensor, _WISE_FT_ALPHA)
    return weights


def select_checkpoint(
    candidates: list[Candidate], images_per_class: float, val_count: int
) -> Candidate:
    """Return the candidate nearest to the pretrained weights, among those near the best accuracy.

    Fine-tuning forgets pretrained features, which costs accuracy on other cameras. Validation
    images come from the training camera, so they cannot measure that.
    """
    error = 1 - max(candidate.metrics.selection_key[0] for candidate in candidates)
    tolerances = dict.fromkeys(
        (LINEAR_PROBE, INTERPOLATED, FINE_TUNED), _RELATIVE_TOLERANCE * error
    )
    if images_per_class >= _MIN_FINE_TUNING_CLASS_SIZE:
        standard_error = math.sqrt(error / val_count)
        tolerances[LINEAR_PROBE] = min(error, 2 * standard_error, _MAX_PROBE_TOLERANCE)
    return next(
        candidate
        for stage, tolerance in tolerances.items()
        for candidate in candidates
        if candidate.stage == stage
        and 1 - candidate.metrics.selection_key[0] <= error + tolerance + _ABSOLUTE_TOLERANCE
    )


def is_unbeatable(probe_metrics: ValidationMetrics) -> bool:
    """Whether `select_checkpoint` would prefer this linear probe even to a model with no error."""
    return 1 - probe_metrics.selection_key[0] <= _ABSOLUTE_TOLERANCE


def extract_split_features(context: StageContext) -> SplitFeatures:
    variants = context.train_variants + context.validation.variants
    features = _extract_variant_features(context, variants)
    return SplitFeatures(*features.tensor_split([len(context.train_variants)]))


def extract_labeled_features(context: StageContext, features: SplitFeatures) -> Tensor:
    """Return the features of all training images, then of all validation images, unaugmented.

    Rows are reused from `features`, which must come from the backbone now in `context.model`.
    """
    dataset, reused_indices = context.dataset, _get_unaugmented_indices(context.train_variants)
    missing_indices = np.setdiff1d(dataset.train_indices, reused_indices)
    blocks = [features.train[: len(reused_indices)]]
    if missing_variants := create_unaugmented_variants(missing_indices):
        blocks.append(_extract_variant_features(context, missing_variants))
    train_features = torch.cat(blocks)[np.argsort(np.r_[reused_indices, missing_indices])]
    return torch.cat([train_features, features.validation[: len(dataset.val_indices)]])


def _get_unaugmented_indices(variants: list[Variant]) -> Indices:
    return np.array([variant.sample_index for variant in variants if not variant.magnitudes])


def _extract_variant_features(context: StageContext, variants: list[Variant]) -> Tensor:
    """A frozen transformer's features are cached on disk. Other models are too fast to gain."""
    model, dataset = context.model, context.dataset
    progress = partial(context.progress, "Extracting features")
    if not (context.recipe.freeze and is_transformer(model.backbone)):
        return extract_features(model, dataset.image_cache, variants, progress)
    sample_indices, size = _get_unaugmented_indices(variants), context.recipe.size
    cached_features = extract_cached_features(model, size, dataset, sample_indices, progress)
    augmented_variants = [variant for variant in variants if variant.magnitudes]
    is_augmented = torch.tensor([bool(variant.magnitudes) for variant in variants])
    features = cached_features.new_empty(len(variants), cached_features.shape[1])
    features[~is_augmented] = cached_features
    features[is_augmented] = extract_features(
        model, dataset.image_cache, augmented_variants, progress
    )
    return features
