import logging
import shutil
from pathlib import Path

import pytest
import timm
import torch

from clf_train import Options, train
from clf_train.data.image_statistics import ImageStatistics
from clf_train.options import LARGE_ARCH
from clf_train.training.recipe import resolve_recipe
from tests.support import create_color_dataset, make_test_image, save_image
from tests.train.support import QUICK, are_weights_equal

TEACHER_SOURCE = """
from torch import nn
class Hue(nn.Module):
    def forward(self, images):
        return (images - images.mean(1, keepdim=True)).amax((2, 3))
class ScaledHue(Hue):
    def forward(self, images):
        return super().forward(images) / 2
class Brightness(nn.Module):
    def forward(self, images):
        return images[:, :1, 0, :8].flatten(1)
"""


@pytest.mark.parametrize(
    ("options", "image_count", "expects_teacher"),
    [
        ({}, 500, True),
        ({"arch": "resnet18"}, 500, True),
        ({}, 50_000, False),
        ({"teacher": True}, 50_000, True),
        ({"unlabelled": "extra", "arch": "convnet"}, 500, True),
        ({"teacher": False}, 500, False),
        ({"freeze": True}, 500, False),
        ({"preset": "accurate"}, 500, False),
        ({"arch": "lenet"}, 500, False),
        ({"weights": "offline.safetensors"}, 500, False),
    ],
)
def test_recipe_selects_the_teacher(options, image_count, expects_teacher):
    recipe = resolve_recipe(Options(**options), ImageStatistics(image_count, 640, False, None))
    assert recipe.teacher == (LARGE_ARCH if expects_teacher else None)


@pytest.mark.parametrize(("preset", "size"), [("balanced", 112), ("accurate", 224)])
def test_larger_presets_freeze_the_large_architecture(preset, size):
    recipe = resolve_recipe(Options(preset=preset), ImageStatistics(500, 640, False, None))
    assert (recipe.arch, recipe.freeze, recipe.size) == (LARGE_ARCH, True, size)


def test_frozen_transformer_caches_unaugmented_features():
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit", img_size=32).state_dict(), "test_vit.pth")
    create_color_dataset(Path("dataset"), 30)

    def count_extracted_images():
        totals = []

        def record_progress(stage, completed, total):
            if stage == "Extracting features" and completed == total:
                totals.append(total)

        result = train(
            "dataset", arch="test_vit.pth", size=32, freeze=True, progress=record_progress
        )
        assert result.metrics["val_accuracy"] > 0.8
        return sum(totals)

    uncached_count = count_extracted_images()
    assert uncached_count - count_extracted_images() == 90


def test_training_continues_when_the_teacher_download_fails(color_dataset, caplog):
    metrics = train(color_dataset, **QUICK, teacher=True).metrics
    assert "could not be downloaded" in caplog.text
    assert metrics["recipe"]["teacher"] is None and metrics["val_accuracy"] > 0.8


def test_unlabeled_images_are_used_only_with_a_requested_teacher(color_dataset, caplog):
    caplog.set_level(logging.INFO, "edgeclf")
    shutil.copytree(color_dataset, "dataset")
    create_color_dataset(Path("dataset/_unlabelled"), 2, seed=7)
    train("dataset", **QUICK)
    assert "unlabeled" not in caplog.text and "estimated training time" in caplog.text
    Path("teacher.py").write_text(TEACHER_SOURCE)
    train("dataset", **QUICK, teacher_arch="teacher.py:Hue")
    assert "6 unlabeled" in caplog.text


def test_distillation_on_unlabeled_images_improves_accuracy(color_dataset):
    create_color_dataset(Path("dataset/train"), 3, seed=1)
    create_color_dataset(Path("dataset/val"), 20, seed=2)
    shutil.copytree(color_dataset, "dataset/_unlabelled")
    Path("teacher.py").write_text(TEACHER_SOURCE)
    options = {"arch": "convnet", "size": 16, "epochs": 4, "lr": 1e-3, "optimizer": "adamw"}
    baseline_metrics = train("dataset", **options).metrics
    distilled_metrics = train("dataset", **options, teacher_arch="teacher.py:Hue").metrics
    assert distilled_metrics["val_accuracy"] >= 0.95 > baseline_metrics["val_accuracy"]


def test_teacher_features_are_extracted_only_on_a_cache_miss(color_dataset):
    shutil.copytree(color_dataset, "dataset")
    Path("teacher.py").write_text(TEACHER_SOURCE)

    def count_cache_misses(class_name="Hue", **options):
        totals = {}
        options |= QUICK | {"epochs": 1, "teacher_arch": f"teacher.py:{class_name}"}
        train("dataset", **options, progress=lambda stage, _, total: totals.update({stage: total}))
        return totals.get("Extracting teacher features", 0)

    assert (count_cache_misses(), count_cache_misses(seed=1)) == (270, 0)
    save_image(Path("dataset/red/new.png"), make_test_image("red", 12345))
    assert (count_cache_misses(), count_cache_misses("ScaledHue")) == (1, 271)


def test_inaccurate_teacher_does_not_affect_the_weights(color_dataset):
    Path("teacher.py").write_text(TEACHER_SOURCE)
    train(color_dataset, **QUICK, out="baseline.pth")
    train(color_dataset, **QUICK, teacher_arch="teacher.py:Brightness", out="distilled.pth")
    assert are_weights_equal("baseline.pth", "distilled.pth")
