"""Training an anomaly detector: build the memory bank from normal images, and set the threshold."""

import logging
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from clf_runtime.dataset.manifest import DatasetManifest
from clf_runtime.errors import DataError, OptionError
from clf_runtime.spec import InputSpec, ModelSpec
from clf_train.anomaly.evaluation import evaluate_distances
from clf_train.anomaly.memory_bank import (
    compute_input_shape,
    fit_memory_bank,
    measure_patch_distances,
)
from clf_train.anomaly.report import AnomalyResults
from clf_train.anomaly.threshold import compute_anomaly_threshold
from clf_train.augmentation.variants import create_unaugmented_variants
from clf_train.checkpoint import Checkpoint, DatasetRecord
from clf_train.data.image_statistics import ImageStatistics
from clf_train.models.anomaly import PATCH_LAYERS, build_anomaly_model
from clf_train.models.classifier import ModelConfig
from clf_train.models.factory import get_normalization, resolve_architecture
from clf_train.options import LARGE_ARCH, Options, format_flag
from clf_train.training.context import TaskContext
from clf_train.training.unusable_images import select_unusable_issues

logger = logging.getLogger("edgeclf")

_MIN_IMAGE_COUNT = 10
_SUPPORTED_OPTIONS = (
    *("out", "preset", "arch", "weights", "size", "fit", "names", "freeze", "group_column"),
    *("min_accuracy", "resume", "seed", "device"),
)


def resolve_anomaly_input(
    manifest: DatasetManifest, statistics: ImageStatistics, options: Options
) -> InputSpec:
    """Also reject the options that configure a training loop, and too small a dataset."""
    if options.preset == "balanced":
        raise OptionError(
            "anomaly detection has no --preset balanced; use --size for a faster model"
        )
    defaults = asdict(Options())
    values = asdict(replace(options, teacher=options.teacher or None))  # --no-teacher is harmless.
    overridden_names = [name for name, value in values.items() if value != defaults[name]]
    if flags := [format_flag(name) for name in overridden_names if name not in _SUPPORTED_OPTIONS]:
        raise OptionError(f"anomaly detection has no training loop; remove {', '.join(flags)}")
    if statistics.image_count < _MIN_IMAGE_COUNT:
        raise DataError(
            f"{manifest.source} has {statistics.image_count} normal images; anomaly detection "
            f"requires {_MIN_IMAGE_COUNT}, and {2 * _MIN_IMAGE_COUNT} or more are recommended"
        )
    height, width = compute_input_shape(statistics.aspect_ratio, options.size)
    return InputSpec(height, width, options.fit, 1.0, statistics.sample_range)


def train_anomaly_model(context: TaskContext) -> tuple[Checkpoint, AnomalyResults]:
    options, dataset, device = context.options, context.dataset, context.device
    input_spec = dataset.image_cache.input_spec
    arch, weights_path = resolve_architecture(options.arch or LARGE_ARCH, options.weights_path)
    logger.info(
        f"anomaly detection: patch features of {arch} at {input_spec.width}x{input_spec.height}, "
        f"on {device.type}"
    )
    config = ModelConfig(
        arch, input_spec.height, 2, *get_normalization(arch), patch_layers=PATCH_LAYERS
    )
    model = build_anomaly_model(config, input_spec, download=True, weights_path=weights_path)
    model.to(device)

    progress = partial(context.progress, "Extracting patch features")
    train_distances = fit_memory_bank(model, dataset, options.seed, progress)
    progress = partial(context.progress, "Scoring")
    val_distances = measure_patch_distances(model, dataset, dataset.val_indices, progress)
    test_distances = measure_patch_distances(model, dataset, dataset.test_indices, progress)
    val_scores, is_normal = val_distances.scores, dataset.class_indices[dataset.val_indices] == 0
    threshold = compute_anomaly_threshold(
        np.r_[train_distances.scores, val_scores[is_normal]], val_scores[~is_normal]
    )
    model.limit.fill_(threshold)

    # A defect, such as an unlit part, must not exempt its quality issue from being reported.
    normal_variants = create_unaugmented_variants(dataset.val_indices[is_normal])
    spec = ModelSpec(
        context.labels,
        input_spec,
        dataset.class_names,
        novelty_threshold=threshold,
        unusable=select_unusable_issues(dataset, normal_variants),
        task=dataset.encoding.task,
    )
    checkpoint = Checkpoint(spec, config, model, DatasetRecord.from_dataset(dataset))
    splits = {
        split: evaluate_distances(distances, dataset, spec)
        for split, distances in (("val", val_distances), ("test", test_distances))
        if len(distances.sample_indices)
    }
    train_evaluation = evaluate_distances(train_distances, dataset, spec)
    return checkpoint, AnomalyResults(spec, dataset, train_evaluation, splits)
