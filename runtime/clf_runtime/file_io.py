"""Atomic writes, locking and hashing."""

import errno
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from clf_runtime.errors import LockError

PathLike = str | os.PathLike[str]

MIN_FREE_BYTES = 200_000_000
"""With less free disk space, a bounded output stops growing."""

_MAX_NAME_BYTES = 255
_MAX_TEMPORARY_FILE_AGE_SECONDS = 3600
# Distinguishes this process from an earlier one with the same id, as in a container.
_PROCESS_TOKEN = os.urandom(4).hex()
_TEMPORARY_NAME = re.compile(r"\.edgeclf-[0-9a-f]{16}\.(?P<process_id>\d+)\.part(?:\.\w+)?")


def find_unused_path(path: Path) -> Path:
    """Return `path`, or else the first of `name-2`, `name-3` and so on that does not exist."""
    candidate, numbers = path, count(2)
    while os.path.lexists(candidate):
        stem, ending = path.stem, f"-{next(numbers)}{path.suffix}"
        while stem and len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
            stem = stem[:-1]
        candidate = path.with_name(stem + ending)
    return candidate


def compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def compute_file_hash(path: Path) -> int:
    """Return the 64-bit hash that identifies a training image."""
    return compute_digest(path.read_bytes())


def compute_digest(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


@contextmanager
def lock_file(path: Path, timeout_seconds: float = 30) -> Iterator[None]:
    """Hold an exclusive lock on the file `path`, across threads and processes. Not reentrant.

    The operating system releases the lock when its process dies.
    """
    import filelock  # It imports asyncio, which would slow every start.

    try:
        lock = filelock.FileLock(path, timeout_seconds).acquire()
    except filelock.Timeout as error:
        raise LockError(f"another process has held {path} for {timeout_seconds:g} s") from error
    with lock:
        yield


@contextmanager
def reserve_temporary_path(directory: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a unique hidden path in `directory`, and remove any file there after the block."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f".edgeclf-{_PROCESS_TOKEN}{os.urandom(4).hex()}.{os.getpid()}.part{suffix}"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `path` if the block succeeds."""
    with reserve_temporary_path(path.parent) as temporary_path:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)


def publish_file(temporary_path: Path, target: Path) -> Path:
    """Atomically create `target`, or an unused variant of it, and return the created path."""
    sync_file(temporary_path)
    while True:
        path = find_unused_path(target)
        try:
            os.link(temporary_path, path)  # Unlike a rename, this fails if `path` exists.
        except FileExistsError:
            continue
        except OSError as error:
            if error.errno == errno.EXDEV and temporary_path.parent != target.parent:
                return copy_exclusively(temporary_path, target)
            temporary_path.rename(path)  # FAT has no hard links.
        temporary_path.unlink(missing_ok=True)
        return path


def copy_exclusively(source: Path, target: Path) -> Path:
    """Like `publish_file`, for a copy of `source` with its permissions and modification time."""
    with reserve_temporary_path(target.parent) as temporary_path:
        shutil.copyfile(source, temporary_path)
        status = source.stat()
        with suppress(OSError):  # Some network and FAT mounts refuse to set metadata.
            os.utime(temporary_path, ns=(status.st_atime_ns, status.st_mtime_ns))
            temporary_path.chmod(status.st_mode & 0o777 | 0o600)
        return publish_file(temporary_path, target)


def remove_stale_temporary_files(directory: Path, recursive: bool = False) -> None:
    """Remove the temporary files of killed processes. Symbolic links are not followed."""
    for parent, _, names in os.walk(directory):
        for match in filter(None, map(_TEMPORARY_NAME.fullmatch, names)):
            path, process_id = Path(parent, match[0]), int(match["process_id"])
            with suppress(OSError, OverflowError):
                is_expired = time.time() - path.lstat().st_mtime > _MAX_TEMPORARY_FILE_AGE_SECONDS
                if process_id == os.getpid():
                    is_stale = _PROCESS_TOKEN not in path.name
                else:
                    is_stale = is_expired or not _is_process_running(process_id)
                if is_stale:
                    path.unlink()
        if not recursive:
            break


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _is_process_running(process_id: int) -> bool:
    try:
        if os.name == "posix":  # On Windows, this would terminate the process.
            os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    return True
