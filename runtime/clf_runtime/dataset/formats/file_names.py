"""Labels as file name prefixes, such as `cat.12.jpg` or `7_20260304.jpg`."""

import re
from collections import Counter
from pathlib import Path

from clf_runtime.dataset.directory_layout import parse_split
from clf_runtime.dataset.issues import IMAGES_WITHOUT_PREFIX, collect_issues
from clf_runtime.dataset.label_assignment import LabelAssignment, LabeledFile, PathFormatter
from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.name_matching import normalize_name

_WORD = r"[^\W\d_]+"
_NUMBER = r"[0-9]{1,3}(?:\.[0-9](?=_))?(?=[-_. ])"
# Leading words, as in `great_dane_12`; then the first word alone, as in `cat_asleep`.
_PREFIX_PATTERNS = (
    re.compile(rf"{_NUMBER}|{_WORD}(?:[-_ ]{_WORD}(?![^-_. ]))*"),
    re.compile(rf"{_NUMBER}|{_WORD}"),
)
# Prefixes that cameras and programs write, which identify a device and not a class.
_DEVICE_PREFIX = re.compile(
    r"(mv)?img|image|dsc[fn]?|pxl|dji|gopr|pict?|picture|photo|frame|cam|camera|vid|video|mov|p"
    r"|screenshot|screen|snapshot|capture|scan|whatsapp|untitled|file|sample|download",
    re.IGNORECASE,
)
_MIN_LABELED_FRACTION = 0.9
_MIN_MEAN_CLASS_SIZE = 3


def read_prefix_labels(
    paths: list[Path], resolver: ImagePathResolver, format_path: PathFormatter
) -> LabelAssignment | None:
    """Return None unless nearly all training images share two or more prefixes."""
    splits = [resolver.infer_split(path) or "train" for path in paths]
    for pattern in _PREFIX_PATTERNS:
        labels = [_parse_prefix(path.stem, pattern) for path in paths]
        counts = Counter(
            label for label, split in zip(labels, splits, strict=True) if split == "train"
        )
        class_names = {label for label, count in counts.items() if label and count > 1}
        min_count = max(
            _MIN_LABELED_FRACTION * counts.total(), _MIN_MEAN_CLASS_SIZE * len(class_names)
        )
        if len(class_names) < 2 or sum(counts[name] for name in class_names) < min_count:
            continue
        files, skipped_names = [], []
        for path, label, split in zip(paths, labels, splits, strict=True):
            if label in class_names:
                files.append(LabeledFile(path, label, split))
            else:
                skipped_names.append(format_path(path))
        description = f"file name prefixes, such as {files[0].label} in {files[0].path.name}"
        issues = collect_issues({IMAGES_WITHOUT_PREFIX: skipped_names})
        return LabelAssignment(description, files, issues, has_class_directories=False)
    return None


def _parse_prefix(stem: str, pattern: re.Pattern[str]) -> str:
    match = pattern.match(normalize_name(stem))
    if (
        not match
        or parse_split(match[0])
        or _DEVICE_PREFIX.fullmatch(re.split("[-_ ]", match[0])[0])
    ):
        return ""
    return match[0]
