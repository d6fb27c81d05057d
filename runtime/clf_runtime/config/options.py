"""The options of `clf-run`. A field declares a flag and a config key, so its name is public.

The class that holds a field sets its scope: per view (`ViewOptions`), top level of the config file
(`ConfigOptions`), or command line only (`RunOptions`).
"""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal, get_args

from clf_runtime.defaults import (
    DEFAULT_HOLD_SECONDS,
    DEFAULT_NOVELTY_LIMIT,
    DEFAULT_RETENTION_DAYS,
    DEFAULT_THRESHOLD,
    DEFAULT_TOP_K,
    DEFAULT_UNKNOWN_POLICY,
    MAX_KEEP_STATE_SECONDS,
    UnknownPolicy,
)
from clf_runtime.flags import SINGLE_USE, make_flag
from clf_runtime.spec import Device, Fit

OutputFormat = Literal["text", "jsonl", "csv"]

# The panels of `--help`.
LIVE, OUTPUT, MODEL = "Cameras and video", "Predictions", "Model"
SERVER, EXTERNAL, DIAGNOSTICS = "Web UI and HTTP API", "External ONNX models", "Diagnostics"

# Markers for the config reader: values that may be TOML arrays, and the three types of path.
NUMBER_LIST, DIRECTORY, MODEL_FILE, CAMERA = "number list", "directory", "model file", "camera"


@dataclass(frozen=True)
class CameraOptions:
    camera: Annotated[
        str | None,
        make_flag("Index, device path, URL, csi:N, video file to loop, or - for MJPEG.", LIVE),
        SINGLE_USE,
        CAMERA,
    ] = None
    camera_mode: Annotated[
        str | None, make_flag("Capture size of a USB or CSI camera, such as 1280x720.", LIVE)
    ] = None
    fps: Annotated[float | None, make_flag("Maximum predictions per second.", LIVE)] = None
    smooth: Annotated[float, make_flag("Average predictions over this many seconds.", LIVE)] = 0.0
    hold: Annotated[
        float, make_flag("Seconds that a label must persist to become the state.", LIVE)
    ] = DEFAULT_HOLD_SECONDS
    unknown_policy: Annotated[
        UnknownPolicy,
        make_flag(f"keep-state delays the state unknown by {MAX_KEEP_STATE_SECONDS} s.", LIVE),
    ] = DEFAULT_UNKNOWN_POLICY
    trigger_only: Annotated[
        bool, make_flag("Classify only on an HTTP or MQTT trigger.", LIVE, "--trigger-only")
    ] = False
    roi: Annotated[
        str | None,
        make_flag("Region of interest: x,y,width,height (0 to 1).", OUTPUT),
        SINGLE_USE,
        NUMBER_LIST,
    ] = None
    collect: Annotated[
        Path | None, make_flag("Serve, and record into this dataset directory.", SERVER), DIRECTORY
    ] = None


@dataclass(frozen=True)
class ModelOptions:
    """Views that are equal in these options share one classifier."""

    top_k: Annotated[int, make_flag("Labels per prediction.", OUTPUT, min=1)] = DEFAULT_TOP_K
    threshold: Annotated[float, make_flag("Lower confidence is unknown.", OUTPUT)] = (
        DEFAULT_THRESHOLD
    )
    novelty_limit: Annotated[
        float, make_flag("Higher novelty is unknown; inf disables the check.", OUTPUT)
    ] = DEFAULT_NOVELTY_LIMIT
    tuned_for: Annotated[
        str | None, make_flag("The model_id that a --novelty-limit above 1 is for.", OUTPUT)
    ] = None
    model: Annotated[str | None, make_flag("The ONNX file.", MODEL), SINGLE_USE, MODEL_FILE] = None
    device: Annotated[Device, make_flag("auto selects a GPU if available.", MODEL)] = "auto"
    provider: Annotated[str | None, make_flag("Execution provider: NAME,key=value.", MODEL)] = None
    threads: Annotated[int | None, make_flag("Default: one per CPU.", MODEL, min=1)] = None
    labels: Annotated[str | None, make_flag("JSON or text label file.", EXTERNAL), MODEL_FILE] = (
        None
    )
    mean: Annotated[
        str | None, make_flag("Subtracted from RGB in 0 to 1.", EXTERNAL), NUMBER_LIST
    ] = None
    std: Annotated[str | None, make_flag("Divisor after --mean.", EXTERNAL), NUMBER_LIST] = None
    size: Annotated[int | None, make_flag("Image size, for a dynamic input.", EXTERNAL)] = None
    fit: Annotated[Fit | None, make_flag("Resize mode. Default: stretch.", EXTERNAL)] = None


@dataclass(frozen=True)
class ViewOptions(ModelOptions, CameraOptions):
    pass


@dataclass(frozen=True)
class ServerOptions:
    serve: Annotated[bool, make_flag("Start the web UI and HTTP API.", SERVER, "--serve")] = False
    show: Annotated[bool, make_flag("Serve, and open a browser.", SERVER, "--show")] = False
    port: Annotated[int, make_flag("0 selects a free port.", SERVER, min=0, max=65535)] = 8000
    host: Annotated[str, make_flag("A non-loopback host requires a token.", SERVER)] = "127.0.0.1"
    token: Annotated[str | None, make_flag("Generated if needed.", SERVER, envvar="CLF_TOKEN")] = (
        None
    )


@dataclass(frozen=True)
class ConfigOptions(ServerOptions, ViewOptions):
    format: Annotated[
        OutputFormat | None, make_flag("Default: text, or no output while serving.", OUTPUT)
    ] = None
    save: Annotated[
        Path | None, make_flag("Write annotated images to this directory.", OUTPUT), DIRECTORY
    ] = None
    changes: Annotated[bool, make_flag("Print only state changes.", LIVE, "--changes")] = False
    frames: Annotated[int | None, make_flag("Stop after this many predictions.", LIVE, min=1)] = (
        None
    )
    mqtt: Annotated[
        str | None, make_flag("Publish to mqtt://HOST:PORT/PREFIX.", LIVE, envvar="CLF_MQTT")
    ] = None
    history_directory: Annotated[
        Path | None, make_flag("Record events and snapshots in this directory.", LIVE), DIRECTORY
    ] = None
    retention_days: Annotated[float, make_flag("Days that the history keeps.", LIVE)] = (
        DEFAULT_RETENTION_DAYS
    )


@dataclass(frozen=True)
class RunOptions(ConfigOptions):
    config: Annotated[Path | None, make_flag("TOML file of options and views.", LIVE)] = None
    sort: Annotated[Path | None, make_flag("Copy images into class directories.", OUTPUT)] = None
    evaluate: Annotated[bool, make_flag("Evaluate a dataset.", DIAGNOSTICS, "--evaluate")] = False
    baseline_model: Annotated[
        str | None, make_flag("With --evaluate: exit 1 if worse than this ONNX file.", DIAGNOSTICS)
    ] = None
    check: Annotated[bool, make_flag("Verify the model's outputs.", DIAGNOSTICS, "--check")] = False
    benchmark: Annotated[bool, make_flag("Time each stage.", DIAGNOSTICS, "--benchmark")] = False


def list_keys(options_class: type) -> list[str]:
    return [field.name for field in fields(options_class)]


def has_marker(key: str, marker: str) -> bool:
    return marker in get_args(RunOptions.__dataclass_fields__[key].type)
