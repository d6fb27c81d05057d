"""Undoable edits of a dataset's class directories. Only `empty_trash` deletes files."""

import json
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from clf_runtime.dataset.directory_layout import UNLABELED_DIRECTORY, DirectoryLayout
from clf_runtime.dataset.editing.class_names import check_class_name
from clf_runtime.dataset.editing.directory_index import DatasetIndex, compute_digest
from clf_runtime.dataset.editing.layout_guard import preserve_layout
from clf_runtime.dataset.editing.placement import (
    get_class_directory,
    remove_emptied_directories,
    select_split,
)
from clf_runtime.dataset.editing.recordings import parse_capture_time
from clf_runtime.dataset.editing.rename_journal import Rename, to_revision
from clf_runtime.dataset.editing.undo_history import (
    EditAction,
    Move,
    UndoHistory,
    require_no_link,
)
from clf_runtime.dataset.groups import FRAME_TIME_FORMAT, RECORDING_ID_LENGTH
from clf_runtime.dataset.issues import UNUSED_TABLES
from clf_runtime.dataset.manifest import SPLIT_NAMES, Split
from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import DataError
from clf_runtime.file_io import (
    lock_file,
    publish_file,
    remove_stale_temporary_files,
    write_atomically,
)
from clf_runtime.images.decode import Pixels
from clf_runtime.images.encode import encode_jpeg

LOCK_FILE = ".edit.lock"

_JPEG_QUALITY = 95
_MAX_HISTORIES = 100


class Reversal(NamedTuple):
    description: str
    moves: list[Move]
    skipped_count: int
    """The number of files that had been changed, moved or deleted since the action."""


