"""Export a checkpoint to ONNX files that are verified against torch."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from clf_export.options import Options, PrecisionChoice
from clf_runtime.errors import OptionError, require_extra
from clf_runtime.file_io import PathLike
from clf_runtime.model_store import DEFAULT_CHECKPOINT_NAME
from clf_runtime.spec import Fit

if TYPE_CHECKING:
    from typing import Unpack

    from clf_export.pipeline import Exported

__all__ = ["Options", "export"]


class ExportKeywords(TypedDict, total=False):
    """The fields of `Options`, for type checkers and editors."""

    out: PathLike | None
    data: PathLike | None
    precision: PrecisionChoice
    target_precision: float | str | None
    target_recall: Mapping[str, float | str] | Sequence[str] | None
    no_target: bool
    group_column: str | None
    arch: str | None
    labels: PathLike | None
    size: int | None
    channels: int | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    fit: Fit | None
    trust: bool


def export(
    checkpoint: PathLike = DEFAULT_CHECKPOINT_NAME, **options: "Unpack[ExportKeywords]"
) -> "Exported":
    """Export a checkpoint or `timm:NAME`. If a check fails, raises and writes nothing."""
    export_options = Options(**options)
    for name, path in (("checkpoint", checkpoint), ("data", export_options.data or "")):
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"{name} must be a path, got {type(path).__name__}")
    with require_extra("train,cpu"):
        from clf_export.pipeline import run_export
    return run_export(checkpoint, export_options)
