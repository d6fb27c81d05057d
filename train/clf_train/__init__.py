"""Train an image classifier."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from clf_runtime.errors import require_extra
from clf_runtime.file_io import PathLike
from clf_runtime.spec import Device, Fit
from clf_train.options import EpochCallback, Flip, Optimizer, Options, Preset, Progress

if TYPE_CHECKING:
    from typing import Unpack

    from clf_train.pipeline import Trained

__all__ = ["Options", "train"]

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


class IndexedDataset(Protocol):
    """A sequence of (image, label), a Hugging Face `Dataset`, or a map of splits to either."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class TrainKeywords(TypedDict, total=False):
    """The fields of `Options`, for type checkers and editors."""

    out: PathLike
    min_accuracy: float
    resume: bool
    seed: int
    device: Device
    names: PathLike | None
    group_column: str | None
    size: int | None
    fit: Fit
    preset: Preset
    arch: str | None
    weights: PathLike | None
    freeze: bool
    hidden: int
    dropout: float
    teacher: bool | None
    teacher_arch: str | None
    unlabelled: PathLike | None
    epochs: int | None
    batch_size: int | None
    optimizer: Optimizer | None
    lr: float | None
    momentum: float | None
    flip: Flip
    rotation: float


def train(
    data: PathLike | IndexedDataset = "data",
    options: Options | None = None,
    *,
    progress: Progress | None = None,
    epoch_callback: EpochCallback | None = None,
    **overrides: "Unpack[TrainKeywords]",
) -> "Trained":
    """Train on the dataset `data`, and write the checkpoint, metrics and report.

    `overrides` are fields of `Options`, and take precedence over `options`.
    """
    options = replace(options or Options(), **overrides)
    progress = progress or (lambda stage, completed, total: None)
    with require_extra("train,cpu"):
        from clf_train.data.in_memory import cache_dataset
        from clf_train.pipeline import run_training
    source = data if isinstance(data, str | os.PathLike) else cache_dataset(data, progress)
    return run_training(source, options, progress, epoch_callback or (lambda record: None))
