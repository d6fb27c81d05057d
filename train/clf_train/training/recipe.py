"""The training hyperparameters: defaults derived from the dataset, overridden by the options."""

import math
from bisect import bisect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clf_train.data.image_statistics import ImageStatistics
from clf_train.models.custom_model import is_custom_class
from clf_train.models.factory import get_default_image_size, has_fixed_size, resolve_architecture
from clf_train.models.small_networks import SMALL_NETWORKS
from clf_train.options import DEFAULT_ARCH, LARGE_ARCH, Flip, Optimizer, Options, Preset

BASE_LR = 2e-3
"""The learning rate for randomly initialized layers."""

_MAX_DEFAULT_SIZE = 224
# A quarter of the tokens of the accurate preset.
_BALANCED_SIZE = 112
_DEFAULT_MOMENTUM = 0.9
# With this many small grayscale images, pretraining on photographs gives no gain.
_MIN_IMAGES_FROM_SCRATCH = 10_000
# From this image count, neither distillation nor staying near the pretrained weights gives a gain.
_LARGE_DATASET_SIZE = 20_000
_MEDIUM_DATASET_SIZE = 4000
_BATCH_SIZE_DOUBLING_COUNTS = (300, _MEDIUM_DATASET_SIZE, _LARGE_DATASET_SIZE)
# Images up to this size have little redundant detail, so fewer of them are augmented.
_MAX_SMALL_IMAGE_SIZE = 64
# Backbone learning-rate multiplier of regularized fine-tuning. Below the image count it is reduced
# further, to limit overfitting and forgetting.
_REGULARIZED_LR_SCALE, _FULL_LR_IMAGE_COUNT = 0.4, 900
_WARM_START_EPOCH_FRACTION, _WARM_START_LR_SCALE = 1 / 7, 0.5
# The head is randomly initialized, so it needs a higher learning rate than a pretrained backbone.
_HEAD_LR_SCALE = 5


@dataclass(frozen=True)
class Recipe:
    arch: str
    weights: Path | None
    pretrained: bool
    freeze: bool
    teacher: str | None
    size: int
    epochs: int
    batch_size: int
    optimizer: Optimizer
    lr: float
    head_lr: float
    momentum: float
    is_regularized: bool
    """Whether fine-tuning stays near the pretrained weights, for robustness to domain shift.

    It lowers `lr`, freezes the batch norm statistics, and enables weight interpolation.
    """
    flip: Flip
    rotation: float
    augmentation_probability: float
    train_variant_count: int
    """The number of augmented images for the linear probe and the novelty scorer."""
    val_variant_count: int
    """The number of augmented validation images per augmentation."""
    seed: int

    def format_summary(self) -> str:
        model_name = f"{self.arch}, frozen," if self.freeze else self.arch
        return (
            f"{model_name} at {self.size} px, {self.epochs} epochs, batch size {self.batch_size}, "
            f"{self.optimizer} with learning rate {self.lr:g}"
        )

    def to_record(self) -> dict[str, Any]:
        """The keys are stored in the metrics file and the resume file."""
        return {
            "arch": self.arch,
            "weights": self.weights,
            "pretrained": self.pretrained,
            "freeze": self.freeze,
            "teacher": self.teacher,
            "size": self.size,
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "optimizer": self.optimizer,
            "lr": self.lr,
            "head_lr": self.head_lr,
            "momentum": self.momentum,
            "gentle": self.is_regularized,
            "flip": self.flip,
            "rotation": self.rotation,
            "share_changed": self.augmentation_probability,
            "changed_for_head": self.train_variant_count,
            "changed_for_validation": self.val_variant_count,
            "seed": self.seed,
        }


