"""Random augmentation of training batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import resize_to_input
from clf_runtime.spec import InputSpec
from clf_train.augmentation.transforms import (
    AUGMENTATIONS,
    Magnitudes,
    apply_augmentations,
    sample_augmentations,
)
from clf_train.data.dataset import NO_LABEL_STRATUM_NAME
from clf_train.data.sampling import Indices
from clf_train.options import Flip

_WARP_PROBABILITY = 0.8
_MAX_ASPECT_JITTER = 0.08
_MAX_CENTER_MAGNIFICATION = 0.45
_MAX_CENTER_SHIFT = 0.12
_MAX_ZOOM_OUT = 1.42
MIN_CROP_AREA = 0.3
_COORDINATE_GRID_SIZE = 14
_ORIENTATION_COUNTS = {"none": 1, "horizontal": 2, "all": 8}

# "position" crops the borders, which may contain the object, so `warp_batch` replaces it.
_PHOTOMETRIC_NAMES = [name for name in AUGMENTATIONS if name != "position"]

Floats = NDArray[np.float64]


class WarpedBatch(NamedTuple):
    pixels: Pixels
    coordinates: NDArray[np.float32]
    """[images, 2, rows, columns]: the source x and y, in [-1, 1], of each cell of a coarse grid."""


@dataclass(frozen=True)
class AugmentationPolicy:
    class_magnitudes: list[Magnitudes]
    probability: float
    """The probability that an image gets photometric augmentation."""
    flip: Flip
    rotation: float
    can_crop: bool = False

    def get_restricted_augmentations(self, class_names: tuple[str, ...]) -> dict[str, list[str]]:
        """Map each weakened or disabled augmentation to the classes that it is restricted for."""
        strata = list(
            zip((*class_names, NO_LABEL_STRATUM_NAME), self.class_magnitudes, strict=False)
        )
        restricted_classes = {
            name: [class_name for class_name, magnitudes in strata if magnitudes[name] < 1]
            for name in AUGMENTATIONS
        }
        return {name: classes for name, classes in restricted_classes.items() if classes}

    def augment_batch(
        self,
        images: Sequence[Pixels],
        class_indices: Indices,
        input_spec: InputSpec,
        image_size: int,
        rng: Generator,
        warp_scale: float = 1.0,
    ) -> WarpedBatch:
        class_magnitudes = [self.class_magnitudes[index] for index in class_indices]
        batch = []
        for pixels, magnitudes in zip(images, class_magnitudes, strict=True):
            if rng.random() < self.probability:
                magnitudes = {name: magnitudes[name] for name in _PHOTOMETRIC_NAMES}
                pixels = apply_augmentations(pixels, sample_augmentations(magnitudes, rng), rng)
            batch.append(resize_to_input(pixels, input_spec))
        max_magnitudes = np.array([magnitudes["position"] for magnitudes in class_magnitudes])
        is_warped = rng.random(len(batch)) < _WARP_PROBABILITY
        is_zoomed_out = rng.random(len(batch)) < 0.6 * self.probability
        parameters = WarpParameters(
            orientations=rng.integers(_ORIENTATION_COUNTS[self.flip], size=len(batch)),
            max_rotation=self.rotation,
            magnitudes=warp_scale * max_magnitudes * is_warped,
            zoom_out_factors=max_magnitudes * is_zoomed_out,
            crop_factors=warp_scale * self.can_crop * (max_magnitudes == 1) * ~is_zoomed_out,
        )
        return warp_batch(np.stack(batch), image_size, parameters, rng)


@dataclass(frozen=True)
class WarpParameters:
    orientations: Indices
    """0 to 7 per image. The bits select horizontal flip, vertical flip and transposition."""
    max_rotation: float
    magnitudes: Floats
    """0 to 1 per image. Scales rotation, aspect jitter and center magnification."""
    zoom_out_factors: Floats
    """0 to 1 per image. Scales zoom-out, up to `_MAX_ZOOM_OUT`."""
    crop_factors: Floats
    """0 to 1 per image. Scales the area that a crop discards, down to `MIN_CROP_AREA`."""


def warp_batch(
    batch: Pixels, image_size: int, parameters: WarpParameters, rng: Generator
) -> WarpedBatch:
    count, source_size = batch.shape[:2]
    angles, magnifications = parameters.magnitudes * rng.uniform(-1, 1, (2, count))
    stretches, shifts = parameters.magnitudes[:, None] * rng.uniform(-1, 1, (2, count, 2))
    matrices = _build_affine_matrices(
        np.radians(parameters.max_rotation * angles),
        np.exp(_MAX_ASPECT_JITTER * stretches),
        parameters.orientations,
    )
    grids = _build_distortion_grids(
        _MAX_CENTER_MAGNIFICATION * abs(magnifications), _MAX_CENTER_SHIFT * shifts, image_size
    )
    zooms = _MAX_ZOOM_OUT ** (parameters.zoom_out_factors * rng.random(count))
    areas = 1 - parameters.crop_factors * rng.uniform(0, 1 - MIN_CROP_AREA, count)
    zooms = (zooms * np.sqrt(areas))[:, None, None]
    grids = grids * zooms + (zooms - 1) * rng.uniform(-1, 1, (count, 2, 1))
    # Indexed by image, source axis and output axis: the output axis's term of the coordinate.
    terms = (matrices[..., None] * grids[:, None]).astype(np.float32)

    warped = np.empty((count, image_size, image_size, 3), np.uint8)
    pixel_terms = terms * source_size / 2 + (source_size - 1) / 4
    for pixels, output, image_terms in zip(batch, warped, pixel_terms, strict=True):
        map_x, map_y = _sum_axis_terms(image_terms)
        cv2.remap(pixels, map_x, map_y, cv2.INTER_LINEAR, output, cv2.BORDER_REPLICATE)
    cell_centers = (np.arange(_COORDINATE_GRID_SIZE) + 0.5) * image_size / _COORDINATE_GRID_SIZE
    return WarpedBatch(warped, _sum_axis_terms(terms[..., cell_centers.astype(int)]))


def _sum_axis_terms(terms: NDArray[np.float32]) -> NDArray[np.float32]:
    return terms[..., 0, None, :] + terms[..., 1, :, None]


def _build_affine_matrices(angles: Floats, stretches: Floats, orientations: Indices) -> Floats:
    """Map output to source coordinates, both in [-1, 1], scaled so that all corners are visible."""
    cos, sin = np.cos(angles), np.sin(angles)
    matrices = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
    matrices *= (np.where(orientations[:, None] & [1, 2], -1, 1) * stretches)[:, None]
    matrices[orientations >= 4] = matrices[orientations >= 4, :, ::-1]
    matrices /= abs(matrices).sum(axis=2).max(axis=1)[:, None, None]
    return np.asarray(np.linalg.inv(matrices), np.float64)


def _build_distortion_grids(magnifications: Floats, shifts: Floats, image_size: int) -> Floats:
    """Return per-axis sampling positions that magnify and shift the center, with fixed borders.

    This has the effect of a random crop without discarding any part of the image.
    """
    grid = (2 * np.arange(image_size) + 1) / image_size - 1
    displacements = shifts[..., None] - magnifications[:, None, None] * grid
    return np.asarray(grid + (1 - grid**2) * displacements)
