"""Detection of annotation files in a format that has no reader."""

import re
from collections.abc import Iterable
from pathlib import Path

from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.images.discovery import IMAGE_SUFFIXES, is_image
from clf_runtime.name_matching import casefold_name

_MIN_IMAGE_COUNT = 3
_LABEL_WORD = "label|class|categor|annotation|choice"
_LABEL_KEY = re.compile(rf'["<]\w{{0,20}}(?:{_LABEL_WORD})\w{{0,20}}(?:"\s*:|[ >])', re.IGNORECASE)
# Keys of `clf-run --format jsonl`, of `--evaluate` and of the metrics file.
_OWN_OUTPUT_KEY = re.compile(r'"(?:unknown|mistakes|val_files)":')
_IMAGE_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LABEL_VALUE = re.compile(
    rf'(?:{_LABEL_WORD}|name|{_IMAGE_SUFFIX})\w{{0,20}}["\s:=>,\[]+([^"<\r\n]{{1,100}})',
    re.IGNORECASE,
)


def is_annotation_text(path: Path, sample: str, resolver: ImagePathResolver) -> bool:
    """Whether `sample`, the start of the file, names the dataset's images and mentions labels."""
    if _OWN_OUTPUT_KEY.search(sample):
        return False
    if (
        '"annotation_id"' in sample
    ):  # Label Studio's, whose uploads have other names than the files.
        return True
    if not (re.search(_LABEL_WORD, path.stem, re.IGNORECASE) or _LABEL_KEY.search(sample)):
        return False
    tokens = {*re.split(r'["<>\r\n]', sample), *re.split(r"[\s,;]", sample)}
    image_names = {token for token in tokens if is_image(token) and resolver.has_image(token)}
    return len(image_names) >= _MIN_IMAGE_COUNT


def has_label_values(text: str, class_names: Iterable[str]) -> bool:
    """Whether each of `class_names` follows a label's key or an image's name in `text`."""
    values = {casefold_name(match[1]) for match in _LABEL_VALUE.finditer(text)}
    return values.issuperset(map(casefold_name, class_names))
