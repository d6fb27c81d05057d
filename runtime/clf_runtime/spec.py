"""The contract between training, export and the runtime. docs/format.md specifies it."""

import json
import math
from dataclasses import dataclass
from typing import Any, Final, Literal, get_args

from clf_runtime.errors import ModelError

FORMAT_VERSION = 3
SPEC_KEY = "edgeclf.spec"
MAX_INPUT_SIZE = 4096
LUMA_WEIGHTS = (0.299, 0.587, 0.114)

ANOMALY = "anomaly"
ANOMALY_SHARPNESS = 8
"""The odds of an anomaly are the normalized anomaly score to this power."""

Fit = Literal["stretch", "crop", "pad"]
Filter = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Task = Literal["single", "multi", "anomaly"]
QualityIssue = Literal["too dark", "too bright", "blank", "covered", "noise", "no color"]
NO_COLOR: Final = "no color"
Precision = Literal["fp32", "fp16", "int8"]
Metric = Literal["precision", "recall"]
Device = Literal["auto", "cpu", "cuda"]

# The stored keys, in stored order. Each is also a field name, so a renamed field raises an error.
_INPUT_KEYS = (
    "height",
    "width",
    "fit",
    "crop_fraction",
    "sample_range",
    "filter",
    "supersampling_ratio",
)
_MODEL_KEYS = (
    *("labels", "input", "folders", "precision", "checkpoint_sha256"),
    *("novelty_threshold", "unusable", "task", "thresholds"),
    *("confidence_threshold", "review_thresholds", "targets"),
)
_TARGET_KEYS = ("metric", "label", "value", "threshold", "bound", "count")


@dataclass(frozen=True)
class InputSpec:
    """The preprocessing from an image to the model's input pixels."""

    height: int
    width: int
    fit: Fit = "stretch"
    crop_fraction: float = 1.0
    """The fraction of each side that `crop` keeps, once the aspect ratio is matched."""
    sample_range: tuple[float, float] | None = None
    """The sample values that map to 0 and 255 in high-bit-depth images."""
    filter: Filter | None = None
    """For an external model, the Pillow filter that replaces edgeclf's resize."""
    supersampling_ratio: float = 1.0
    """The last resize step supersamples only if it shrinks a side by more than this factor."""

    def __post_init__(self) -> None:
        for name, size in (("height", self.height), ("width", self.width)):
            is_valid = type(size) is int and 1 <= size <= MAX_INPUT_SIZE
            _check_field(is_valid, f"input {name}", f"1 to {MAX_INPUT_SIZE} pixels", size)
        _check_choice("fit", self.fit, get_args(Fit))
        is_valid = _is_finite(self.crop_fraction) and 0.1 <= self.crop_fraction <= 1
        _check_field(is_valid, "crop_fraction", "in [0.1, 1]", self.crop_fraction)
        _check_choice("filter", self.filter, (None, *get_args(Filter)))
        is_valid = _is_finite(ratio := self.supersampling_ratio) and ratio >= 1
        _check_field(is_valid, "supersampling_ratio", "at least 1", ratio)
        if (bounds := self.sample_range) is not None:
            is_valid = _is_number_tuple(bounds, 2) and bounds[0] < bounds[1]
            _check_field(is_valid, "sample_range", "two increasing numbers", bounds)


@dataclass(frozen=True)
class Target:
    """A minimum precision or recall. The last three fields are set when it is fitted."""

    metric: Metric
    label: str | None
    """For recall, the class."""
    value: float
    threshold: float = 0.0
    bound: float = 0.0
    """The one-sided lower confidence bound of the metric."""
    count: int = 0
    """The number of independent images behind `bound`."""

    def __post_init__(self) -> None:
        _check_choice("target metric", self.metric, get_args(Metric))
        is_valid = _is_name_tuple((self.label,)) if self.metric == "recall" else self.label is None
        _check_field(is_valid, "target label", "a name for recall, and else null", self.label)
        is_valid = _is_finite(self.value) and 0 < self.value < 1
        _check_field(is_valid, "target value", "in (0, 1)", self.value)
        results = self.threshold, self.bound, self.count
        _check_field(_is_number_tuple(results, 3), "target results", "numbers", results)

    def to_record(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _TARGET_KEYS}

    def format_name(self) -> str:
        return f"{100 * self.value:g}% {self.metric}" + (f" of {self.label}" if self.label else "")

    def format_flag(self) -> str:
        """Return the argument of `clf-export` that requests this target."""
        prefix = f"{self.label}=" if self.label else ""
        return f"--target-{self.metric}={prefix}{self.value}"


