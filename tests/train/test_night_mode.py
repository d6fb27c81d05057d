"""A monochrome frame is classified by its shapes, or is unknown if only color could decide."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from clf_export import export
from clf_runtime import Classifier
from clf_train import train
from clf_train.checkpoint import restore_checkpoint
from tests.support import COLORS, create_color_dataset, make_test_image, save_image

CASTS = [(1, 1, 1), (1.2, 0.85, 1.15)]


def simulate_night_mode(pixels, cast):
    height, width, _ = pixels.shape
    rows, columns = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    gray = pixels.mean(axis=2) * (1 - 0.25 * (rows**2 + columns**2))
    gray += np.random.default_rng(0).normal(0, 4, gray.shape)
    return (gray[..., None] * cast).clip(0, 255).astype(np.uint8)


def draw_stripes(class_name, seed):
    rng = np.random.default_rng(seed)
    pixels = np.full((32, 32, 3), rng.integers(20, 90, 3), np.uint8)
    for offset in range(rng.integers(8), 32, 8):
        cv2.line(pixels, (0, offset), (31, offset), rng.integers(150, 255, 3).tolist(), 2)
    return pixels if class_name == "horizontal" else pixels.swapaxes(0, 1).copy()


def train_classifier(dataset_directory, **options):
    checkpoint = train(dataset_directory, arch="convnet", size=32, epochs=6, **options).checkpoint
    return Classifier(export(checkpoint, precision="fp32").path)


@pytest.mark.parametrize("options", [{}, {"freeze": True}])
def test_monochrome_frame_is_unknown_if_color_separates_the_classes(color_dataset, options):
    classifier = train_classifier(color_dataset, **options)
    images = [make_test_image(color, seed) for color in COLORS for seed in range(10)]
    assert "no color" not in [item.reason for item in classifier.predict_many(images)]
    frames = [simulate_night_mode(pixels, cast) for pixels in images for cast in CASTS]
    assert {item.reason for item in classifier.predict_many(frames)} == {"no color"}


def test_color_dependence_is_detected_with_one_validation_image_per_class():
    trained = train(create_color_dataset(Path("d"), 6), arch="convnet", size=32, freeze=True)
    assert trained.metrics["val_pictures"] == 3
    assert "no color" in restore_checkpoint(torch.load(trained.checkpoint), Path()).spec.unusable


def test_monochrome_frame_is_usable_if_shape_separates_the_classes():
    class_names = ("horizontal", "vertical")
    for name in class_names:
        for seed in range(80):
            save_image(Path("d", name, f"{seed}.png"), draw_stripes(name, seed))
    classifier = train_classifier("d")
    states = [
        classifier.predict(simulate_night_mode(draw_stripes(name, seed), cast)).state == name
        for name in class_names
        for seed in range(100, 125)
        for cast in CASTS
    ]
    assert np.mean(states) >= 0.9
