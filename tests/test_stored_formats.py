"""Stored and published keys, and files of format version 2 that release 0.2.0 wrote.

Users' files and programs depend on these keys, so a Python rename must not change them.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from clf_export import export
from clf_runtime import Classifier
from clf_runtime.file_io import compute_sha256
from clf_train import train
from tests.fixtures import tiny_vit
from tests.support import (
    COLORS,
    REPOSITORY_ROOT,
    make_test_image,
    parse_jsonl,
    run_module,
    save_image,
)

TASKS = ["single", "multi", "anomaly"]
IMAGES = [
    *(make_test_image(color, seed) for color in COLORS for seed in (0, 1)),
    np.zeros((36, 48, 3), np.uint8),
]


def split_keys(text):
    return set(text.split())


COMMON_METRICS = split_keys(
    "audit audit_files checkpoint_sha256 headline next_steps seconds test_accuracy "
    "train_pictures val_accuracy val_files val_groups val_pictures requested start_time"
)
CLASSIFIER_METRICS = COMMON_METRICS | split_keys(
    "best_epoch changes comparison held_back history kept recipe suspects "
    "teacher_val_accuracy test_pictures val_correct val_unknown val_wrong val_coverage "
    "val_precision test_correct test_unknown test_wrong test_coverage test_precision"
)
METRICS_KEYS = {
    "single": CLASSIFIER_METRICS
    | split_keys(
        "too_few_to_know val_calibration_error val_interval val_mean_recall val_recall "
        "val_unknown_share test_calibration_error test_interval test_mean_recall test_recall "
        "test_unknown_share"
    ),
    "multi": CLASSIFIER_METRICS
    | split_keys(
        "thresholds val_f1 val_labels val_mean_average_precision "
        "test_f1 test_labels test_mean_average_precision"
    ),
    "anomaly": COMMON_METRICS
    | split_keys(
        "false_alarms test_auroc test_caught test_false_alarms val_false_alarms "
        "val_correct val_unknown val_wrong val_coverage val_precision "
        "test_correct test_unknown test_wrong test_coverage test_precision"
    ),
}
AUGMENTATION_METRICS_KEYS = {
    "single": split_keys("accuracy calibration_error interval mean_recall pictures unknown_share"),
    "multi": split_keys("accuracy f1 labels mean_average_precision"),
}
EVALUATION_KEYS = {
    "single": split_keys("interval mean_recall classes"),
    "multi": split_keys("labels mean_average_precision f1"),
    "anomaly": split_keys("interval mean_recall classes auroc"),
}


def get_fixture_directory(task):
    return REPOSITORY_ROOT / "tests" / "fixtures" / f"v2-{task}"


def read_json(path):
    return json.loads(path.read_text())


def assert_released_records(model_path, task, file_name, tolerance):
    """`tolerance` bounds the absolute error of confidences and the relative error of novelty."""
    expected_records = read_json(get_fixture_directory(task) / "records.json")[file_name]
    predictions = Classifier(model_path).predict_many(IMAGES)
    for prediction, expected in zip(predictions, expected_records, strict=True):
        record = prediction.to_record()
        assert record == expected | {
            "source": record["source"],
            "model_id": compute_sha256(get_fixture_directory(task) / "model.pth")[:8],
            "confidence": pytest.approx(expected["confidence"], abs=tolerance),
            "novelty": pytest.approx(expected["novelty"], rel=tolerance),
            "top": [pytest.approx(score, abs=tolerance) for score in expected["top"]],
        }


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("file_name", "tolerance"), [("model.onnx", 1e-3), ("model.int8.onnx", 0.03)]
)
def test_version_2_onnx_file_gives_released_records(task, file_name, tolerance):
    assert_released_records(get_fixture_directory(task) / file_name, task, file_name, tolerance)


@pytest.mark.parametrize("task", TASKS)
def test_version_2_checkpoint_exports_to_released_records(task):
    exported = export(get_fixture_directory(task) / "model.pth", out="new.onnx", precision="fp32")
    assert_released_records(exported.path, task, "model.onnx", 1e-3)


@pytest.fixture(scope="module", params=TASKS)
def model_run(request, tmp_path_factory):
    """A task, and a directory with a dataset and a model that the current code wrote from it."""
    task, directory = request.param, tmp_path_factory.mktemp("run")
    rows = ["file,labels,split"]
    for index in range(48):
        split, color = "test" if index < 12 else "train", ("red", "blue")[index % 2]
        label = {"single": color, "multi": f"{color} large" if index % 3 else color}.get(task)
        label = label or ("bad" if index < 4 else "good")
        save_image(directory / "data" / f"{index}.png", make_test_image(color, index))
        rows.append(f"{index}.png,{label.replace(' ', '|')},{split}")
    (directory / "data" / "labels.csv").write_text("\n".join(rows))
    options = {"arch": "lenet", "size": 16, "epochs": 8}
    if task == "anomaly":
        torch.save(tiny_vit.vit_fixture_patch14_28().state_dict(), directory / "vit.pth")
        options = {"arch": tiny_vit.ARCH, "weights": directory / "vit.pth", "size": 28}
    train(directory / "data", out=directory / "model.pth", **options)
    export(directory / "model.pth", precision="fp32")
    return task, directory


def test_spec_keys(model_run):
    task, directory = model_run
    metadata = {
        entry.key: entry.value for entry in onnx.load(directory / "model.onnx").metadata_props
    }
    assert set(metadata) == {"edgeclf.spec", "edgeclf.reference"}
    spec = json.loads(metadata["edgeclf.spec"])
    assert spec == read_json(directory / "model.spec.json")
    assert (spec["format_version"], spec["task"]) == (3, task)
    assert set(spec) == split_keys(
        "format_version labels folders input precision checkpoint_sha256 novelty_threshold "
        "unusable task thresholds confidence_threshold review_thresholds targets"
    )
    assert set(spec["input"]) == split_keys(
        "height width fit filter crop_fraction sample_range supersampling_ratio"
    )


def test_checkpoint_keys(model_run):
    checkpoint = torch.load(model_run[1] / "model.pth")
    assert set(checkpoint) == split_keys("edgeclf.spec blueprint data state_dict")
    assert set(checkpoint["data"]) == split_keys(
        "root train val trained_on annotations group_column"
    )
    assert set(checkpoint["blueprint"]) == split_keys(
        "arch size classes mean std hidden dropout patch_layers novelty_layers fine_tuned"
    )


def test_metrics_keys(model_run):
    task, directory = model_run
    metrics = read_json(directory / "model.metrics.json")
    assert set(metrics) == METRICS_KEYS[task]
    if task == "anomaly":
        return
    assert set(metrics["changes"]) == split_keys(
        "position shadow light contrast tint infrared focus noise compression several"
    )
    assert set(metrics["changes"]["light"]) == AUGMENTATION_METRICS_KEYS[task]
    assert set(metrics["history"][0]) == split_keys(
        "stage size train_loss train_accuracy val_loss val_accuracy changed_loss changed_accuracy"
    )
    assert set(metrics["recipe"]) == split_keys(
        "arch weights pretrained freeze teacher size epochs batch_size optimizer lr head_lr "
        "momentum gentle flip rotation share_changed changed_for_head changed_for_validation seed"
    )


def test_export_summary_keys(model_run):
    summary = read_json(model_run[1] / "model.export.json")
    assert set(summary) == split_keys(
        "pictures files notes int8_check targets checkpoint_sha256 trained_on"
    )
    assert set(summary["files"][0]) == split_keys(
        "file precision bytes largest_difference agreement accuracy latency_ms"
    )


def test_evaluation_record_keys(model_run):
    task, directory = model_run
    arguments = ["--model", directory / "model.onnx", "--evaluate", "--format", "jsonl"]
    (record,) = parse_jsonl(run_module("clf_runtime", directory / "data", *arguments).stdout)
    common_keys = split_keys(
        "folder split accuracy pictures mistakes correct unknown wrong coverage precision "
        "held_out excluded_pictures"
    )
    assert set(record) == common_keys | EVALUATION_KEYS[task]


@pytest.mark.parametrize(("task", "extra_columns"), [("single", ""), ("multi", ",labels")])
def test_csv_columns(task, extra_columns):
    image_path = save_image(Path("a.png"), IMAGES[0])
    model_path = get_fixture_directory(task) / "model.onnx"
    process = run_module("clf_runtime", image_path, "--model", model_path, "--format", "csv")
    assert process.stdout.splitlines()[0] == (
        "\ufeffsource,label,confidence,unknown,frame,time,error,event,"
        f"label_2,confidence_2,label_3,confidence_3,novelty,reason{extra_columns}"
    )
