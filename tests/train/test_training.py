import errno
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from clf_runtime.errors import CheckError, ClfError
from clf_train import Options, train
from clf_train.augmentation.transforms import AUGMENTATIONS
from clf_train.data.image_statistics import ImageStatistics
from clf_train.evaluation.metrics import compute_calibration_error
from clf_train.models.small_networks import build_convnet
from clf_train.models.state_dict import read_state_dict
from clf_train.training.candidates import Candidate, select_checkpoint
from clf_train.training.objectives import SingleLabelObjective
from clf_train.training.recipe import resolve_recipe
from clf_train.training.validation import FINE_TUNED, INTERPOLATED, LINEAR_PROBE, ValidationMetrics
from tests.support import build_command, create_color_dataset, run_module, save_image, start_process
from tests.train.support import QUICK, are_weights_equal


def test_default_architecture_trains_offline_on_ten_images_per_class():
    weights_path = "mobilenetv4_conv_small.pth"
    torch.save(timm.create_model("mobilenetv4_conv_small").state_dict(), weights_path)
    metrics = train(create_color_dataset(Path("dataset"), 10), arch=weights_path, epochs=2).metrics
    assert {epoch["stage"] for epoch in metrics["history"]} == {"head alone", "training"}
    assert metrics["recipe"]["teacher"] is None


@pytest.mark.parametrize(
    ("accuracies", "expected_stage"),
    [
        ((0.975, 0.972, 0.97), "head alone"),
        ((0.95, 0.965, 0.965), "head alone"),
        ((0.97, 0.995, 0.995), "blended"),
        ((0.76, 0.8, 0.8), "blended"),
        ((0.8, 0.9, 0.91), "blended"),
        ((0.9, 0.99, 1), "training"),
        ((0.8, 0.6, 0.6), "head alone"),
    ],
)
def test_least_changed_weights_are_selected_unless_clearly_less_accurate(
    accuracies, expected_stage
):
    candidates = [
        Candidate(stage, {}, ValidationMetrics(1, accuracy, 1, accuracy))
        for stage, accuracy in zip(
            (LINEAR_PROBE, INTERPOLATED, FINE_TUNED), accuracies, strict=True
        )
    ]
    assert (
        select_checkpoint(candidates, images_per_class=100, val_count=200).stage == expected_stage
    )


def test_small_dataset_lowers_only_the_backbone_learning_rate():
    small_recipe, large_recipe = (
        resolve_recipe(Options(), ImageStatistics(count, 640, False, None)) for count in (60, 2000)
    )
    assert small_recipe.lr < large_recipe.lr / 5 and small_recipe.head_lr == large_recipe.head_lr


def test_learning_rate_grows_with_the_dataset():
    recipes = [
        resolve_recipe(Options(), ImageStatistics(count, 640, False, None))
        for count in (2000, 6000, 50_000)
    ]
    assert [recipe.lr for recipe in recipes] == [1.6e-4, 3.2e-4, 4e-4]


def test_small_dataset_selects_the_linear_probe_in_a_near_tie():
    candidates = [
        Candidate(LINEAR_PROBE, {}, ValidationMetrics(1, 0.7)),
        Candidate(INTERPOLATED, {}, ValidationMetrics(1, 0.74)),
    ]
    assert select_checkpoint(candidates, images_per_class=8, val_count=12).stage == LINEAR_PROBE


def test_epoch_selection_penalizes_low_augmented_accuracy():
    brittle, robust = (
        ValidationMetrics(0.1, 0.97, 2.0, 0.6),
        ValidationMetrics(0.2, 0.95, 0.3, 0.93),
    )
    assert brittle.selection_key < robust.selection_key


def test_failed_fine_tuning_falls_back_to_the_linear_probe(color_dataset):
    torch.manual_seed(0)
    torch.save(build_convnet(16).state_dict(), "initial.pth")
    options = {"arch": "convnet", "size": 16, "weights": "initial.pth"}
    metrics = train(color_dataset, **options, epochs=1, optimizer="sgd", lr=1e-9).metrics
    assert metrics["recipe"]["flip"] == "horizontal"  # Transposing a stretched disc changes it.
    assert metrics["history"][-1]["val_accuracy"] < 0.6
    assert metrics["kept"] == "head alone" and metrics["val_accuracy"] > 0.8


