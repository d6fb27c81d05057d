"""Read-only queries on a dataset directory, cached by directory modification time."""

import filecmp
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from clf_runtime.dataset.directory_layout import (
    UNLABELED_DIRECTORY,
    DirectoryLayout,
    infer_layout,
    parse_split,
)
from clf_runtime.dataset.editing.rename_journal import RenameJournal
from clf_runtime.dataset.manifest import Split
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_visible
from clf_runtime.name_matching import build_name_lookup, get_natural_sort_key

MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
TRASH_DIRECTORY = ".bin"
"""Has one subdirectory per removal, in which files keep their relative paths."""

_ACCEPTED_DIRECTORY = ".accepted"
# A file system may round modification times by this much, which would hide a second change.
_MTIME_RESOLUTION_NS = 2 * 10**9


@dataclass(frozen=True)
class DirectoryContents:
    """The images, videos and subdirectories directly in one directory."""

    directory: Path
    file_names: frozenset[str]
    subdirectory_names: list[str]
    video_count: int
    mtime_ns: int | None

    @cached_property
    def newest_first(self) -> list[str]:
        return sorted(self.file_names, key=get_natural_sort_key, reverse=True)


class DatasetIndex:
    """Symbolic links that leave `root` are excluded, so nothing outside it is read or moved."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.trash_directory = root / TRASH_DIRECTORY
        self.accepted_directory = root / _ACCEPTED_DIRECTORY
        self.journal = RenameJournal(root)
        self._size_cache: dict[Path, dict[str, int]] = defaultdict(dict)
        self._contents_cache: dict[Path, DirectoryContents] = {}
        self._layout_cache: tuple[DirectoryLayout, dict[Path, int | None]] | None = None

    @property
    def unlabeled_directory(self) -> Path:
        return self.require_inside_root(self.get_layout().root / UNLABELED_DIRECTORY)

    def get_layout(self) -> DirectoryLayout:
        if self._layout_cache:
            layout, mtimes = self._layout_cache
            if all(mtime and mtime == _read_stable_mtime(path) for path, mtime in mtimes.items()):
                return layout
        layout = infer_layout(self.root)
        parents = {directory.parent for directory in layout.class_directories}
        parents |= {self.root, layout.root, layout.training_root}
        self._layout_cache = layout, {path: _read_stable_mtime(path) for path in parents}
        return layout

    def get_class_directories(self) -> dict[str, list[Path]]:
        """Return each class's directories, one per split, with the training directory first."""
        classes = self.get_layout().class_directories
        directories = defaultdict(list)
        for directory in sorted(classes, key=lambda path: classes[path].split != "train"):
            if self.is_inside_root(directory):
                directories[classes[directory].label].append(directory)
        return {name: directories[name] for name in sorted(directories, key=get_natural_sort_key)}

    def match_class_name(self, class_name: str) -> str | None:
        """Return the existing class that equals `class_name` up to case and whitespace."""
        names = list(self.get_class_directories())
        index = build_name_lookup(names)(class_name)
        return None if index is None else names[index]

    def resolve_model_classes(self, class_names: Iterable[str], revision: int) -> dict[str, str]:
        """Map the classes of a model that was trained at `revision` to their current names.

        Training may have read an older copy of the dataset, so earlier renames are tried too.
        """
        classes, resolve_name = self.get_class_directories(), self.journal.resolve_class_name
        current_names = {}
        for name in class_names:
            candidates = resolve_name(name, revision), resolve_name(name, 0)
            current_names[name] = next(filter(classes.__contains__, candidates), candidates[0])
        return current_names

    def find_split(self, directory: Path, layout: DirectoryLayout) -> Split:
        """Return the split of the files in `directory`, which may be unlabeled or in the trash."""
        if directory.is_relative_to(self.trash_directory):
            directory = self.root.joinpath(*directory.relative_to(self.trash_directory).parts[1:])
        if class_split := layout.find_class(directory):
            return class_split.split
        if not directory.is_relative_to(layout.root):
            return "train"
        # The directory is in `_unlabelled`, or its class has been removed from this split.
        splits = {path.parent: split for path, (_, split) in layout.class_directories.items()}
        if directory.parent in splits and not layout.has_splits_inside_classes:
            return splits[directory.parent]
        names = directory.relative_to(layout.root).parts[:2]
        return next(filter(None, map(parse_split, names)), "train")

    def find_duplicate(self, path: Path, class_names: Iterable[str]) -> str | None:
        """Return the first of `class_names` that has a file with the same bytes as `path`."""
        size, classes = path.stat().st_size, self.get_class_directories()
        for class_name in class_names:
            directories = classes.get(class_name) or [self.unlabeled_directory]
            for contents in (entry for root in directories for entry in self.list_tree(root)):
                sizes = self._size_cache[contents.directory]
                for name in contents.file_names:
                    with suppress(OSError):
                        if name not in sizes:
                            sizes[name] = (contents.directory / name).stat().st_size
                        if sizes[name] == size and filecmp.cmp(
                            path, contents.directory / name, shallow=False
                        ):
                            return class_name
        return None

    def find_directories(self, class_name: str) -> list[Path]:
        classes = self.get_class_directories()
        name = class_name if class_name in classes else self.match_class_name(class_name)
        if name not in classes:
            raise DataError(f"class {class_name!r} does not exist; select or add a class")
        return classes[name]

    def list_contents(self, class_name: str) -> list[DirectoryContents]:
        """`class_name` may also be `UNLABELED_DIRECTORY` or `TRASH_DIRECTORY`."""
        reserved = {
            UNLABELED_DIRECTORY: [self.unlabeled_directory],
            TRASH_DIRECTORY: [self.trash_directory],
        }
        directories = reserved.get(class_name) or self.find_directories(class_name)
        return [contents for directory in directories for contents in self.list_tree(directory)]

    def list_tree(self, directory: Path) -> list[DirectoryContents]:
        """Return the contents of `directory` and of its descendants, in pre-order."""
        if not self.is_inside_root(directory):
            return []
        tree = [self._list_directory(directory)]
        for name in tree[0].subdirectory_names:
            tree += self.list_tree(directory / name)
        return tree

    def resolve_media_path(self, relative_path: str) -> Path:
        """Raises `FileNotFoundError` unless it is a visible image or video inside the root."""
        path, components = self.root / relative_path, Path(relative_path).parts
        if components[:1] == (TRASH_DIRECTORY,):
            components = components[1:]
        if (
            all(map(is_visible, components))
            and relative_path.lower().endswith(MEDIA_SUFFIXES)
            and "\0" not in relative_path
            and path.is_relative_to(self.root)
            and all(map(self.is_inside_root, (path, path.parent)))
            and path.is_file()
        ):
            return path
        raise FileNotFoundError(f"file {relative_path!r} is not in the dataset")

    def get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def is_inside_root(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.root)

    def require_inside_root(self, path: Path) -> Path:
        if not self.is_inside_root(path):
            raise DataError(f"{path} is a symbolic link to outside the dataset directory")
        return path

    def _list_directory(self, directory: Path) -> DirectoryContents:
        mtime_ns, cached = _read_stable_mtime(directory), self._contents_cache.get(directory)
        if cached and mtime_ns and cached.mtime_ns == mtime_ns:
            return cached
        media_names, subdirectory_names = [], []
        # The directory may have been removed, or be unreadable.
        with suppress(OSError), os.scandir(directory) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if is_visible(entry.name):
                        subdirectory_names.append(entry.name)
                elif entry.name.lower().endswith(MEDIA_SUFFIXES) and (
                    not entry.is_symlink() or self.is_inside_root(Path(entry))
                ):
                    media_names.append(entry.name)
        file_names = frozenset(name for name in media_names if not name.startswith("."))
        video_count = sum(name.lower().endswith(VIDEO_SUFFIXES) for name in file_names)
        subdirectory_names.sort(key=get_natural_sort_key, reverse=True)
        contents = DirectoryContents(
            directory, file_names, subdirectory_names, video_count, mtime_ns
        )
        self._contents_cache[directory] = contents
        return contents


def compute_digest(names: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:20]


def _read_stable_mtime(directory: Path) -> int | None:
    """Return None if the time is unavailable, or too recent to use as a cache key."""
    try:
        mtime_ns = directory.stat().st_mtime_ns
    except OSError:
        return None
    return mtime_ns if abs(time.time_ns() - mtime_ns) > _MTIME_RESOLUTION_NS else None
