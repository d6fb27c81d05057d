"""The model store: artifact names, lookup, atomic activation, previous versions and rollback."""

import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

from clf_runtime.errors import LockError, ModelError
from clf_runtime.file_io import PathLike, compute_sha256, lock_file, remove_stale_temporary_files
from clf_runtime.file_transaction import FileTransaction
from clf_runtime.onnx_metadata import read_onnx_spec
from clf_runtime.spec import ModelSpec, Precision, Target

MODELS_DIRECTORY = Path("models")
DEFAULT_MODEL_NAME = "model.onnx"
DEFAULT_CHECKPOINT_NAME = "model.pth"

_MODEL_ID_LENGTH = 8


class ModelStore:
    """The artifacts of one model. `path` is its checkpoint or any of its ONNX files.

    A model's id is the start of its checkpoint's SHA-256. A version is a directory in `previous/`
    that holds replaced files of one id.
    """

    def __init__(self, path: PathLike) -> None:
        self.directory = Path(path).parent
        self._stem = Path(path).stem.removesuffix(".int8").removesuffix(".fp16")
        self.path_prefix = self._get_path("").as_posix()
        self.checkpoint_path = self._get_path("pth")
        self.report_path = self._get_path("report.html")
        self.metrics_path = self._get_path("metrics.json")
        self.resume_path = self._get_path("resume.pth")
        self.rejected_path = self._get_path("rejected.pth")
        self.labels_path = self._get_path("labels.json")
        self.spec_path = self._get_path("spec.json")
        self.export_summary_path = self._get_path("export.json")
        self.onnx_paths = [self.get_onnx_path(precision) for precision in ("fp32", "int8", "fp16")]
        self._training_paths = [self.checkpoint_path, self.report_path, self.metrics_path]
        self._sidecar_paths = [self.labels_path, self.spec_path, self.export_summary_path]
        self._all_paths = self._training_paths + self.onnx_paths + self._sidecar_paths
        self._versions_directory = self.directory / "previous"
        self._workspace_directory = self.directory / f".{self._stem}.workspace"
        self._transaction = FileTransaction(self.directory, self._stem)

    def get_onnx_path(self, precision: Precision = "fp32") -> Path:
        return self._get_path("onnx" if precision == "fp32" else f"{precision}.onnx")

    def read_metrics(self) -> dict[str, Any]:
        """Return an empty dictionary if the metrics file is missing or invalid."""
        return _read_record(self.metrics_path)

    def read_targets(self) -> tuple[Target, ...]:
        """Return the targets of the active export, which the next export has to meet."""
        for path in self.onnx_paths:
            with suppress(OSError, ModelError):
                spec = read_onnx_spec(path)
                return spec.targets if spec else ()
        with suppress(OSError, ValueError):  # The ONNX files are corrupt, or were moved away.
            return ModelSpec.from_json(self.spec_path.read_text()).targets
        return ()

    def read_training_hashes(self, checkpoint_sha256: str) -> set[int] | None:
        """Return the file hashes of a checkpoint's training images, if its export recorded them."""
        for store in self._list_stores(checkpoint_sha256):
            summary = _read_record(store.export_summary_path)
            if summary.get("checkpoint_sha256") == checkpoint_sha256:
                with suppress(KeyError, TypeError, ValueError):
                    return {int(text, 16) for text in summary["trained_on"]}
        return None

    def find_training_files(self, checkpoint_sha256: str) -> "ModelStore | None":
        """Return where a checkpoint's report and metrics are: here, or in a previous version."""
        for store in self._list_stores(checkpoint_sha256):
            if store.read_metrics().get("checkpoint_sha256") == checkpoint_sha256:
                return store
        return None

    def find_previous_version(self) -> str | None:
        """Return the name of the most recently replaced version that has another, valid export."""
        active_id = self._read_export_id()
        backup_times = {
            version: path.stat().st_ctime_ns
            for version in self._list_versions()
            for path in filter(Path.is_file, version.onnx_paths)
        }
        for version in sorted(backup_times, key=backup_times.__getitem__, reverse=True):
            model_id = version._read_export_id()
            if model_id is not None and not (model_id and model_id == active_id):
                return version.directory.name
        return None

    def list_versions(self) -> list["ModelStore"]:
        """Oldest first."""
        return self._list_versions()

    def get_version(self, name: str) -> "ModelStore":
        for version in self._list_versions():
            if version.directory.name == name:
                return version
        raise ModelError(f"{self._versions_directory} has no version {name}")

    def activate_files(self, source: "ModelStore", verify: Callable[[Path], None]) -> None:
        """Replace all artifacts by those of `source`, if `verify` accepts each ONNX file."""
        if not (onnx_paths := list(filter(Path.is_file, source.onnx_paths))):
            raise ModelError(f"{source.directory} has no ONNX file")
        for path in onnx_paths:
            verify(path)
        paths = filter(Path.is_file, source._all_paths)
        contents = {self.directory / path.name: path.read_bytes() for path in paths}
        self.publish_files(contents, self._all_paths)

    def publish_files(
        self, contents: dict[Path, bytes], retired_paths: Iterable[Path] = ()
    ) -> Path | None:
        """Write `contents` and remove `retired_paths`, atomically and keeping the old files.

        Returns the version directory of the first file that was replaced, if any.
        """
        with self._transaction.hold_lock():
            remove_stale_temporary_files(self.directory)
            old_paths = filter(Path.is_file, dict.fromkeys([*contents, *retired_paths]))
            old_contents = {path: path.read_bytes() for path in old_paths}
            if old_contents == contents:
                return None
            backups = self._build_backups(old_contents)
            self._transaction.replace_files(backups | contents, old_contents)
        return next((path.parent for path in backups), None)

    def recover_files(self) -> None:
        """Wait for an activation in progress, and clean up after a process that was killed."""
        # Without write access nothing can be recovered, but each ONNX file is whole regardless.
        with suppress(OSError, LockError):
            if self._transaction.is_pending:
                with self._transaction.hold_lock():
                    pass
            if self._workspace_directory.exists():
                with self.open_workspace():
                    pass

    @contextmanager
    def open_workspace(self) -> Iterator["ModelStore"]:
        """Yield a temporary store, in which a model is built before `activate_files`."""
        directory = self._workspace_directory
        self.directory.mkdir(parents=True, exist_ok=True)
        with lock_file(directory.with_name(f"{directory.name}.lock"), timeout_seconds=0):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            try:
                yield ModelStore(directory / self.checkpoint_path.name)
            finally:
                shutil.rmtree(directory, ignore_errors=True)

    def _get_path(self, suffix: str) -> Path:
        return self.directory / f"{self._stem}.{suffix}"

    def _list_versions(self, pattern: str = "*") -> list["ModelStore"]:
        directories = sorted(self._versions_directory.glob(pattern))
        return [ModelStore(directory / self.checkpoint_path.name) for directory in directories]

    def _list_stores(self, checkpoint_sha256: str) -> list["ModelStore"]:
        """Return this store and the previous versions of a checkpoint."""
        model_id = to_model_id(checkpoint_sha256)
        return [self, *(self._list_versions(f"*-{model_id}") if model_id else [])]

    def _read_export_id(self) -> str | None:
        path = next(filter(Path.is_file, self.onnx_paths), None)
        return _read_model_id(path, _get_file_key(path)) if path else None

    def _build_backups(self, contents: dict[Path, bytes]) -> dict[Path, bytes]:
        """Ids are read from the files, since a running process may still use an older model."""
        groups: dict[str, dict[str, bytes]] = defaultdict(dict)
        for path, content in contents.items():
            model_id = self._read_export_id() if path in self._sidecar_paths else ""
            source = self.checkpoint_path if path in self._training_paths else path
            if source in (self.checkpoint_path, *self.onnx_paths) and source.is_file():
                model_id = _read_model_id(source, _get_file_key(source))
            groups[model_id or ""][path.name] = content
        backups: dict[Path, bytes] = {}
        for model_id, files in groups.items():
            directory = self._select_version_directory(model_id, files)
            backups |= {directory / name: content for name, content in files.items()}
        return backups

    def _select_version_directory(self, model_id: str, files: dict[str, bytes]) -> Path:
        """Reuse a version of `model_id` unless that would overwrite a different file."""
        for version in self._list_versions(f"*-{model_id}") if model_id else []:
            paths = filter(Path.exists, (version.directory / name for name in files))
            if all(path.read_bytes() == files[path.name] for path in paths):
                return version.directory
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        prefixes = chain([timestamp], (f"{timestamp}.{number}" for number in count(1)))
        names = (f"{prefix}-{model_id}".rstrip("-") for prefix in prefixes)
        return next(
            path for name in names if not (path := self._versions_directory / name).exists()
        )


