"""A dataset that is ready for training: one class list, encoded targets and splits."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clf_runtime.dataset.manifest import DatasetManifest, Sample
from clf_runtime.spec import Task
from clf_runtime.tasks import TASKS
from clf_train.data.image_cache import ImageCache
from clf_train.data.sampling import Indices
from clf_train.data.split import compute_group_ids

NO_LABEL = -1
# Stands for the multi-label samples that have no label. It is stored in the metrics file.
NO_LABEL_STRATUM_NAME = "pictures with no label"


class Targets(NamedTuple):
    label_indices: list[tuple[int, ...]]
    class_indices: Indices
    stratum_count: int


@dataclass(frozen=True)
class TargetEncoding:
    task: Task
    encode_targets: Callable[[list[Sample], tuple[str, ...]], Targets]
    min_class_count: int = 1
    has_exclusive_classes: bool = False
    """Whether the classes are mutually exclusive, and all are trained on."""
    held_out_classes: tuple[str, ...] = ()
    """Classes that follow the training classes, and occur only in validation and test."""


def get_relative_path(manifest: DatasetManifest, sample: Sample) -> str:
    """Return the path relative to the dataset root, or an absolute one if it lies outside."""
    path, root = Path(sample.name).absolute(), manifest.source.absolute()
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


@dataclass(frozen=True)
class Dataset:
    """A sample index refers to `manifest.samples`. The splits contain only readable images."""

    manifest: DatasetManifest
    image_cache: ImageCache
    encoding: TargetEncoding
    class_names: tuple[str, ...]
    """As spelled in the training split, in natural order."""
    label_indices: list[tuple[int, ...]]
    """All labels of each sample."""
    class_indices: Indices
    """Each sample's stratum for splitting and sampling, below `stratum_count`.

    For multi-label data it is the rarest label, or `len(class_names)` if there is none.
    """
    stratum_count: int
    group_ids: Indices
    """Near-duplicates share an ID."""
    train_indices: Indices
    val_indices: Indices
    test_indices: Indices
    unlabeled_indices: Indices
    divided_classes: list[str]
    """Classes whose near-duplicate groups had to be divided between training and validation."""

    def get_file_name(self, sample_index: int) -> str:
        return self.manifest.samples[sample_index].name

    def get_relative_path(self, sample_index: int) -> str:
        return get_relative_path(self.manifest, self.manifest.samples[sample_index])

    def get_single_class_index(self, sample_index: int) -> int:
        if TASKS[self.encoding.task].is_multi_label:
            return NO_LABEL
        return int(self.class_indices[sample_index])

    def format_labels(self, sample_index: int, labels: tuple[str, ...]) -> str:
        return ", ".join(labels[index] for index in self.label_indices[sample_index]) or "none"

    def build_multi_hot_targets(self, sample_indices: Indices | list[int]) -> NDArray[np.bool_]:
        targets = np.zeros((len(sample_indices), len(self.class_names)), bool)
        for row, sample_index in enumerate(sample_indices):
            for label_index in self.label_indices[sample_index]:
                targets[row, label_index] = True
        return targets

    def count_per_class(self, sample_indices: Indices) -> list[int]:
        counts = Counter(label for index in sample_indices for label in self.label_indices[index])
        return [counts[class_index] for class_index in range(len(self.class_names))]

    def count_groups(self, sample_indices: Indices) -> int:
        """Count the independent units: named groups, and sets of near-duplicates."""
        names = [self.manifest.samples[index].group for index in sample_indices]
        return len(np.unique(compute_group_ids(names, self.group_ids[sample_indices])))

    def count_per_split(self) -> Counter[str]:
        return Counter(
            train=len(self.train_indices),
            val=len(self.val_indices),
            test=len(self.test_indices),
            unlabelled=len(self.unlabeled_indices),
        )
