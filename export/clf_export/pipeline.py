"""An export from start to end: trace, verify, quantize, verify again, and only then write."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from clf_export.graph_transforms import add_pixel_input
from clf_export.loaders.source import SourceModel, load_source_model
from clf_export.onnx_export import trace_model
from clf_export.options import Options
from clf_export.parity import ExportMetrics
from clf_export.quantization.fp16 import convert_to_fp16
from clf_export.quantization.int8 import generate_int8_candidates
from clf_export.samples import Samples, load_samples
from clf_export.targets.fitting import TargetFitter, TargetResult
from clf_export.targets.held_out import load_held_out_set
from clf_export.validator import ExportValidator
from clf_runtime.errors import CheckError, DataError, OptionError, get_first_line
from clf_runtime.file_io import PathLike
from clf_runtime.model_store import DEFAULT_MODEL_NAME, ModelStore, locate_file
from clf_runtime.onnx_metadata import read_onnx_spec
from clf_runtime.spec import Precision, Target
from clf_train.data.sampling import subsample_evenly
from clf_train.models.grad_cam import GRAD_CAM_IMAGE_COUNT, add_grad_cam

logger = logging.getLogger("edgeclf")


@dataclass(frozen=True)
class Exported:
    path: Path
    """The FP32 file."""
    files: list[ExportMetrics]
    pictures: int
    """The number of validation images."""
    notes: list[str]
    targets: list[TargetResult] = field(default_factory=list)
    """One for each file and target."""
    int8_evidence: str | None = None
    """The measurement on which the INT8 file was accepted."""

    @property
    def best_path(self) -> Path:
        return self.path.with_name(self.files[-1].file)

    @property
    def is_default(self) -> bool:
        return locate_file(DEFAULT_MODEL_NAME).resolve() == self.path.resolve()


@dataclass(frozen=True)
class _Int8Result:
    metrics: ExportMetrics | None
    """None if every candidate was rejected."""
    warning: str | None = None
    evidence: str | None = None
    targets: list[TargetResult] = field(default_factory=list)


def run_export(checkpoint: PathLike, options: Options) -> Exported:
    source = load_source_model(checkpoint, options)
    output_path, model = Path(options.out or source.default_output_path), source.model
    targets = options.parse_targets()
    inherited_targets: tuple[Target, ...] = ()
    if not (targets or options.no_target):
        targets = inherited_targets = _read_replaced_targets(output_path)
    if options.group_column and not targets:
        raise OptionError("--group-column requires --target-precision or --target-recall")
    with tempfile.TemporaryDirectory() as directory:
        fitter = None
        if targets:
            with _explain_target_failure(inherited_targets):
                held_out = load_held_out_set(source, options)
                fitter = TargetFitter.from_request(targets, held_out, source.spec)
        calibration, validation = load_samples(source, options.data, Path(directory))
        if options.precision == "int8" and not calibration:
            raise OptionError("--precision int8 requires calibration images; pass --data")
        logger.info("exporting, and checking parity with torch on %d images", len(validation.paths))
        pixels = subsample_evenly((calibration or validation).pixels, GRAD_CAM_IMAGE_COUNT)
        add_grad_cam(model, np.stack(pixels))
        float_model = trace_model(model, source.spec.input)
        temporary_store = ModelStore(Path(directory, output_path.name))
        validator = ExportValidator(source, validation, temporary_store)

        graphs: dict[Precision, ir.Model] = {"fp32": float_model}
        if options.precision == "fp16":
            graphs["fp16"] = convert_to_fp16(float_model)
        files, target_results = [], []
        for precision, graph in graphs.items():
            onnx_model = add_pixel_input(graph, model)
            files.append(validator.verify_parity(onnx_model, precision))
            if fitter:
                with _explain_target_failure(inherited_targets):
                    target_results += validator.fit_targets(onnx_model, precision, fitter)

        int8_result = _Int8Result(None)
        if options.precision in ("auto", "int8") and calibration:
            int8_result = _export_int8(float_model, validator, calibration, fitter)
        if int8_result.metrics:
            files.append(int8_result.metrics)
        elif options.precision == "int8":
            raise CheckError(f"nothing was written: {int8_result.warning}")
        notes = []
        if int8_result.warning:
            logger.warning("%s", int8_result.warning)
            notes.append(int8_result.warning)

        # Fitted targets change a file's size.
        files = [replace(item, bytes=Path(directory, item.file).stat().st_size) for item in files]
        target_results += int8_result.targets
        exported = Exported(
            output_path, files, len(validation.paths), notes, target_results, int8_result.evidence
        )
        is_int8_rejected = bool(int8_result.warning and not int8_result.metrics)
        _publish_export(exported, temporary_store, source, is_int8_rejected)
    return exported


def _read_replaced_targets(output_path: Path) -> tuple[Target, ...]:
    store = ModelStore(output_path)
    store.recover_files()
    if targets := store.read_targets():
        names = ", ".join(target.format_name() for target in targets)
        logger.info("refitting the target of %s: %s", output_path, names)
    return targets


@contextmanager
def _explain_target_failure(inherited_targets: tuple[Target, ...]) -> Iterator[None]:
    try:
        yield
    except (CheckError, DataError, OptionError) as error:
        if inherited_targets:
            raise CheckError(
                f"nothing was written, as the replaced model's target cannot be refitted: {error}. "
                "To export without a target, pass --no-target"
            ) from error
        raise type(error)(f"nothing was written: {error}") from error


def _export_int8(
    float_model: ir.Model,
    validator: ExportValidator,
    calibration: Samples,
    fitter: TargetFitter | None,
) -> _Int8Result:
    """Select the first candidate that passes the accuracy check, even if it is slow here."""
    model, rejection_reason = validator.source.model, None
    try:
        candidates = generate_int8_candidates(float_model, model, np.stack(calibration.pixels))
        for index, (float_layers, int8_model) in enumerate(candidates):
            metrics, check = validator.check_int8(int8_model)
            if check.is_accepted:
                # Only this candidate is fitted: trying until one fits would invalidate the bound.
                results = validator.fit_targets(int8_model, "int8", fitter) if fitter else []
                warning = f"INT8 passes the accuracy check with {float_layers} kept in FP32"
                return _Int8Result(metrics, warning if index else None, check.evidence, results)
            rejection_reason = check.evidence
            logger.info("INT8 with %s in FP32 is rejected: %s", float_layers, rejection_reason)
    except CheckError as error:
        rejection_reason = str(error)
    except Exception as error:  # The quantizer can raise anything, and the FP32 file is verified.
        rejection_reason = f"quantization failed ({get_first_line(error)})"
    return _Int8Result(None, f"no INT8 file: {rejection_reason}")


def _publish_export(
    exported: Exported, temporary_store: ModelStore, source: SourceModel, is_int8_rejected: bool
) -> None:
    path, store = exported.path, ModelStore(exported.path)
    spec = read_onnx_spec(temporary_store.get_onnx_path())
    assert spec
    hashes = source.dataset_record.training_hashes if source.dataset_record else None
    summary = {
        "pictures": exported.pictures,
        "files": [metrics.to_record() for metrics in exported.files],
        "notes": exported.notes,
        "int8_check": exported.int8_evidence,
        "targets": [result.to_record() for result in exported.targets],
        "checkpoint_sha256": spec.checkpoint_sha256,
        "trained_on": None if hashes is None else [f"{value:016x}" for value in sorted(hashes)],
    }
    contents = {
        path.with_name(metrics.file): (temporary_store.directory / metrics.file).read_bytes()
        for metrics in exported.files
    }
    contents |= {
        store.labels_path: json.dumps(spec.labels, indent=2).encode(),
        store.spec_path: spec.to_json().encode(),
        store.export_summary_path: json.dumps(summary, indent=2).encode(),
    }
    # Other precisions of a different model are stale. Those of the same model stay, unless INT8
    # was just rejected.
    stale_paths = []
    if not path.is_file() or path.read_bytes() != contents[path]:
        stale_paths = store.onnx_paths
    elif is_int8_rejected:
        stale_paths = [store.get_onnx_path("int8")]
    store.publish_files(contents, stale_paths)