def is_reduced_precision_path(path: PathLike) -> bool:
    return Path(path).stem.endswith((".int8", ".fp16"))


def locate_file(name: PathLike) -> Path:
    """Look up a bare file name in `models/` if it is not in the working directory."""
    path = Path(name)
    paths = [path, MODELS_DIRECTORY / path] if os.fspath(name) == path.name else [path]
    for candidate in paths:
        ModelStore(candidate).recover_files()
    return next(filter(Path.exists, paths), path)


def find_model_file(name: PathLike | None) -> Path:
    """A `name` of None selects the default model."""
    if name:
        if not (path := locate_file(name)).is_file():
            raise ModelError(f"there is no model file at {path}")
        return path
    for default_path in ModelStore(DEFAULT_MODEL_NAME).onnx_paths:
        if (path := locate_file(default_path)).is_file():
            return path
    if locate_file(DEFAULT_CHECKPOINT_NAME).is_file():
        raise ModelError("model.pth is not exported yet; run: clf-export model.pth")
    raise ModelError(
        "there is no model.onnx here or in models/. Pass --model FILE, or make one with: "
        "clf-train PHOTOS && clf-export"
    )


def to_model_id(checkpoint_sha256: str) -> str:
    return checkpoint_sha256[:_MODEL_ID_LENGTH] if checkpoint_sha256.isalnum() else ""


def _get_file_key(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@lru_cache(16)
def _read_model_id(path: Path, file_key: object) -> str | None:
    """Return "" for a model with no checkpoint, and None for a corrupt ONNX file."""
    if path.suffix != ".onnx":
        return to_model_id(compute_sha256(path))
    with suppress(ModelError):
        spec = read_onnx_spec(path)
        return to_model_id(spec.checkpoint_sha256) if spec else ""
    return None


def _read_record(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return _read_json_object(path, _get_file_key(path))
    return {}


@lru_cache(8)
def _read_json_object(path: Path, file_key: object) -> dict[str, Any]:
    value = json.loads(path.read_bytes())
    return value if isinstance(value, dict) else {}
