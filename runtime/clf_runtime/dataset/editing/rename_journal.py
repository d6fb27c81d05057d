"""The record of class renames and merges, which resolves outdated class names and paths.

A revision is a Unix time in microseconds. A name or path, with the revision at which it was valid,
identifies a class or file from then on.
"""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from clf_runtime.file_io import write_atomically

JOURNAL_FILE = ".renames.json"


class Rename(NamedTuple):
    old_name: str
    new_name: str
    paths: dict[str, str]
    """Maps class directories, and the files that a merge had to rename, to their new paths."""
    is_merge: bool
    author: str
    """Identifies the undo history that holds this rename."""
    revision: int = 0

    def invert(self) -> "Rename":
        paths = {new_path: old_path for old_path, new_path in self.paths.items()}
        return self._replace(old_name=self.new_name, new_name=self.old_name, paths=paths)


class RenameJournal:
    """Writers must hold the dataset's lock. Paths are relative to `root`, in POSIX form."""

    def __init__(self, root: Path) -> None:
        self._path = root / JOURNAL_FILE
        self._cache: tuple[bytes, list[Rename]] = b"", []

    def list_renames(self) -> list[Rename]:
        """Oldest first. A missing or corrupt file is an empty journal."""
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            if (content := self._path.read_bytes()) != self._cache[0]:
                self._cache = content, list(map(_parse_record, json.loads(content)))
            return self._cache[1]
        return []

    def get_revision(self) -> int:
        return max((rename.revision for rename in self.list_renames()), default=0)

    def add_rename(self, rename: Rename) -> Rename:
        """Return `rename` with its revision."""
        revision = max(to_revision(time.time()), self.get_revision() + 1)
        self._write_renames([*self.list_renames(), rename := rename._replace(revision=revision)])
        return rename

    def revert_rename(self, rename: Rename) -> None:
        """A merge has no inverse, since its target also has files of its own, so it is erased."""
        if rename.is_merge:
            self._write_renames([other for other in self.list_renames() if other != rename])
        else:
            self.add_rename(rename.invert())

    def resolve_class_name(self, class_name: str, revision: int) -> str:
        for rename in self._iterate_renames(revision):
            if class_name == rename.old_name:
                class_name = rename.new_name
        return class_name

    def resolve_path(self, path: str, revision: int, excluded_author: str | None = None) -> str:
        for rename in self._iterate_renames(revision):
            if rename.author != excluded_author:
                path = _map_path(path, rename.paths)
        return path

    def _iterate_renames(self, revision: int) -> Iterator[Rename]:
        return (rename for rename in self.list_renames() if rename.revision > revision)

    def _write_renames(self, renames: list[Rename]) -> None:
        records = [
            {
                "old_name": rename.old_name,
                "new_name": rename.new_name,
                "paths": rename.paths,
                "is_merge": rename.is_merge,
                "author": rename.author,
                "revision": rename.revision,
            }
            for rename in renames
        ]
        with write_atomically(self._path) as temporary_path:
            temporary_path.write_text(json.dumps(records))


def to_revision(unix_time: float) -> int:
    return round(unix_time * 1e6)


def _map_path(path: str, new_paths: dict[str, str]) -> str:
    prefix = path
    while prefix and prefix not in new_paths:
        prefix = prefix.rpartition("/")[0]
    return new_paths[prefix] + path[len(prefix) :] if prefix else path


def _parse_record(record: dict[str, object]) -> Rename:
    paths = record["paths"]
    if not isinstance(paths, dict):
        raise TypeError(f"paths must be an object, got {paths!r}")
    for path in map(PurePosixPath, [*paths, *paths.values()]):
        if path.is_absolute() or ".." in path.parts:
            raise ValueError(f"path {path} is outside the dataset")
    old_name, new_name, author = (str(record[key]) for key in ("old_name", "new_name", "author"))
    revision = int(str(record["revision"]))
    return Rename(old_name, new_name, paths, bool(record["is_merge"]), author, revision)
