"""The calibration and validation images of an export."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from clf_export.loaders.source import SourceModel
from clf_runtime.dataset.reader import resolve_sample_path
from clf_runtime.dataset.zip_archive import is_zip
from clf_runtime.engine.reference import generate_reference_inputs
from clf_runtime.errors import DataError, ImageDecodeError
from clf_runtime.file_io import PathLike, compute_file_hash
from clf_runtime.images.decode import Pixels
from clf_runtime.images.discovery import walk_files
from clf_runtime.images.resize import load_image, resize_to_input
from clf_runtime.name_matching import build_name_lookup
from clf_runtime.parallel import count_usable_cpus, map_chunks
from clf_runtime.spec import InputSpec
from clf_runtime.tasks import TASKS
from clf_train.augmentation.transforms import (
    FULL_MAGNITUDES,
    INFRARED,
    Magnitudes,
    apply_augmentations,
    sample_augmentations,
)
from clf_train.checkpoint import MAX_CALIBRATION_SAMPLES, MAX_VALIDATION_SAMPLES, DatasetRecord
from clf_train.data.builder import read_training_manifest
from clf_train.data.dataset import NO_LABEL
from clf_train.data.image_cache import load_without_upscaling
from clf_train.data.sampling import resample_evenly, subsample_evenly

logger = logging.getLogger("edgeclf")

_MIN_AUGMENTED_IMAGES, _MAX_AUGMENTED_IMAGES = 80, 160
# A model of this size costs about 20 times as much per image as the default one.
_LARGE_MODEL_PARAMETERS, _LARGE_MODEL_VALIDATION_SAMPLES = 20_000_000, 100
_AUGMENTED_BATCH_SIZE, _MAX_AUGMENTED_BATCHES, _MAX_VARIANTS_PER_IMAGE = 500, 6, 20
# Where color defines the classes, an infrared image has no label, and both files guess at random.
_ACCURACY_MAGNITUDES = {**FULL_MAGNITUDES, INFRARED: 0.0}

LabeledPaths = list[tuple[Path, int]]


@dataclass(frozen=True)
class Samples:
    paths: list[Path]
    pixels: list[Pixels]
    class_indices: np.typing.NDArray[np.intp]
    """`NO_LABEL` where the class is not known."""


def load_samples(
    source: SourceModel, data_path: PathLike | None, temporary_directory: Path
) -> tuple[Samples | None, Samples]:
    """Return the calibration and validation samples; without data, None and synthetic images."""
    train, val = _list_recorded_samples(source.dataset_record, data_path)
    if data_path and not (train and val):
        train, val = _read_dataset_splits(source, data_path)
    if _is_large(source):
        val = subsample_evenly(val, _LARGE_MODEL_VALIDATION_SAMPLES)
    calibration, validation = (_read_samples(split, source.spec.input) for split in (train, val))
    if calibration.paths and validation.paths:
        return calibration, validation
    if data_path:
        raise DataError(f"--data {data_path} has too few readable images")
    logger.warning(
        "no images found, so parity uses generated images and INT8 is skipped; pass --data"
    )
    generated = []
    for index, pixels in enumerate(generate_reference_inputs(source.spec.input)):
        path = temporary_directory / f"generated-{index}.png"
        Image.fromarray(pixels).save(path)
        generated.append((path, NO_LABEL))
    return None, _read_samples(generated, source.spec.input)


def sample_augmented_images(samples: Samples, input_spec: InputSpec) -> list[Pixels]:
    """Apply the augmentations with which training fitted the novelty threshold."""
    count = min(_MAX_AUGMENTED_IMAGES, max(len(samples.paths), _MIN_AUGMENTED_IMAGES))
    rng = np.random.default_rng(0)
    paths = resample_evenly(samples.paths, count)
    images = (load_without_upscaling(path, input_spec) for path in paths)
    return [_augment_image(pixels, input_spec, FULL_MAGNITUDES, rng) for pixels in images]


class AugmentedBatches:
    """Augmented validation images for the INT8 check. Each iteration regenerates the same ones."""

    def __init__(self, source: SourceModel, samples: Samples) -> None:
        self._input_spec, self._class_indices = source.spec.input, samples.class_indices
        self._images = [load_without_upscaling(path, self._input_spec) for path in samples.paths]
        batch_count = _MAX_VARIANTS_PER_IMAGE * len(self._images) // _AUGMENTED_BATCH_SIZE
        max_count = 1 if _is_large(source) else _MAX_AUGMENTED_BATCHES
        self._batch_count = max(1, min(batch_count, max_count))

    def __iter__(self) -> Iterator[tuple[list[Pixels], np.typing.NDArray[np.intp]]]:
        """Yield images and their class indices."""
        rng = np.random.default_rng(1)
        order = rng.permutation(len(self._images))
        for rows in np.resize(order, (self._batch_count, _AUGMENTED_BATCH_SIZE)):
            images = [
                _augment_image(self._images[row], self._input_spec, _ACCURACY_MAGNITUDES, rng)
                for row in rows
            ]
            yield images, self._class_indices[rows]


def _augment_image(
    pixels: Pixels, input_spec: InputSpec, magnitudes: Magnitudes, rng: np.random.Generator
) -> Pixels:
    pixels = apply_augmentations(pixels, sample_augmentations(magnitudes, rng), rng)
    return resize_to_input(pixels, input_spec)


def _is_large(source: SourceModel) -> bool:
    return sum(map(torch.numel, source.model.parameters())) > _LARGE_MODEL_PARAMETERS


def _list_recorded_samples(
    record: DatasetRecord | None, data_path: PathLike | None
) -> tuple[LabeledPaths, LabeledPaths]:
    """The split that training used, if most of its validation images still exist."""
    if not record:
        return [], []
    root = Path(data_path or record.root)
    if root.is_file() and not is_zip(root):
        root = root.parent
    train, val = (
        [(path, index) for name, index in samples if (path := resolve_sample_path(root, name))]
        for samples in (record.train_samples, record.val_samples)
    )
    if 2 * len(val) <= len(record.val_samples):
        return [], []
    # A validation split can hold copies of training images, and `data_path` other images.
    return train, val if record.trained_on is None else _select_held_out(val, record)


def _read_dataset_splits(
    source: SourceModel, data_path: PathLike
) -> tuple[LabeledPaths, LabeledPaths]:
    find_class_index = build_name_lookup(source.spec.folders, source.spec.labels)
    task = TASKS[source.spec.task]
    has_class_indices = not (task.is_multi_label or task.is_anomaly)
    splits: dict[str, LabeledPaths] = defaultdict(list)
    try:
        for sample in read_training_manifest(data_path, lambda *_: None).samples:
            index = find_class_index(sample.label or "") if has_class_indices else None
            splits[sample.split].append((sample.path, NO_LABEL if index is None else index))
    except DataError:
        if not Path(data_path).is_dir():
            raise
        splits["train"] = [(path, NO_LABEL) for path in walk_files(Path(data_path))]
    train, val = splits["train"], splits["val"]
    if not val:  # The test split is never used for model selection.
        candidates = subsample_evenly(train[1::2], 4 * MAX_VALIDATION_SAMPLES)
        train, val = train[::2], _select_held_out(candidates, source.dataset_record)
    return subsample_evenly(train, MAX_CALIBRATION_SAMPLES), subsample_evenly(
        val, MAX_VALIDATION_SAMPLES
    )


def _select_held_out(samples: LabeledPaths, record: DatasetRecord | None) -> LabeledPaths:
    """Exclude the training images. If that is impossible, drop the labels to claim no accuracy."""
    training_hashes = record.training_hashes if record else None
    if training_hashes is not None:
        held_out = [item for item in samples if compute_file_hash(item[0]) not in training_hashes]
        if held_out:
            return held_out
    return [(path, NO_LABEL) for path, _ in samples]


def _read_samples(labeled_paths: LabeledPaths, input_spec: InputSpec) -> Samples:
    def read_chunk(chunk: LabeledPaths) -> list[tuple[Path, Pixels, int]]:
        rows = []
        for path, class_index in chunk:
            with suppress(ImageDecodeError):
                pixels = resize_to_input(load_image(path, input_spec), input_spec)
                rows.append((path, pixels, class_index))
        return rows

    rows = list(map_chunks(read_chunk, labeled_paths, count_usable_cpus(), 16))
    class_indices = np.array([row[2] for row in rows], np.intp)
    return Samples([row[0] for row in rows], [row[1] for row in rows], class_indices)
