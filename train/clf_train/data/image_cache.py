"""A disk cache of decoded images. They are read back one at a time, to bound memory use."""

import json
import os
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from clf_runtime.cache import (
    compute_cache_key,
    evict_cache_entries,
    get_cache_directory,
    write_cache_file,
)
from clf_runtime.errors import ImageDecodeError
from clf_runtime.file_io import compute_digest, compute_file_hash
from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import load_image, resize_image, resize_to_input
from clf_runtime.parallel import count_usable_cpus, map_chunks
from clf_runtime.spec import InputSpec
from clf_train.options import Progress

_THUMBNAIL_SIZE = 16
_FORMAT_VERSION = 2
# The field names are stored in cache files.
_RECORD_DTYPE = np.dtype(
    [
        ("stamp", "<u8"),  # Hash of the file's path, size and timestamps.
        ("identity", "<u8"),  # Hash of the file's bytes: independent of path and input size.
        ("digest", "<u8"),  # Hash of the pixels.
        ("offset", "<i8"),  # Negative if the pixels exceeded the cache capacity.
        ("shape", "<i4", 2),
        ("thumbnail", "u1", _THUMBNAIL_SIZE**2 * 3),
    ]
)

_DecodedImage = tuple[Pixels | None, int, int, tuple[int, ...], Pixels]
"""The pixels if available, file hash, pixel hash, shape and thumbnail."""


class _CacheFile:
    """Layout: one record per image, then the pixels, then the decode errors as JSON."""

    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("rb", buffering=0), threading.Lock()
        self.records: NDArray[Any] = np.load(self._file)
        cached_shapes = self.records["shape"][self.records["offset"] >= 0]
        self._file.seek(3 * int(cached_shapes.prod(axis=1).sum()), os.SEEK_CUR)
        self.errors = {int(index): str(message) for index, message in json.load(self._file).items()}

    def close(self) -> None:
        self._file.close()

    def read_pixels(self, index: int) -> Pixels | None:
        if (offset := int(self.records["offset"][index])) < 0:
            return None
        pixels = np.empty((*self.records["shape"][index], 3), np.uint8)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(pixels.data)
        return pixels

    def build_index(self, field: str) -> dict[int, int]:
        values = enumerate(self.records[field].tolist())
        return {value: index for index, value in values if index not in self.errors}


class ImageCache:
    """Unmodified images are copied from the previous cache file of the dataset `source`."""

    def __init__(
        self, source: Path, paths: list[Path], input_spec: InputSpec, progress: Progress
    ) -> None:
        self.paths, self.input_spec = paths, input_spec
        self._stat_hashes = list(map(_compute_stat_hash, paths))
        directory = get_cache_directory("pixels")
        prefix = compute_cache_key(_FORMAT_VERSION, str(source.resolve()), input_spec)
        cache_path = directory / f"{prefix}-{compute_cache_key(self._stat_hashes)}"
        if not cache_path.exists():
            stale_paths = list(directory.glob(f"{prefix}-*"))
            with ExitStack() as stack:
                previous = (
                    stack.enter_context(closing(_CacheFile(stale_paths[0])))
                    if stale_paths
                    else None
                )
                capacity = evict_cache_entries(
                    directory, len(paths) * input_spec.height * input_spec.width * 3
                )
                with (
                    write_cache_file(cache_path) as temporary_path,
                    temporary_path.open("wb") as file,
                ):
                    self._write_cache(file, previous, capacity, progress)
            for stale_path in stale_paths:
                with suppress(OSError):
                    stale_path.unlink()
        os.utime(cache_path)
        self._cache_file = _CacheFile(cache_path)
        self.errors = self._cache_file.errors
        self.file_hashes: NDArray[np.uint64] = self._cache_file.records["identity"]
        self.pixel_hashes: NDArray[np.uint64] = self._cache_file.records["digest"]
        self.thumbnails: NDArray[np.uint8] = self._cache_file.records["thumbnail"]
        self.fingerprint = compute_cache_key(input_spec, self.pixel_hashes.tolist())

    def close(self) -> None:
        self._cache_file.close()

    def read_input(self, index: int) -> Pixels:
        """Return exactly the model input that the runtime computes for this file."""
        return resize_to_input(self.read_cached(index), self.input_spec)

    def read_cached(self, index: int) -> Pixels:
        if (pixels := self._cache_file.read_pixels(index)) is not None:
            return pixels
        return load_without_upscaling(self.paths[index], self.input_spec)

    def _write_cache(
        self, file: IO[bytes], previous: _CacheFile | None, capacity: int, progress: Progress
    ) -> None:
        index_by_stat_hash = previous.build_index("stamp") if previous else {}
        index_by_file_hash = previous.build_index("identity") if previous else {}

        def read_image(index: int) -> _DecodedImage | str:
            path, previous_index = (
                self.paths[index],
                index_by_stat_hash.get(self._stat_hashes[index]),
            )
            try:
                if previous_index is None:
                    file_hash = compute_file_hash(path)
                    previous_index = index_by_file_hash.get(file_hash)
                if previous and previous_index is not None:
                    _, file_hash, pixel_hash, _, shape, thumbnail = previous.records[previous_index]
                    return (
                        previous.read_pixels(previous_index),
                        file_hash,
                        pixel_hash,
                        shape,
                        thumbnail,
                    )
                pixels = load_without_upscaling(path, self.input_spec)
            except OSError as error:
                return (error.strerror or str(error)).lower()
            except ImageDecodeError as error:
                return str(error)
            thumbnail = resize_image(pixels, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE).ravel()
            return pixels, file_hash, compute_digest(pixels.data), pixels.shape[:2], thumbnail

        image_count = len(self.paths)
        records, errors = np.zeros(image_count, _RECORD_DTYPE), {}
        records["offset"] = -1
        np.save(file, records)
        results = map_chunks(
            lambda chunk: list(map(read_image, chunk)), range(image_count), count_usable_cpus(), 32
        )
        for index, result in enumerate(results):
            progress("Decoding images", index + 1, image_count)
            if isinstance(result, str):
                errors[index] = result
                continue
            pixels, file_hash, pixel_hash, shape, thumbnail = result
            offset = -1
            if pixels is not None and file.tell() + pixels.nbytes <= capacity:
                offset = file.tell()
                file.write(pixels.data)
            records[index] = (
                self._stat_hashes[index],
                file_hash,
                pixel_hash,
                offset,
                shape,
                thumbnail,
            )
        file.write(json.dumps(errors).encode())
        file.seek(0)
        np.save(file, records)


def load_without_upscaling(path: Path, input_spec: InputSpec) -> Pixels:
    """Return the model input, or the original image if it is no larger than that."""
    pixels = load_image(path, input_spec)
    is_small = pixels.shape[0] <= input_spec.height and pixels.shape[1] <= input_spec.width
    return np.ascontiguousarray(pixels if is_small else resize_to_input(pixels, input_spec))


def _compute_stat_hash(path: Path) -> int:
    try:
        stat = path.stat()
    except OSError:
        return 0
    fields = (os.path.abspath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)  # noqa: PTH100
    return compute_digest(ascii(fields).encode())
