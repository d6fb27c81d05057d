import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clf_export import export
from clf_runtime import Classifier
from clf_train import train
from clf_train.augmentation.outliers import generate_outliers
from clf_train.models.novelty import MahalanobisScorer
from clf_train.training import ood
from clf_train.training.ood import compute_quantile_threshold
from tests.support import COLORS, create_color_dataset, make_test_image, save_image

RECIPE = {"arch": "convnet", "size": 32, "epochs": 4}


def train_classifiers(dataset_directory):
    """Return the FP32 and the INT8 classifier."""
    exported = export(train(dataset_directory, **RECIPE).checkpoint, precision="int8")
    return [Classifier(path) for path in (exported.path, exported.best_path)]


def compute_unknown_rate(classifier, images):
    return np.mean([prediction.unknown for prediction in classifier.predict_many(images)])


def make_unseen_images(colors):
    return [make_test_image(color, seed) for color in colors for seed in range(5000, 5100)]


def make_ood_images():
    noise = np.random.default_rng(0).integers(0, 256, (10, 32, 32, 3), np.uint8)
    return [*noise, np.zeros((32, 32, 3), np.uint8)]


def test_ood_images_are_detected_at_low_false_positive_rate():
    images = make_unseen_images(COLORS)
    for classifier in train_classifiers(create_color_dataset(Path("d"), 100)):
        assert compute_unknown_rate(classifier, images) <= 0.06
        assert compute_unknown_rate(classifier, make_ood_images()) == 1


def test_static_scene_stays_in_distribution_under_brightness_shift():
    rng = np.random.default_rng(0)

    def make_frame(color, brightness=1.0):
        return rng.normal(make_test_image(color) * brightness, 1).clip(0, 255).astype(np.uint8)

    for color in COLORS:
        for index in range(100):
            save_image(Path("d", color, f"{index}.png"), make_frame(color))
    frames = [make_frame(color, factor) for color in COLORS for factor in (0.6, 0.8, 1.1, 1.2)]
    for classifier in train_classifiers("d"):
        assert compute_unknown_rate(classifier, frames) == 0
        assert compute_unknown_rate(classifier, make_ood_images()) == 1


def test_near_duplicate_validation_bounds_threshold_by_outlier_scores(monkeypatch):
    rng = np.random.default_rng(0)
    for color, index in itertools.product(COLORS, range(30)):
        frame = rng.normal(make_test_image(color), 1).clip(0, 255).astype(np.uint8)
        save_image(Path("d", color, f"{index}.png"), frame)
    monkeypatch.setattr(ood, "compute_quantile_threshold", lambda *_, **__: 1e-3)
    trained = train("d", **RECIPE)
    assert trained.metrics["headline"].startswith("Accuracy on a new recording is not measured")
    assert trained.summary[0].startswith("caution") and trained.metrics["val_groups"] == 3
    classifier = Classifier(export(trained.checkpoint, precision="fp32").path)
    outliers = generate_outliers(32, RECIPE["size"], seed=2)
    scores = [prediction.novelty for prediction in classifier.predict_many(outliers)]
    assert np.median(scores) == pytest.approx(1 / 0.32, rel=0.01)


def test_int8_novelty_matches_fp32_near_threshold(color_dataset):
    images = [make_test_image(color, seed) for color in COLORS for seed in range(20)]
    images += [pixels[..., [1, 1, 0]] // 2 + pixels // 2 for pixels in images]
    fp32_scores, int8_scores = (
        np.array([prediction.novelty for prediction in classifier.predict_many(images)])
        for classifier in train_classifiers(color_dataset)
    )
    is_near_threshold = (fp32_scores > 0.6) & (fp32_scores < 2)
    assert is_near_threshold.sum() >= 10
    assert np.median(abs(int8_scores / fp32_scores - 1)[is_near_threshold]) < 0.05


def test_ood_detection_works_with_twenty_images_per_class():
    class_names = ("blue", "green")
    dataset_directory = create_color_dataset(Path("d"), 20, class_names=class_names)
    trained = train(dataset_directory, arch="convnet", size=32, epochs=30)
    classifier = Classifier(export(trained.checkpoint, precision="fp32").path)
    assert classifier.spec.novelty_threshold
    assert compute_unknown_rate(classifier, make_unseen_images(class_names)) <= 0.06
    assert compute_unknown_rate(classifier, make_ood_images()) == 1


def test_quality_issue_is_reported_unless_a_class_has_it():
    create_color_dataset(Path("d"), 30)
    rng = np.random.default_rng(0)

    def make_noise_image(mean, std):
        return rng.normal(mean, std, (36, 48, 3)).clip(0, 255).astype(np.uint8)

    for index in range(30):
        save_image(Path("d/night", f"{index}.png"), make_noise_image(8, 3))
    path = export(train("d", **RECIPE | {"epochs": 10}).checkpoint, precision="fp32").path
    images = [make_noise_image(8, 3), make_noise_image(255, 1), make_noise_image(128, 60)]
    predictions = list(Classifier(path).predict_many([*images, make_test_image("red")]))
    assert [prediction.reason for prediction in predictions] == [None, "too bright", "noise", None]
    assert predictions[0].label == "night"
    assert predictions[1].to_record()["reason"] == "too bright"
    assert not Classifier(path, novelty_limit=float("inf")).predict(images[1]).unknown


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(2, 60))
def test_mahalanobis_score_is_a_positive_scale_invariant(seed, width, count):
    features = torch.rand(count + 1, width, generator=torch.Generator().manual_seed(seed)) + 0.1
    scorer = MahalanobisScorer.from_features(features[1:], torch.arange(count) % 2)
    assert (scorer(features) > 0).all() and scorer(0 * features).isfinite().all()
    assert torch.allclose(scorer(features), scorer(7 * features), atol=1e-3)


@pytest.mark.parametrize("image_count", [8, 30, 1000])
def test_threshold_has_false_positive_rate_near_two_percent(image_count):
    rng = np.random.default_rng(0)
    false_positives = [
        rng.lognormal(size=500)
        > compute_quantile_threshold(rng.lognormal(size=image_count), image_count)
        for _ in range(300)
    ]
    assert 0.01 < np.mean(false_positives) < (0.03 if image_count > 100 else 0.06)
