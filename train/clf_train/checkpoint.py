"""The checkpoint format: tensors and plain values only, so that reading one executes no code."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clf_runtime.errors import ClfError, ModelError
from clf_runtime.spec import SPEC_KEY, ModelSpec
from clf_runtime.tasks import TASKS
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices, subsample_evenly
from clf_train.models.anomaly import restore_anomaly_model
from clf_train.models.classifier import ClassifierModel, ModelConfig, build_classifier
from clf_train.models.custom_model import is_custom_class
from clf_train.models.factory import resolve_architecture
from clf_train.models.novelty import MahalanobisScorer
from clf_train.models.novelty_v1 import Version1Scorer, find_version_1_layers
from clf_train.models.state_dict import load_weights

MAX_CALIBRATION_SAMPLES = 128
MAX_VALIDATION_SAMPLES = 1500

# Stored key -> field name. The stored keys are the file format and must not change.
_BLUEPRINT_KEYS = {
    "arch": "arch",
    "size": "image_size",
    "classes": "class_count",
    "mean": "mean",
    "std": "std",
    "hidden": "hidden_units",
    "dropout": "dropout",
    "patch_layers": "patch_layers",
    "novelty_layers": "novelty_layers",
    "fine_tuned": "is_fine_tuned",
}
_DATA_KEYS = {
    "root": "root",
    "train": "train_samples",
    "val": "val_samples",
    "trained_on": "trained_on",
    "annotations": "annotation_name",
    "group_column": "group_column",
}


@dataclass(frozen=True)
class DatasetRecord:
    """The samples that export uses: each is a path relative to `root` and a class index."""

    root: str
    train_samples: list[tuple[str, int]]
    val_samples: list[tuple[str, int]]
    trained_on: torch.Tensor | None = None
    """The file hash of every training image. Absent in format version 1."""
    annotation_name: str | None = None
    """The annotation file in `root` that was passed as the dataset, if any."""
    group_column: str | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset, base: "Checkpoint | None" = None) -> "DatasetRecord":
        """After a warm start, the training images of `base` count as trained on."""

        def list_samples(sample_indices: Indices, max_count: int) -> list[tuple[str, int]]:
            return [
                (dataset.get_relative_path(index), dataset.get_single_class_index(index))
                for index in subsample_evenly(sample_indices.tolist(), max_count)
            ]

        trained_indices = np.r_[dataset.train_indices, dataset.unlabeled_indices]
        file_hashes = np.unique(dataset.image_cache.file_hashes[trained_indices]).view(np.int64)
        if base and base.dataset_record.trained_on is not None:
            file_hashes = np.union1d(file_hashes, base.dataset_record.trained_on.numpy())
        return cls(
            str(dataset.manifest.source.absolute()),
            list_samples(dataset.train_indices, MAX_CALIBRATION_SAMPLES),
            list_samples(dataset.val_indices, MAX_VALIDATION_SAMPLES),
            torch.from_numpy(file_hashes),
            path.name if (path := dataset.manifest.annotation_path) else None,
            dataset.manifest.group_column,
        )

    @property
    def training_hashes(self) -> set[int] | None:
        """`trained_on`, as `compute_file_hash` returns them."""
        if self.trained_on is None:
            return None
        return set(self.trained_on.numpy().view(np.uint64).tolist())


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    config: ModelConfig
    model: ClassifierModel
    dataset_record: DatasetRecord

    def to_bytes(self) -> bytes:
        blueprint = {key: getattr(self.config, field) for key, field in _BLUEPRINT_KEYS.items()}
        contents = {
            SPEC_KEY: self.spec.to_json(),
            "blueprint": blueprint,
            "data": {key: getattr(self.dataset_record, field) for key, field in _DATA_KEYS.items()},
            "state_dict": {key: t.cpu().contiguous() for key, t in self.model.state_dict().items()},
        }
        buffer = io.BytesIO()
        torch.save(contents, buffer)
        return buffer.getvalue()


def is_checkpoint(contents: Any) -> bool:
    return isinstance(contents, Mapping) and SPEC_KEY in contents


def restore_checkpoint(
    contents: Mapping[str, Any], path: Path, arch: str | None = None
) -> Checkpoint:
    """A custom class is imported only if the caller names it as `arch`."""
    try:
        spec = ModelSpec.from_json(contents[SPEC_KEY])
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    try:
        blueprint = dict(contents["blueprint"])
        config = ModelConfig(**{_BLUEPRINT_KEYS[key]: value for key, value in blueprint.items()})
        if is_custom_class(config.arch) and not arch:
            raise ModelError(
                f"{path} uses a custom class, and a checkpoint may not select code to execute; "
                f"pass --arch {config.arch}"
            )
        config = replace(config, arch=resolve_architecture(arch or config.arch)[0])
        model = _restore_model(contents, path, spec, config)
        record_fields = {_DATA_KEYS[key]: value for key, value in contents["data"].items()}
        return Checkpoint(spec, config, model, DatasetRecord(**record_fields))
    except ClfError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"{path} is a corrupt checkpoint ({error!r})") from error


def _restore_model(
    contents: Mapping[str, Any], path: Path, spec: ModelSpec, config: ModelConfig
) -> ClassifierModel:
    state_dict = dict(contents["state_dict"])
    if TASKS[spec.task].is_anomaly:
        model: ClassifierModel = restore_anomaly_model(config, spec.input, state_dict["bank"])
    else:
        model = build_classifier(config, spec.task)
    novelty_buffers = {
        key.removeprefix("novelty."): tensor
        for key, tensor in state_dict.items()
        if key.startswith("novelty.")
    }
    if novelty_buffers and json.loads(contents[SPEC_KEY])["format_version"] == 1:
        model.novelty = Version1Scorer(novelty_buffers)
        model.novelty_layers = find_version_1_layers(model.backbone)
    elif novelty_buffers:
        model.novelty = MahalanobisScorer(novelty_buffers)
    load_weights(model, state_dict, path)
    return model
