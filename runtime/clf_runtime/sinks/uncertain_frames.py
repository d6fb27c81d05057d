"""Saves frames with uncertain predictions for labeling, without near-duplicates."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from clf_runtime.dataset.editing.editor import save_frame
from clf_runtime.dataset.editing.saved_frames import Manifest, edit_manifest
from clf_runtime.errors import ClfError
from clf_runtime.file_io import write_atomically
from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import resize_image
from clf_runtime.live.view import FrameResult
from clf_runtime.sinks.threaded_sink import ThreadedSink
from clf_runtime.video.frames import RateLimiter

logger = logging.getLogger("edgeclf")

MAX_TOTAL_BYTES = 200_000_000
MAX_SAVE_FPS = 0.5

# Two frames are distinct if enough thumbnail pixels differ after exposure compensation.
_THUMBNAIL_SIZE, _MIN_DIFFERENT_PIXELS, _PIXEL_TOLERANCE = 24, 2, 20
_THUMBNAIL_BYTES = _THUMBNAIL_SIZE * _THUMBNAIL_SIZE * 3
_MAX_THUMBNAIL_COUNT = 500
_THUMBNAILS_FILE = ".scenes"


class UncertainFrameStore:
    """Above `max_bytes`, deletes the oldest frames that it saved, and never another file."""

    def __init__(self, directory: Path, max_bytes: int = MAX_TOTAL_BYTES) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._thumbnails_path = directory / _THUMBNAILS_FILE
        with edit_manifest(directory) as manifest:
            self._list_evictable_frames(manifest)
        content = self._thumbnails_path.read_bytes() if self._thumbnails_path.exists() else b""
        complete_size = len(content) - len(content) % _THUMBNAIL_BYTES
        values = np.frombuffer(content[:complete_size], np.uint8)
        self._thumbnails = values.reshape(-1, _THUMBNAIL_SIZE * _THUMBNAIL_SIZE, 3)
        self._is_truncated = complete_size < len(content)

    def save_uncertain_frame(self, image: Pixels) -> None:
        thumbnail = resize_image(np.ascontiguousarray(image), _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
        thumbnail = thumbnail.reshape(1, -1, 3)
        if not _has_near_duplicate(thumbnail, self._thumbnails[-_MAX_THUMBNAIL_COUNT:]):
            with edit_manifest(self._directory) as manifest:
                path = save_frame(self._directory, image)
                manifest[path.name] = path.stat().st_ctime_ns
                self._delete_oldest_frames(manifest)
            self._store_thumbnail(thumbnail)

    def _store_thumbnail(self, thumbnail: Pixels) -> None:
        self._thumbnails = np.concatenate([self._thumbnails, thumbnail])
        if (
            self._is_truncated
            or self._thumbnails_path.is_symlink()
            or len(self._thumbnails) > 2 * _MAX_THUMBNAIL_COUNT
        ):
            self._thumbnails, self._is_truncated = self._thumbnails[-_MAX_THUMBNAIL_COUNT:], False
            with write_atomically(self._thumbnails_path) as temporary_path:
                temporary_path.write_bytes(self._thumbnails.tobytes())
        else:  # Appending reduces SD card wear.
            with self._thumbnails_path.open("ab") as file:
                file.write(thumbnail.tobytes())

    def _list_evictable_frames(self, manifest: Manifest) -> dict[str, int]:
        """Return file sizes, oldest first, and remove from `manifest` what the user has moved."""
        sizes = {}
        for name, ctime_ns in sorted(manifest.items()):
            path = self._directory / name
            status = path.lstat() if path.is_file() else None
            # A rename changes the ctime. On FAT, the ctime equals the mtime after a remount.
            if status and (
                ctime_ns is None or status.st_ctime_ns in (ctime_ns, status.st_mtime_ns)
            ):
                sizes[name] = status.st_size
            else:
                del manifest[name]
        return sizes

    def _delete_oldest_frames(self, manifest: Manifest) -> None:
        sizes = self._list_evictable_frames(manifest)
        excess_bytes = sum(sizes.values()) - self._max_bytes
        for name, size in sizes.items():
            if excess_bytes <= 0:
                break
            (self._directory / name).unlink(missing_ok=True)
            del manifest[name]
            excess_bytes -= size


def _has_near_duplicate(thumbnail: Pixels, thumbnails: Pixels) -> bool:
    query, candidates = thumbnail.astype(np.float32), thumbnails.astype(np.float32)
    query_mean = query.mean(axis=(1, 2), keepdims=True)
    gain = (candidates.mean(axis=(1, 2), keepdims=True) + 1) / (query_mean + 1)
    # The gain is clipped so that an exposure change matches, but light against dark does not.
    differences = np.abs(query * gain.clip(0.85, 1.18) - candidates).max(axis=2)
    return bool(((differences > _PIXEL_TOLERANCE).sum(axis=1) < _MIN_DIFFERENT_PIXELS).any())


class UncertainFrameSink:
    """Saves on its own thread, so that slow storage does not delay inference."""

    def __init__(
        self, get_directory: Callable[[FrameResult], Path | None], on_failure: Callable[[], None]
    ) -> None:
        self._get_directory = get_directory
        self._stores: dict[Path, UncertainFrameStore] = {}
        self._limiters: dict[object, RateLimiter] = defaultdict(lambda: RateLimiter(MAX_SAVE_FPS))
        self._threaded_sink = ThreadedSink(self._save_frame, on_failure)

    def __call__(self, result: FrameResult) -> None:
        name = result.view.name
        if result.prediction.is_uncertain and self._limiters[name].try_acquire(time.monotonic()):
            self._threaded_sink.put_item(result, name, is_replaceable=True)

    def close(self) -> None:
        self._threaded_sink.close()

    def _save_frame(self, result: FrameResult) -> None:
        try:
            if (directory := self._get_directory(result)) and result.roi_image is not None:
                if directory not in self._stores:
                    self._stores[directory] = UncertainFrameStore(directory)
                self._stores[directory].save_uncertain_frame(result.roi_image)
        except (OSError, ClfError) as error:
            logger.warning("cannot save an uncertain frame: %s", error)
