"""Synthetic images that belong to no class.

They follow the dead leaves model (Lee et al., 2001): opaque shapes with a power-law distribution of
sizes occlude each other, which gives the edge and scale statistics of photographs.
"""

import cv2
import numpy as np
from numpy.random import Generator

from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import resize_image

_CANVAS_SIZE = 224
_MIN_RADIUS, _MAX_RADIUS = 6, 130


def generate_outliers(count: int, image_size: int, seed: int) -> Pixels:
    rng = np.random.default_rng(seed)
    images = (_draw_dead_leaves(rng) for _ in range(count))
    return np.stack([resize_image(pixels, image_size, image_size) for pixels in images])


def _draw_dead_leaves(rng: Generator) -> Pixels:
    # One palette per image, from nearly gray to saturated.
    palette = rng.uniform(0, 255, (rng.integers(3, 12), 1))
    palette = palette + rng.normal(0, rng.uniform(5, 70), (len(palette), 3))
    shape_count = int(2 ** rng.uniform(4, 8))
    radii = 1 / rng.uniform(1 / _MAX_RADIUS, 1 / (_MIN_RADIUS + 450 / shape_count), shape_count)
    canvas = _generate_texture(palette[0], _CANVAS_SIZE, rng)
    for radius in sorted(radii.astype(int), reverse=True):
        mask = _draw_shape_mask(radius, rng)
        texture = _generate_texture(rng.choice(palette), len(mask), rng)
        top, left = rng.integers(-radius, _CANVAS_SIZE - radius, 2)
        region = canvas[max(0, top) : top + len(mask), max(0, left) : left + len(mask)]
        rows = slice(max(0, -top), max(0, -top) + region.shape[0])
        columns = slice(max(0, -left), max(0, -left) + region.shape[1])
        np.copyto(region, texture[rows, columns], where=mask[rows, columns, None] > 0)
    return np.asarray(cv2.GaussianBlur(canvas, (0, 0), rng.uniform(0.4, 1.2)))


def _draw_shape_mask(radius: int, rng: Generator) -> Pixels:
    """Draw an ellipse, a rectangle or a polygon."""
    mask = np.zeros((2 * radius + 1, 2 * radius + 1), np.uint8)
    box = ((float(radius),) * 2, (rng.uniform(0.2, 1.5, 2) * radius).tolist(), rng.uniform(0, 180))
    if (shape_index := rng.integers(3)) == 0:
        cv2.ellipse(mask, box, (1,), -1)
    else:
        corners = cv2.boxPoints(box) if shape_index == 1 else rng.uniform(0, len(mask), (5, 2))
        cv2.fillPoly(mask, [corners.astype(np.int32)], (1,))
    return mask


def _generate_texture(color: np.typing.ArrayLike, size: int, rng: Generator) -> Pixels:
    """Vary the brightness of `color`. The frequency differs per axis, which also gives stripes."""
    shape = (2 ** rng.uniform(1, 5, 2)).astype(int)
    coarse = rng.normal(0, 2 ** rng.uniform(1, 5.3), (*shape, 1)) + color
    texture = cv2.resize(coarse.clip(0, 255).astype(np.uint8), (size, size))
    return np.asarray(texture, np.uint8)
