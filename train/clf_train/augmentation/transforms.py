"""Augmentations that simulate changes of lighting and camera.

Each takes a `magnitude` from 0 to 1, which scales the range of its random parameters.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from clf_runtime.images.decode import Pixels

Image = NDArray[Any]
"""`uint8` RGB pixels, with the loose type that OpenCV's stubs return."""

Magnitudes = Mapping[str, float]
"""A magnitude for each augmentation name."""

INFRARED = "infrared"

_GRAY_LEVELS = np.linspace(0, 1, 256)
_MAX_NOISE_OFFSET = 512
_SELECTION_PROBABILITY = 0.3


def apply_affine(pixels: Image, magnitude: float, rng: Generator) -> Image:
    """Rotate by up to 12 degrees, scale by up to 1.35, and translate by up to 10%."""
    height, width, _ = pixels.shape
    angle, zoom, *shift = magnitude * rng.uniform(-1, 1, 4)
    rotation = cv2.getRotationMatrix2D((width / 2, height / 2), 12 * angle, 1.35**zoom)
    matrix = rotation + np.c_[np.zeros((2, 2)), 0.1 * np.multiply(shift, (width, height))]
    return cv2.warpAffine(pixels, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)


def add_shadow(pixels: Image, magnitude: float, rng: Generator) -> Image:
    """Darken a region with a straight or circular edge by up to 60%."""
    height, width, _ = pixels.shape
    rows, columns = np.ogrid[-1:1:56j, -1:1:56j]
    center_x, center_y = rng.uniform(-0.5, 0.5, 2)
    if rng.random() < 0.7:
        angle = rng.uniform(0, 2 * np.pi)
        edge_distance = (columns - center_x) * np.cos(angle) + (rows - center_y) * np.sin(angle)
    else:
        edge_distance = np.hypot(columns - center_x, rows - center_y) - rng.uniform(0.5, 1)
    opacity = (0.5 + edge_distance / _sample_log_uniform(rng, 0.02, 1.5)).clip(0, 1)
    gains = (255 * (1 - magnitude * rng.uniform(0.2, 0.6) * opacity)).astype(np.uint8)
    mask = cv2.cvtColor(cv2.resize(gains, (width, height)), cv2.COLOR_GRAY2RGB)
    return cv2.multiply(pixels, mask, scale=1 / 255)


def adjust_brightness(pixels: Image, magnitude: float, rng: Generator) -> Image:
    gain = _sample_log_uniform(rng, 0.2, 1) if rng.random() < 0.6 else rng.uniform(1, 1.7)
    return cv2.convertScaleAbs(pixels, alpha=gain**magnitude)


def adjust_contrast(pixels: Image, magnitude: float, rng: Generator) -> Image:
    """Apply a gamma curve and haze, which simulates fog, glare or a dirty lens."""
    tone_curve = _GRAY_LEVELS ** (1.6 ** (magnitude * rng.uniform(-1, 1)))
    haze = magnitude * rng.uniform(-0.2, 0.55)
    tone_curve += haze * (rng.uniform(0.4, 0.9) - tone_curve)
    return cv2.LUT(pixels, (255 * tone_curve).round().clip(0, 255).astype(np.uint8))


def jitter_color(pixels: Image, magnitude: float, rng: Generator) -> Image:
    """Change the saturation and the white balance, mainly its color temperature."""
    temperature, green_shift, saturation_exponent = magnitude * rng.uniform(-1, 1, 3)
    gains = np.exp([0.22 * temperature, 0.07 * green_shift, -0.3 * temperature])
    saturation = 1.35**saturation_exponent
    saturation_matrix = saturation * np.eye(3) + (1 - saturation) / 3
    return cv2.transform(pixels, gains[:, None] * saturation_matrix)


