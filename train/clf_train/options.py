"""The training options. A value of None is derived from the dataset."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from clf_runtime.errors import OptionError
from clf_runtime.file_io import PathLike
from clf_runtime.flags import make_flag, make_path_flag
from clf_runtime.spec import MAX_INPUT_SIZE, Device, Fit

DEFAULT_ARCH = "mobilenetv4_conv_small.e2400_r224_in1k"
LARGE_ARCH = "vit_small_patch14_dinov2.lvd142m"
"""The default teacher, and the architecture of the larger presets and of anomaly detection."""

Preset = Literal["fast", "balanced", "accurate"]
Optimizer = Literal["muon", "adamw", "adam", "sgd"]
Flip = Literal["auto", "none", "horizontal", "all"]

Progress = Callable[[str, int, int], None]
"""Called with the stage name, the completed count and the total count."""

EpochCallback = Callable[[dict[str, Any]], None]
"""Called with each entry of `history` in the metrics, plus its number as `epoch`."""

# The panels of `--help`.
_DATA, _MODEL, _TEACHER = "Data", "Model", "Knowledge distillation"
_RECIPE = "Hyperparameters (defaults depend on the dataset)"


def format_flag(option_name: str) -> str:
    return f"--{option_name.replace('_', '-')}"


@dataclass(frozen=True)
class Options:
    """The flags of `clf-train`, and the keywords of `train`."""

    out: Annotated[PathLike, make_path_flag("Output checkpoint.")] = "models/model.pth"
    min_accuracy: Annotated[float, make_flag("Fail below this validation accuracy (0 to 1).")] = 0.0
    resume: Annotated[bool, make_flag("Resume an interrupted run.", None, "--resume")] = False
    seed: Annotated[int, make_flag("Random seed of the split and of training.")] = 0
    device: Annotated[Device, make_flag("auto uses a GPU if one is available.")] = "auto"

    names: Annotated[PathLike | None, make_path_flag("JSON map of display names.", _DATA)] = None
    group_column: Annotated[
        str | None, make_flag("Table column; rows with one value stay in one split.", _DATA)
    ] = None
    size: Annotated[int | None, make_flag("Input image size in pixels.", _DATA)] = None
    fit: Annotated[Fit, make_flag("How images are resized to the input shape.", _DATA)] = "stretch"

    preset: Annotated[Preset, make_flag("Each is larger and slower than the last.", _MODEL)] = (
        "fast"
    )
    arch: Annotated[
        str | None,
        make_flag("timm name, torchvision:NAME, file.py:Class, mlp, lenet or convnet.", _MODEL),
    ] = None
    weights: Annotated[
        PathLike | None,
        make_path_flag("A checkpoint to continue from, or backbone weights.", _MODEL),
    ] = None
    freeze: Annotated[
        bool, make_flag("Freeze the backbone and train only the head (faster).", _MODEL, "--freeze")
    ] = False
    hidden: Annotated[int, make_flag("Units in a hidden layer of the head.", _MODEL)] = 0
    dropout: Annotated[float, make_flag("Dropout rate before the output layer.", _MODEL)] = 0.0

    teacher: Annotated[
        bool | None,
        make_flag("Distill DINOv2-small; usually the default.", _TEACHER, "--teacher/--no-teacher"),
    ] = None
    teacher_arch: Annotated[str | None, make_flag("timm model to distill.", _TEACHER)] = None
    unlabelled: Annotated[
        PathLike | None, make_path_flag("Directory of unlabeled images to distill on.", _TEACHER)
    ] = None

    epochs: Annotated[int | None, make_flag("", _RECIPE)] = None
    batch_size: Annotated[int | None, make_flag("", _RECIPE)] = None
    optimizer: Annotated[Optimizer | None, make_flag("", _RECIPE)] = None
    lr: Annotated[float | None, make_flag("Peak learning rate.", _RECIPE)] = None
    momentum: Annotated[float | None, make_flag("SGD momentum; 0.9 by default.", _RECIPE)] = None
    flip: Annotated[Flip, make_flag("auto selects label-preserving flips.", _RECIPE)] = "auto"
    rotation: Annotated[float, make_flag("Maximum rotation in degrees.", _RECIPE)] = 10.0

    @property
    def is_teacher_requested(self) -> bool:
        return bool(self.teacher or self.teacher_arch or self.unlabelled)

    @property
    def is_fine_tuning_requested(self) -> bool:
        return bool(self.epochs or self.lr or self.optimizer or self.is_teacher_requested)

    @property
    def is_frozen(self) -> bool:
        return self.freeze or self.preset != "fast"

    @property
    def weights_path(self) -> Path | None:
        return Path(self.weights) if self.weights else None

    def __post_init__(self) -> None:
        constraints = {
            "out": ("a path ending in .pth", Path(self.out).suffix == ".pth"),
            "min_accuracy": ("a fraction in [0, 1]", 0 <= self.min_accuracy <= 1),
            "seed": ("in [0, 4294967295]", 0 <= self.seed < 2**32),
            "device": ("auto, cpu or cuda", self.device in get_args(Device)),
            "size": (
                f"in [8, {MAX_INPUT_SIZE}]",
                self.size is None or 8 <= self.size <= MAX_INPUT_SIZE,
            ),
            "fit": ("stretch, crop or pad", self.fit in get_args(Fit)),
            "preset": ("fast, balanced or accurate", self.preset in get_args(Preset)),
            "hidden": (">= 0", self.hidden >= 0),
            "dropout": ("in [0, 1)", 0 <= self.dropout < 1),
            "epochs": (">= 1", self.epochs is None or self.epochs >= 1),
            "batch_size": (">= 2", self.batch_size is None or self.batch_size >= 2),
            "optimizer": (
                "muon, adamw, adam or sgd",
                self.optimizer in (None, *get_args(Optimizer)),
            ),
            "lr": ("> 0", self.lr is None or self.lr > 0),
            "momentum": ("in [0, 1)", self.momentum is None or 0 <= self.momentum < 1),
            "flip": ("auto, none, horizontal or all", self.flip in get_args(Flip)),
            "rotation": ("in [0, 180] degrees", 0 <= self.rotation <= 180),
        }
        for name, (requirement, is_valid) in constraints.items():
            if not is_valid:
                value = getattr(self, name)
                raise OptionError(f"{format_flag(name)} must be {requirement}, got {value}")
        if self.preset != "fast" and self.arch:
            raise OptionError(
                f"--preset {self.preset} conflicts with --arch {self.arch}; remove one"
            )
        if self.momentum is not None and self.optimizer != "sgd":
            raise OptionError(f"--momentum {self.momentum} requires --optimizer sgd")
        if self.is_teacher_requested and self.is_frozen:
            flag = "--freeze" if self.freeze else f"--preset {self.preset}"
            raise OptionError(f"distillation requires a trainable backbone; remove {flag}")
        if self.is_teacher_requested and self.teacher is False:
            raise OptionError(
                "--teacher-arch and --unlabelled require a teacher; remove --no-teacher"
            )
