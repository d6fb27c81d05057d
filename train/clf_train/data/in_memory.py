"""Datasets that are Python objects, written to the cache as images and a `metadata.jsonl`."""

import hashlib
import json
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from clf_runtime.cache import extract_to_cache, get_cache_directory
from clf_runtime.cache_leases import hold_cache_lock
from clf_runtime.dataset.directory_layout import parse_split
from clf_runtime.dataset.formats.hugging_face import METADATA_FILE
from clf_runtime.errors import DataError, ImageDecodeError
from clf_runtime.images.decode import decode_image, read_samples
from clf_runtime.images.encode import encode_jpeg
from clf_runtime.text import format_truncated_list
from clf_train.options import Progress

_ACCEPTED_TYPES = (
    "a path, a sequence of (image, label) pairs such as a list or a torchvision dataset, a Hugging "
    "Face Dataset, or a dictionary of these by split name"
)
# Above this size, PNG is too slow and too large for a copy of the whole dataset.
_MAX_LOSSLESS_PIXELS = 512 * 512
_JPEG_QUALITY = 95
_HUGGING_FACE_UNLABELED = -1


class _Example(NamedTuple):
    image: Any
    label: Any
    class_names: Sequence[str] | None
    columns: Mapping[str, Any] = {}


def cache_dataset(data: object, progress: Progress) -> Path:
    """Return a dataset directory, which is the same for the same images and labels.

    Each item is read once, so the random transforms of a torchvision dataset are frozen.
    """
    splits = _get_splits(data)
    with hold_cache_lock(get_cache_directory("unpacked")) as lease:
        pass
    with lease.create_temporary_directory() as staging_directory:
        digest = hashlib.sha256()
        for split, dataset in splits.items():
            digest.update(_write_split(dataset, staging_directory, split, progress))

        def move_splits(directory: Path) -> None:
            for split in splits:
                (staging_directory / split).rename(directory / split)

        # The cache identifies an entry by a source file, so an empty one represents the content.
        key_path = get_cache_directory("datasets") / f"{digest.hexdigest()[:32]}.key"
        with suppress(FileExistsError):
            key_path.touch(exist_ok=False)
        return extract_to_cache(key_path, move_splits)


def _get_splits(data: object) -> dict[str, Any]:
    splits: dict[str, Any] = {"train": data}
    if isinstance(data, Mapping):
        splits = {parse_split(str(name)) or "": dataset for name, dataset in data.items()}
        if "" in splits or "train" not in splits or len(splits) < len(data):
            raise DataError(
                f"data must be {_ACCEPTED_TYPES} (train, and optionally val and test), got the "
                f"keys {format_truncated_list([*data]) or 'none'}"
            )
    for split, dataset in splits.items():
        is_sequence = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if not is_sequence or isinstance(dataset, str | bytes | Mapping):
            raise DataError(f"data must be {_ACCEPTED_TYPES}, got {type(dataset).__name__}")
        if not len(dataset):
            raise DataError(f"the {split} data is empty; data must be {_ACCEPTED_TYPES}")
    return splits


def _write_split(dataset: Any, root: Path, split: str, progress: Progress) -> bytes:
    """Return a digest of the files that were written."""
    (directory := root / split).mkdir()
    is_hugging_face = hasattr(dataset, "features") and hasattr(dataset, "column_names")
    examples = _iterate_hugging_face(dataset) if is_hugging_face else _iterate_pairs(dataset)
    digest, lines = hashlib.sha256(split.encode()), []
    for index, example in enumerate(examples):
        try:
            label = _convert_label(example.label, example.class_names)
            suffix, content = _encode_image(example.image)
        except (DataError, ImageDecodeError) as error:
            raise DataError(f"item {index} of the {split} data: {error}") from error
        (directory / f"{index}{suffix}").write_bytes(content)
        record = {**example.columns, "file_name": f"{index}{suffix}", "label": label}
        lines.append(f"{json.dumps(record)}\n")
        digest.update(content + lines[-1].encode())
        progress(f"Caching {split}", index + 1, len(dataset))
    (directory / METADATA_FILE).write_text("".join(lines))
    return digest.digest()


