"""Writing a graph as a complete file in a temporary directory, and measuring it there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from clf_export.graph_editing import read_initializer, write_initializer
from clf_export.loaders.source import SourceModel
from clf_export.onnx_export import serialize_model
from clf_export.parity import (
    ExportMetrics,
    SampleOutputs,
    compute_torch_outputs,
    measure_file,
    require_parity,
)
from clf_export.quantization.accuracy_check import (
    CheckResult,
    PairedOutputs,
    check_accuracy,
    check_anomaly_scores,
)
from clf_export.samples import AugmentedBatches, Samples, sample_augmented_images
from clf_export.targets.fitting import TargetFitter, TargetResult
from clf_runtime.engine.onnx_model import INPUT_NAME
from clf_runtime.engine.providers import CPU, create_session
from clf_runtime.engine.reference import (
    REFERENCE_KEY,
    generate_reference_inputs,
    serialize_reference,
)
from clf_runtime.images.decode import Pixels
from clf_runtime.model_store import ModelStore
from clf_runtime.parallel import count_usable_cpus, map_chunks
from clf_runtime.spec import SPEC_KEY, ModelSpec, Precision
from clf_runtime.tasks import TASKS
from clf_train.models.anomaly import THRESHOLD_BUFFER

_MATCHED_SCORE_FRACTION = 0.1
_CHUNK_SIZE = 8


@dataclass(frozen=True)
class ExportValidator:
    source: SourceModel
    samples: Samples
    temporary_store: ModelStore
    _fp32_batch_outputs: list[SampleOutputs] = field(default_factory=list)

    def verify_parity(self, onnx_model: ir.Model, precision: Precision) -> ExportMetrics:
        metrics, outputs = self._measure_model(
            onnx_model, precision, self.source.spec.novelty_threshold
        )
        require_parity(metrics, outputs, self._expected)
        return metrics

    def check_int8(self, int8_model: ir.Model) -> tuple[ExportMetrics, CheckResult]:
        """Recalibrate the novelty threshold. The FP32 file must have been written."""
        threshold = self.source.spec.novelty_threshold
        if threshold and TASKS[self.source.spec.task].is_anomaly:
            threshold = self._calibrate_anomaly_threshold(int8_model, threshold)
            metrics, outputs = self._measure_model(int8_model, "int8", threshold)
            return metrics, check_anomaly_scores(outputs, self._expected)
        if threshold:
            threshold = self._calibrate_novelty_threshold(int8_model, threshold)
        metrics, outputs = self._measure_model(int8_model, "int8", threshold)
        validation = PairedOutputs(outputs, self._expected, self.samples.class_indices)
        return metrics, check_accuracy(validation, self._run_augmented_batches(int8_model))

    def fit_targets(
        self, onnx_model: ir.Model, precision: Precision, fitter: TargetFitter
    ) -> list[TargetResult]:
        """Rewrite the file of `precision`, whose graph is `onnx_model`, with fitted thresholds."""
        spec = fitter.fit_spec(self.temporary_store.get_onnx_path(precision))
        if spec.novelty_threshold and TASKS[spec.task].is_anomaly:
            _write_anomaly_threshold(onnx_model, spec.novelty_threshold)
        return fitter.verify_file(self._write_file(onnx_model, spec))

    def _measure_model(
        self, onnx_model: ir.Model, precision: Precision, novelty_threshold: float | None
    ) -> tuple[ExportMetrics, SampleOutputs]:
        spec = replace(self.source.spec, precision=precision, novelty_threshold=novelty_threshold)
        return measure_file(self._write_file(onnx_model, spec), spec, self.samples, self._expected)

    def _write_file(self, onnx_model: ir.Model, spec: ModelSpec) -> Path:
        """The file stores its spec, and its own outputs for the reference inputs."""
        reference = _compute_output(
            onnx_model, "probabilities", list(generate_reference_inputs(spec.input))
        )
        metadata = {SPEC_KEY: spec.to_json(), REFERENCE_KEY: serialize_reference(reference)}
        path = self.temporary_store.get_onnx_path(spec.precision)
        path.write_bytes(serialize_model(onnx_model, metadata))
        return path

    def _run_augmented_batches(self, int8_model: ir.Model) -> Iterator[PairedOutputs]:
        def run_model(model_bytes: bytes, images: list[Pixels]) -> SampleOutputs:
            probabilities = _run_session(model_bytes, "probabilities", images).astype(float)
            return SampleOutputs(probabilities, None, self.source.spec.thresholds)

        int8_bytes = serialize_model(int8_model)
        for index, (images, class_indices) in enumerate(self._augmented_batches):
            if index == len(self._fp32_batch_outputs):
                self._fp32_batch_outputs.append(run_model(self._fp32_bytes, images))
            outputs = run_model(int8_bytes, images)
            yield PairedOutputs(outputs, self._fp32_batch_outputs[index], class_indices)

    def _calibrate_anomaly_threshold(self, int8_model: ir.Model, threshold: float) -> float:
        """Quantization adds an offset to every distance."""
        assert self._expected.novelty is not None
        scores = _compute_output(int8_model, "novelty", self.samples.pixels)
        threshold += float(np.mean(scores - threshold * self._expected.novelty))
        _write_anomaly_threshold(int8_model, threshold)
        return threshold

    def _calibrate_novelty_threshold(self, int8_model: ir.Model, threshold: float) -> float:
        """Quantization shifts all scores. The highest decide `unknown`, so they are matched."""
        images, fp32_scores = self._novelty_samples
        scores = _compute_output(int8_model, "novelty", images)
        count = math.ceil(_MATCHED_SCORE_FRACTION * len(scores))
        scale = np.sort(scores)[-count:].sum() / np.sort(fp32_scores)[-count:].sum()
        return threshold * float(scale)

    @cached_property
    def _expected(self) -> SampleOutputs:
        return compute_torch_outputs(self.source.model, self.source.spec, self.samples.pixels)

    @cached_property
    def _augmented_batches(self) -> AugmentedBatches:
        return AugmentedBatches(self.source, self.samples)

    @cached_property
    def _novelty_samples(self) -> tuple[list[Pixels], NDArray[np.float32]]:
        images = sample_augmented_images(self.samples, self.source.spec.input)
        return images, _run_session(self._fp32_bytes, "novelty", images)

    @cached_property
    def _fp32_bytes(self) -> bytes:
        return self.temporary_store.get_onnx_path().read_bytes()


def _write_anomaly_threshold(onnx_model: ir.Model, threshold: float) -> None:
    """The graph computes its probabilities from a copy of the spec's threshold."""
    value = onnx_model.graph.initializers[THRESHOLD_BUFFER]
    write_initializer(value, np.full_like(read_initializer(value), threshold))


def _compute_output(onnx_model: ir.Model, name: str, images: list[Pixels]) -> NDArray[np.float32]:
    return _run_session(serialize_model(onnx_model), name, images)


def _run_session(model_bytes: bytes, name: str, images: list[Pixels]) -> NDArray[np.float32]:
    """One image per thread is faster than intra-op parallelism, above all on a busy machine."""
    session = create_session(model_bytes, CPU, 1)

    def run_chunk(chunk: list[Pixels]) -> list[NDArray[np.float32]]:
        return [session.run([name], {INPUT_NAME: image[None]})[0] for image in chunk]

    return np.concatenate(list(map_chunks(run_chunk, images, count_usable_cpus(), _CHUNK_SIZE)))
