"""The loss, metric and calibration of the single-label and multi-label tasks."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from clf_runtime.metrics import compute_average_precision
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices

_MIN_CONFUSION_RATE, _MIN_CONFUSION_COUNT = 0.3, 3
_TEMPERATURES = torch.logspace(-1, 1, 121)

# Brings the multi-label loss, a sum over labels, to about the magnitude of the single-label loss.
_MULTI_LABEL_LOSS_DIVISOR = 2
# L2 penalty, in samples, on each label's deviation from the shared temperature.
_PLATT_PENALTY = 2.0
_THRESHOLDS = torch.linspace(0.1, 0.9, 33)
# A threshold leaves 0.5 only if that gains more F1 than a single sample could by chance.
_THRESHOLD_PENALTY = 2.0


def encode_targets(dataset: Dataset, sample_indices: Indices | list[int]) -> Tensor:
    return torch.from_numpy(dataset.build_multi_hot_targets(sample_indices)).float()


class Objective(ABC):
    """`logits` and `targets` have the shape [samples, classes]."""

    @abstractmethod
    def compute_training_loss(
        self, logits: Tensor, targets: Tensor, prior: Tensor, smoothing: float
    ) -> Tensor:
        """`prior` is the frequency of each class in the training batches."""

    @abstractmethod
    def compute_sample_losses(self, logits: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def is_correct(self, logits: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_metric(self, logits: Tensor, targets: Tensor) -> float:
        """Return the metric in [0, 1] by which epochs and checkpoints are selected."""

    @abstractmethod
    def has_label_confusion(
        self, augmented_logits: Tensor, original_logits: Tensor, targets: Tensor
    ) -> bool:
        """Whether the augmentation removes the evidence for some label."""

    @abstractmethod
    def calibrate_layer(
        self, layer: nn.Linear, logits: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[float, ...]:
        """Rescale `layer` in place and return any thresholds. `weights` sum to the image count."""

    def _fit_temperature(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        losses = [
            weights @ self.compute_sample_losses(logits / temperature, targets)
            for temperature in _TEMPERATURES
        ]
        return _TEMPERATURES[torch.stack(losses).argmin()]


class SingleLabelObjective(Objective):
    def compute_training_loss(
        self, logits: Tensor, targets: Tensor, prior: Tensor, smoothing: float
    ) -> Tensor:
        """Logit adjustment: adding the log prior here trains a class-balanced predictor."""
        return functional.cross_entropy(logits + prior.log(), targets.lerp(prior, smoothing))

    def compute_sample_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(logits, targets, reduction="none")

    def is_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.argmax(dim=1) == targets.argmax(dim=1)

    def compute_metric(self, logits: Tensor, targets: Tensor) -> float:
        return float(self.is_correct(logits, targets).double().mean())

    def has_label_confusion(
        self, augmented_logits: Tensor, original_logits: Tensor, targets: Tensor
    ) -> bool:
        class_indices, class_count = targets.argmax(dim=1), targets.shape[1]

        def count_pair_errors(logits: Tensor) -> Tensor:
            cells = class_indices * class_count + logits.argmax(dim=1)
            counts = cells.bincount(minlength=class_count**2).view(class_count, class_count)
            return (counts + counts.T).fill_diagonal_(0)

        class_sizes, counts = targets.sum(dim=0), count_pair_errors(augmented_logits)
        is_frequent = counts >= _MIN_CONFUSION_RATE * (class_sizes[:, None] + class_sizes)
        min_counts = _MIN_CONFUSION_COUNT + 2 * count_pair_errors(original_logits)
        return bool((is_frequent & (counts >= min_counts)).any())

    @torch.no_grad()
    def calibrate_layer(
        self, layer: nn.Linear, logits: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[float, ...]:
        """Apply temperature scaling."""
        # Without smoothing, a small set with no errors would drive the temperature to zero.
        smoothed_targets = targets.lerp(torch.tensor(1 / targets.shape[1]), 1 / (weights.sum() + 2))
        temperature = self._fit_temperature(logits, smoothed_targets, weights)
        for parameter in layer.parameters():
            parameter.div_(float(temperature))
        return ()


class MultiLabelObjective(Objective):
    def compute_training_loss(
        self, logits: Tensor, targets: Tensor, prior: Tensor, smoothing: float
    ) -> Tensor:
        smoothed_targets = targets.lerp(targets.mean(), smoothing / 2)
        return self.compute_sample_losses(logits, smoothed_targets).mean()

    def compute_sample_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.sum(dim=1) / _MULTI_LABEL_LOSS_DIVISOR

    def is_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Whether the top label is a target or, if no logit is positive, there is no target."""
        top_logits, top_indices = logits.max(dim=1, keepdim=True)
        is_target = targets.gather(1, top_indices) > 0.5
        has_no_target = targets.amax(dim=1, keepdim=True) < 0.5
        return torch.where(top_logits > 0, is_target, has_no_target)[:, 0]

    def compute_metric(self, logits: Tensor, targets: Tensor) -> float:
        """Return the mean average precision of the labels that occur."""
        precisions = _compute_average_precisions(logits, targets)[targets.any(dim=0)]
        return float(precisions.mean()) if len(precisions) else 0.0

    def has_label_confusion(
        self, augmented_logits: Tensor, original_logits: Tensor, targets: Tensor
    ) -> bool:
        original_precisions = _compute_average_precisions(original_logits, targets)
        drops = original_precisions - _compute_average_precisions(augmented_logits, targets)
        is_frequent = targets.sum(dim=0) >= _MIN_CONFUSION_COUNT
        return bool((drops[is_frequent] >= _MIN_CONFUSION_RATE).any())

    def calibrate_layer(
        self, layer: nn.Linear, logits: Tensor, targets: Tensor, weights: Tensor
    ) -> tuple[float, ...]:
        """Apply Platt scaling to each label, and return the thresholds that maximize F1."""
        smoothed_targets = targets.lerp(torch.tensor(0.5), 1 / (weights.sum() + 2))
        shared_scale = 1 / self._fit_temperature(logits, smoothed_targets, weights)
        deviations = torch.zeros(2, targets.shape[1], requires_grad=True)  # Log scale and shift.
        optimizer = torch.optim.LBFGS([deviations], max_iter=50, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            scaled_logits = logits * shared_scale * deviations[0].exp() + deviations[1]
            data_loss = weights @ self.compute_sample_losses(scaled_logits, smoothed_targets)
            loss = data_loss + _PLATT_PENALTY * deviations.square().sum()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        with torch.no_grad():
            scale, shift = shared_scale * deviations[0].exp(), deviations[1]
            layer.weight.mul_(scale[:, None].to(layer.weight))
            layer.bias.mul_(scale.to(layer.bias)).add_(shift.to(layer.bias))
            return _select_thresholds((logits * scale + shift).sigmoid(), targets, weights)


def _compute_average_precisions(logits: Tensor, targets: Tensor) -> Tensor:
    columns = zip(logits.T.numpy(), targets.T.numpy() > 0.5, strict=True)
    return torch.tensor([compute_average_precision(*column) for column in columns])


def _select_thresholds(
    probabilities: Tensor, targets: Tensor, weights: Tensor
) -> tuple[float, ...]:
    positive_counts, scores = weights @ targets, []
    for threshold in _THRESHOLDS:
        predicted_labels = (probabilities >= threshold).float()
        true_positive_counts = weights @ (predicted_labels * targets)
        f1 = 2 * true_positive_counts / (weights @ predicted_labels + positive_counts + 1e-9)
        scores.append(f1 - _THRESHOLD_PENALTY * (threshold - 0.5).abs() / (positive_counts + 1))
    best_thresholds = _THRESHOLDS[torch.stack(scores).argmax(dim=0)]
    return tuple(round(threshold, 3) for threshold in best_thresholds.tolist())