@dataclass(frozen=True)
class ModelSpec:
    """Everything besides the graph that decides a prediction."""

    labels: tuple[str, ...]
    input: InputSpec
    folders: tuple[str, ...] = ()
    """Each class's name in the training dataset, where `labels` are display names."""
    precision: Precision = "fp32"
    checkpoint_sha256: str = ""
    novelty_threshold: float | None = None
    """An image whose `novelty` output exceeds this is out of distribution."""
    unusable: tuple[QualityIssue, ...] = ()
    """The quality issues that make a prediction unknown: those that no class resembles."""
    task: Task = "single"
    thresholds: tuple[float, ...] = ()
    """For `multi`, the probability from which each label applies."""
    confidence_threshold: float = 0.0
    """A prediction with a lower confidence is unknown."""
    review_thresholds: tuple[float, ...] = ()
    """For `single`, the probability from which each label makes another's prediction unknown."""
    targets: tuple[Target, ...] = ()
    """The targets that the thresholds were fitted to."""

    def __post_init__(self) -> None:
        is_valid = _is_name_tuple(self.labels) and bool(self.labels)
        _check_field(is_valid, "labels", "a list of names", self.labels)
        is_valid = _is_name_tuple(self.folders) and len(self.folders) in (0, len(self.labels))
        _check_field(is_valid, "folders", "one name for each label", self.folders)
        _check_choice("precision", self.precision, get_args(Precision))
        is_valid = isinstance(self.checkpoint_sha256, str)
        _check_field(is_valid, "checkpoint_sha256", "a string", self.checkpoint_sha256)
        threshold = self.novelty_threshold
        is_valid = threshold is None or (_is_finite(threshold) and threshold > 0)
        _check_field(is_valid, "novelty_threshold", "> 0", threshold)
        _check_field(isinstance(self.unusable, tuple), "unusable", "a list", self.unusable)
        for quality_issue in self.unusable:
            _check_choice("unusable", quality_issue, get_args(QualityIssue))
        _check_choice("task", self.task, get_args(Task))
        count = len(self.labels) if self.task == "multi" else 0
        _check_probabilities("thresholds", self.thresholds, count)
        count = len(self.labels) if self.task == "single" and self.review_thresholds else 0
        _check_probabilities("review_thresholds", self.review_thresholds, count)
        _check_probabilities("confidence_threshold", (self.confidence_threshold,), 1)
        if self.task == "anomaly" and (len(self.labels) != 2 or threshold is None):
            raise ModelError(
                "an anomaly model needs 2 labels and a novelty_threshold, "
                f"got {len(self.labels)} labels and {threshold}"
            )

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.folders or self.labels

    def to_record(self) -> dict[str, Any]:
        input_record = {key: getattr(self.input, key) for key in _INPUT_KEYS}
        targets = [target.to_record() for target in self.targets]
        record = {key: getattr(self, key) for key in _MODEL_KEYS}
        return record | {"input": input_record, "targets": targets}

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **self.to_record()})

    @classmethod
    def from_json(cls, text: str) -> "ModelSpec":
        try:
            stored = json.loads(text)
            version = stored["format_version"]
            is_valid = type(version) is int and version >= 1
            _check_field(is_valid, "format_version", "a positive integer", version)
            if version > FORMAT_VERSION:
                raise ModelError(
                    f"it has format version {version} and this edgeclf reads up to "
                    f"{FORMAT_VERSION}; upgrade edgeclf"
                )
            input_spec = InputSpec(**_read_fields(stored["input"], _INPUT_KEYS))
            records = stored.get("targets", ())
            targets = [Target(**_read_fields(record, _TARGET_KEYS)) for record in records]
            fields = {**stored, "input": input_spec, "targets": targets}
            return cls(**_read_fields(fields, _MODEL_KEYS))
        except ModelError:
            raise
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ModelError("its model spec is corrupt") from error


def _read_fields(stored: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    values = {key: stored[key] for key in keys if key in stored}
    return {key: tuple(value) if type(value) is list else value for key, value in values.items()}


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_number_tuple(values: object, length: int) -> bool:
    return isinstance(values, tuple) and len(values) == length and all(map(_is_finite, values))


def _is_name_tuple(values: object) -> bool:
    return isinstance(values, tuple) and all(isinstance(name, str) and name for name in values)


def _check_probabilities(name: str, values: tuple[float, ...], count: int) -> None:
    is_valid = _is_number_tuple(values, count) and all(0 <= value <= 1 for value in values)
    _check_field(is_valid, name, f"{count} probabilities", values)


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    _check_field(value in choices, name, f"one of {', '.join(map(str, choices))}", value)


def _check_field(is_valid: bool, name: str, requirement: str, value: object) -> None:
    if not is_valid:
        raise ModelError(f"{name} must be {requirement}, got {value!r:.80}")
