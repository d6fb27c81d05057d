"""Identifiers of files and classes, and previews, shared by the dataset routes."""

import os
import re
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, unquote_to_bytes

from fastapi import Query

from clf_runtime.dataset.directory_layout import UNLABELED_DIRECTORY
from clf_runtime.dataset.editing.directory_index import TRASH_DIRECTORY
from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.dataset.editing.recordings import parse_capture_time
from clf_runtime.errors import DataError
from clf_runtime.images.decode import Pixels, decode_image, open_image
from clf_runtime.images.discovery import is_video
from clf_runtime.images.fast_decode import is_large
from clf_runtime.images.resize import create_thumbnail
from clf_runtime.server.state import ServerState
from clf_runtime.video.file_reader import read_video_frames

ClientId = Annotated[str, Query(alias="browser")]
"""Identifies the browser that owns an undo history."""

_REVISION_PREFIX = re.compile(r"([0-9]{1,20}):")
# One thread, not a lock, because the allocator retains freed memory for each thread.
_LARGE_PREVIEW_EXECUTOR = ThreadPoolExecutor(max_workers=1)


def create_editor_dependency(state: ServerState) -> Callable[..., Awaitable[DatasetEditor]]:
    async def get_editor(view: str | None = None) -> DatasetEditor:
        return state.get_editor(view)

    return get_editor


class FileDescriber:
    """Builds the web UI's records of files, from one reading of the dataset's layout."""

    def __init__(self, editor: DatasetEditor) -> None:
        self._editor, self._layout = editor, editor.index.get_layout()
        self._revision = editor.index.journal.get_revision()

    def describe_file(self, path: Path) -> dict[str, Any]:
        """`file` identifies the file, also after its class is renamed.

        It is the percent-encoded path below the dataset root, after any revision and a colon.
        """
        index, class_split = self._editor.index, self._layout.find_class(path)
        name, original_path = index.get_relative_name(path), self._editor.find_original_path(path)
        return {
            "file": (f"{self._revision}:" if self._revision else "") + quote(os.fsencode(name)),
            "name": name,
            "revision": self._revision,
            "original_name": original_path and index.get_relative_name(original_path),
            "class_name": class_split and class_split.label,
            "split": index.find_split(path.parent, self._layout),
            "mtime": str(path.stat().st_mtime_ns) if path.exists() else "",
            "capture_time": parse_capture_time(path.stem),
            "is_video": is_video(path),
        }


def describe_files(editor: DatasetEditor, paths: Iterable[Path]) -> list[dict[str, Any]]:
    return list(map(FileDescriber(editor).describe_file, paths))


def resolve_file_id(editor: DatasetEditor, file_id: str) -> Path:
    if match := _REVISION_PREFIX.match(file_id):
        file_id = file_id[match.end() :]
    name = os.fsdecode(unquote_to_bytes(file_id.encode(errors="replace")))
    revision = int(match[1]) if match else 0
    try:
        return editor.index.resolve_media_path(editor.index.journal.resolve_path(name, revision))
    except FileNotFoundError:
        if match:
            raise
        return editor.index.resolve_media_path(name)  # A script passes current paths.


def resolve_class_name(editor: DatasetEditor, name: str, revision: int | None) -> str:
    """With a `revision`, `name` was a class at that revision, and that class must still exist."""
    if revision is None or name in (UNLABELED_DIRECTORY, TRASH_DIRECTORY):
        return name
    name = editor.index.journal.resolve_class_name(name, revision)
    editor.index.find_directories(name)
    return name


def load_preview(path: Path, max_size: int) -> Pixels:
    """Return a thumbnail of an image or of a video's first frame. Raises if it is unreadable."""
    if not is_video(path):
        with open_image(path) as image:
            is_small_image = not is_large(*image.size)
        if is_small_image:
            return _decode_preview(path, max_size)
    return _LARGE_PREVIEW_EXECUTOR.submit(_decode_preview, path, max_size).result()


def _decode_preview(path: Path, max_size: int) -> Pixels:
    if not is_video(path):
        return create_thumbnail(decode_image(path, (max_size, max_size)), max_size)
    with closing(read_video_frames(path)) as frames:
        frame = next(frames)
    if frame.image is None:
        raise DataError(frame.error)
    return create_thumbnail(decode_image(frame.image), max_size)[..., ::-1]