def _iterate_pairs(dataset: Any) -> Iterator[_Example]:
    base = dataset
    while not hasattr(base, "classes") and hasattr(base, "dataset"):  # torch's Subset.
        base = base.dataset
    class_names = getattr(base, "classes", None)
    for index in range(len(dataset)):
        try:
            item = dataset[index]
        except KeyError as error:  # A data frame, for example, is not indexed by position.
            raise DataError(
                f"data must be {_ACCEPTED_TYPES}, got {type(dataset).__name__}"
            ) from error
        if not isinstance(item, tuple | list) or len(item) != 2:
            length = f" and the length {len(item)}" if isinstance(item, tuple | list) else ""
            raise DataError(
                f"data must be {_ACCEPTED_TYPES}, but item {index} has the type "
                f"{type(item).__name__}{length}"
            )
        yield _Example(item[0], item[1], class_names)


def _iterate_hugging_face(dataset: Any) -> Iterator[_Example]:
    features = dataset.features
    # A list of labels has its `ClassLabel` in `feature`.
    class_names = {
        name: getattr(getattr(feature, "feature", feature), "names", None)
        for name, feature in features.items()
    }
    images = [name for name, feature in features.items() if type(feature).__name__ == "Image"]
    image_column = _select_column(images, "image", [*features])
    labels = [name for name in features if class_names[name] or name in ("label", "labels")]
    label_column = _select_column(labels, "label", [*features])
    names = class_names[label_column]
    for row in dataset.with_format(None):
        image, label = row.pop(image_column), row.pop(label_column)
        columns = {
            name: value
            for name, value in row.items()
            if isinstance(value, str | int | float) and name not in ("split", "image_file_name")
        }
        yield _Example(
            image, None if names and label == _HUGGING_FACE_UNLABELED else label, names, columns
        )


def _select_column(candidates: list[str], default_name: str, column_names: list[str]) -> str:
    if len(candidates) == 1:
        return candidates[0]
    if default_name in candidates or (not candidates and default_name in column_names):
        return default_name
    raise DataError(
        f"cannot tell which of the columns {format_truncated_list(column_names, 20)} has the "
        f"{default_name}s; rename it to `{default_name}`"
    )


def _convert_label(label: Any, class_names: Sequence[str] | None) -> str | list[str] | None:
    """An integer is an index into `class_names`, if there are any."""
    if hasattr(label, "tolist"):  # NumPy and torch scalars and arrays.
        label = label.tolist()
    if isinstance(label, list | tuple | set | frozenset):
        if len({*map(repr, label)}) < len(label) or {type(item) for item in label} == {float}:
            raise DataError(f"label {label!r:.60} looks one-hot; pass class indices or names")
        return sorted(_format_class(item, class_names) for item in label)
    return None if label is None else _format_class(label, class_names)


def _format_class(label: object, class_names: Sequence[str] | None) -> str:
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if not isinstance(label, str | numbers.Integral):
        raise DataError(f"label must be a string, an integer or a list of them, got {label!r:.60}")
    if isinstance(label, str) or class_names is None:
        return str(label)
    if not 0 <= int(label) < len(class_names):
        raise DataError(f"label {label} is not an index into its {len(class_names)} class names")
    return str(class_names[int(label)])


def _encode_image(image: Any) -> tuple[str, bytes]:
    """Return a file suffix and content. Images are recognized by content, whatever the suffix."""
    if isinstance(image, dict):  # A Hugging Face image that is not decoded.
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        try:
            image = Path(image).read_bytes()
        except OSError as error:
            raise DataError(f"cannot read {image}: {error.strerror}") from error
    if isinstance(image, bytes):
        return ".jpg" if image.startswith(b"\xff\xd8") else ".png", image
    if hasattr(image, "detach"):  # A torch tensor, which has its channels first.
        tensor = image.detach().cpu()
        image = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        if image.ndim == 3 and image.shape[0] in (1, 3, 4):
            image = np.moveaxis(image, 0, -1)
        if image.dtype.kind == "f" and (image < 0).any():
            raise DataError("the tensor has negative values; remove Normalize from the transform")
    samples = read_samples(image)
    pixels = decode_image(samples)
    if samples.dtype == np.uint16:  # Training finds the value range, so all 16 bits are kept.
        channels = samples.reshape(*samples.shape[:2], -1)
    elif pixels.shape[0] * pixels.shape[1] > _MAX_LOSSLESS_PIXELS:
        return ".jpg", encode_jpeg(pixels, _JPEG_QUALITY)
    else:
        channels = pixels
    if channels.shape[2] > 1:
        channels = channels[..., [2, 1, 0, 3][: channels.shape[2]]]
    return ".png", cv2.imencode(".png", channels)[1].tobytes()
