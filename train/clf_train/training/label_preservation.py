"""Measuring which augmentations preserve the labels of a dataset.

Brightness, color, sharpness or position can be what distinguishes two classes. A linear probe is
fitted to augmented images. A class pair is sensitive if it is separable without augmentation and
some augmentation makes it inseparable. Each augmentation that harms it is weakened or disabled.
A pair that only infrared makes inseparable disables infrared, and restricts nothing else.
"""

from collections.abc import Iterator, Sequence
from statistics import median_high

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import resize_image
from clf_train.augmentation.transforms import AUGMENTATIONS, FULL_MAGNITUDES, INFRARED, Magnitudes
from clf_train.augmentation.variants import Variant, create_unaugmented_variants, read_variants
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices, subsample_per_class
from clf_train.models.classifier import ClassifierModel
from clf_train.training.features import (
    ProgressCallback,
    extract_features_with_reader,
)
from clf_train.training.leave_one_out import compute_leave_one_out_scores

_PROBE_IMAGE_COUNT = 240
# Each class costs up to 700 forward passes. Any further classes get the median magnitudes.
_MAX_PROBED_CLASSES = 64
_MIN_PER_CLASS, _RELIABLE_PER_CLASS, _MAX_PER_CLASS = 8, 30, 60
RIDGE_PENALTY = 0.03
_LAYOUT_SIZE = 8

# Fractions of a class pair's images that the probe confuses; chance is 0.5. They are lenient: any
# augmentation makes similar classes somewhat harder, and those classes benefit from training on it.
_MAX_SEPARABLE_RATE, _MIN_INSEPARABLE_RATE, _MAX_RATE_INCREASE = 0.06, 0.2, 0.05
# An inseparable pair also needs this many confusions, and this multiple of its baseline.
_MIN_CONFUSIONS, _MIN_CONFUSION_RATIO = 5, 6
_REDUCED_MAGNITUDE = 0.3
# Each pair counts twice, once in each order.
_MAX_RETESTED_COLOR_PAIRS = 16

Counts = NDArray[np.intp]