def test_fine_tuning_is_skipped_if_the_linear_probe_has_no_error(color_dataset):
    Path("net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.norm = nn.LayerNorm(3)\n"
        "    def forward(self, images):\n"
        "        return self.norm((images - images.mean(1, keepdim=True)).amax((2, 3)))\n"
    )
    torch.save({"norm.weight": torch.ones(3), "norm.bias": torch.zeros(3)}, "net.pth")
    metrics = train(color_dataset, arch="net.py:Net", weights="net.pth", size=16).metrics
    assert {epoch["stage"] for epoch in metrics["history"]} == {"head alone"}
    assert metrics["recipe"]["epochs"] == len(metrics["history"])
    assert metrics["val_accuracy"] == 1


def test_epoch_callback_receives_the_history(color_dataset):
    records = []
    metrics = train(color_dataset, **QUICK, epoch_callback=records.append).metrics
    assert [record.pop("epoch") for record in records] == [1, 2, 3, 4]
    assert records == metrics["history"]


def test_freeze_preserves_the_backbone_weights(color_dataset):
    initial_weights = build_convnet(16).state_dict()
    torch.save(initial_weights, "initial.pth")
    options = {"arch": "convnet", "size": 16, "weights": "initial.pth"}
    result = train(color_dataset, **options, freeze=True, hidden=16, dropout=0.1)
    weights = read_state_dict(result.checkpoint)
    for key, tensor in initial_weights.items():
        assert torch.equal(weights[f"backbone.{key}"], tensor)
    assert result.metrics["val_accuracy"] > 0.8


def test_minority_class_has_high_recall():
    rng = np.random.default_rng(0)
    for split, counts in (("train", (600, 12)), ("val", (40, 40))):
        for class_name, mean, count in zip(("common", "rare"), (100, 130), counts, strict=True):
            for index in range(count):
                pixels = np.full((16, 16, 3), (rng.normal(mean, 10), 100, 100), np.uint8)
                save_image(Path("dataset", split, class_name, f"{index}.png"), pixels)
    assert train("dataset", arch="mlp").metrics["val_recall"]["rare"] >= 0.8


def test_backed_up_checkpoint_equals_a_rerun_with_its_seed(color_dataset):
    train(color_dataset, **QUICK)
    train(color_dataset, **QUICK, out="rerun.pth")
    train(color_dataset, **QUICK, seed=1)
    (backup_path,) = Path("models/previous").glob("*/model.pth")
    assert are_weights_equal(backup_path, "rerun.pth")
    assert not are_weights_equal(backup_path, "models/model.pth")


def test_run_below_min_accuracy_does_not_replace_the_model(color_dataset):
    train(color_dataset, **QUICK)
    original_contents = {path: path.read_bytes() for path in Path("models").iterdir()}
    with pytest.raises(CheckError, match=r"below 90\.0%"):
        train(color_dataset, **QUICK, lr=1e-9, optimizer="sgd", min_accuracy=0.9)
    assert all(path.read_bytes() == content for path, content in original_contents.items())
    assert Path("models/model.rejected.pth").exists()


def test_resume_after_sigkill_gives_identical_weights(color_dataset):
    options = {"arch": "convnet", "size": 16, "epochs": 25}
    flags = [f"--{name}={value}" for name, value in options.items()]
    with start_process(build_command("clf_train", color_dataset, *flags)) as process:
        process.stderr_reader.wait_for_match("epoch 2 of", 120)
    assert not Path("models/model.pth").exists()
    with pytest.raises(ClfError, match="differed in epochs"):
        train(color_dataset, **options | {"epochs": 9}, resume=True)
    updates = []
    resumed = train(
        color_dataset, **options, resume=True, progress=lambda *update: updates.append(update)
    )
    uninterrupted = train(color_dataset, **options, out="uninterrupted.pth")
    assert next(completed for stage, completed, _ in updates if stage == "Training") > 1
    assert resumed.metrics["history"] == uninterrupted.metrics["history"]
    assert are_weights_equal(resumed.checkpoint, uninterrupted.checkpoint)
    assert not Path("models/model.resume.pth").exists()


