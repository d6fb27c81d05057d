"""A training run: read the dataset, audit it, train the task's model, and save the artifacts."""

import hashlib
import itertools
import json
import logging
import os
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clf_runtime.console import format_command
from clf_runtime.dataset.issues import log_issues
from clf_runtime.dataset.manifest import log_classes, log_split_counts
from clf_runtime.errors import CheckError, OptionError
from clf_runtime.file_io import PathLike
from clf_runtime.model_store import ModelStore
from clf_train.checkpoint import Checkpoint
from clf_train.data.audit import audit_dataset
from clf_train.data.builder import build_dataset, read_training_manifest, select_unlabeled_samples
from clf_train.data.display_names import read_display_names, resolve_display_names
from clf_train.data.image_cache import ImageCache
from clf_train.data.image_statistics import ImageStatistics, compute_image_statistics
from clf_train.data.target_encoding import select_target_encoding
from clf_train.models.custom_model import is_custom_class
from clf_train.options import EpochCallback, Options, Progress
from clf_train.report.interface import TrainingReport
from clf_train.report.metrics_file import add_run_metadata
from clf_train.report.validation_scope import describe_validation_limit
from clf_train.tasks import TASKS
from clf_train.training import distributed
from clf_train.training.context import TaskContext
from clf_train.training.warm_start import (
    find_trained_samples,
    inherit_options,
    load_base_checkpoint,
)

logger = logging.getLogger("edgeclf")


@dataclass(frozen=True)
class Trained:
    checkpoint: Path
    report: Path
    metrics: dict[str, Any]
    summary: list[str]
    """The lines that `clf-train` prints at the end."""


def run_training(
    source: PathLike, options: Options, progress: Progress, epoch_callback: EpochCallback
) -> Trained:
    start_time = time.monotonic()
    _require_writable(Path(options.out))
    with distributed.init_distributed_device(options.device) as device, ExitStack() as resources:
        with distributed.run_local_primary_first():
            if base := load_base_checkpoint(options):
                options = inherit_options(options, base)
            manifest = read_training_manifest(source, progress, options.group_column)
            log_classes(manifest)
            display_names = read_display_names(manifest, options.names)
            train_paths = [sample.path for sample in manifest.samples if sample.split == "train"]
            statistics = compute_image_statistics(train_paths)
            if base and base.spec.input.sample_range:
                statistics = replace(statistics, sample_range=base.spec.input.sample_range)
            _log_bit_depth(statistics)
            # `_unlabelled` collects out-of-distribution frames, so it is used only on request.
            manifest = select_unlabeled_samples(
                manifest, options.is_teacher_requested, options.unlabelled
            )

            task = TASKS[select_target_encoding(manifest)]
            input_spec = task.resolve_input_spec(manifest, statistics, options)
            paths = [sample.path for sample in manifest.samples]
            image_cache = ImageCache(manifest.source, paths, input_spec, progress)
            resources.enter_context(closing(image_cache))
            was_trained_on = find_trained_samples(base, manifest, image_cache) if base else None
            dataset = build_dataset(manifest, image_cache, options, was_trained_on)
            issues = audit_dataset(dataset, display_names)
            labels = resolve_display_names(dataset.class_names, display_names)
            log_split_counts(dataset.count_per_split())
            log_issues(issues)

        callback = _number_epochs(epoch_callback)
        context = TaskContext(
            options, dataset, labels, issues, statistics, device, progress, callback, base
        )
        checkpoint, report = task.train_model(context)
        if limit := describe_validation_limit(dataset):
            report = replace(report, summary_lines=[("caution", limit), *report.summary_lines])
        return _save_artifacts(checkpoint, report, options, round(time.monotonic() - start_time, 1))


def _number_epochs(callback: EpochCallback) -> EpochCallback:
    numbers = itertools.count(1)
    return lambda record: callback({"epoch": next(numbers), **record})


def _require_writable(output_path: Path) -> None:
    directory = next(parent for parent in output_path.absolute().parents if parent.exists())
    if output_path.is_dir() or not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise OptionError(f"cannot write {output_path}; choose another --out")


def _log_bit_depth(statistics: ImageStatistics) -> None:
    prefix = f"images with more than 8 bits per channel: {statistics.high_bit_depth_count}"
    if statistics.sample_range:
        logger.info("%s; values %g to %g are scaled to 0 to 255", prefix, *statistics.sample_range)
    elif statistics.high_bit_depth_count:
        logger.warning("%s, too few to estimate a value range; using the format's range", prefix)


def _save_artifacts(
    checkpoint: Checkpoint, report: TrainingReport, options: Options, seconds: float
) -> Trained:
    output_path, is_rejected = Path(options.out), report.val_accuracy < options.min_accuracy
    path = ModelStore(output_path).rejected_path if is_rejected else output_path
    store, backup_directory = ModelStore(path), None
    if distributed.get_rank() == 0:
        content = checkpoint.to_bytes()
        sha256 = hashlib.sha256(content).hexdigest()
        metrics = add_run_metadata(report.metrics, options, seconds, sha256)
        metrics_json = json.dumps(metrics, indent=2).encode()
        contents = {path: content, store.report_path: report.html, store.metrics_path: metrics_json}
        backup_directory = store.publish_files(contents)
        ModelStore(output_path).resume_path.unlink(missing_ok=True)
    else:
        metrics = add_run_metadata(report.metrics, options, seconds, None)
    distributed.wait_for_processes()  # torchrun terminates all processes as soon as one fails.
    if is_rejected:
        raise CheckError(
            f"validation accuracy {report.val_accuracy:.1%} is below {options.min_accuracy:.1%} "
            f"(--min-accuracy); saved as {path}, see {store.report_path}"
        )

    arch, lines = checkpoint.config.arch, list(report.summary_lines)
    arch_flags = ["--arch", arch] if is_custom_class(arch) else []
    if report.has_comparison and backup_directory:
        arguments = [backup_directory / path.name, "--out", store.get_onnx_path()]
        lines.append(("rollback", format_command(["clf-export", *arch_flags, *arguments])))
    lines += [
        ("saved", f"{path}, after {seconds:.0f} s"),
        ("report", str(store.report_path)),
        ("next", format_command(["clf-export", path, *arch_flags])),
    ]
    summary = [f"{heading:11} {text}" for heading, text in lines]
    return Trained(path, store.report_path, metrics, summary)