def simulate_infrared(pixels: Image, magnitude: float, rng: Generator) -> Image:
    """A camera's night mode: monochrome, gray or magenta, lit from the center, and noisy."""
    height, width, _ = pixels.shape
    channel_weights = rng.dirichlet((5, 6, 2))  # Infrared reflectance is not luma.
    cast = np.exp(rng.uniform(0.1, 0.3) * np.array([1, -1, 0.9]) * (rng.random() < 0.25))
    matrix = np.eye(3) + magnitude * (np.outer(cast, channel_weights) - np.eye(3))
    rows, columns = np.ogrid[-1:1:28j, -1:1:28j]
    center_x, center_y = rng.uniform(-0.2, 0.2, 2)
    falloff = magnitude * rng.uniform(0, 0.9) * ((columns - center_x) ** 2 + (rows - center_y) ** 2)
    gains = (128 * rng.uniform(0.8, 1.25) ** magnitude * np.exp(-falloff)).astype(np.uint8)
    mask = cv2.cvtColor(cv2.resize(gains, (width, height)), cv2.COLOR_GRAY2RGB)
    noisy = add_noise(cv2.multiply(pixels, mask, scale=1 / 128), 0.7 * magnitude, rng)
    return cv2.transform(noisy, matrix)


def apply_blur(pixels: Image, magnitude: float, rng: Generator) -> Image:
    """Apply Gaussian blur or motion blur."""
    radius = magnitude * rng.uniform(0.2, 1) * max(0.8, max(pixels.shape) / 110)
    if rng.random() < 0.5:
        return cv2.GaussianBlur(pixels, (0, 0), radius)
    center, angle = round(2.7 * radius), rng.uniform(0, np.pi)
    dx, dy = round(center * np.cos(angle)), round(center * np.sin(angle))
    kernel = np.zeros((2 * center + 1, 2 * center + 1), np.float32)
    cv2.line(kernel, (center - dx, center - dy), (center + dx, center + dy), (1,))
    return cv2.filter2D(pixels, -1, kernel / kernel.sum())


def add_noise(pixels: Image, magnitude: float, rng: Generator) -> Image:
    """Add sensor noise with a standard deviation of up to 14: color or gray, fine or coarse."""
    height, width, _ = pixels.shape
    tile = _generate_noise_tile(int(rng.integers(4)), _MAX_NOISE_OFFSET + max(height, width))
    offset_y, offset_x = rng.integers(_MAX_NOISE_OFFSET, size=2)
    noise = tile[offset_y : offset_y + height, offset_x : offset_x + width]
    weight = magnitude * rng.uniform(2, 14) / 32
    return cv2.addWeighted(pixels, 1, noise, weight, -128 * weight)


def compress_jpeg(pixels: Image, magnitude: float, rng: Generator) -> Image:
    quality = round(100 - magnitude * rng.uniform(20, 80))
    _, encoded = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


# In the order of image formation. The keys are stored in the metrics file and seed the augmented
# validation images, so changing one changes the calibration and the thresholds of a model.
AUGMENTATIONS: dict[str, Callable[[Image, float, Generator], Image]] = {
    "position": apply_affine,
    "shadow": add_shadow,
    "light": adjust_brightness,
    "contrast": adjust_contrast,
    "tint": jitter_color,
    INFRARED: simulate_infrared,
    "focus": apply_blur,
    "noise": add_noise,
    "compression": compress_jpeg,
}
FULL_MAGNITUDES: Magnitudes = dict.fromkeys(AUGMENTATIONS, 1.0)


def apply_augmentations(pixels: Pixels, magnitudes: Magnitudes, rng: Generator) -> Pixels:
    for name, transform in AUGMENTATIONS.items():
        if magnitudes.get(name):
            pixels = transform(pixels, magnitudes[name], rng)
    return pixels


def sample_augmentations(magnitudes: Magnitudes, rng: Generator) -> Magnitudes:
    """Return a random non-empty subset of `magnitudes`, typically two or three entries."""
    is_selected = rng.random(len(magnitudes)) < _SELECTION_PROBABILITY
    fallback_index = rng.integers(len(magnitudes))
    if not is_selected.any():
        is_selected[fallback_index] = True
    return {name: magnitudes[name] for index, name in enumerate(magnitudes) if is_selected[index]}


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


@cache
def _generate_noise_tile(style: int, size: int) -> Image:
    """Return Gaussian noise with mean 128. Generating it per image would slow training."""
    is_gray, is_coarse = divmod(style, 2)
    noise: Image = np.random.default_rng(style).standard_normal((size, size, 3), np.float32)
    if is_gray:
        noise = noise[..., :1].repeat(3, axis=2)
    if is_coarse:
        noise = cv2.GaussianBlur(noise, (0, 0), 0.6)
    std = 22 if is_coarse else 32  # At equal `std`, coarse noise obscures more detail.
    tile: Image = 128 + noise * std / noise.std()
    return tile.round().clip(0, 255).astype(np.uint8)
