"""Building the model, the augmentation policy and the inputs that all training stages share."""

import logging
from dataclasses import replace
from functools import partial

import torch

from clf_runtime.text import format_truncated_list
from clf_train.augmentation.policy import AugmentationPolicy
from clf_train.augmentation.variants import (
    create_unaugmented_variants,
    sample_augmented_variants,
)
from clf_train.data.sampling import subsample_evenly, subsample_per_class
from clf_train.models.classifier import ClassifierModel, ModelConfig, build_classifier
from clf_train.models.factory import get_normalization
from clf_train.models.introspection import find_novelty_layers
from clf_train.training.context import StageContext, TaskContext
from clf_train.training.label_preservation import find_safe_magnitudes
from clf_train.training.objectives import Objective
from clf_train.training.recipe import Recipe
from clf_train.training.validation import (
    ValidationSet,
)
from clf_train.training.warm_start import transfer_weights

logger = logging.getLogger("edgeclf")

# More images improve neither the novelty scorer nor a linear probe that is only a baseline.
_MAX_PROBE_IMAGE_COUNT = 4000


def build_model(context: TaskContext, recipe: Recipe) -> tuple[ModelConfig, ClassifierModel]:
    torch.manual_seed(recipe.seed)
    options, (mean, std) = context.options, get_normalization(recipe.arch)
    config = ModelConfig(
        recipe.arch, recipe.size, len(context.labels), mean, std, options.hidden, options.dropout
    )
    task = context.dataset.encoding.task
    if base := context.base_checkpoint:
        model = build_classifier(config, task)
        transfer_weights(base, model, context.dataset.class_names)
    else:
        model = build_classifier(config, task, recipe.pretrained, recipe.weights)
    model.novelty_layers = find_novelty_layers(model.backbone)
    config = replace(config, novelty_layers=model.novelty_layers)
    model.to(context.device, memory_format=model.memory_format)  # type: ignore[call-overload]
    return config, model


def build_stage_context(
    context: TaskContext, model: ClassifierModel, recipe: Recipe, objective: Objective
) -> StageContext:
    dataset, progress = context.dataset, partial(context.progress, "Probing augmentations")
    magnitudes = find_safe_magnitudes(None if recipe.freeze else model, dataset, progress)
    flip = "none" if recipe.flip == "auto" else recipe.flip
    policy = AugmentationPolicy(magnitudes, recipe.augmentation_probability, flip, recipe.rotation)
    for name, class_names in policy.get_restricted_augmentations(dataset.class_names).items():
        class_list = format_truncated_list(class_names)
        logger.info("%s augmentation is restricted: it confuses %s", name, class_list)

    train_indices, probe_indices = dataset.train_indices, dataset.train_indices.tolist()
    if not recipe.freeze:  # Two images per class keep rare classes in the subsample.
        per_class_indices = subsample_per_class(train_indices, dataset.class_indices, 2)
        probe_indices = subsample_evenly(probe_indices, _MAX_PROBE_IMAGE_COUNT)
        probe_indices = sorted({*probe_indices, *per_class_indices})
    train_count, val_count = recipe.train_variant_count, recipe.val_variant_count
    variants = create_unaugmented_variants(probe_indices)
    variants += sample_augmented_variants(dataset, train_indices, train_count, magnitudes)
    validation = ValidationSet.from_dataset(dataset, objective, magnitudes, val_count)
    return StageContext(
        model,
        dataset,
        recipe,
        policy,
        variants,
        validation,
        context.progress,
        context.epoch_callback,
    )
