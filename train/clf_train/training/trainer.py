"""The training loop, for a head on features and for a whole model on images."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from clf_runtime.errors import CheckError
from clf_runtime.images.decode import Pixels
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices
from clf_train.models.classifier import ClassifierModel
from clf_train.training import distributed
from clf_train.training.devices import create_autocast, get_mixed_precision_dtype
from clf_train.training.distillation_loss import DistillationLoss, TeacherOutputs
from clf_train.training.features import ProgressCallback
from clf_train.training.objectives import Objective, encode_targets
from clf_train.training.optimizers import build_optimizers
from clf_train.training.recipe import Recipe

_WARMUP_FRACTION = 0.1
# For images only. It forces equal logits on all samples, which a head on fixed features overfits.
_LABEL_SMOOTHING = 0.1


class TrainingSamples(NamedTuple):
    sample_indices: Indices
    class_indices: Indices
    targets: Tensor
    teacher_outputs: TeacherOutputs | None = None
    """One row per sample, then one per outlier."""
    outliers: Pixels | None = None
    """Synthetic images with no label. Distilling on them preserves general-purpose features."""

    @classmethod
    def from_indices(cls, dataset: Dataset, indices: Indices) -> "TrainingSamples":
        return cls(indices, dataset.class_indices[indices], encode_targets(dataset, indices))


class Batch(NamedTuple):
    inputs: Tensor
    """`uint8` images, or features if the backbone is frozen."""
    targets: Tensor
    """Of the first rows of `inputs`. Any other rows are outliers."""
    teacher_outputs: TeacherOutputs | None = None
    coordinates: Tensor | None = None
    """`WarpedBatch.coordinates`, which align the teacher's feature maps with `inputs`."""


