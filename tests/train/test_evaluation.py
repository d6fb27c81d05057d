import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from clf_runtime.errors import OptionError
from clf_runtime.metrics import estimate_proportion
from clf_train import Options, train
from clf_train.training.leave_one_out import compute_leave_one_out_scores
from tests.support import (
    V1_DIRECTORY,
    create_color_dataset,
    make_test_image,
    run_module,
    save_image,
)
from tests.train.support import QUICK


@pytest.mark.parametrize("feature_count", [4, 40])
def test_leave_one_out_scores_equal_explicit_refit(feature_count):
    torch.manual_seed(0)
    features, class_indices = torch.randn(12, feature_count).double(), torch.arange(12) % 3
    centered = features - features.mean(0)
    inputs = torch.cat([centered / centered.square().sum(1).mean().sqrt(), torch.ones(12, 1)], 1)
    train_inputs, train_targets = inputs[1:], torch.eye(3).double()[class_indices[1:]]
    gram = train_inputs.T @ train_inputs + torch.eye(feature_count + 1)
    weights = torch.linalg.solve(gram, train_inputs.T @ train_targets)
    scores = compute_leave_one_out_scores(features, class_indices, 3, 1.0)
    assert torch.allclose(scores[0].double(), inputs[0] @ weights, atol=1e-5)


def test_mislabeled_images_are_reported_without_relabeling(color_dataset):
    shutil.copytree(color_dataset, "d")
    mislabeled_files = {f"d/red/was-blue-{index}.png" for index in range(6)}
    for index, file_name in enumerate(mislabeled_files):
        Path(f"d/blue/{index}.png").rename(file_name)
    trained = train("d", **QUICK)
    top_issues = trained.metrics["suspects"][:6]
    for issue in top_issues:
        assert issue == {"file": issue["file"], "label": "red", "suggested": "blue"}
    assert {issue["file"] for issue in top_issues} == mislabeled_files
    assert all(Path(file_name).exists() for file_name in mislabeled_files)
    assert trained.report.read_text().count("Suggested label: <b>blue</b>") >= 6
    assert "Review the suspected label errors" in trained.metrics["next_steps"][0]


def test_report_starts_with_the_worst_class():
    create_color_dataset(Path("d/train"), 10)
    create_color_dataset(Path("d/val"), 2, seed=1, class_names=("blue", "green"))
    save_image(Path("d/val/red/0.png"), make_test_image("blue", 99))
    trained = train("d", **QUICK)
    assert "<span>red</span><span>0.0% of 1" in trained.report.read_text().partition("<h2>")[0]
    assert trained.metrics["next_steps"][0].startswith("Add validation images of")


def test_underrepresented_class_is_flagged():
    create_color_dataset(Path("d"), 60, class_names=("good",))
    for seed in range(3):
        save_image(Path(f"d/bad/{seed}.png"), make_test_image("red", seed))
    trained = train("d", Options(**QUICK))
    assert any("too few images to estimate recall of bad" in line for line in trained.summary)
    assert any("mean recall" in line for line in trained.summary)
    assert trained.metrics["next_steps"][1].startswith("Add images of bad")
    assert "too few images to estimate the recall of bad" in trained.report.read_text()


def test_confidence_interval_is_wilson_score_interval():
    assert estimate_proportion(0.5, 100)[1:] == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert estimate_proportion(1.0, 10)[1:] == pytest.approx((0.7225, 1.0), abs=1e-4)


def test_worse_model_is_reported_with_a_working_rollback_command(color_dataset):
    baseline = train(color_dataset, **QUICK)
    baseline_bytes = baseline.checkpoint.read_bytes()
    assert baseline.metrics["comparison"] is None
    run_module("clf_export", "--precision", "fp32")
    regressed = train(color_dataset, **QUICK | {"lr": 1e-9, "size": 20})
    comparison = regressed.metrics["comparison"]
    assert comparison["verdict"] == "worse"
    assert comparison["pictures"] == len(baseline.metrics["val_files"])
    for prefix, metrics in (("old", baseline.metrics), ("new", regressed.metrics)):
        counts = [comparison[f"{prefix}_{name}"] for name in ("right", "unknown", "wrong")]
        assert counts == [metrics[f"val_{name}"] for name in ("correct", "unknown", "wrong")]

    run_module("clf_export", "--precision", "fp32")
    (backup_directory,) = Path("models/previous").iterdir()
    assert (backup_directory / "model.pth").read_bytes() == baseline_bytes
    assert (backup_directory / "model.onnx").exists()
    (rollback_line,) = (line for line in regressed.summary if line.startswith("rollback"))
    assert run_module("clf_export", *shlex.split(rollback_line)[2:]).returncode == 0
    evaluation = run_module("clf_runtime", color_dataset, "--evaluate", "--format", "jsonl")
    assert json.loads(evaluation.stdout)["accuracy"] > 0.9


def test_comparison_excludes_training_images_of_previous_model(color_dataset):
    old_val_files = set(train(color_dataset, **QUICK).metrics["val_files"])
    metrics = train(color_dataset, seed=1, **QUICK).metrics
    common_files = old_val_files & set(metrics["val_files"])
    assert metrics["comparison"]["pictures"] == len(common_files) < len(old_val_files)


def test_version_1_checkpoint_is_compared_on_test_split():
    create_color_dataset(Path("d/train"))
    create_color_dataset(Path("d/test"), 4, seed=1)
    Path("models").mkdir()
    shutil.copy(V1_DIRECTORY / "model.pth", "models")
    assert train("d", **QUICK).metrics["comparison"]["pictures"] == 12


def test_corrupt_checkpoint_is_replaced_without_comparison(color_dataset):
    Path("models").mkdir()
    Path("models/model.pth").write_bytes(b"PK corrupt")
    assert train(color_dataset, **QUICK).metrics["comparison"] is None


def test_cleanup_of_temporary_files_preserves_resume_file_of_other_run(color_dataset):
    Path("models").mkdir()
    Path("models/model.resume.pth").write_bytes(b"resume state")
    Path(f"models/.edgeclf-{'0' * 16}.4194305.part").touch()
    train(color_dataset, **QUICK)
    (backup_path,) = Path("models/previous").glob("*/model.resume.pth")
    assert backup_path.read_bytes() == b"resume state"
    assert {path.name for path in Path("models").glob(".*")} <= {".model.lock"}


def test_momentum_requires_sgd_optimizer():
    with pytest.raises(OptionError, match=r"--momentum.*--optimizer sgd"):
        Options(momentum=0.5)
