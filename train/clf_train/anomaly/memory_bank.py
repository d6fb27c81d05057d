"""The memory bank of normal patch features."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clf_runtime.spec import InputSpec
from clf_train.anomaly.threshold import Scores
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices, subsample_evenly
from clf_train.models.anomaly import (
    PATCH_SIZE,
    AnomalyModel,
    compute_anomaly_scores,
    compute_patch_distances,
    discount_mean_distance,
)
from clf_train.training.devices import create_autocast, has_fast_bfloat16
from clf_train.training.features import ProgressCallback

_DEFAULT_PATCH_COUNT = 340
_MAX_ASPECT_RATIO = 8
# Small codebooks do not memorize rare specks in normal images, and averaging several of them
# removes most of the variance of k-means.
_CODEBOOK_COUNT, _CENTROID_COUNT = 4, 128
_MAX_K_MEANS_POINTS, _K_MEANS_ITERATIONS = 10_000, 6
# All their patch features are held in memory, and more images add little to so small a bank.
_MAX_IMAGE_COUNT = 400
_BATCH_SIZE = 4
_FOLD_COUNT = 5


@dataclass(frozen=True)
class PatchDistances:
    """The distance of each patch to a memory bank that was built without its image."""

    sample_indices: Indices
    patch_distances: Tensor

    @property
    def scores(self) -> Scores:
        return compute_anomaly_scores(self.patch_distances).numpy()


def compute_input_shape(aspect_ratio: float, longer_side: int | None) -> tuple[int, int]:
    """Return a height and width in whole patches. `aspect_ratio` is width divided by height."""
    aspect_ratio = min(max(aspect_ratio, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
    patch_count = _DEFAULT_PATCH_COUNT
    if longer_side:
        patch_count = round((longer_side / PATCH_SIZE) ** 2 * min(aspect_ratio, 1 / aspect_ratio))
    row_count, column_count = (
        max(2, round(math.sqrt(patch_count * ratio))) for ratio in (1 / aspect_ratio, aspect_ratio)
    )
    return row_count * PATCH_SIZE, column_count * PATCH_SIZE


def fit_memory_bank(
    model: AnomalyModel, dataset: Dataset, seed: int, progress: ProgressCallback
) -> PatchDistances:
    """Set the memory bank of `model`. Return the training images' cross-validated distances."""
    sample_indices = np.array(subsample_evenly(dataset.train_indices.tolist(), _MAX_IMAGE_COUNT))
    image_count, patch_count = len(sample_indices), _count_patches(dataset.image_cache.input_spec)
    features = torch.empty(0)
    for index, batch in enumerate(_extract_patch_batches(model, dataset, sample_indices, progress)):
        if index == 0:
            features = torch.empty(image_count, *batch.shape[1:], dtype=torch.float16)
        features[index * _BATCH_SIZE : (index + 1) * _BATCH_SIZE] = batch
    rng = np.random.default_rng(seed)
    model.bank = _fit_codebooks(features, np.arange(image_count), rng).to(model.device)

    # Near-duplicates are adjacent in this order, so they mostly fall in the same fold.
    rows = np.argsort(dataset.group_ids[sample_indices], kind="stable")
    distances = torch.empty(image_count, patch_count)
    for fold_rows in np.array_split(rows, _FOLD_COUNT):
        fold_bank = _fit_codebooks(features, np.setdiff1d(rows, fold_rows), rng)
        for row in fold_rows:
            distances[row] = compute_patch_distances(features[row][None].float(), fold_bank)[0]
    max_mean_distance = distances.mean(dim=1).max()
    model.max_mean_distance.fill_(float(max_mean_distance))
    return PatchDistances(sample_indices, discount_mean_distance(distances, max_mean_distance))


def measure_patch_distances(
    model: AnomalyModel, dataset: Dataset, sample_indices: Indices, progress: ProgressCallback
) -> PatchDistances:
    distances = [torch.empty(0, _count_patches(dataset.image_cache.input_spec))]
    for batch in _extract_patch_batches(model, dataset, sample_indices, progress):
        distances.append(model.score_patches(batch).cpu())
    return PatchDistances(sample_indices, torch.cat(distances))


def _count_patches(input_spec: InputSpec) -> int:
    return input_spec.height * input_spec.width // PATCH_SIZE**2


def _extract_patch_batches(
    model: AnomalyModel, dataset: Dataset, sample_indices: Indices, progress: ProgressCallback
) -> Iterator[Tensor]:
    dtype = torch.bfloat16 if has_fast_bfloat16(model.device) else None
    for start in range(0, len(sample_indices), _BATCH_SIZE):
        batch_indices = sample_indices[start : start + _BATCH_SIZE]
        pixels = np.stack([dataset.image_cache.read_input(index) for index in batch_indices])
        with torch.no_grad(), create_autocast(model.device, dtype):
            images = model.normalize_pixels(torch.from_numpy(pixels))
            features = model.extract_patch_features(images)
        progress(start + len(pixels), len(sample_indices))
        yield features.float()


def _fit_codebooks(features: Tensor, image_rows: Indices, rng: np.random.Generator) -> Tensor:
    """Return a memory bank for the images at `image_rows` of `features`."""
    banks = [
        torch.stack([_fit_centroids(layer, image_rows, rng) for _ in range(_CODEBOOK_COUNT)], dim=1)
        for layer in features.unbind(dim=1)
    ]
    return torch.stack(banks)


def _fit_centroids(features: Tensor, image_rows: Indices, rng: np.random.Generator) -> Tensor:
    """Run spherical k-means on the patches of `image_rows`. Return one column per centroid.

    A coreset that covers every patch, as in PatchCore, also retains the specks and slight defects
    of normal images, which lowers the distance of real defects.
    """
    patch_count = features.shape[1]
    point_indices = rng.permutation(len(image_rows) * patch_count)
    rows, patch_indices = np.divmod(point_indices[:_MAX_K_MEANS_POINTS], patch_count)
    points = features[image_rows[rows].tolist(), patch_indices.tolist()].float()
    centroids = points[:_CENTROID_COUNT]
    for _ in range(_K_MEANS_ITERATIONS):
        assignments = (points @ centroids.T).argmax(dim=1)
        # The small multiple of the previous value keeps a centroid that has no points unchanged.
        centroids = functional.normalize((1e-3 * centroids).index_add(0, assignments, points))
    return centroids.T