def test_full_disk_leaves_a_resumable_run_without_replacing_the_model(color_dataset, monkeypatch):
    original_content = train(color_dataset, **QUICK).checkpoint.read_bytes()
    write_bytes = Path.write_bytes

    def write_until_disk_full(path, content):
        write_bytes(path, content[:10] if "report" in path.name else content)
        if "report" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", write_until_disk_full)
        train(color_dataset, **QUICK, seed=1)
    assert Path("models/model.pth").read_bytes() == original_content
    assert {path.name for path in Path("models").glob(".*")} <= {".model.lock"}
    resumed = train(color_dataset, **QUICK, seed=1, resume=True)
    assert resumed.checkpoint.read_bytes() != original_content


def test_distributed_training_matches_single_process_accuracy(color_dataset):
    baseline = train(color_dataset, arch="convnet", size=16, epochs=5, out="baseline.pth")
    torchrun_flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = ["-m", "clf_train", color_dataset, "--arch=convnet", "--size=16", "--epochs=5"]
    result = run_module("torch.distributed.run", *torchrun_flags, *command)
    assert result.returncode == 0 and result.stdout.count("saved") == 1
    metrics = json.loads(Path("models/model.metrics.json").read_text())
    assert metrics["val_accuracy"] >= baseline.metrics["val_accuracy"] - 0.02 > 0.9


def test_report_is_self_contained_with_escaped_class_names():
    class_name = "<img src=x onerror=alert(1)>$^"
    create_color_dataset(Path("dataset/train"), 10, class_names=(class_name, "b"))
    create_color_dataset(Path("dataset/val"), 3, seed=1, class_names=("b", class_name))
    html = train("dataset", **QUICK).report.read_text()
    assert "<img src=x" not in html and "&lt;img src=x" in html and "://" not in html
    for name in AUGMENTATIONS:
        assert f"<b>{name.capitalize()}</b>, {200 if name == 'infrared' else 100} images" in html
    assert html.count("data:image/jpeg") > 24 + len(AUGMENTATIONS) and "data:image/svg" in html


def test_temperature_scaling_reduces_calibration_error():
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 5)
    class_indices = torch.multinomial(logits.softmax(1), 1)[:, 0]
    layer = torch.nn.Linear(1, 5)
    torch.nn.init.ones_(layer.weight)
    targets = torch.nn.functional.one_hot(class_indices).float()
    SingleLabelObjective().calibrate_layer(layer, 3 * logits, targets, torch.ones(5000))
    temperature = 1 / layer.weight[0].item()
    assert temperature == pytest.approx(3, 0.1)
    assert compute_calibration_error((3 * logits).softmax(1), class_indices) > 0.15
    assert compute_calibration_error((3 * logits / temperature).softmax(1), class_indices) < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--weights FILE"),
        ({"arch": "resnet_18"}, "did you mean resnet18"),
        ({"arch": "missing.py:Net"}, "file missing.py does not exist"),
        ({"min_accuracy": 70}, r"--min-accuracy must be a fraction in \[0, 1\], got 70"),
        ({"preset": "Acurate"}, "fast, balanced or accurate, got Acurate"),
        ({"preset": "accurate", "arch": "mlp"}, "conflicts with --arch mlp"),
        ({"preset": "accurate", "teacher": True}, "trainable backbone; remove --preset accurate"),
        ({"teacher": False, "unlabelled": "extra"}, "remove --no-teacher"),
        ({"arch": "mlp", "optimizer": "sgd", "lr": 1e30}, "diverged"),
    ],
)
def test_invalid_options_raise_an_error_naming_the_cause(color_dataset, options, message):
    with pytest.raises(ClfError, match=message):
        train(color_dataset, **options)


def test_missing_extra_error_includes_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in ("clf_train.pipeline", "clf_train.checkpoint"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ClfError, match=r'pip install "\.\[train,cpu\]"'):
        train()
