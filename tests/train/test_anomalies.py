from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clf_runtime import ClfError
from clf_train import train
from clf_train.anomaly.memory_bank import compute_input_shape
from clf_train.anomaly.threshold import MAX_FALSE_POSITIVE_RATE, compute_anomaly_threshold
from clf_train.checkpoint import restore_checkpoint
from clf_train.models.anomaly import compute_patch_distances, discount_mean_distance
from tests.fixtures import tiny_vit
from tests.support import make_test_image, save_image
from tests.train.support import QUICK

NO_DEFECTS = np.empty(0)
NORMAL_SCORES = np.linspace(1, 2, 201)


def create_dataset(**class_sizes):
    for class_name, image_count in class_sizes.items():
        for index in range(image_count):
            pixels = make_test_image("red", [index, len(class_name)])
            save_image(Path("dataset", class_name, f"{index}.png"), pixels)
    return "dataset"


@pytest.mark.parametrize(
    ("class_sizes", "options", "message"),
    [
        ({"parts": 20}, {}, "name the class good"),
        ({"OK": 3}, {}, "requires 10"),
        ({"good": 20}, {"epochs": 3}, "remove --epochs"),
        ({"normal": 20}, {"arch": "resnet18"}, "requires a timm ViT"),
    ],
)
def test_invalid_anomaly_setup_raises_an_error_naming_the_cause(class_sizes, options, message):
    with pytest.raises(ClfError, match=message):
        train(create_dataset(**class_sizes), **options)


def test_mostly_normal_dataset_gets_an_anomaly_detection_recommendation():
    metrics = train(create_dataset(good=60, bad=3), **QUICK).metrics
    assert "anomaly model" in metrics["next_steps"][0]


def test_input_shape_preserves_the_aspect_ratio():
    height, width = compute_input_shape(0.4, None)
    assert height % 14 == width % 14 == 0 and width / height == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("image_count", [20, 300])
def test_threshold_gives_a_false_positive_rate_near_two_percent(image_count):
    trials = np.exp(np.random.default_rng(0).normal(0, 0.2, (300, image_count + 200)))
    false_positive_rates = [
        np.mean(scores[image_count:] > compute_anomaly_threshold(scores[:image_count], NO_DEFECTS))
        for scores in trials
    ]
    assert 0.01 < np.mean(false_positive_rates) < 0.03


def test_subtle_defects_lower_the_threshold_to_just_below_them():
    threshold = compute_anomaly_threshold(NORMAL_SCORES, np.array([1.932, 1.95, 3, 4]))
    assert 1.92 < threshold < 1.932


@pytest.mark.parametrize("defect_scores", [[50, 60], [1.6], [1.6, 50]])
def test_conspicuous_or_invisible_defects_leave_the_threshold_unchanged(defect_scores):
    threshold = compute_anomaly_threshold(NORMAL_SCORES, np.array(defect_scores))
    assert threshold == compute_anomaly_threshold(NORMAL_SCORES, NO_DEFECTS)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(*(st.lists(st.floats(0.125, 2, width=32), min_size=size) for size in (10, 1)))
def test_defects_never_raise_the_threshold_or_exceed_the_false_positive_bound(normal, defects):
    normal_scores = np.array(normal, np.float32)
    threshold = compute_anomaly_threshold(normal_scores, np.array(defects, np.float32))
    assert threshold <= compute_anomaly_threshold(normal_scores, NO_DEFECTS)
    assert np.mean(normal_scores > threshold) <= MAX_FALSE_POSITIVE_RATE


def test_patch_distance_averages_the_nearest_centroid_of_each_layer_and_codebook():
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(2, 3, 5, 4, generator=generator)
    bank = torch.rand(3, 4, 2, 6, generator=generator)
    similarities = torch.einsum("blpc,lcek->bplek", features, bank)
    expected = 1 - similarities.amax(dim=4).mean(dim=(2, 3))
    torch.testing.assert_close(compute_patch_distances(features, bank), expected)


def test_distance_common_to_all_patches_is_discounted_only_within_the_normal_range():
    distances = torch.tensor([[0.1, 0.1], [0.6, 0.6]])
    discounted = discount_mean_distance(distances, max_mean_distance=torch.tensor([0.2]))
    assert discounted[:, 0].tolist() == pytest.approx([0.05, 0.5])


def train_fixture_model(**image_counts):
    """Each key is `SPLIT_CLASS`. The last `bad` image of a split is black."""
    for seed, (name, image_count) in enumerate(image_counts.items()):
        for index in range(image_count):
            pixels = make_test_image("red" if name.endswith("good") else "blue", [index, seed])
            if name.endswith("bad") and index == image_count - 1:
                pixels[:] = 0
            save_image(Path("dataset", *name.split("_"), f"{index}.png"), pixels)
    torch.manual_seed(0)
    torch.save(tiny_vit.vit_fixture_patch14_28().state_dict(), "vit.pth")
    trained = train("dataset", arch=tiny_vit.ARCH, weights="vit.pth", size=28)
    return trained, restore_checkpoint(torch.load(trained.checkpoint), trained.checkpoint)


@pytest.mark.parametrize("val_good_count", [0, 4])
def test_validation_defects_stay_in_validation_beside_normal_images(val_good_count):
    trained, checkpoint = train_fixture_model(train_good=20, val_good=val_good_count, val_bad=3)
    samples = checkpoint.dataset_record.val_samples
    assert [name for name, index in samples if index == 1] == [f"val/bad/{i}.png" for i in range(3)]
    normal_names = [name for name, index in samples if index == 0]
    expected_prefix = "val/good/" if val_good_count else "train/good/"
    assert normal_names and all(name.startswith(expected_prefix) for name in normal_names)
    assert "val_auroc" in trained.metrics and "test_accuracy" not in trained.metrics
    assert "too dark" in checkpoint.spec.unusable and trained.metrics["val_unknown"] == 1
    assert "Recall by false positive rate" in trained.report.read_text()


def test_threshold_is_fitted_on_validation_defects_and_not_on_test_defects(monkeypatch):
    score_counts = []

    def record_score_counts(normal_scores, anomalous_scores):
        score_counts.append((len(normal_scores), len(anomalous_scores)))
        return 0.125

    monkeypatch.setattr("clf_train.anomaly.training.compute_anomaly_threshold", record_score_counts)
    _, checkpoint = train_fixture_model(
        train_good=12, val_good=4, val_bad=3, test_good=2, test_bad=5
    )
    assert score_counts == [(16, 3)]
    assert checkpoint.spec.novelty_threshold == checkpoint.model.limit.item() == 0.125


def test_report_without_defects_recommends_adding_them():
    trained, _ = train_fixture_model(train_good=12)
    assert "val/bad" in " ".join(trained.metrics["next_steps"])
    assert "Recall by false positive rate" not in trained.report.read_text()
