"""The dataset reader's result, and its summary for the terminal."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from clf_runtime.dataset.issues import DatasetIssue
from clf_runtime.name_matching import get_natural_sort_key
from clf_runtime.text import format_truncated_list

logger = logging.getLogger("edgeclf")

Split = Literal["train", "val", "test", "unlabelled"]

_MAX_LOGGED_CLASSES = 30
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test", "unlabelled": "unlabeled"}


class Sample(NamedTuple):
    path: Path
    """The file to decode. For a zip member or a video frame, it is in the cache."""
    name: str
    """The path shown to the user, such as `photos.zip/cat/1.jpg` or `photos/cat/clip.mp4#120`."""
    label: str | None
    split: Split = "train"
    video: str | None = None
    """For a frame, the name of its video."""
    labels: tuple[str, ...] | None = None
    """In a multi-label dataset, the zero or more positive labels. `label` is then empty."""
    group: str | None = None
    """Samples with one value, such as a site, a clip or a recording, belong in one split."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels or ((self.label,) if self.label else ())


@dataclass(frozen=True)
class DatasetManifest:
    source: Path
    """The directory or zip archive that each `Sample.name` starts with."""
    layout_description: str
    samples: list[Sample]
    issues: list[DatasetIssue]
    display_names_path: Path | None = None
    has_class_directories: bool = True
    annotation_path: Path | None = None
    """The annotation file, if it was passed in place of `source`."""
    group_column: str | None = None

    @property
    def is_multi_label(self) -> bool:
        return bool(self.samples) and self.samples[0].labels is not None


def count_labels(labels: Iterable[str | None]) -> dict[str, int]:
    """Return the counts in natural sort order, ignoring None."""
    counts = Counter(label for label in labels if label is not None)
    return {label: counts[label] for label in sorted(counts, key=get_natural_sort_key)}


def log_classes(manifest: DatasetManifest, primary_split: Split = "train") -> None:
    """Log the classes of `primary_split` with their counts, and then those of each other split."""
    logger.info("%s: %s", manifest.source, manifest.layout_description)
    for split in dict.fromkeys((primary_split, *SPLIT_NAMES)):
        samples = (sample for sample in manifest.samples if sample.split == split)
        counts = count_labels(name for sample in samples for name in sample.class_names)
        entries = [f"{name} ({count})" for name, count in counts.items()]
        text = format_truncated_list(entries, _MAX_LOGGED_CLASSES)
        if split == primary_split:
            logger.info("%d classes: %s", len(entries), text)
        elif entries:
            logger.info("in the %s split: %s", SPLIT_NAMES[split], text)


def log_split_counts(counts: Counter[str]) -> None:
    entries = (f"{counts[split]} {name}" for split, name in SPLIT_NAMES.items() if counts[split])
    logger.info("images: %s", ", ".join(entries))