class BatchSampler:
    """Shuffles, and oversamples each rare class to a frequency proportional to sqrt(class size)."""

    def __init__(self, class_indices: Indices, class_count: int, recipe: Recipe) -> None:
        counts = np.bincount(class_indices, minlength=class_count).clip(1)
        repeats = np.sqrt(counts.mean() / counts).clip(1).round().astype(np.intp)
        self.prior: Tensor = torch.tensor(counts * repeats / (counts * repeats).sum()).float()
        self._rows = np.repeat(np.arange(len(class_indices)), repeats[class_indices])
        self._seed, world_size = recipe.seed, distributed.get_world_size()
        # `batch_size` is global, so that the recipe does not depend on the world size.
        self._local_batch_size = max(2, min(recipe.batch_size, len(self._rows)) // world_size)
        self.step_count = max(1, round(len(self._rows) / (self._local_batch_size * world_size)))

    def sample_epoch(self, epoch: int) -> Indices:
        """Return this process's indices into `class_indices`, with the shape [steps, batch]."""
        rows = np.random.default_rng([self._seed, epoch]).permutation(self._rows)
        shape = (self.step_count, distributed.get_world_size(), self._local_batch_size)
        return np.resize(rows, shape)[:, distributed.get_rank()]


class TrainableModule(nn.Module):
    """The model with its losses.

    `freeze_batch_norm` keeps the pretrained running statistics, which transfer to other cameras
    better than those of a small dataset.
    """

    prior: Tensor

    def __init__(
        self,
        model: ClassifierModel,
        objective: Objective,
        prior: Tensor,
        frozen_layers: list[nn.Module],
        freeze_batch_norm: bool = False,
        distillation_loss: DistillationLoss | None = None,
    ) -> None:
        super().__init__()
        # Do not rename these modules: they are keys in the resume file.
        self.network, self._objective = model.requires_grad_(True), objective
        self._eval_mode_layers = [layer.requires_grad_(False) for layer in frozen_layers]
        if freeze_batch_norm:
            self._eval_mode_layers += filter(_has_running_statistics, model.modules())
        self.register_buffer("prior", prior)
        self.distillation_loss = distillation_loss
        self.to(model.device)

    def list_head_parameters(self) -> list[nn.Parameter]:
        projection_parameters = (
            self.distillation_loss.parameters() if self.distillation_loss else []
        )
        return [*self.network.head.parameters(), *projection_parameters]

    def train(self, mode: bool = True) -> "TrainableModule":
        super().train(mode)
        for layer in self._eval_mode_layers:
            layer.eval()
        return self

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss and the accuracy."""
        model, device = self.network, self.network.device
        inputs = batch.inputs.to(device, non_blocking=True)
        targets = batch.targets.to(device, non_blocking=True)
        if self.distillation_loss and batch.teacher_outputs:
            features, loss = self.distillation_loss(
                model, model.normalize_pixels(inputs), batch.teacher_outputs, batch.coordinates
            )
        else:
            if inputs.ndim == 4:
                inputs = model.backbone(model.normalize_pixels(inputs))
            features, loss = model.head[:-1](model.select_head_input(inputs)), 0
        logits = model.output_layer(features[: len(targets)]).float()
        smoothing = _LABEL_SMOOTHING if batch.inputs.ndim == 4 else 0.0
        loss = loss + self._objective.compute_training_loss(logits, targets, self.prior, smoothing)
        return loss, self._objective.is_correct(logits, targets).float().mean()


def _has_running_statistics(layer: nn.Module) -> bool:
    running_mean = layer.running_mean if isinstance(layer, nn.BatchNorm2d) else None
    return running_mean is not None and bool(running_mean.any())


class Trainer:
    def __init__(self, module: TrainableModule, recipe: Recipe, steps_per_epoch: int) -> None:
        self._module: nn.Module = module
        if distributed.get_world_size() > 1:
            self._module = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
        self._seed, self._device = recipe.seed, module.network.device
        self._steps_per_epoch, self._step_count = steps_per_epoch, recipe.epochs * steps_per_epoch
        self._optimizers = build_optimizers(
            module.network.backbone, module.list_head_parameters(), recipe, self._step_count
        )
        self._peak_lrs = [
            [group["lr"] for group in optimizer.param_groups] for optimizer in self._optimizers
        ]
        self._dtype = get_mixed_precision_dtype(self._device)
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self._dtype == torch.float16)
        self.stateful_objects: list[Any] = [module, self._scaler, *self._optimizers]

    def train_epoch(
        self, epoch: int, batches: Iterable[Batch], progress: ProgressCallback | None = None
    ) -> tuple[float, float]:
        """Return the mean loss and accuracy."""
        torch.manual_seed((self._seed << 24) + (epoch << 8) + distributed.get_rank())
        self._module.train()
        batch_norm_mode = (
            distributed.SyncBatchNormMode() if distributed.get_world_size() > 1 else nullcontext()
        )
        sums = torch.zeros(2, device=self._device)
        for step, batch in enumerate(batches, epoch * self._steps_per_epoch):
            with create_autocast(self._device, self._dtype), batch_norm_mode:
                loss, accuracy = self._module(batch)
            self._scaler.scale(loss).backward()
            for optimizer, peak_lrs in zip(self._optimizers, self._peak_lrs, strict=True):
                for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
                    group["lr"] = peak_lr * _get_lr_factor((step + 0.5) / self._step_count)
                self._scaler.step(optimizer)
                optimizer.zero_grad()
            self._scaler.update()
            sums += torch.stack([loss.detach(), accuracy])
            if progress:
                progress(step + 1, self._step_count)

        means = torch.stack(distributed.gather_objects(sums.cpu())).mean(0) / self._steps_per_epoch
        loss, accuracy = means.tolist()
        if not math.isfinite(loss):
            raise CheckError(f"training diverged: the loss is {loss}; try a lower --lr")
        return loss, accuracy


def _get_lr_factor(progress_fraction: float) -> float:
    """Linear warmup, then linear decay to zero."""
    warmup_factor = progress_fraction / _WARMUP_FRACTION
    return min(warmup_factor, (1 - progress_fraction) / (1 - _WARMUP_FRACTION))
