"""Feature extraction, and a disk cache for the features of large models."""

import os
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clf_runtime.cache import (
    compute_cache_key,
    evict_cache_entries,
    get_cache_directory,
    write_cache_file,
)
from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import resize_image
from clf_train.augmentation.outliers import generate_outliers
from clf_train.augmentation.variants import Variant, create_unaugmented_variants, read_variants
from clf_train.data.dataset import Dataset
from clf_train.data.image_cache import ImageCache
from clf_train.data.sampling import Indices
from clf_train.models.classifier import ClassifierModel
from clf_train.models.introspection import is_transformer
from clf_train.training import distributed
from clf_train.training.devices import create_autocast, has_fast_bfloat16

ProgressCallback = Callable[[int, int], None]
"""Called with the completed count and the total count."""

# Small batches fit in the CPU cache.
_PIXELS_PER_BATCH = {"cpu": 16 * 224 * 224, "mps": 64 * 224 * 224, "cuda": 128 * 224 * 224}


def extract_features(
    model: ClassifierModel,
    image_cache: ImageCache,
    variants: Sequence[Variant],
    progress: ProgressCallback | None = None,
) -> Tensor:
    read_batch = partial(read_variants, image_cache)
    return extract_features_with_reader(model, read_batch, variants, progress)


def extract_array_features(model: ClassifierModel, images: Pixels, image_size: int) -> Tensor:
    def read_batch(variants: Sequence[Variant]) -> Pixels:
        batch = (images[variant.sample_index] for variant in variants)
        return np.stack([resize_image(pixels, image_size, image_size) for pixels in batch])

    variants = create_unaugmented_variants(np.arange(len(images)))
    return extract_features_with_reader(model, read_batch, variants)


def extract_features_with_reader(
    model: ClassifierModel,
    read_batch: Callable[[Sequence[Variant]], Pixels],
    variants: Sequence[Variant],
    progress: ProgressCallback | None = None,
) -> Tensor:
    """Each process computes one shard of `variants`, and all return the features of all shards."""
    model.eval()
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    shard = variants[len(variants) * rank // world_size : len(variants) * (rank + 1) // world_size]
    _, height, width, _ = read_batch(variants[:1]).shape
    batch_size = min(256, max(1, _PIXELS_PER_BATCH[model.device.type] // (height * width)))
    features = torch.empty(0)
    for start in range(0, len(shard), batch_size):
        pixels = read_batch(shard[start : start + batch_size])
        batch_features = extract_batch_features(model, pixels)
        if start == 0:  # Allocate once: many small tensors between large ones fragment the heap.
            features = batch_features.new_empty(len(shard), batch_features.shape[1])
        features[start : start + batch_size] = batch_features
        if progress:
            progress(start + len(batch_features), len(shard))
    return features if world_size == 1 else torch.cat(distributed.gather_objects(features))


@torch.no_grad()
def extract_batch_features(model: ClassifierModel, pixels: Pixels) -> Tensor:
    """Transformers run in bfloat16 where the hardware supports it, which is twice as fast."""
    use_bfloat16 = has_fast_bfloat16(model.device) and is_transformer(model.backbone)
    with create_autocast(model.device, torch.bfloat16 if use_bfloat16 else None):
        features = model.extract_features(model.normalize_pixels(torch.from_numpy(pixels))).cpu()
    return features.float() if features.dtype == torch.bfloat16 else features


@torch.no_grad()
def compute_logits(model: ClassifierModel, features: Tensor) -> Tensor:
    logits: Tensor = model.eval().head(model.select_head_input(features).to(model.device))
    return logits.cpu()


def extract_cached_features(
    model: ClassifierModel,
    image_size: int,
    dataset: Dataset,
    sample_indices: Indices,
    progress: ProgressCallback,
) -> Tensor:
    """Return features of unaugmented images. There is one cache file per model and dataset."""
    # The signature is the output for a fixed input, so different weights invalidate the file.
    signature = extract_batch_features(model.eval(), generate_outliers(1, image_size, 0)).numpy()
    image_cache, source = dataset.image_cache, str(dataset.manifest.source.absolute())
    model_key = compute_cache_key(image_cache.input_spec, image_size, signature.shape)
    path = get_cache_directory("pixels") / f"{compute_cache_key(source)}-{model_key}"
    features_by_hash: dict[int, NDArray[np.floating]] = {}
    if all(distributed.gather_objects(path.exists())):
        with np.load(path) as stored:
            if np.allclose(stored["signature"], signature, rtol=3e-3, atol=3e-3):
                features_by_hash |= zip(stored["digests"].tolist(), stored["features"], strict=True)
        os.utime(path)

    hashes = image_cache.pixel_hashes.tolist()
    missing_samples = {
        hashes[index]: index for index in sample_indices if hashes[index] not in features_by_hash
    }
    if missing_samples:
        read_batch = partial(read_variants, image_cache, image_size=image_size)
        variants = create_unaugmented_variants(list(missing_samples.values()))
        new_features = extract_features_with_reader(model, read_batch, variants, progress).numpy()
        features_by_hash |= zip(missing_samples, new_features, strict=True)
        current_hashes = np.array(sorted(features_by_hash.keys() & set(hashes)), np.uint64)
        features = np.stack([features_by_hash[value] for value in current_hashes.tolist()])
        if (
            distributed.get_rank() == 0
            and evict_cache_entries(path.parent, features.nbytes) >= features.nbytes
        ):
            with write_cache_file(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, signature=signature, digests=current_hashes, features=features)
        distributed.wait_for_processes()
    return torch.from_numpy(np.stack([features_by_hash[hashes[index]] for index in sample_indices]))
