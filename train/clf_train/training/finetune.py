"""Training the whole model on augmented images."""

import logging
import math
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from clf_runtime.parallel import count_usable_cpus, map_chunks
from clf_train.augmentation.variants import read_variants
from clf_train.data.sampling import Indices
from clf_train.models.introspection import find_early_layers
from clf_train.training.context import StageContext
from clf_train.training.distillation_loss import DistillationLoss
from clf_train.training.distributed import get_rank
from clf_train.training.features import extract_features_with_reader
from clf_train.training.progressive_resizing import (
    get_scheduled_image_size,
    get_scheduled_warp_scale,
    select_initial_size,
)
from clf_train.training.resume import ResumeFile
from clf_train.training.time_estimate import estimate_epoch_costs, format_duration
from clf_train.training.trainer import (
    Batch,
    BatchSampler,
    TrainableModule,
    Trainer,
    TrainingSamples,
)
from clf_train.training.validation import FINE_TUNED, Epoch, EpochHistory, ValidationMetrics

logger = logging.getLogger("edgeclf")

TRAINING_STAGE = "Training"
"""The stage name that the progress callback receives."""

# Synthetic outliers per training image in a batch.
_OUTLIER_RATIO = 1 / 8
# Validation variants per training image at which both take about equally long. A dataset with more
# has augmented validation only every few epochs.
_MAX_VALIDATION_VARIANT_RATIO = 3


def fine_tune_model(
    context: StageContext, samples: TrainingSamples, resume_file: ResumeFile
) -> EpochHistory:
    model, dataset, recipe = context.model, context.dataset, context.recipe
    sampler = BatchSampler(samples.class_indices, dataset.stratum_count, recipe)
    initial_size, image_cache = select_initial_size(model, recipe), dataset.image_cache
    teacher_outputs, outliers = samples.teacher_outputs, samples.outliers

    def load_batch(epoch_index: int, step: int, rows: Indices) -> Batch:
        progress_fraction = (epoch_index + step / sampler.step_count) / recipe.epochs
        rng = np.random.default_rng([recipe.seed, epoch_index, step, get_rank()])
        images = [image_cache.read_cached(index) for index in samples.sample_indices[rows]]
        targets, teacher_rows = samples.targets[rows], rows
        if outliers is not None:
            outlier_rows = rng.integers(len(outliers), size=math.ceil(_OUTLIER_RATIO * len(rows)))
            images += list(outliers[outlier_rows])
            teacher_rows = np.r_[rows, len(samples.targets) + outlier_rows]
        pixels, coordinates = context.policy.augment_batch(
            images,
            np.resize(samples.class_indices[rows], len(images)),
            image_cache.input_spec,
            get_scheduled_image_size(progress_fraction, initial_size, recipe.size),
            rng,
            get_scheduled_warp_scale(progress_fraction),
        )
        inputs = torch.from_numpy(pixels)
        if model.device.type == "cuda":  # The copy then overlaps with the previous batch's work.
            inputs = inputs.pin_memory()
        outputs = teacher_outputs and teacher_outputs.select_rows(teacher_rows)
        return Batch(inputs, targets, outputs, torch.from_numpy(coordinates))

    def load_batches(epoch_index: int) -> Iterator[Batch]:
        load, steps = partial(load_batch, epoch_index), enumerate(sampler.sample_epoch(epoch_index))
        if model.device.type == "cpu":  # Loader threads would contend with torch's threads.
            return (load(*step) for step in steps)
        worker_count = min(8, count_usable_cpus())
        return map_chunks(lambda chunk: [load(*step) for step in chunk], steps, worker_count, 1)

    torch.manual_seed(recipe.seed)
    module = TrainableModule(
        model,
        context.validation.objective,
        sampler.prior,
        frozen_layers=find_early_layers(model.backbone) if recipe.pretrained else [],
        freeze_batch_norm=recipe.is_regularized,
        distillation_loss=teacher_outputs and DistillationLoss(model, recipe.size, teacher_outputs),
    )
    trainer, history = Trainer(module, recipe, sampler.step_count), EpochHistory()
    resume_file.restore_state([history, *trainer.stateful_objects])
    if start_epoch := len(history.epochs):
        logger.info("resuming after epoch %d", start_epoch)
    for epoch in history.epochs:
        context.epoch_callback(epoch.to_record())

    epoch_costs, start_time = estimate_epoch_costs(recipe, initial_size), time.monotonic()
    progress = partial(context.progress, TRAINING_STAGE)
    variant_ratio = len(context.validation.variants) / len(samples.sample_indices)
    stride = math.ceil(variant_ratio / _MAX_VALIDATION_VARIANT_RATIO)
    for epoch_index in range(start_epoch, recipe.epochs):
        loss, accuracy = trainer.train_epoch(epoch_index, load_batches(epoch_index), progress)
        completed_count = epoch_index + 1
        size = get_scheduled_image_size(completed_count / recipe.epochs, initial_size, recipe.size)
        is_selectable = size == recipe.size and not (recipe.epochs - completed_count) % stride
        metrics = _evaluate_model(context, size, is_selectable)
        epoch = Epoch(FINE_TUNED, size, loss, accuracy, metrics)
        history.record_epoch(epoch, model, is_selectable)
        resume_file.save_state([history, *trainer.stateful_objects])
        context.epoch_callback(epoch.to_record())

        elapsed_seconds = time.monotonic() - start_time
        seconds_per_cost = elapsed_seconds / sum(epoch_costs[start_epoch:completed_count])
        remaining_time = format_duration(seconds_per_cost * sum(epoch_costs[completed_count:]))
        logger.info(
            f"epoch {completed_count} of {recipe.epochs} at {size} px: loss {loss:.3f}, "
            f"{epoch.metrics.format_summary()}, about {remaining_time} remaining"
        )
    return history


def _evaluate_model(
    context: StageContext, image_size: int, is_selectable: bool
) -> ValidationMetrics:
    validation = context.validation
    if not is_selectable:
        validation = validation.drop_augmented_variants()
    read_batch = partial(read_variants, context.dataset.image_cache, image_size=image_size)
    features = extract_features_with_reader(context.model, read_batch, validation.variants)
    return validation.evaluate_head(context.model, features)
