"""The keys of `model.metrics.json`. They are a stored format, which other programs read."""

import time
from typing import Any

import torch

from clf_runtime.dataset.issues import DatasetIssue
from clf_runtime.outcomes import ModelComparison
from clf_runtime.spec import ModelSpec
from clf_train.data.dataset import Dataset
from clf_train.evaluation.label_issues import LabelIssue
from clf_train.evaluation.metrics import (
    HeldOutEvaluations,
    MultiLabelEvaluation,
    SingleLabelEvaluation,
    compute_calibration_error,
)
from clf_train.options import Options
from clf_train.report.interface import ReportInputs
from clf_train.report.validation_scope import describe_validation_limit

Record = dict[str, Any]


def build_overview_record(
    dataset: Dataset, issues: list[DatasetIssue], headline: str, recommendations: list[str]
) -> Record:
    problems = {issue.key: issue.cases for issue in issues if issue.is_problem}
    files = {key: [case.files for case in cases if case.files] for key, cases in problems.items()}
    return {
        "headline": describe_validation_limit(dataset) or headline,
        "next_steps": recommendations,
        "train_pictures": len(dataset.train_indices),
        "audit": {key: [case.text for case in cases] for key, cases in problems.items()},
        "audit_files": {key: groups for key, groups in files.items() if groups},
        "val_groups": dataset.count_groups(dataset.val_indices),
        "val_files": list(map(dataset.get_file_name, dataset.val_indices)),
    }


def build_training_record(inputs: ReportInputs, comparison: ModelComparison | None) -> Record:
    recipe, result, policy = inputs.recipe, inputs.result, inputs.result.augmentation_policy
    resolved_options = {"weights": recipe.weights and recipe.weights.name, "flip": policy.flip}
    record: Record = {
        "comparison": comparison.to_record() if comparison else None,
        "teacher_val_accuracy": result.teacher_scores.accuracy if result.teacher_scores else None,
        "recipe": recipe.to_record() | resolved_options,
        "held_back": policy.get_restricted_augmentations(inputs.checkpoint.spec.labels),
        "kept": result.selected_checkpoint,
        "best_epoch": result.best_epoch,
        "history": [epoch.to_record() for epoch in result.epochs],
    }
    if result.teacher_cost:
        record["teacher_parameters"] = result.teacher_cost.parameter_count
        record["teacher_slowdown"] = result.teacher_cost.slowdown
    return record


def build_single_label_record(
    dataset: Dataset,
    evaluations: HeldOutEvaluations[SingleLabelEvaluation],
    label_issues: list[LabelIssue],
) -> Record:
    record: Record = {}
    for split, evaluation in evaluations.splits.items():
        values = _build_evaluation_record(evaluation) | {"recall": evaluation.recalls}
        values |= evaluation.outcome_counts.to_record()
        record |= {f"{split}_{key}": value for key, value in values.items()}
    return record | {
        "changes": {
            name: _build_evaluation_record(evaluation)
            for name, evaluation in evaluations.augmentations.items()
        },
        "too_few_to_know": evaluations.splits["val"].metrics.underrepresented_labels,
        "suspects": [
            {
                "file": dataset.get_file_name(issue.sample_index),
                "label": dataset.format_labels(issue.sample_index, dataset.class_names),
                "suggested": dataset.class_names[issue.suggested_class],
            }
            for issue in label_issues
        ],
    }


def build_multi_label_record(
    spec: ModelSpec, evaluations: HeldOutEvaluations[MultiLabelEvaluation]
) -> Record:
    record: Record = {}
    for split, evaluation in evaluations.splits.items():
        values = evaluation.metrics.to_record() | {"pictures": len(evaluation.variants)}
        values |= evaluation.outcome_counts.to_record()
        record |= {f"{split}_{key}": value for key, value in values.items()}
    return record | {
        "thresholds": dict(zip(spec.labels, spec.thresholds, strict=True)),
        "changes": {
            name: evaluation.metrics.to_record()
            for name, evaluation in evaluations.augmentations.items()
        },
        "suspects": [],
    }


def add_run_metadata(
    record: Record, options: Options, seconds: float, checkpoint_sha256: str | None
) -> Record:
    hash_record = {"checkpoint_sha256": checkpoint_sha256} if checkpoint_sha256 else {}
    # `recipe` is what ran, which is also frozen if fine-tuning was skipped.
    requested = {"preset": options.preset, "freeze": options.freeze}
    times = {"start_time": round(time.time() - seconds, 1), "seconds": seconds}
    return {**record, "requested": requested, **times, **hash_record}


def _build_evaluation_record(evaluation: SingleLabelEvaluation) -> Record:
    accuracy, targets = evaluation.metrics.accuracy, torch.from_numpy(evaluation.metrics.targets)
    return {
        "accuracy": accuracy.value,
        "pictures": len(targets),
        "interval": [accuracy.low, accuracy.high],
        "mean_recall": evaluation.metrics.mean_recall.value,
        "calibration_error": compute_calibration_error(evaluation.probabilities, targets),
        "unknown_share": evaluation.unknown_rate,
    }
