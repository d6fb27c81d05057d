"""Measuring a model on this device: `--evaluate`, `--check` and `--benchmark`."""

import json
import sys
from itertools import islice
from pathlib import Path

import typer

from clf_runtime.classifier import ClassifierLoader
from clf_runtime.commands.predict_files import check_output_directory
from clf_runtime.config.loading import create_loader
from clf_runtime.config.options import OutputFormat
from clf_runtime.config.resolution import ResolvedOptions
from clf_runtime.console import escape_control_characters, print_notice, print_table
from clf_runtime.engine.model_loader import log_model_info
from clf_runtime.engine.reference import check_reference
from clf_runtime.errors import CheckError, DataError, OptionError
from clf_runtime.file_io import PathLike
from clf_runtime.images.discovery import walk_files
from clf_runtime.model_store import ModelStore, find_model_file
from clf_runtime.sinks.formatters import BYTE_ORDER_MARK, format_csv_row, format_text_line

_MAX_BENCHMARK_IMAGES = 32


def evaluate_model(
    load_classifier: ClassifierLoader, options: ResolvedOptions, output_format: OutputFormat
) -> None:
    from clf_runtime.dataset.issues import UNUSED_COLUMNS, log_issues
    from clf_runtime.dataset.manifest import log_classes
    from clf_runtime.dataset.reader import read_dataset
    from clf_runtime.diagnostics.baseline import compare_evaluations
    from clf_runtime.diagnostics.evaluation import evaluate_classifier, select_split
    from clf_runtime.sinks.annotated_images import AnnotatedImageWriter

    inputs, save_directory, baseline_path = options.inputs, options.save, options.baseline_model
    if len(inputs) != 1:
        raise OptionError(
            f"--evaluate takes one dataset (a directory, zip or annotation file), "
            f"got {len(inputs)} inputs"
        )
    if baseline_path == "":
        raise OptionError("--baseline-model must name an ONNX file, got an empty string")
    classifier = load_classifier(options.model)
    log_model_info(classifier.model)
    load_baseline = create_loader(options, classifier.region)
    baseline = load_baseline(baseline_path) if baseline_path else None
    manifest = read_dataset(inputs[0])
    check_output_directory(save_directory, "--save", [manifest.source])
    log_classes(manifest, select_split(manifest))
    log_issues([issue for issue in manifest.issues if issue.key != UNUSED_COLUMNS.key])
    write_image = AnnotatedImageWriter(save_directory).write_image if save_directory else None
    evaluation = evaluate_classifier(classifier, manifest, write_image)
    for prediction in evaluation.decode_failures:
        print_notice(format_text_line(prediction))
    if class_names := evaluation.unmatched_classes:
        print_notice(f"not scored, as the model has no such class: {', '.join(class_names)}")
    record, lines = {"folder": inputs[0], **evaluation.to_record()}, evaluation.format_summary()
    image_lines = [item.format_line() for item in evaluation.misclassifications]
    result = None
    if baseline:
        baseline_evaluation = evaluate_classifier(baseline, manifest)
        result = compare_evaluations(evaluation, baseline_evaluation)
        record |= result.to_record()
        image_lines = [difference.format_line() for difference in result.differences]
        lines.append(result.comparison.format_summary("the baseline"))
        if overlap := baseline_evaluation.describe_overlap():
            print_notice(f"for the baseline, {overlap}")
    if output_format == "jsonl":
        print(json.dumps(record))
        if overlap := evaluation.describe_overlap():
            print_notice(overlap)
    else:
        stream = sys.stdout if output_format == "text" else sys.stderr
        for line in image_lines:
            print(escape_control_characters(line), file=stream)
        _print_rows(evaluation.summary.header, evaluation.summary.rows, output_format)
        print(*map(escape_control_characters, lines), sep="\n", file=stream)
    if result and result.comparison.has_regression:
        raise CheckError(
            f"{classifier.model.path} has significantly fewer correct or more wrong predictions "
            f"than --baseline-model {baseline_path}"
        )
    if evaluation.decode_failures or evaluation.unmatched_classes:
        raise typer.Exit(1)


def check_model(
    load_classifier: ClassifierLoader, model_path: PathLike | None, output_format: OutputFormat
) -> None:
    from clf_runtime.diagnostics.system_info import get_system_info

    system_info = get_system_info()
    if output_format != "jsonl":
        for name, value in system_info.items():
            print(escape_control_characters(f"{name:12} {value}"), flush=True)
    model = load_classifier(model_path).model
    log_model_info(model)
    result = check_reference(model)
    details = f"deviation {result.deviation:.2g}, tolerance {result.tolerance:g}"
    if output_format == "jsonl":
        record = {"deviation": result.deviation, "tolerance": result.tolerance}
        print(json.dumps({**system_info, **record, "passed": result.passed}))
    elif result.passed:
        print(f"{'check':12} passed: {details}")
    if not result.passed:
        raise CheckError(
            f"{model.path} failed the reference check ({details}); copy it again, or try the FP32 "
            "file, --device cpu or another version of ONNX Runtime"
        )


def benchmark_model(
    load_classifier: ClassifierLoader,
    model_path: PathLike | None,
    inputs: list[str],
    output_format: OutputFormat,
) -> None:
    from clf_runtime.diagnostics.benchmark import benchmark_classifier, create_sample_jpeg

    model_paths = [find_model_file(model_path)]
    if not model_path:
        model_paths = list(filter(Path.is_file, ModelStore(model_paths[0]).onnx_paths))
    files = (
        file
        for path in map(Path, inputs)
        for file in (walk_files(path) if path.is_dir() else [path])
    )
    image_paths = list(islice(files, _MAX_BENCHMARK_IMAGES))
    if inputs and not image_paths:
        raise DataError(f"there are no images in {', '.join(inputs)}")
    results = {}
    for path in model_paths:
        classifier = load_classifier(path)
        log_model_info(classifier.model)
        results[path.name] = benchmark_classifier(classifier, image_paths or [create_sample_jpeg()])
    if output_format == "jsonl":
        for file_name, result in results.items():
            print(json.dumps({"file": file_name} | result.to_record()))
        return
    cells: dict[str, list[str]] = {}
    for result in results.values():
        for stage, percentiles in result.stage_percentiles.items():
            cells.setdefault(stage, []).append(" / ".join(f"{ms:.2f}" for ms in percentiles))
        cells.setdefault("images per second", []).append(f"{result.images_per_second:.0f}")
    rows = [[name, *values] for name, values in cells.items()]
    _print_rows(["ms at p50 / p90 / p99", *results], rows, output_format)


def _print_rows(header: list[str], rows: list[list[str]], output_format: OutputFormat) -> None:
    if output_format == "csv":
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        print(BYTE_ORDER_MARK + "\n".join(map(format_csv_row, (header, *rows))))
    else:
        print_table(header, rows)