def resolve_recipe(
    options: Options,
    statistics: ImageStatistics,
    unlabeled_count: int = 0,
    is_warm_start: bool = False,
) -> Recipe:
    labeled_count, image_count = statistics.image_count, statistics.image_count + unlabeled_count
    freeze = options.is_frozen
    arch_name = options.arch or _select_architecture(options, statistics)
    arch, weights = resolve_architecture(arch_name, options.weights_path)
    pretrained = bool(weights) or not _is_untrained(arch)
    is_transformer, is_fine_tuned = has_fixed_size(arch), pretrained and not freeze
    is_regularized = is_fine_tuned and labeled_count < _LARGE_DATASET_SIZE and not is_transformer
    # `--weights` guarantees that nothing is downloaded, which rules out the default teacher.
    has_default_teacher = options.teacher is None and is_regularized and not weights
    has_teacher = options.is_teacher_requested or has_default_teacher

    prefers_muon = arch in (DEFAULT_ARCH, "convnet") and not freeze
    optimizer = options.optimizer or ("muon" if prefers_muon else "adamw")
    lr, lr_scale = BASE_LR, 1.0
    if is_fine_tuned:
        lr = 5e-5 if is_transformer else 4e-4
    if optimizer == "sgd":
        lr *= 10
    if is_regularized:
        lr_scale = _REGULARIZED_LR_SCALE * min(1, image_count / _FULL_LR_IMAGE_COUNT) ** 0.75
        if image_count >= _MEDIUM_DATASET_SIZE:  # The default batch size doubles too.
            lr_scale *= 2
    epochs = _compute_epochs(image_count, pretrained)
    if is_warm_start and not freeze:
        epochs = max(2, round(_WARM_START_EPOCH_FRACTION * epochs))
        lr_scale *= _WARM_START_LR_SCALE
    if freeze:
        epochs = compute_probe_epochs(labeled_count)

    train_variant_count, val_variant_count = min(1000, 2 * image_count), 100
    if is_transformer:  # A forward pass costs about 20 times that of the default architecture.
        train_variant_count, val_variant_count = min(400, max(100, image_count // 16)), 20
    return Recipe(
        arch=arch,
        weights=weights,
        pretrained=pretrained,
        freeze=freeze,
        teacher=(options.teacher_arch or LARGE_ARCH) if has_teacher else None,
        size=options.size or _select_image_size(arch, options.preset, statistics.median_size),
        epochs=options.epochs or epochs,
        batch_size=options.batch_size or 16 * 2 ** bisect(_BATCH_SIZE_DOUBLING_COUNTS, image_count),
        optimizer=optimizer,
        lr=options.lr or float(f"{lr_scale * lr:.2g}"),
        head_lr=(options.lr or lr) * (_HEAD_LR_SCALE if is_fine_tuned else 1),
        momentum=_DEFAULT_MOMENTUM if options.momentum is None else options.momentum,
        is_regularized=is_regularized,
        flip=options.flip,
        rotation=options.rotation,
        augmentation_probability=0.25 if statistics.median_size <= _MAX_SMALL_IMAGE_SIZE else 0.5,
        train_variant_count=train_variant_count,
        val_variant_count=val_variant_count,
        seed=options.seed,
    )


def compute_probe_epochs(image_count: int) -> int:
    return min(100, max(5, round(1600 / math.sqrt(image_count))))


def get_native_image_size(arch: str) -> int:
    return min(_MAX_DEFAULT_SIZE, get_default_image_size(arch) or _MAX_DEFAULT_SIZE)


def _is_untrained(arch: str) -> bool:
    return arch in SMALL_NETWORKS or is_custom_class(arch)


def _select_architecture(options: Options, statistics: ImageStatistics) -> str:
    if options.preset != "fast":
        return LARGE_ARCH
    if options.freeze or options.weights or not statistics.is_small_grayscale:
        return DEFAULT_ARCH
    return "convnet" if statistics.image_count >= _MIN_IMAGES_FROM_SCRATCH else DEFAULT_ARCH


def _select_image_size(arch: str, preset: Preset, median_size: int) -> int:
    if preset == "balanced":
        return _BALANCED_SIZE
    if _is_untrained(arch):
        return max(16, min(median_size, 64))
    if has_fixed_size(arch):
        return get_native_image_size(arch)
    # A pretrained CNN has a stride of 32, so small images are upscaled.
    return min(_MAX_DEFAULT_SIZE, max(160, 32 * math.ceil(median_size / 16)))


def _compute_epochs(image_count: int, pretrained: bool) -> int:
    if pretrained:
        return min(40, max(10, round(300 / image_count ** (1 / 3))))
    return min(60, max(3, round(800 / math.sqrt(image_count))))
