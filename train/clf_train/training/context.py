"""The inputs that the tasks and the classifier's training stages share."""

from dataclasses import dataclass

import torch

from clf_runtime.dataset.issues import DatasetIssue
from clf_train.augmentation.policy import AugmentationPolicy
from clf_train.augmentation.variants import Variant
from clf_train.checkpoint import Checkpoint
from clf_train.data.dataset import Dataset
from clf_train.data.image_statistics import ImageStatistics
from clf_train.models.classifier import ClassifierModel
from clf_train.options import EpochCallback, Options, Progress
from clf_train.training.recipe import Recipe
from clf_train.training.validation import ValidationSet


@dataclass(frozen=True)
class TaskContext:
    options: Options
    dataset: Dataset
    labels: tuple[str, ...]
    """The display name of each class."""
    issues: list[DatasetIssue]
    image_statistics: ImageStatistics
    device: torch.device
    progress: Progress
    epoch_callback: EpochCallback
    base_checkpoint: Checkpoint | None
    """The checkpoint that a warm start continues from."""


@dataclass(frozen=True)
class StageContext:
    model: ClassifierModel
    dataset: Dataset
    recipe: Recipe
    policy: AugmentationPolicy
    train_variants: list[Variant]
    """The inputs of the linear probe and the novelty scorer. The unaugmented ones come first."""
    validation: ValidationSet
    progress: Progress
    epoch_callback: EpochCallback
