"""The validation set with its augmented variants, and the metrics of each epoch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clf_train.augmentation.transforms import AUGMENTATIONS, INFRARED, Magnitudes
from clf_train.augmentation.variants import (
    COMBINED,
    UNAUGMENTED,
    Variant,
    create_unaugmented_variants,
    sample_augmented_variants,
)
from clf_train.data.dataset import Dataset
from clf_train.models.classifier import ClassifierModel
from clf_train.models.state_dict import StateDict, copy_state_dict
from clf_train.training.features import compute_logits
from clf_train.training.objectives import Objective, encode_targets

# Stage names. The values are stored in the metrics file and the resume file.
LINEAR_PROBE, FINE_TUNED, INTERPOLATED = "head alone", "training", "blended"


@dataclass(frozen=True)
class ValidationMetrics:
    """For multi-label data, the accuracies are mean average precisions."""

    val_loss: float
    val_accuracy: float
    augmented_loss: float | None = None
    augmented_accuracy: float | None = None

    @property
    def selection_key(self) -> tuple[float, float]:
        """Accuracy, then negative loss. Unaugmented and augmented images have equal weight."""
        if self.augmented_accuracy is None or self.augmented_loss is None:
            return self.val_accuracy, -self.val_loss
        mean_accuracy = (self.val_accuracy + self.augmented_accuracy) / 2
        return mean_accuracy, -self.val_loss - self.augmented_loss

    def format_summary(self) -> str:
        summary = f"validation accuracy {self.val_accuracy:.1%}"
        if self.augmented_accuracy is None:
            return summary
        return f"{summary} (augmented {self.augmented_accuracy:.1%})"


@dataclass(frozen=True)
class ValidationSet:
    objective: Objective
    variants: list[Variant]
    augmentation_names: NDArray[np.str_]
    """One per variant. The unaugmented variants come first."""
    targets: Tensor

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, objective: Objective, magnitudes: list[Magnitudes], count: int
    ) -> "ValidationSet":
        """Sample `count` variants per augmentation, or twice as many if combined or infrared."""
        indices = dataset.val_indices
        groups = {UNAUGMENTED: create_unaugmented_variants(indices)}
        for name in (*AUGMENTATIONS, COMBINED):
            group_size = 2 * count if name in (COMBINED, INFRARED) else count
            groups[name] = sample_augmented_variants(dataset, indices, group_size, magnitudes, name)
        variants = [variant for group in groups.values() for variant in group]
        names = np.array([name for name, group in groups.items() for _ in group])
        targets = encode_targets(dataset, [variant.sample_index for variant in variants])
        return cls(objective, variants, names, targets)

    @property
    def image_count(self) -> int:
        return int((self.augmentation_names == UNAUGMENTED).sum())

    def drop_augmented_variants(self) -> "ValidationSet":
        rows = slice(self.image_count)
        return ValidationSet(
            self.objective, self.variants[rows], self.augmentation_names[rows], self.targets[rows]
        )

    def evaluate_head(self, model: ClassifierModel, features: Tensor) -> ValidationMetrics:
        logits = compute_logits(model, features)

        def evaluate_rows(rows: slice) -> tuple[float, float]:
            losses = self.objective.compute_sample_losses(logits[rows], self.targets[rows])
            metric = self.objective.compute_metric(logits[rows], self.targets[rows])
            return float(losses.double().mean()), metric

        loss, accuracy = evaluate_rows(slice(self.image_count))
        if len(logits) == self.image_count:
            return ValidationMetrics(loss, accuracy)
        return ValidationMetrics(loss, accuracy, *evaluate_rows(slice(self.image_count, None)))

    def has_label_confusion(self, logits: Tensor, augmentation_name: str) -> bool:
        """Whether the augmentation removes the evidence for some label. Each image counts once."""
        sample_indices = np.array([variant.sample_index for variant in self.variants])
        rows = np.flatnonzero(self.augmentation_names == augmentation_name)
        unique_indices, first_rows = np.unique(sample_indices[rows], return_index=True)
        original_rows = np.searchsorted(sample_indices[: self.image_count], unique_indices).tolist()
        return self.objective.has_label_confusion(
            logits[rows[first_rows].tolist()], logits[original_rows], self.targets[original_rows]
        )

    def calibrate_head(self, model: ClassifierModel, features: Tensor) -> tuple[float, ...]:
        """Return any thresholds. Unaugmented and augmented images have equal total weight."""
        logits, image_count = compute_logits(model, features), self.image_count
        augmented_weight = 1 / max(1, len(logits) - image_count)
        raw_weights = np.where(
            self.augmentation_names == UNAUGMENTED, 1 / image_count, augmented_weight
        )
        weights = torch.tensor(raw_weights * (image_count / raw_weights.sum())).float()
        return self.objective.calibrate_layer(model.output_layer, logits, self.targets, weights)


@dataclass(frozen=True)
class Epoch:
    stage: str
    image_size: int
    """The size at the end of the epoch, which validation also used."""
    train_loss: float
    train_accuracy: float
    metrics: ValidationMetrics

    def to_record(self) -> dict[str, Any]:
        """The keys are stored in the metrics file and the resume file."""
        return {
            "stage": self.stage,
            "size": self.image_size,
            "train_loss": self.train_loss,
            "train_accuracy": self.train_accuracy,
            "val_loss": self.metrics.val_loss,
            "val_accuracy": self.metrics.val_accuracy,
            "changed_loss": self.metrics.augmented_loss,
            "changed_accuracy": self.metrics.augmented_accuracy,
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Epoch":
        metric_keys = ("val_loss", "val_accuracy", "changed_loss", "changed_accuracy")
        metrics = ValidationMetrics(*(record[key] for key in metric_keys))
        return cls(
            record["stage"], record["size"], record["train_loss"], record["train_accuracy"], metrics
        )


@dataclass
class EpochHistory:
    epochs: list[Epoch] = field(default_factory=list)
    best_index: int = 0
    best_weights: StateDict = field(default_factory=dict)

    @property
    def best_metrics(self) -> ValidationMetrics:
        return self.epochs[self.best_index].metrics

    def record_epoch(self, epoch: Epoch, module: nn.Module, is_selectable: bool) -> None:
        key = epoch.metrics.selection_key
        if is_selectable and (not self.best_weights or key > self.best_metrics.selection_key):
            self.best_index, self.best_weights = len(self.epochs), copy_state_dict(module)
        self.epochs.append(epoch)

    def state_dict(self) -> dict[str, Any]:
        records = [epoch.to_record() for epoch in self.epochs]
        return {"epochs": records, "best": self.best_index, "best_weights": self.best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs = list(map(Epoch.from_record, state["epochs"]))
        self.best_index, self.best_weights = state["best"], state["best_weights"]
