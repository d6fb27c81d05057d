"""Knowledge distillation: targets and features from one pass of a large frozen teacher."""

import copy
import logging
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from clf_runtime.postprocessing import compute_predicted_labels
from clf_train.augmentation.outliers import generate_outliers
from clf_train.augmentation.variants import create_unaugmented_variants
from clf_train.data.dataset import Dataset
from clf_train.models.classifier import ClassifierModel, ModelConfig, build_classifier
from clf_train.models.factory import DownloadError, get_normalization, resolve_architecture
from clf_train.models.feature_maps import find_feature_map_layer, run_with_feature_map
from clf_train.options import LARGE_ARCH
from clf_train.training.context import StageContext
from clf_train.training.distillation_loss import TeacherOutputs
from clf_train.training.features import (
    compute_logits,
    extract_array_features,
    extract_cached_features,
)
from clf_train.training.linear_probe import fit_linear_probe
from clf_train.training.objectives import encode_targets
from clf_train.training.recipe import get_native_image_size
from clf_train.training.trainer import TrainingSamples

logger = logging.getLogger("edgeclf")

# 14 by 14 patches, which pool to the 7 by 7 feature map of a student at 224 px.
_DEFAULT_TEACHER_SIZE, _MAX_MAP_SIZE = 196, 7
# The feature maps of a large dataset are pooled further, to fit in this many cells.
_MAX_MAP_CELL_COUNT = 400_000
_MAX_OUTLIER_COUNT = 256


class Teacher(NamedTuple):
    model: ClassifierModel
    image_size: int


class TeacherScores(NamedTuple):
    """On the unaugmented validation images."""

    accuracy: float
    is_correct: NDArray[np.bool_]


class DistillationTargets(NamedTuple):
    samples: TrainingSamples
    teacher_scores: TeacherScores
    labeled_features: Tensor
    """The teacher's features of the training images, then of the validation images."""


class DenseFeatureExtractor(nn.Module):
    """Returns one float16 row per image: the features, then the flattened feature map."""

    def __init__(self, backbone: nn.Module, layer_name: str, map_size: int) -> None:
        super().__init__()
        self.backbone, self._layer_name, self._map_size = backbone, layer_name, map_size

    def forward(self, images: Tensor) -> Tensor:
        features, feature_map = run_with_feature_map(self.backbone, self._layer_name, images)
        pooled_map = functional.adaptive_avg_pool2d(feature_map, self._map_size)
        return torch.cat([features, pooled_map.flatten(1)], dim=1).half()


def load_teacher(name: str, dataset: Dataset, device: torch.device) -> Teacher | None:
    arch, weights_path = resolve_architecture(name)
    image_size = _DEFAULT_TEACHER_SIZE if arch == LARGE_ARCH else get_native_image_size(arch)
    config = ModelConfig(arch, image_size, len(dataset.class_names), *get_normalization(arch))
    try:
        model = build_classifier(config, dataset.encoding.task, True, weights_path)
    except DownloadError as error:
        logger.warning(
            "teacher %s could not be downloaded (%s); training without distillation",
            arch,
            error.cause,
        )
        return None
    return Teacher(model.to(device), image_size)


def compute_distillation_targets(teacher: Teacher, context: StageContext) -> DistillationTargets:
    """Labeled images keep their labels. Unlabeled images get the teacher's probabilities."""
    model, dataset = teacher.model, context.dataset
    validation = context.validation.drop_augmented_variants()
    labeled_count = len(dataset.train_indices)
    sample_indices = np.r_[dataset.train_indices, dataset.unlabeled_indices]
    progress = partial(context.progress, "Extracting teacher features")
    map_size = max(1, min(_MAX_MAP_SIZE, math.isqrt(_MAX_MAP_CELL_COUNT // len(sample_indices))))
    extractor = _build_dense_extractor(teacher, map_size)
    rows, val_rows = extract_cached_features(
        extractor, teacher.image_size, dataset, np.r_[sample_indices, dataset.val_indices], progress
    ).tensor_split([len(sample_indices)])
    width = model.output_layer.in_features
    features, val_features = (block[:, :width].float() for block in (rows, val_rows))
    variants = create_unaugmented_variants(dataset.train_indices)
    teacher_context = replace(
        context,
        model=model,
        train_variants=variants,
        validation=validation,
        epoch_callback=lambda _: None,
    )
    metrics = fit_linear_probe(teacher_context, features[:labeled_count], val_features).best_metrics
    logger.info("distillation teacher: %s", metrics.format_summary())

    thresholds = validation.calibrate_head(model, val_features)
    probabilities = model.compute_probabilities(compute_logits(model, val_features)).numpy()
    is_correct = compute_predicted_labels(probabilities, thresholds) == validation.targets.numpy()
    scores = TeacherScores(metrics.val_accuracy, is_correct.all(axis=1))
    targets = model.compute_probabilities(compute_logits(model, features))
    targets[:labeled_count] = encode_targets(dataset, dataset.train_indices)
    pseudo_labels = targets[labeled_count:].argmax(dim=1).numpy()
    class_indices = np.r_[dataset.class_indices[dataset.train_indices], pseudo_labels]
    labeled_features, outliers = torch.cat([features[:labeled_count], val_features]), None
    if context.recipe.pretrained:  # A network with random weights has no features to preserve.
        outliers = generate_outliers(
            min(_MAX_OUTLIER_COUNT, len(rows)), context.recipe.size, seed=1
        )
        outlier_rows = extract_array_features(extractor, outliers, teacher.image_size)
        rows = torch.cat([rows, outlier_rows])
    teacher_outputs = _center_outputs(rows, width, map_size, len(sample_indices))
    samples = TrainingSamples(sample_indices, class_indices, targets, teacher_outputs, outliers)
    return DistillationTargets(samples, scores, labeled_features)


def _build_dense_extractor(teacher: Teacher, map_size: int) -> ClassifierModel:
    """Return a model whose features include the feature map, if the teacher has one."""
    extractor = copy.deepcopy(teacher.model)
    images = torch.zeros(1, 3, teacher.image_size, teacher.image_size, device=extractor.device)
    if layer_name := find_feature_map_layer(extractor.backbone, images):
        extractor.backbone = DenseFeatureExtractor(extractor.backbone, layer_name, map_size)
    return extractor


def _center_outputs(rows: Tensor, width: int, map_size: int, image_count: int) -> TeacherOutputs:
    """Subtract the mean of the first `image_count` rows, which would dominate a cosine loss."""
    features = rows[:, :width]
    features -= features[:image_count].mean(dim=0)
    if rows.shape[1] == width:
        return TeacherOutputs(features, None)
    maps = rows[:, width:].unflatten(1, (-1, map_size, map_size))
    maps -= maps[:image_count].mean(dim=(0, 2, 3), keepdim=True)
    return TeacherOutputs(features, maps)


def is_teacher_worse(teacher_accuracy: float, probe_accuracy: float, image_count: int) -> bool:
    """Whether the student's linear probe exceeds the teacher by two standard errors."""
    variance = teacher_accuracy * (1 - teacher_accuracy) + probe_accuracy * (1 - probe_accuracy)
    return teacher_accuracy < probe_accuracy - 2 * math.sqrt(variance / image_count)
