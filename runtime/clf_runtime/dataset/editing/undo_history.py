"""Dataset edits as reversible file moves that never overwrite a file or follow a link."""

import errno
import os
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clf_runtime.dataset.editing.rename_journal import Rename
from clf_runtime.dataset.editing.saved_frames import exempt_from_eviction
from clf_runtime.errors import DataError
from clf_runtime.file_io import copy_exclusively, find_unused_path

_MAX_ACTIONS = 100


class Move(NamedTuple):
    """A rename. A `source` of None is a created directory, and a `target` of None a removed one."""

    source: Path | None
    target: Path | None
    fingerprint: tuple[int, int] | None = None
    """A file's size and modification time, to detect that another file has replaced it."""


@dataclass
class EditAction:
    template: str
    """The web UI's label for the action. `{}` is replaced by the file count."""
    subject: str = ""
    batch_id: str | None = None
    """Consecutive requests with one `batch_id`, such as a recording, are undone together."""
    revision: int = 0
    """The revision of the rename journal at which the paths of `moves` were valid."""
    rename: Rename | None = None
    moves: list[Move] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    @property
    def description(self) -> str:
        file_count = sum(move.fingerprint is not None for move in self.moves)
        count_text = "1 image" if file_count == 1 else f"{file_count} images"
        return f"{self.template.format(count_text)} {self.subject}".strip()

    def create_directory(self, directory: Path) -> None:
        if not require_no_link(directory).is_dir():
            self.create_directory(directory.parent)
            directory.mkdir()
            self.moves.append(Move(None, directory))

    def remove_empty_directory(self, directory: Path) -> None:
        with suppress(OSError, DataError):
            require_no_link(directory).rmdir()
            self.moves.append(Move(directory, None))

    def move_path(self, source: Path, target: Path) -> None:
        """If `target` exists, a directory is merged into it, and a file or link is renamed."""
        require_no_link(source.parent)
        self.create_directory(target.parent)
        if _is_real_directory(source) and _is_real_directory(target):
            if not source.samefile(target):
                return self._merge_directory(source, target)
            source.rename(target)  # A change of case on a case-insensitive file system.
            return self.record_move(source, target)
        target = find_unused_path(target)
        exempt_from_eviction(target)
        try:
            source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            if _is_real_directory(source):
                return self._merge_directory(source, target)
            if source.is_symlink():
                target.symlink_to(source.readlink())
            else:
                target = copy_exclusively(source, target)
            source.unlink()
        self.record_move(source, target)

    def _merge_directory(self, source: Path, target: Path) -> None:
        self.create_directory(target)
        for child in sorted(source.iterdir()):
            self.move_path(child, target / child.name)
        self.remove_empty_directory(source)

    def record_move(self, source: Path, target: Path) -> None:
        """For a new file, `source` is the path to which an undo moves it."""
        self.moves.append(Move(source, target, _read_fingerprint(target)))

    def update_paths(self, resolve_path: Callable[[Path], Path]) -> None:
        """A moved directory keeps its paths, since a merge may have added other files to it."""
        self.moves = [
            move
            if move.source and move.target and not move.fingerprint
            else move._replace(
                source=move.source and resolve_path(move.source),
                target=move.target and resolve_path(move.target),
            )
            for move in self.moves
        ]

    def undo_moves(self, inverse: "EditAction") -> int:
        """Record the reversal in `inverse`. Return the number of changed files it skipped."""
        skipped_count = 0
        while self.moves:
            source, target, fingerprint = self.moves[-1]
            if source and target:
                is_unchanged = os.path.lexists(target) and _read_fingerprint(target) == fingerprint
                if is_unchanged and not (has_link(source.parent) or has_link(target.parent)):
                    inverse.move_path(target, source)
                else:
                    skipped_count += 1
            elif target:
                inverse.remove_empty_directory(target)
            elif source and not has_link(source):
                inverse.create_directory(source)
            self.moves.pop()
        return skipped_count


class UndoHistory:
    def __init__(self) -> None:
        self.id = secrets.token_hex(6)
        self.undo_stack: deque[EditAction] = deque(maxlen=_MAX_ACTIONS)
        self.redo_stack: deque[EditAction] = deque(maxlen=_MAX_ACTIONS)

    def add_action(self, action: EditAction) -> None:
        previous = self.undo_stack[-1] if self.undo_stack else None
        batch_key = (action.batch_id, action.subject, action.revision)
        if (
            previous
            and action.batch_id
            and (previous.batch_id, previous.subject, previous.revision) == batch_key
        ):
            previous.moves += action.moves
        elif action.moves:
            self.undo_stack.append(action)
        else:
            return
        self.redo_stack.clear()

    def get_next_action(self, action_id: str | None, is_redo: bool) -> EditAction:
        """With an `action_id`, a duplicated request is rejected and reverts no second action."""
        stack = self.redo_stack if is_redo else self.undo_stack
        if not stack and action_id is None:
            raise DataError(f"there is nothing to {'redo' if is_redo else 'undo'}")
        if not stack or action_id not in (None, stack[-1].id):
            raise DataError(f"the action has already been {'redone' if is_redo else 'undone'}")
        return stack[-1]

    def revert_next_action(self, inverse: EditAction, is_redo: bool) -> int:
        """Record the reversal in `inverse`. Return the number of changed files it skipped."""
        stack = self.redo_stack if is_redo else self.undo_stack
        inverse_stack = self.undo_stack if is_redo else self.redo_stack
        try:
            skipped_count = stack[-1].undo_moves(inverse)
        finally:
            if inverse.moves:
                inverse_stack.append(inverse)
        stack.pop()
        return skipped_count

    def discard_actions(self, deleted_directory: Path) -> None:
        """Drop the actions whose files have all been deleted with `deleted_directory`."""
        for stack in (self.undo_stack, self.redo_stack):
            for action in list(stack):
                targets = [move.target for move in action.moves if move.source and move.target]
                if targets and all(path.is_relative_to(deleted_directory) for path in targets):
                    stack.remove(action)


def require_no_link(path: Path) -> Path:
    """Return `path`, which is below a resolved root, or raise `DataError`."""
    if has_link(path):
        raise DataError(f"{path} is or is inside a symbolic link; edit the link's target directly")
    return path


def has_link(path: Path) -> bool:
    return path.is_symlink() or Path(os.path.realpath(path)) != path


def _is_real_directory(path: Path) -> bool:
    return not has_link(path) and path.is_dir()


def _read_fingerprint(path: Path) -> tuple[int, int] | None:
    status = path.lstat()
    return None if _is_real_directory(path) else (status.st_size, status.st_mtime_ns)
