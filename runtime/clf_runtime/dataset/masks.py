"""Detection of segmentation masks, which are annotations and not images to classify."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from clf_runtime.dataset.layout_marker import has_layout_marker
from clf_runtime.errors import ImageDecodeError
from clf_runtime.images.decode import decode_image
from clf_runtime.images.discovery import walk_files

_DIRECTORY_NAME = re.compile(r"(\w+[-_ ])?(masks?|ground[-_ ]?truths?|gt)([-_ ]dir)?", re.I)
_FILE_SUFFIX = re.compile(r"[-_](mask|gt)([-_]\d+)?$", re.IGNORECASE)
_SAMPLE_COUNT = 3
_MAX_MASK_COLORS = 16
_SATURATION_MARGIN = 16
_MIN_SATURATED_FRACTION = 0.95


def is_mask_name(name: str) -> bool:
    return bool(_DIRECTORY_NAME.fullmatch(name))


def is_mask_directory(directory: Path) -> bool:
    """The pixels decide, since `mask` is also a class of photographs of faces."""
    is_candidate = is_mask_name(directory.name) and not has_layout_marker(directory.parent)
    return is_candidate and _are_masks(walk_files(directory))


def find_masks(root: Path, paths: list[Path]) -> list[Path]:
    """Return the files in mask directories, and those like `1_mask.png` next to `1.png`."""

    @cache
    def is_in_mask_directory(directory: Path) -> bool:
        return directory != root and (
            is_in_mask_directory(directory.parent) or is_mask_directory(directory)
        )

    masks = [path for path in paths if is_in_mask_directory(path.parent)]
    candidates = [path for path in paths if _FILE_SUFFIX.search(path.stem)]
    stems = {(path.parent, path.stem) for path in paths} if candidates else set()
    paired = [
        path for path in candidates if (path.parent, _FILE_SUFFIX.sub("", path.stem)) in stems
    ]
    return list(dict.fromkeys(masks + paired)) if _are_masks(paired) else masks


def _are_masks(paths: Iterable[Path]) -> bool:
    samples = list(islice(paths, _SAMPLE_COUNT))
    return bool(samples) and all(map(_has_mask_pixels, samples))


def _has_mask_pixels(path: Path) -> bool:
    """A mask is black and white, or has a few flat colors on black."""
    try:
        image = decode_image(path)
    except ImageDecodeError:
        return False
    step = 1 + max(image.shape) // 256
    pixels = image[::step, ::step].reshape(-1, 3)
    is_black = pixels.max(axis=1) < _SATURATION_MARGIN
    is_white = pixels.min(axis=1) > 255 - _SATURATION_MARGIN
    if (is_black | is_white).mean() >= _MIN_SATURATED_FRACTION:
        return True
    return bool(is_black.any()) and len(np.unique(pixels, axis=0)) <= _MAX_MASK_COLORS
