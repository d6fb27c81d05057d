"""The manifest of automatically saved frames, which are the only files that may be evicted."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clf_runtime.file_io import lock_file, write_atomically

logger = logging.getLogger("edgeclf")

MANIFEST_FILE = ".saved.json"

Manifest = dict[str, int | None]
"""Maps a file name to its `st_ctime_ns` when it was saved, if that is known."""


@contextmanager
def edit_manifest(directory: Path) -> Iterator[Manifest]:
    """Yield the manifest of `directory` under a cross-process lock, and save any change."""
    path = directory / MANIFEST_FILE
    directory.mkdir(parents=True, exist_ok=True)
    with lock_file(directory / ".saved.lock"):
        stored_manifest = _read_manifest(path)
        manifest = dict(stored_manifest or {})
        yield manifest
        if manifest != stored_manifest:
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(manifest))


def exempt_from_eviction(path: Path) -> None:
    if path.with_name(MANIFEST_FILE).exists():
        with edit_manifest(path.parent) as manifest:
            manifest.pop(path.name, None)


def _read_manifest(path: Path) -> Manifest | None:
    """Return None if the file is corrupt. It may also be a list of names."""
    try:
        content = json.loads(path.read_bytes())
        manifest = dict.fromkeys(content) if isinstance(content, list) else dict(content.items())
        return {Path(name).name: ctime_ns for name, ctime_ns in manifest.items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError, RecursionError):
        logger.warning("%s is empty or corrupt, so the frames saved until now are all kept", path)
        return None
