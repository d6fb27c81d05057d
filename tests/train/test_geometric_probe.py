"""Flips and crops are approved only on positive evidence."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from clf_train.models.classifier import ClassifierModel
from clf_train.training.geometric_probe import GeometricProbe, crop_image, find_safe_flips
from tests.support import make_test_image, save_image
from tests.train.support import load_dataset

SEGMENTS = {"2": "abged", "5": "afgcd", "0": "abcdef", "1": "bc"}
SEGMENT_ENDS = {
    "a": [(0, 0), (1, 0)],
    "b": [(1, 0), (1, 1)],
    "c": [(1, 1), (1, 2)],
    "d": [(0, 2), (1, 2)],
    "e": [(0, 1), (0, 2)],
    "f": [(0, 0), (0, 1)],
    "g": [(0, 1), (1, 1)],
}


class InvariantFeatures(nn.Module):
    """Like a pretrained network, it returns the same features for a flipped image."""

    def forward(self, images):
        return torch.cat([images.amax((2, 3)), images.amin((2, 3)), images.mean((2, 3))], dim=1)


def draw_digit(name, seed):
    rng = np.random.default_rng([seed, int(name)])
    pixels = rng.integers(0, 60, (24, 24, 3), np.uint8)
    for segment in SEGMENTS[name]:
        start, end = (
            np.multiply(SEGMENT_ENDS[segment], (10, 8)) + np.add((6, 3), seed % 3)
        ).tolist()
        cv2.line(pixels, start, end, (220,) * 3, 2)
    return pixels


def draw_corner_mark(name, seed):
    pixels = make_test_image("blue", [seed, len(name)], (24, 24))
    return cv2.rectangle(pixels, (0, 0), (1, 1), (255, 0, 0), -1) if name == "marked" else pixels


def draw_noise(name, seed):
    return np.random.default_rng([seed, len(name)]).integers(0, 255, (24, 24, 3), np.uint8)


def find_geometry(draw_image, class_names):
    for name in class_names:
        for seed in range(50):
            save_image(Path("d", name, f"{seed}.png"), draw_image(name, seed))
    model = ClassifierModel(InvariantFeatures(), nn.Sequential(), ((0.5,), (0.25,)))
    dataset = load_dataset("d")
    probe = GeometricProbe(model, dataset, dataset.train_indices.tolist())
    return find_safe_flips(probe), probe.is_label_preserving(crop_image)


def test_classes_defined_by_color_allow_every_flip_and_crop():
    def draw_disc(name, seed):
        return make_test_image(name, [seed, len(name)], (24, 24))

    assert find_geometry(draw_disc, ("red", "green", "blue")) == ("all", True)


def test_meter_digits_are_not_mirrored_although_the_features_ignore_flips():
    assert find_geometry(draw_digit, SEGMENTS)[0] == "none"


@pytest.mark.parametrize(
    ("draw_image", "class_names"),
    [(draw_corner_mark, ("marked", "plain")), (draw_noise, ("first", "second"))],
)
def test_edge_cue_or_no_evidence_allows_neither(draw_image, class_names):
    assert find_geometry(draw_image, class_names) == ("none", False)
