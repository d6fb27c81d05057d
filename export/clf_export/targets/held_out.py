"""The images that a target is fitted on: labeled, never trained on, and grouped by dependence."""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clf_export.loaders.source import SourceModel
from clf_export.options import Options
from clf_runtime.dataset.manifest import DatasetManifest, Sample
from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import CheckError, DataError
from clf_runtime.spec import InputSpec
from clf_runtime.tasks import TASKS
from clf_train.checkpoint import DatasetRecord
from clf_train.data.builder import select_unlabeled_samples
from clf_train.data.dataset import get_relative_path
from clf_train.data.image_cache import ImageCache
from clf_train.data.near_duplicates import find_near_duplicate_groups
from clf_train.data.sampling import Indices
from clf_train.data.split import Mask, compute_group_ids, compute_split_keys

logger = logging.getLogger("edgeclf")


@dataclass(frozen=True)
class HeldOutSet:
    """One row per image, in a pseudorandom order."""

    samples: list[Sample]
    labels: list[tuple[str, ...]]
    group_ids: Indices
    is_related_to_training: Mask
    """Whether the image's group has a training image."""

    def select_independent_rows(self, is_candidate: Mask) -> Indices:
        """Return one random candidate of each group that has no training image."""
        rows = np.flatnonzero(is_candidate & ~self.is_related_to_training)
        return rows[np.unique(self.group_ids[rows], return_index=True)[1]]


@dataclass(frozen=True)
class _Images:
    samples: list[Sample]
    file_hashes: NDArray[np.uint64]
    thumbnails: NDArray[np.uint8]


def load_held_out_set(source: SourceModel, options: Options) -> HeldOutSet:
    """Read `--data`, or else the training dataset. A test split is left for testing."""
    spec, record, task = source.spec, source.dataset_record, TASKS[source.spec.task]
    manifest, *other_manifests = _read_manifests(record, options)
    if manifest.is_multi_label and not task.is_multi_label:
        raise DataError(f"{manifest.source} is multi-label, and this model is single-label")
    datasets = [_read_images(item, spec.input) for item in (manifest, *other_manifests)]
    samples = [sample for images in datasets for sample in images.samples]
    file_hashes = np.concatenate([images.file_hashes for images in datasets])
    thumbnails = np.concatenate([images.thumbnails for images in datasets])

    find_label = task.build_label_lookup(spec)
    labels = [tuple(filter(None, map(find_label, sample.class_names))) for sample in samples]
    is_trained_on = _find_training_images(record, manifest, samples, file_hashes)
    is_candidate = ~is_trained_on & np.array([sample.split != "test" for sample in samples], bool)
    is_candidate[len(datasets[0].samples) :] = False
    if not task.is_multi_label:
        # A class that the model lacks has no label, so that accepting its image counts as wrong.
        unmatched = {samples[row].label for row in np.flatnonzero(is_candidate) if not labels[row]}
        if unmatched:
            names = ", ".join(sorted(map(str, unmatched)))
            logger.warning("the model has no class %s; only unknown is not wrong there", names)

    group_ids = _compute_groups(samples, [] if task.is_multi_label else labels, thumbnails)
    rows = np.flatnonzero(is_candidate)
    # The keys depend on the content alone, so this sorts at random and drops copies of a file.
    rows = rows[np.unique(compute_split_keys(file_hashes[rows], 1), return_index=True)[1]]
    held_out = HeldOutSet(
        [samples[row] for row in rows],
        [labels[row] for row in rows],
        group_ids[rows],
        np.isin(group_ids[rows], group_ids[is_trained_on]),
    )
    independent_count = len(held_out.select_independent_rows(np.ones(len(rows), bool)))
    logger.info(
        f"{manifest.source} has {len(rows)} images outside a test split that the model was not "
        f"trained on, of which {independent_count} are independent"
    )
    return held_out


def _read_manifests(record: DatasetRecord | None, options: Options) -> list[DatasetManifest]:
    """With `--data`, the training dataset follows, to find near-duplicates of its images."""
    if not record:
        if not options.data:
            raise CheckError("this model records no held-out images; pass some with --data")
        return [read_dataset(options.data, options.group_column)]
    training_path = Path(record.root, record.annotation_name or "")
    group_column = options.group_column or record.group_column
    if not options.data or Path(options.data).resolve() == training_path.resolve():
        if not training_path.exists():
            raise CheckError(f"{training_path} does not exist; pass held-out images with --data")
        return [read_dataset(training_path, group_column)]
    manifests = []
    if record.group_column and not options.group_column:
        with suppress(DataError):  # New images need not have the column.
            manifests.append(read_dataset(options.data, record.group_column))
    manifests = manifests or [read_dataset(options.data, options.group_column)]
    with suppress(DataError):  # It may have moved.
        manifests.append(read_dataset(training_path, record.group_column))
    return manifests


def _read_images(manifest: DatasetManifest, input_spec: InputSpec) -> _Images:
    """Return the readable, labeled images, from the cache that training filled."""
    samples = select_unlabeled_samples(manifest, False, None).samples
    paths = [sample.path for sample in samples]
    with closing(ImageCache(manifest.source, paths, input_spec, lambda *_: None)) as cache:
        rows = [row for row in range(len(samples)) if row not in cache.errors]
        samples = [samples[row] for row in rows]
        return _Images(samples, cache.file_hashes[rows], cache.thumbnails[rows])


def _find_training_images(
    record: DatasetRecord | None,
    manifest: DatasetManifest,
    samples: list[Sample],
    file_hashes: NDArray[np.uint64],
) -> Mask:
    if record and record.trained_on is not None:
        return np.isin(file_hashes.view(np.int64), record.trained_on.numpy())
    is_training_split = np.array([sample.split == "train" for sample in samples], bool)
    if record:  # Format version 1 lists only its validation images completely.
        val_names = {name for name, _ in record.val_samples}
        is_listed = [get_relative_path(manifest, sample) in val_names for sample in samples]
        return is_training_split & ~np.array(is_listed, bool)
    if any(sample.split != "train" for sample in samples):
        return is_training_split
    logger.warning("the bound holds only if this model was trained on none of %s", manifest.source)
    return np.zeros(len(samples), bool)


def _compute_groups(
    samples: list[Sample], labels: list[tuple[str, ...]], thumbnails: NDArray[np.uint8]
) -> Indices:
    """A named group is one unit, as in training. Other images join their near-duplicates.

    With `labels`, only images of one class are compared, since a fixed camera's classes look alike.
    """
    class_rows: dict[tuple[str, ...], list[int]] = {}
    for row in range(len(samples)):
        class_rows.setdefault(labels[row] if labels else (), []).append(row)
    group_ids = np.arange(len(samples))
    if not samples:
        return group_ids
    for rows in map(np.array, class_rows.values()):
        group_ids[rows] = rows[find_near_duplicate_groups(thumbnails[rows])]
    named_ids = compute_group_ids([sample.group for sample in samples], group_ids)
    # An image with no name that resembles a named one, such as a still of a clip, joins its group.
    named_rows = [row for row, sample in enumerate(samples) if sample.group is not None]
    joined_ids = np.arange(len(samples))
    joined_ids[group_ids[named_rows]] = named_ids[named_rows]
    group_ids = joined_ids[group_ids]
    group_ids[named_rows] = named_ids[named_rows]
    return group_ids
