"""Adapter for ONNX classifiers that edgeclf did not export."""

import ast
import logging
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clf_runtime.engine.image_metadata import convert_srgb_to_linear, parse_image_metadata
from clf_runtime.engine.output_activation import ANOMALIB_SCORE, Outputs, build_score_decoder
from clf_runtime.errors import ModelError, OptionError
from clf_runtime.name_matching import NORMAL_CLASS_NAMES, is_normal_class
from clf_runtime.spec import ANOMALY, LUMA_WEIGHTS, Fit, InputSpec, ModelSpec

logger = logging.getLogger("edgeclf")

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
# A larger mean or std was meant for pixels in [0, 255].
_MAX_NORMALIZATION_VALUE = 2


@dataclass(frozen=True)
class Preprocessing:
    """An external model's preprocessing. Its input is `(pixel / 255 - mean) / std`."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    size: int | None = None
    fit: Fit | None = None

    def __post_init__(self) -> None:
        flags = {"--mean": self.mean or (), "--std": self.std or ()}
        for flag, values in flags.items():
            if len(values) not in (0, 1, 3):
                raise OptionError(f"{flag} takes one number or three, got {len(values)}")
        if self.std and not all(value > 0 for value in self.std):
            raise OptionError(f"--std must be > 0, got {self.std}")
        if max((*flags["--mean"], *flags["--std"], 0)) > _MAX_NORMALIZATION_VALUE:
            corrected = " ".join(
                f"{flag} {','.join(f'{value / 255:.4g}' for value in values)}"
                for flag, values in flags.items()
                if values
            )
            raise OptionError(f"pixel values are in [0, 1], so divide by 255: {corrected}")

    def get_normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        if not (self.mean and self.std):
            raise ModelError(
                "it does not store its input normalization; pass --mean and --std "
                "(ImageNet: --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225; "
                "Teachable Machine: --mean 0.5 --std 0.5 --fit crop; plain 0 to 1: --mean 0 "
                "--std 1; Keras with its own Rescaling layer: --mean 0 --std 0.003922)"
            )
        return self.mean, self.std


@cache  # Logs once, although each reload and provider opens the model again.
def resolve_default_fit() -> Fit:
    logger.warning(
        "assuming --fit stretch, since the model does not store how it resizes images; "
        "pass --fit crop or --fit pad if it was trained that way"
    )
    return "stretch"


def is_binary_output(output_count: int, labels: tuple[str, ...]) -> bool:
    """Return whether a single output scores the second of two labels."""
    return output_count == 1 and len(labels) == 2


def build_external_spec(
    labels: tuple[str, ...], input_spec: InputSpec, output_count: int, has_sigmoid: bool
) -> ModelSpec:
    """Sigmoid outputs give a multi-label model, unless they are one binary output."""
    if is_binary_output(output_count, labels):
        return ModelSpec(labels, input_spec)
    if output_count != len(labels):
        raise ModelError(f"it has {output_count} outputs but {len(labels)} labels")
    if has_sigmoid:
        return ModelSpec(labels, input_spec, task="multi", thresholds=(0.5,) * len(labels))
    return ModelSpec(labels, input_spec)


class _InputLayout(NamedTuple):
    is_channels_first: bool
    channel_count: int


class ExternalModelAdapter:
    """Gives a graph edgeclf's interface: `uint8` pixels in, probabilities out."""

    def __init__(
        self,
        session: Any,
        model_bytes: bytes,
        labels: tuple[str, ...] | None,
        preprocessing: Preprocessing,
    ) -> None:
        metadata = session.get_modelmeta().custom_metadata_map
        if "names" in metadata and "task" in metadata:
            labels, preprocessing = _read_ultralytics_metadata(metadata, labels, preprocessing)
        self._output_names = [
            output.name for output in session.get_outputs() if output.type.startswith("tensor")
        ]
        self._image_metadata = parse_image_metadata(metadata)
        stored_normalization = self._image_metadata.normalization
        if is_anomalib := ANOMALIB_SCORE in self._output_names:  # Its graph normalizes the input.
            labels = labels or (NORMAL_CLASS_NAMES[0], ANOMALY)
            stored_normalization = stored_normalization or (0, 1)
        graph_input, *extra_inputs = session.get_inputs()
        if extra_inputs or len(graph_input.shape) != 4 or graph_input.type not in _DTYPES:
            raise ModelError("it is not an image classifier: it must take one batch of images")
        if not labels:
            raise ModelError("it stores no labels; pass --labels FILE")
        self._input_name, self._dtype = graph_input.name, _DTYPES[graph_input.type]
        if self._dtype is not np.uint8:
            mean, std = _resolve_normalization(preprocessing, stored_normalization)
            self._scale, self._shift = 1 / (255 * std), -mean / std
        shape = [size if isinstance(size, int) and size > 0 else None for size in graph_input.shape]
        self._batch_size = shape[0] or 1
        self._layout, height, width = self._infer_layout(session, shape, preprocessing)

        probes = self._run_images(session, _generate_probe_images(height, width))
        self._decoder = build_score_decoder(model_bytes, probes, len(labels))
        score_count, has_sigmoid = self._decoder.score_count, self._decoder.kind == "independent"
        if len(labels) == 1 and not has_sigmoid:
            raise ModelError("it has one output; give two labels, the negative one first")
        self._is_binary = is_binary_output(score_count, labels)
        if is_anomalib and self._is_binary and is_normal_class(labels[1]):
            labels = labels[::-1]
        fit = preprocessing.fit or ("stretch" if is_anomalib else resolve_default_fit())
        input_spec = InputSpec(height, width, fit)
        self.spec = build_external_spec(labels, input_spec, score_count, has_sigmoid)

    def run_batch(self, session: Any, batch: NDArray[np.uint8]) -> NDArray[np.float32]:
        outputs = self._run_images(session, batch)
        return self._decoder.compute_probabilities(outputs, self._is_binary)

    def _infer_layout(
        self, session: Any, shape: list[int | None], preprocessing: Preprocessing
    ) -> tuple[_InputLayout, int, int]:
        """Also return the height and width. With dynamic axes, each possible layout is tried."""
        layouts = [
            _InputLayout(is_channels_first, channel_count)
            for is_channels_first in ((False, True) if shape[3] in (1, 3) else (True, False))
            for channel_count in (3, 1)
            if shape[1 if is_channels_first else 3] in (channel_count, None)
        ]
        first_error = None
        for layout in layouts:
            sizes = shape[2:] if layout.is_channels_first else shape[1:3]
            height, width = (size or preprocessing.size for size in sizes)
            if not (height and width):
                raise ModelError("it has a dynamic input size; pass --size")
            try:
                self._run_image(session, np.zeros((height, width, 3), np.uint8), layout)
                return layout, height, width
            except Exception as error:  # ONNX Runtime's errors share no narrower base.
                first_error = first_error or error
        raise first_error or ModelError(f"its input must have 1 or 3 channels, got shape {shape}")

    def _run_images(self, session: Any, images: NDArray[np.uint8]) -> Outputs:
        # One image at a time, because most exports fix the batch size.
        rows = [self._run_image(session, pixels, self._layout) for pixels in images]
        return dict(zip(self._output_names, map(np.stack, zip(*rows, strict=True)), strict=True))

    def _run_image(
        self, session: Any, pixels: NDArray[Any], layout: _InputLayout
    ) -> list[NDArray[Any]]:
        if self._image_metadata.is_linear:
            pixels = convert_srgb_to_linear(pixels)
        if layout.channel_count == 1:
            pixels = (pixels @ np.array(LUMA_WEIGHTS, np.float32))[..., None].round()
        if self._dtype is not np.uint8:
            pixels = pixels * self._scale + self._shift
        if self._image_metadata.is_bgr:
            pixels = pixels[..., ::-1]
        if layout.is_channels_first:
            pixels = pixels.transpose(2, 0, 1)
        batch = np.ascontiguousarray(np.repeat([pixels], self._batch_size, 0), self._dtype)
        outputs = session.run(self._output_names, {self._input_name: batch})
        return [output.ravel()[: output.size // self._batch_size] for output in outputs]


def _generate_probe_images(height: int, width: int) -> NDArray[np.uint8]:
    """Black, white and noise, whose outputs show the range of the model's scores."""
    images = np.random.default_rng(0).integers(256, size=(3, height, width, 3), dtype=np.uint8)
    images[0], images[1] = 0, 255
    return images


def _resolve_normalization(
    preprocessing: Preprocessing, stored: tuple[float, float] | None
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The options override the stored mean and std, since metadata cannot express ImageNet's."""
    if stored and not (preprocessing.mean or preprocessing.std):
        preprocessing = Preprocessing(stored[:1], stored[1:])
    mean, std = (np.array(row, np.float32) for row in preprocessing.get_normalization())
    if stored and not (np.allclose(mean, stored[0], 0.01) and np.allclose(std, stored[1], 0.01)):
        logger.warning("--mean and --std override the model's own mean %.4g and std %.4g", *stored)
    return mean, std


def _read_ultralytics_metadata(
    metadata: dict[str, str], labels: tuple[str, ...] | None, preprocessing: Preprocessing
) -> tuple[tuple[str, ...], Preprocessing]:
    """Ultralytics stores Python literals, takes a center crop and scales to [0, 1]."""
    if metadata["task"] != "classify":
        raise ModelError(f"it is an Ultralytics {metadata['task']} model, not a classifier")
    try:
        names = ast.literal_eval(metadata["names"])
        labels = labels or tuple(str(names[index]) for index in range(len(names)))
        size = int(ast.literal_eval(metadata["imgsz"])[0])
    except (ValueError, SyntaxError, TypeError, LookupError) as error:
        raise ModelError("its Ultralytics metadata is corrupt") from error
    overrides = {name: value for name, value in vars(preprocessing).items() if value}
    return labels, replace(Preprocessing((0.0,), (1.0,), size, "crop"), **overrides)