class DatasetEditor:
    """Safe across threads and processes. Each `client_id` has its own undo history."""

    def __init__(self, root: Path) -> None:
        root.mkdir(parents=True, exist_ok=True)
        if not (manifest := read_dataset(root)).has_class_directories:
            raise DataError(
                f"{root} has its labels in a table or in file names; collect into another directory"
            )
        self.root = root.resolve()
        remove_stale_temporary_files(self.root, recursive=True)
        self.index = DatasetIndex(self.root)
        self._has_unused_tables = any(issue.key == UNUSED_TABLES.key for issue in manifest.issues)
        self._lock, self._holds_file_lock = threading.RLock(), False
        self._histories: dict[str, UndoHistory] = {}

    def add_class(self, class_name: str, client_id: str = "") -> str:
        """Return the class's name, which is that of an existing class if one matches."""
        with self._record_action(client_id, "add the class", class_name.strip()) as action:
            if existing_name := self.index.match_class_name(class_name):
                return existing_name
            class_name = check_class_name(class_name)
            action.create_directory(self._get_directory(self.index.get_layout(), class_name))
            return class_name

    def rename_class(
        self, class_name: str, new_name: str, allow_merge: bool, client_id: str = ""
    ) -> str:
        with self._hold_dataset_lock():
            layout, directories = self.index.get_layout(), self.index.find_directories(class_name)
            class_name = layout.class_directories[directories[0]].label
            existing_name = self.index.match_class_name(new_name)
            if existing_name and existing_name != class_name:
                if not allow_merge:
                    raise DataError(f"class {existing_name!r} already exists; merge into it")
                new_name, description = existing_name, ("merge", f"{class_name} into")
                for directory in directories:
                    require_no_link(directory)
            else:
                new_name, description = check_class_name(new_name), ("rename", f"{class_name} to")
            targets = {
                path: self._get_directory(layout, new_name, layout.class_directories[path].split)
                for path in directories
            }
            verb, subject = description
            with self._record_action(client_id, verb, f"{subject} {new_name}") as action:
                self._move_directories(action, targets)
            if action.moves:
                renamed_files = {
                    source: target
                    for source, target, _ in action.moves
                    if source and target and source.name != target.name
                }
                get_name, author = self.index.get_relative_name, self.get_history(client_id).id
                paths = {get_name(a): get_name(b) for a, b in (targets | renamed_files).items()}
                rename = Rename(class_name, new_name, paths, verb == "merge", author)
                action.rename = self.index.journal.add_rename(rename)
            return new_name

    def remove_class(self, class_name: str, client_id: str = "") -> None:
        with self._record_action(client_id, "remove the class", class_name) as action:
            trash_path = self._generate_trash_path()
            directories = self.index.find_directories(class_name)
            targets = {path: trash_path / path.relative_to(self.root) for path in directories}
            self._move_directories(action, targets)

    def record_frame(
        self,
        class_name: str,
        image: Pixels,
        batch_id: str,
        client_id: str = "",
        split: Split = "train",
    ) -> None:
        with self._record_action(client_id, "record {} of", class_name, batch_id) as action:
            recording_id = compute_digest([batch_id, class_name])[:RECORDING_ID_LENGTH]
            path = save_frame(
                self._ensure_directory(action, class_name, split), image, recording_id
            )
            action.record_move(self._get_undo_path(path, batch_id), path)

    def import_file(
        self,
        class_name: str,
        temporary_path: Path,
        file_name: str,
        batch_id: str,
        client_id: str = "",
    ) -> Path:
        """Move `temporary_path` into a class or into `UNLABELED_DIRECTORY`, and return it."""
        with self._record_action(client_id, "import {} into", class_name, batch_id) as action:
            if class_name == UNLABELED_DIRECTORY:
                directory = require_no_link(self.index.unlabeled_directory)
                directory.mkdir(exist_ok=True)
            else:
                directory = require_no_link(self.index.find_directories(class_name)[0])
            path = publish_file(temporary_path, directory / file_name)
            action.record_move(self._get_undo_path(path, batch_id), path)
        return path

    def move_files(self, paths: list[Path], class_name: str, client_id: str = "") -> list[Move]:
        """Move `paths` into a class or into `UNLABELED_DIRECTORY`, keeping each one's split."""
        with self._record_action(client_id, "move {} to", class_name) as action:
            if class_name != UNLABELED_DIRECTORY:
                class_name = self.index.match_class_name(class_name) or check_class_name(class_name)
            layout = self.index.get_layout()
            splits = {
                directory: select_split(
                    layout, class_name, self.index.find_split(directory, layout)
                )
                for directory in {path.parent for path in paths}
            }
            destinations = {path: (class_name, splits[path.parent]) for path in paths}
            self._move_to_classes(action, layout, destinations)
        return action.moves

    def set_split(self, paths: list[Path], split: Split, client_id: str = "") -> list[Move]:
        """Move `paths` into `split`, keeping each one's class."""
        with self._record_action(client_id, "move {} to", SPLIT_NAMES[split]) as action:
            layout, destinations = self.index.get_layout(), {}
            for path in paths:
                if (class_split := layout.find_class(path)) is None:
                    raise DataError(f"{path.name} has no class; move it to a class first")
                destinations[path] = class_split.label, split
            self._move_to_classes(action, layout, destinations)
        return action.moves

    def remove_files(self, paths: list[Path], client_id: str = "") -> list[Move]:
        with self._record_action(client_id, "remove {}") as action:
            trash_path = self._generate_trash_path()
            for path in paths:
                if not path.is_relative_to(self.index.trash_directory):
                    action.move_path(path, trash_path / path.relative_to(self.root))
        return action.moves

    def restore_files(self, paths: list[Path], client_id: str = "") -> list[Move]:
        with self._record_action(client_id, "restore {}") as action:
            for path in paths:
                if original_path := self.find_original_path(path):
                    action.move_path(path, self.index.require_inside_root(original_path))
        return action.moves

    def find_original_path(self, path: Path) -> Path | None:
        """Return the path to which a file in the trash is restored, or None for any other file."""
        trash = self.index.trash_directory
        if not path.is_relative_to(trash) or len(parts := path.relative_to(trash).parts) < 2:
            return None
        revision = to_revision(parse_capture_time(parts[0]) or 0)
        return self.root / self.index.journal.resolve_path("/".join(parts[1:]), revision)

    def accept_files(self, paths: list[Path], client_id: str = "") -> None:
        """Confirm the labels of `paths`, so that the label review no longer lists them."""
        subject = ", ".join(path.name for path in paths)
        with self._record_action(client_id, "keep", subject) as action:
            names = sorted(map(self.index.get_relative_name, paths))
            marker_path = require_no_link(self.index.accepted_directory / compute_digest(names))
            with write_atomically(marker_path) as temporary_path:
                temporary_path.write_text(json.dumps({"paths": names, "revision": action.revision}))
            action.record_move(self._generate_trash_path() / marker_path.name, marker_path)

    def empty_trash(self) -> None:
        with self._hold_dataset_lock():
            if require_no_link(self.index.trash_directory).exists():
                shutil.rmtree(self.index.trash_directory)
            for history in self._histories.values():
                history.discard_actions(self.index.trash_directory)

    def hold_edits(self) -> AbstractContextManager[object]:
        """This process makes no edit within the block."""
        return self._lock

    def get_history(self, client_id: str) -> UndoHistory:
        with self._lock:
            # Reinsertion keeps the least recently used history first.
            history = self._histories[client_id] = self._histories.pop(client_id, UndoHistory())
            if len(self._histories) > _MAX_HISTORIES:
                del self._histories[next(iter(self._histories))]
            return history

    def undo_action(self, client_id: str = "", action_id: str | None = None) -> int:
        """Return the number of files that were skipped because they had changed."""
        return self.revert_action(client_id, action_id, is_redo=False).skipped_count

    def redo_action(self, client_id: str = "", action_id: str | None = None) -> int:
        return self.revert_action(client_id, action_id, is_redo=True).skipped_count

    def revert_action(self, client_id: str, action_id: str | None, is_redo: bool) -> Reversal:
        with self._hold_dataset_lock():
            history, journal = self.get_history(client_id), self.index.journal
            action, layout = history.get_next_action(action_id, is_redo), self.index.get_layout()

            def resolve_path(path: Path) -> Path:
                # This history's own later renames have been undone already.
                name = self.index.get_relative_name(path)
                return self.root / journal.resolve_path(name, action.revision, history.id)

            description = action.description
            action.update_paths(resolve_path)
            action.revision = journal.get_revision()
            inverse = EditAction(action.template, action.subject, revision=action.revision)
            skipped_count = history.revert_next_action(inverse, is_redo)
            if action.rename and any(move.source and move.target for move in inverse.moves):
                if is_redo:
                    inverse.rename = journal.add_rename(action.rename)
                else:
                    journal.revert_rename(action.rename)
                    inverse.rename = action.rename
            with suppress(DataError):  # A reversal restores an earlier layout, so it stands.
                preserve_layout(self.root, layout, self._has_unused_tables)
            return Reversal(description, inverse.moves, skipped_count)

    @contextmanager
    def _hold_dataset_lock(self) -> Iterator[None]:
        """Reentrant, unlike `lock_file`."""
        with self._lock:
            if self._holds_file_lock:
                yield
                return
            with lock_file(self.root / LOCK_FILE):
                self._holds_file_lock = True
                try:
                    yield
                finally:
                    self._holds_file_lock = False

    @contextmanager
    def _record_action(
        self, client_id: str, template: str, subject: str = "", batch_id: str | None = None
    ) -> Iterator[EditAction]:
        with self._hold_dataset_lock():
            action = EditAction(template, subject, batch_id, self.index.journal.get_revision())
            layout = self.index.get_layout()
            try:
                yield action
                # A batch only adds files, unless it creates a directory.
                if any(not batch_id or move.source is None for move in action.moves):
                    self._preserve_layout(action, layout)
            finally:  # Moves that precede a failure must be undoable too.
                self.get_history(client_id).add_action(action)

    def _preserve_layout(self, action: EditAction, layout: DirectoryLayout) -> None:
        try:
            preserve_layout(self.root, layout, self._has_unused_tables)
        except DataError:
            action.undo_moves(EditAction(""))
            raise

    def _ensure_directory(self, action: EditAction, class_name: str, split: Split) -> Path:
        layout = self.index.get_layout()
        label = layout.class_directories[self.index.find_directories(class_name)[0]].label
        directory = self._get_directory(layout, label, select_split(layout, label, split))
        action.create_directory(directory)
        return directory

    def _get_directory(
        self, layout: DirectoryLayout, class_name: str, split: Split = "train"
    ) -> Path:
        return self.index.require_inside_root(get_class_directory(layout, class_name, split))

    def _move_to_classes(
        self,
        action: EditAction,
        layout: DirectoryLayout,
        destinations: dict[Path, tuple[str, Split]],
    ) -> None:
        targets = {key: self._get_directory(layout, *key) for key in set(destinations.values())}
        for path, destination in destinations.items():
            if not path.is_relative_to(targets[destination]):
                action.move_path(path, targets[destination] / path.name)
        remove_emptied_directories(action, layout, destinations)

    def _move_directories(self, action: EditAction, targets: dict[Path, Path]) -> None:
        has_splits_inside_classes = self.index.get_layout().has_splits_inside_classes
        for source, target in targets.items():
            if source != target:
                action.move_path(source, require_no_link(target))
        if has_splits_inside_classes:  # Moving `cat/train` and `cat/val` leaves `cat` empty.
            for directory in {source.parent for source in targets} - targets.keys():
                action.remove_empty_directory(directory)

    def _generate_trash_path(self) -> Path:
        return self.index.require_inside_root(self.index.trash_directory / _generate_unique_name())

    def _get_undo_path(self, path: Path, batch_id: str) -> Path:
        """Return the path in the trash to which an undo moves the new file `path`."""
        name = _generate_batch_name(self.index.journal.get_revision(), batch_id)
        trash_path = self.index.require_inside_root(self.index.trash_directory / name)
        return trash_path / path.relative_to(self.root)


def save_frame(directory: Path, image: Pixels, recording_id: str | None = None) -> Path:
    path = directory / f"{_generate_unique_name(recording_id)}.jpg"
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_jpeg(image, _JPEG_QUALITY))
    return path


@lru_cache(_MAX_HISTORIES)
def _generate_batch_name(revision: int, batch_id: str) -> str:
    """A batch gets one trash subdirectory, and another after a rename changes its paths."""
    return _generate_unique_name()


def _generate_unique_name(suffix: str | None = None) -> str:
    """Names sort chronologically, which the validation split relies on."""
    return f"{datetime.now(timezone.utc):{FRAME_TIME_FORMAT}}-{suffix or secrets.token_hex(2)}"
