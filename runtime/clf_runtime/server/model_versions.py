"""The Train tab's list of models: the model store's current files and its previous versions."""

import hashlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from clf_runtime.errors import ModelError
from clf_runtime.file_io import compute_sha256
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.model_store import ModelStore, to_model_id
from clf_runtime.onnx_metadata import read_onnx_spec

_MAX_CACHED_FILES = 1024
_METRICS_KEYS = (
    *("checkpoint_sha256", "start_time", "headline", "train_pictures", "val_pictures"),
    *("test_pictures", "val_correct", "val_unknown", "val_wrong", "val_unknown_share"),
)


def list_model_versions(reloader: ModelReloader) -> list[dict[str, Any]]:
    """One record for each model, newest first. `version` and `report` name store versions.

    The current files have the name "".
    """
    current_store = ModelStore(reloader.path)
    stores = {"": current_store} | {
        version.directory.name: version for version in reversed(current_store.list_versions())
    }
    metrics_by_sha256: dict[str, dict[str, Any]] = {}
    for name, store in stores.items():
        with suppress(OSError):
            metrics = _read_metrics_summary(store.metrics_path, _read_file_key(store.metrics_path))
            report = {"report": name if store.report_path.is_file() else None}
            metrics_by_sha256.setdefault(metrics.get("checkpoint_sha256", ""), metrics | report)

    active_sha256 = None
    if classifier := reloader.classifier:
        active_sha256 = classifier.spec.checkpoint_sha256
        active_sha256 = active_sha256 or hashlib.sha256(classifier.model.model_bytes).hexdigest()
    records: dict[str, dict[str, Any]] = {}
    for name, store in stores.items():
        for path in filter(Path.is_file, store.onnx_paths):
            with suppress(OSError, ModelError):  # A corrupt file cannot be activated.
                sha256, description = _describe_onnx_file(path, _read_file_key(path))
                record = {
                    "version": name,
                    "is_active": sha256 == active_sha256,
                    "file_time": path.stat().st_mtime,
                    "metrics": metrics_by_sha256.get(sha256),
                }
                records.setdefault(sha256, description | record)
    return sorted(records.values(), key=_get_sort_key, reverse=True)


def _get_sort_key(record: dict[str, Any]) -> tuple[float, float]:
    return (record["metrics"] or {}).get("start_time", 0), record["file_time"]


def _read_file_key(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@lru_cache(_MAX_CACHED_FILES)
def _describe_onnx_file(path: Path, file_key: object) -> tuple[str, dict[str, Any]]:
    """An external model has no checkpoint, so the hash of its file identifies it."""
    spec = read_onnx_spec(path)
    sha256 = (spec and spec.checkpoint_sha256) or compute_sha256(path)
    labels = spec.labels if spec else ()
    return sha256, {"id": to_model_id(sha256), "task": spec and spec.task, "labels": labels}


@lru_cache(_MAX_CACHED_FILES)
def _read_metrics_summary(path: Path, file_key: object) -> dict[str, Any]:
    metrics = ModelStore(path.with_suffix("")).read_metrics()
    summary = {key: metrics[key] for key in _METRICS_KEYS if key in metrics}
    options = (metrics.get("recipe") or {}) | (metrics.get("requested") or {})
    return summary | {key: options.get(key) for key in ("arch", "freeze", "preset")}
