"""Training learns invariance to an augmentation, unless it distinguishes the classes."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clf_train import train
from clf_train.augmentation.policy import WarpParameters, warp_batch
from clf_train.augmentation.transforms import (
    AUGMENTATIONS,
    FULL_MAGNITUDES,
    apply_augmentations,
    sample_augmentations,
)
from clf_train.augmentation.variants import read_variants
from clf_train.models.small_networks import build_convnet
from clf_train.training import label_preservation
from clf_train.training.distillation_loss import warp_maps
from tests.support import make_test_image, save_image
from tests.train.support import ignore_progress, load_dataset


def draw_class_cue(cue, class_index, seed):
    """Draw an image whose class shows only in `cue`, which augmentation could destroy."""
    rng = np.random.default_rng([seed, class_index])
    background = make_test_image("blue", [seed, class_index], (32, 32))[..., 0] // 2
    pixels = cv2.cvtColor(background, cv2.COLOR_GRAY2RGB)
    x, y = rng.integers(10, 22, 2).tolist()
    if cue == "direction":
        offset = 7 if class_index else -7
        corners = np.array([(x - offset, y - 6), (x - offset, y + 6), (x + offset, y)])
        return cv2.fillPoly(pixels, [corners], (255,) * 3)
    if cue == "hue":
        return cv2.circle(pixels, (x, y), 7, (230, 150, 40) if class_index else (230, 110, 40), -1)
    if cue == "corner":
        return cv2.rectangle(pixels, (0, 0), (2, 2), (255,) * 3, -1) if class_index else pixels
    if cue == "position":
        return cv2.circle(pixels, (15 + 2 * class_index, y), 4, (255,) * 3, -1)
    cv2.rectangle(pixels, (x - 6, y - 6), (x + 6, y + 6), (200,) * 3, -1)
    if cue == "focus":
        return cv2.GaussianBlur(pixels, (0, 0), 0.6) if class_index else pixels
    gain = {"light": 0.75, "tint": (1.06, 1, 0.92)}[cue]
    return (pixels * np.array(gain if class_index else 1)).astype(np.uint8)


def create_cue_dataset(cue):
    for split, seeds in (("train", range(100)), ("test", range(100, 200))):
        for seed in seeds:
            for class_index in (0, 1):
                path = Path("d", split, str(class_index), f"{seed}.png")
                save_image(path, draw_class_cue(cue, class_index, seed))
    return "d"


def save_pretrained_convnet():
    """Return training options. Flip selection runs only with pretrained weights."""
    torch.manual_seed(0)
    model = build_convnet(32)
    for _ in range(30):
        model(torch.randn(16, 3, 4, 4).repeat_interleave(8, 2).repeat_interleave(8, 3))
    torch.save(model.state_dict(), "pretrained.pth")
    return {"arch": "convnet", "weights": "pretrained.pth"}


@pytest.mark.parametrize(
    "cue", ["direction", "hue", "corner", "light", "tint", "focus", "position"]
)
def test_augmentation_preserves_class_cue(cue):
    metrics = train(
        create_cue_dataset(cue), **save_pretrained_convnet(), epochs=15, lr=1e-3
    ).metrics
    if cue == "direction":
        assert metrics["recipe"]["flip"] == "none"
    if cue in ("light", "tint", "position"):
        assert metrics["held_back"][cue] == ["0", "1"]
    assert metrics["test_accuracy"] >= 0.99


def test_model_is_robust_to_label_preserving_augmentations(color_dataset):
    metrics = train(color_dataset, arch="convnet", size=24, epochs=10).metrics
    assert set(metrics["held_back"]) == {"infrared"}  # Only color separates these classes.
    assert set(metrics["changes"]) == {*AUGMENTATIONS, "several"}
    assert min(record["accuracy"] for record in metrics["changes"].values()) >= 0.95


@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 10_000))
def test_augmentations_preserve_shape_without_mutating_input(height, width, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
    original, magnitudes = pixels.copy(), sample_augmentations(FULL_MAGNITUDES, rng)
    augmented = apply_augmentations(pixels, magnitudes, rng)
    assert magnitudes and (augmented.shape, augmented.dtype) == (pixels.shape, np.uint8)
    assert np.array_equal(pixels, original)


@given(st.integers(0, 7), st.integers(0, 10_000), st.floats(0, 45))
def test_warp_keeps_every_corner_visible(orientation, seed, rotation):
    pixels = np.zeros((96, 96, 3), np.uint8)
    colors = [(200, 0, 0), (0, 200, 0), (0, 0, 200), (200, 200, 0)]
    pixels[2:8, 2:8], pixels[2:8, -8:-2], pixels[-8:-2, 2:8], pixels[-8:-2, -8:-2] = colors
    parameters = WarpParameters(
        np.array([orientation]), rotation, np.ones(1), np.ones(1), np.zeros(1)
    )
    is_bright = (
        warp_batch(pixels[None], 192, parameters, np.random.default_rng(seed)).pixels[0] > 100
    )
    assert all((is_bright == np.array(color, bool)).all(axis=2).any() for color in colors)


@given(st.integers(0, 7), st.integers(0, 10_000), st.booleans())
def test_teacher_map_follows_the_warp_of_its_image(orientation, seed, is_cropped):
    rows, columns = np.mgrid[:112, :112]
    gradient = np.dstack([2 * rows, 2 * columns, rows + columns]).astype(np.uint8)[None]
    factors = np.array([is_cropped], float)
    parameters = WarpParameters(np.array([orientation]), 10, np.ones(1), 1 - factors, factors)
    pixels, coordinates = warp_batch(gradient, 112, parameters, np.random.default_rng(seed))
    teacher_map, expected = (
        torch.nn.functional.adaptive_avg_pool2d(
            torch.tensor(batch).permute(0, 3, 1, 2).float(), size
        )
        for batch, size in ((gradient, 28), (pixels, 7))
    )
    actual = warp_maps(teacher_map, torch.from_numpy(coordinates), expected.shape)
    assert (actual - expected).abs().mean() < 3


def test_many_classes_are_probed_only_where_they_are_similar(monkeypatch):
    monkeypatch.setattr(label_preservation, "_MAX_PROBED_CLASSES", 4)
    for class_index in range(12):
        layout = np.random.default_rng(min(class_index, 10)).integers(40, 230, (6, 6, 3))
        for seed in range(30):
            noise = np.random.default_rng([seed, class_index]).integers(8, size=(24, 24, 3))
            pixels = (layout.repeat(4, 0).repeat(4, 1) + noise) * (0.8 if class_index == 11 else 1)
            save_image(Path("d", str(class_index), f"{seed}.png"), pixels.astype(np.uint8))
    dataset, augmented_classes = load_dataset("d"), set()

    def record_classes(image_cache, variants):
        indices = [variant.sample_index for variant in variants if variant.magnitudes]
        augmented_classes.update(dataset.class_indices[indices])
        return read_variants(image_cache, variants)

    monkeypatch.setattr(label_preservation, "read_variants", record_classes)
    magnitudes = label_preservation.find_safe_magnitudes(None, dataset, ignore_progress)
    assert [index for index, item in enumerate(magnitudes) if item["light"] < 1] == [10, 11]
    assert len(augmented_classes) == 4