def sample_probe_indices(dataset: Dataset) -> list[int]:
    count_per_class = min(
        _MAX_PER_CLASS, max(_MIN_PER_CLASS, _PROBE_IMAGE_COUNT // dataset.stratum_count)
    )
    return subsample_per_class(dataset.train_indices, dataset.class_indices, count_per_class)


def find_safe_magnitudes(
    model: ClassifierModel | None, dataset: Dataset, progress: ProgressCallback
) -> list[Magnitudes]:
    """Return magnitudes per stratum. If `model` is None, the probe uses only pixel statistics."""
    train_indices, class_indices = dataset.train_indices, dataset.class_indices
    sample_indices = sample_probe_indices(dataset)
    probed_classes = _select_similar_classes(model, dataset, sample_indices)
    sample_indices = [index for index in sample_indices if class_indices[index] in probed_classes]
    class_magnitudes, classes = _probe_magnitudes(model, dataset, sample_indices, progress)
    if len(classes) and _RELIABLE_PER_CLASS * dataset.stratum_count > _PROBE_IMAGE_COUNT:
        # With many pairs and few images, some pairs appear sensitive by chance. Retest with more.
        train_indices = train_indices[np.isin(class_indices[train_indices], classes)]
        sample_indices = subsample_per_class(train_indices, class_indices, _RELIABLE_PER_CLASS)
        class_magnitudes, _ = _probe_magnitudes(model, dataset, sample_indices, progress)
    median_magnitudes = {
        name: median_high(class_magnitudes[index][name] for index in probed_classes)
        for name in AUGMENTATIONS
    }
    # Infrared applies to all classes or none, since a gray image would otherwise imply a class.
    infrared = min(magnitudes[INFRARED] for magnitudes in class_magnitudes)
    return [
        {**(magnitudes if index in probed_classes else median_magnitudes), INFRARED: infrared}
        for index, magnitudes in enumerate(class_magnitudes)
    ]


def _select_similar_classes(
    model: ClassifierModel | None, dataset: Dataset, sample_indices: list[int]
) -> set[int]:
    """Return the classes nearest to another class, which augmentation is likeliest to confuse."""
    if dataset.stratum_count <= _MAX_PROBED_CLASSES:
        return set(range(dataset.stratum_count))
    variants = create_unaugmented_variants(sample_indices)
    *descriptors, layouts = _extract_descriptors(model, dataset, variants)
    features = (descriptors[0] if model else layouts).float()
    classes, rows = torch.from_numpy(dataset.class_indices[sample_indices]).unique(
        return_inverse=True
    )
    sums = torch.zeros(len(classes), features.shape[1]).index_add_(0, rows, features)
    means = sums / rows.bincount()[:, None]
    distances = torch.cdist(means, means).fill_diagonal_(torch.inf).amin(dim=1)
    return set(classes[distances.argsort(stable=True)[:_MAX_PROBED_CLASSES]].tolist())


def _probe_magnitudes(
    model: ClassifierModel | None,
    dataset: Dataset,
    sample_indices: list[int],
    progress: ProgressCallback,
) -> tuple[list[Magnitudes], Indices]:
    """Return the magnitudes, and the classes to retest in order to confirm them."""
    class_count = dataset.stratum_count
    targets = torch.from_numpy(dataset.class_indices[sample_indices])
    class_sizes = np.bincount(targets, minlength=class_count)
    pair_sizes = class_sizes[:, None] + class_sizes

    def measure_confusions(magnitudes: Magnitudes) -> Counts:
        """Return each class pair's minimum confusion count over all descriptors."""
        variants = [Variant(index, magnitudes, seed=index) for index in sample_indices]
        counts = []
        for descriptor in _extract_descriptors(model, dataset, variants):
            scores = compute_leave_one_out_scores(descriptor, targets, class_count, RIDGE_PENALTY)
            counts.append(count_confusions(scores, targets))
        return np.asarray(np.min(counts, axis=0))

    baseline = measure_confusions({})
    is_separable = (baseline <= _MAX_SEPARABLE_RATE * pair_sizes) & (
        np.outer(class_sizes, class_sizes) > 0
    )
    confusions = {}
    for name in AUGMENTATIONS:
        confusions[name] = measure_confusions({name: 1.0})
        progress(len(confusions), len(AUGMENTATIONS))
    thresholds = np.maximum(_MIN_INSEPARABLE_RATE * pair_sizes, _MIN_CONFUSION_RATIO * baseline)
    thresholds, infrared_confusions = thresholds.clip(_MIN_CONFUSIONS), confusions.pop(INFRARED)
    color_pairs = is_separable & (infrared_confusions >= thresholds)
    sensitive_pairs = is_separable & (np.max(list(confusions.values()), axis=0) >= thresholds)
    # One confirmed pair disables infrared, so retesting the most confused pairs is enough.
    ranking = np.argsort(-infrared_confusions[color_pairs], kind="stable")
    color_classes = np.argwhere(color_pairs)[ranking[:_MAX_RETESTED_COLOR_PAIRS]]
    retested_classes = np.union1d(color_classes, np.flatnonzero(sensitive_pairs.any(axis=1)))

    def find_harmed_classes(counts: Counts) -> Indices:
        has_increased = counts - baseline > _MAX_RATE_INCREASE * pair_sizes
        return np.flatnonzero((sensitive_pairs & has_increased).any(axis=1))

    class_magnitudes = [dict(FULL_MAGNITUDES) for _ in range(class_count)]
    if model:  # Pixel statistics cannot show that shape separates the classes without color.
        for index in np.flatnonzero(color_pairs.any(axis=1)):
            class_magnitudes[index][INFRARED] = 0.0
    for name, counts in confusions.items():
        if len(harmed_classes := find_harmed_classes(counts)):
            disabled_classes = find_harmed_classes(measure_confusions({name: _REDUCED_MAGNITUDE}))
            for index in harmed_classes:
                class_magnitudes[index][name] = (
                    0.0 if index in disabled_classes else _REDUCED_MAGNITUDE
                )
    return list(class_magnitudes), retested_classes


def _extract_descriptors(
    model: ClassifierModel | None, dataset: Dataset, variants: list[Variant]
) -> Iterator[Tensor]:
    """Each descriptor is probed separately, so that a small one is not diluted by a large one."""
    statistics: dict[int, tuple[NDArray[np.float64], ...]] = {}

    def read_batch(batch: Sequence[Variant]) -> Pixels:
        """Also record the pixel statistics, so that each image is augmented only once."""
        images = read_variants(dataset.image_cache, batch)
        for variant, pixels in zip(batch, images, strict=True):
            statistics[variant.sample_index] = _compute_pixel_statistics(pixels)
        return images

    if model:
        yield extract_features_with_reader(model, read_batch, variants)
    for variant in variants:  # In distributed training, this process has read only its shard.
        if variant.sample_index not in statistics:
            read_batch([variant])
    for descriptor in zip(*(statistics[variant.sample_index] for variant in variants), strict=True):
        yield torch.from_numpy(np.stack(descriptor))


def _compute_pixel_statistics(pixels: Pixels) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return a descriptor of color, contrast and sharpness, and one of the coarse layout."""
    mean, std = cv2.meanStdDev(pixels)
    gray = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    gray_range = cv2.minMaxLoc(gray)[:2]
    pyramid = (gray, cv2.pyrDown(gray), cv2.pyrDown(cv2.pyrDown(gray)))
    sharpness = [cv2.meanStdDev(cv2.Laplacian(level, cv2.CV_16S))[1] for level in pyramid]
    global_statistics = np.concatenate([mean, std, gray_range, *sharpness], axis=None)
    return np.log(global_statistics + 2), compute_layout_descriptor(pixels)


def compute_layout_descriptor(pixels: Pixels) -> NDArray[np.float64]:
    return np.log(resize_image(pixels, _LAYOUT_SIZE, _LAYOUT_SIZE).ravel() + 2.0)


def count_confusions(scores: Tensor, targets: Tensor) -> Counts:
    """Count, per class pair, the images whose score favors the other class. Overwrites `scores`."""
    class_count = scores.shape[1]
    outscores_target = scores.gt_(scores.gather(1, targets[:, None]))
    counts = torch.zeros(class_count, class_count).index_add_(0, targets, outscores_target)
    return np.asarray((counts + counts.T).long().numpy())
