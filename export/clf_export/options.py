"""The options of an export."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from clf_runtime.errors import OptionError
from clf_runtime.file_io import PathLike
from clf_runtime.flags import REPEATED, make_flag, make_numbers_flag, make_path_flag
from clf_runtime.model_store import is_reduced_precision_path
from clf_runtime.spec import Fit, Target

PrecisionChoice = Literal["auto", "fp32", "fp16", "int8"]

_PANEL, _TARGETS = "External checkpoints", "Targets"


@dataclass(frozen=True)
class Options:
    """The flags of `clf-export` and the keywords of `export`. The field names are public."""

    out: Annotated[
        PathLike | None, make_path_flag("The FP32 file. Default: the checkpoint's path, as .onnx.")
    ] = None
    data: Annotated[
        PathLike | None, make_path_flag("The dataset if it has moved, or new held-out images.")
    ] = None
    precision: Annotated[
        PrecisionChoice, make_flag("auto adds INT8 if it passes the accuracy check.")
    ] = "auto"

    target_precision: Annotated[
        float | str | None,
        make_flag(
            "Minimum accuracy of predictions that are not unknown.",
            _TARGETS,
            parser=str,
            metavar="P",
        ),
    ] = None
    target_recall: Annotated[
        Mapping[str, float | str] | Sequence[str] | None,
        make_flag("Minimum recall of a class. Repeatable.", _TARGETS, metavar="CLASS=R"),
        REPEATED,
    ] = None
    no_target: Annotated[
        bool, make_flag("Drop the replaced model's targets.", _TARGETS, "--no-target")
    ] = False
    group_column: Annotated[
        str | None, make_flag("Images with one value count once. Default: training's.", _TARGETS)
    ] = None

    arch: Annotated[
        str | None, make_flag("timm name, torchvision:NAME or file.py:Class.", _PANEL)
    ] = None
    labels: Annotated[
        PathLike | None, make_path_flag("A JSON list or map, or one label per line.", _PANEL)
    ] = None
    size: Annotated[int | None, make_flag("Input size in pixels.", _PANEL)] = None
    channels: Annotated[int | None, make_flag("1 or 3. Default: detected.", _PANEL)] = None
    mean: Annotated[
        tuple[float, ...] | None, make_numbers_flag("Normalization mean (0 to 1).", _PANEL)
    ] = None
    std: Annotated[
        tuple[float, ...] | None, make_numbers_flag("Normalization standard deviation.", _PANEL)
    ] = None
    fit: Annotated[Fit | None, make_flag("Resize mode. Default: stretch.", _PANEL)] = None
    trust: Annotated[bool, make_flag("Load a pickle, which can run code.", _PANEL, "--trust")] = (
        False
    )

    def __post_init__(self) -> None:
        if self.precision not in get_args(PrecisionChoice):
            raise OptionError(f"--precision must be auto, fp32, fp16 or int8, got {self.precision}")
        if self.out and Path(self.out).suffix != ".onnx":
            raise OptionError(f"--out must end in .onnx, got {self.out}")
        if self.out and is_reduced_precision_path(self.out):
            raise OptionError(f"--out must name the FP32 file, not INT8 or FP16, got {self.out}")
        if self.channels not in (None, 1, 3):
            raise OptionError(f"--channels must be 1 or 3, got {self.channels}")
        if len({target.metric for target in self.parse_targets()}) + self.no_target > 1:
            raise OptionError(
                "--target-precision, --target-recall and --no-target are mutually exclusive"
            )

    def parse_targets(self) -> tuple[Target, ...]:
        targets, recalls = [], self.target_recall or ()
        if self.target_precision is not None:
            value = _parse_fraction(self.target_precision, "--target-precision")
            targets.append(Target("precision", None, value))
        if isinstance(recalls, Mapping):
            recalls = [f"{name}={value}" for name, value in recalls.items()]
        for text in [recalls] if isinstance(recalls, str) else recalls:
            name, _, value_text = (part.strip() for part in str(text).rpartition("="))
            if not name:
                raise OptionError(f"--target-recall must be CLASS=R, as in cat=0.99, got {text!r}")
            targets.append(Target("recall", name, _parse_fraction(value_text, "--target-recall")))
        return tuple(targets)


def _parse_fraction(value: float | str, flag: str) -> float:
    """Accept 0.99, 0,99 and 99%."""
    text = str(value).strip().replace(",", ".")
    with suppress(ValueError):
        # An exponent shifts the decimal point exactly, unlike a division.
        fraction = float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
        if 0 < fraction < 1:
            return fraction
    raise OptionError(f"{flag} must be above 0 and below 1, as in 0.99 or 99%, got {value!r}")
