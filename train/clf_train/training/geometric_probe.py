"""Positive evidence that flips and crops preserve the labels of a dataset.

Pretrained features are nearly flip-invariant, so a probe's unchanged predictions prove nothing.
A flip is approved only if the part of the features that it preserves predicts the labels, and the
part that it negates does not. A crop is approved only if cropped images still predict the labels.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import resize_image
from clf_train.augmentation.policy import MIN_CROP_AREA
from clf_train.augmentation.variants import Variant, create_unaugmented_variants, read_variants
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices, subsample_per_class
from clf_train.models.classifier import ClassifierModel
from clf_train.options import Flip
from clf_train.training.features import extract_features_with_reader
from clf_train.training.label_preservation import (
    RIDGE_PENALTY,
    Counts,
    compute_layout_descriptor,
    count_confusions,
)
from clf_train.training.leave_one_out import compute_leave_one_out_scores

_RETEST_IMAGES_PER_CLASS, _MAX_RETESTED_CLASSES = 60, 12

# A skill is a balanced accuracy, scaled so that chance is 0 and no error is 1.
_MIN_SKILL = 0.3
# Relative to the skill of the flip-invariant features, and of uncropped images.
_MAX_ORIENTATION_SKILL, _MIN_CROPPED_SKILL = 0.4, 0.7
# Fractions of a class pair's images that the probe confuses; chance is 0.5.
_MIN_HARMED_RATE, _MIN_UNRESOLVED_RATE = 0.3, 0.4
# With fewer images, a pair's confusion rate is too noisy to require that it beats chance.
_MIN_RESOLVABLE_PAIR_SIZE = 40

Transform = Callable[[Pixels, int], Pixels]
"""Takes an image and a seed."""


class ProbeResult(NamedTuple):
    skill: float
    confusions: Counts


class Evidence(NamedTuple):
    is_safe_overall: bool
    doubtful_classes: Indices
    """The classes of the pairs that the transform may confuse, the most confused ones first."""


class GeometricProbe:
    def __init__(self, model: ClassifierModel, dataset: Dataset, sample_indices: list[int]) -> None:
        self._model, self._dataset, self._sample_indices = model, dataset, sample_indices
        self._targets = torch.from_numpy(dataset.class_indices[sample_indices])
        self._class_sizes = np.bincount(self._targets, minlength=dataset.stratum_count)

    def measure_evidence(self, transform: Transform) -> Evidence:
        descriptors = self._extract_descriptors(transform)
        if transform is crop_image:
            reference, preserved = self._fit_best(*self._original), self._fit_best(*descriptors)
            is_safe = preserved.skill >= _MIN_CROPPED_SKILL * reference.skill
        else:
            pairs = list(zip(self._original, descriptors, strict=True))
            reference = self._fit_best(*(original - flipped for original, flipped in pairs))
            preserved = self._fit_best(*(original + flipped for original, flipped in pairs))
            is_safe = reference.skill <= _MAX_ORIENTATION_SKILL * preserved.skill
        pair_sizes = self._class_sizes[:, None] + self._class_sizes
        rates = preserved.confusions / pair_sizes.clip(1) * np.outer(*[self._class_sizes > 1] * 2)
        is_harmed = (rates >= _MIN_HARMED_RATE) & (
            preserved.confusions > 2 * reference.confusions + 2
        )
        is_unresolved = (rates >= _MIN_UNRESOLVED_RATE) & (pair_sizes >= _MIN_RESOLVABLE_PAIR_SIZE)
        class_rates = (rates * (is_harmed | is_unresolved)).max(axis=1)
        doubtful_classes = np.argsort(-class_rates, kind="stable")[: np.count_nonzero(class_rates)]
        return Evidence(bool(is_safe and preserved.skill >= _MIN_SKILL), doubtful_classes)

    def is_label_preserving(self, transform: Transform) -> bool:
        is_safe, classes = self.measure_evidence(transform)
        if not is_safe or not len(classes):
            return is_safe
        if len(classes) > _MAX_RETESTED_CLASSES:
            return False
        # With many pairs and few images, some pairs are doubtful by chance. Retest with more.
        indices, class_indices = self._dataset.train_indices, self._dataset.class_indices
        indices = indices[np.isin(class_indices[indices], classes)]
        sample_indices = subsample_per_class(indices, class_indices, _RETEST_IMAGES_PER_CLASS)
        if len(sample_indices) <= self._class_sizes[classes].sum():
            return False
        retest = GeometricProbe(self._model, self._dataset, sample_indices)
        return not len(retest.measure_evidence(transform).doubtful_classes)

    @cached_property
    def _original(self) -> tuple[Tensor, Tensor]:
        return self._extract_descriptors(lambda pixels, _: pixels)

    def _extract_descriptors(self, transform: Transform) -> tuple[Tensor, Tensor]:
        """Return the model's features and the coarse layout of the transformed images."""

        def read_batch(variants: Sequence[Variant]) -> Pixels:
            images = zip(read_variants(self._dataset.image_cache, variants), variants, strict=True)
            return np.stack([transform(pixels, item.sample_index) for pixels, item in images])

        variants = create_unaugmented_variants(self._sample_indices)
        layouts = [compute_layout_descriptor(read_batch([variant])[0]) for variant in variants]
        features = extract_features_with_reader(self._model, read_batch, variants)
        return features, torch.from_numpy(np.stack(layouts))

    def _fit_best(self, *descriptors: Tensor) -> ProbeResult:
        """Probe each descriptor separately, and return the best result of each kind."""
        targets, class_count = self._targets, self._dataset.stratum_count
        present_count, skills, confusions = np.count_nonzero(self._class_sizes), [], []
        for descriptor in descriptors:
            scores = compute_leave_one_out_scores(descriptor, targets, class_count, RIDGE_PENALTY)
            is_correct = (scores.argmax(dim=1) == targets).numpy()
            recall_sum = (is_correct / self._class_sizes[targets.numpy()]).sum()
            skills.append((recall_sum - 1) / max(1, present_count - 1))
            confusions.append(count_confusions(scores, targets))
        return ProbeResult(max(skills), np.min(confusions, axis=0))


def find_safe_flips(probe: GeometricProbe) -> Flip:
    if not probe.is_label_preserving(lambda pixels, _: pixels[:, ::-1]):
        return "none"
    rotations: list[Transform] = [
        lambda pixels, _: pixels[::-1],
        lambda pixels, _: pixels.swapaxes(0, 1),
    ]
    return "all" if all(map(probe.is_label_preserving, rotations)) else "horizontal"


def crop_image(pixels: Pixels, seed: int) -> Pixels:
    """Apply a crop of the strength that training uses."""
    rng, size = np.random.default_rng(seed), len(pixels)
    crop_size = round(size * rng.uniform(MIN_CROP_AREA, 0.8) ** 0.5)
    top, left = rng.integers(size - crop_size + 1, size=2)
    return resize_image(pixels[top : top + crop_size, left : left + crop_size], size, size)
