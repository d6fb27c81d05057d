"""Detection of unusable images: a covered lens, a failed sensor, a lost signal or night mode."""

import cv2
import numpy as np

from clf_runtime.images.decode import Pixels
from clf_runtime.spec import QualityIssue

_SAMPLED_SIZE, _AVERAGED_SIZE = (32, 32), (8, 8)

# In 8-bit intensity levels.
_MIN_CONTRAST = 2
_MIN_EDGE_STRENGTH = 1.5
_MIN_NOISE = 12
_DARK_THRESHOLD, _BRIGHT_THRESHOLD = 25, 235

# Averaging 4x4 samples keeps 0.25 of the standard deviation of noise, and much more of a scene's.
_MIN_CONTRAST_RATIO = 0.4
# Light diffused by a finger or a cloth has contrast across the frame, but no edges.
_MIN_EDGE_RATIO = 1 / 3

# Cells are small enough to keep an indicator lamp's color, and large enough to average out noise.
_COLOR_GRID_SIZE = (56, 56)
_MAX_CHROMA = 10
# Bounds on the red and blue gains relative to green: from gray to a strong magenta cast.
_MIN_CAST_GAIN, _MAX_CAST_GAIN, _MAX_CAST_IMBALANCE = 0.95, 2.0, 1.2


def is_monochrome(pixels: Pixels) -> bool:
    """Whether every pixel is a shade of gray or of one magenta cast, as in infrared night mode."""
    cells = cv2.resize(pixels, _COLOR_GRID_SIZE, interpolation=cv2.INTER_AREA).reshape(-1, 3)
    medians = np.median(cells, axis=0) + 1  # Unlike the mean, it is unaffected by saturation.
    gains = medians / medians[1]
    if gains.min() < _MIN_CAST_GAIN or gains.max() > _MAX_CAST_GAIN:
        return False
    if gains[::2].max() > _MAX_CAST_IMBALANCE * gains[::2].min():
        return False
    return bool(
        abs(cells - (cells[:, 1:2] * gains).clip(0, 255)).max() <= _MAX_CHROMA * gains.max()
    )


def detect_quality_issue(pixels: Pixels) -> QualityIssue | None:
    sampled = cv2.resize(pixels, _SAMPLED_SIZE, interpolation=cv2.INTER_NEAREST_EXACT)
    averaged = cv2.resize(sampled, _AVERAGED_SIZE, interpolation=cv2.INTER_AREA)
    channel_means, channel_stds = cv2.meanStdDev(sampled)
    sampled_std, contrast = max(channel_stds.flat), max(cv2.meanStdDev(averaged)[1].flat)
    if contrast >= max(_MIN_CONTRAST, _MIN_CONTRAST_RATIO * sampled_std):
        laplacian = cv2.Laplacian(averaged, cv2.CV_16S)[1:-1, 1:-1]
        edge_strength = max(cv2.meanStdDev(laplacian)[1].flat)
        return (
            "covered" if edge_strength < _MIN_EDGE_STRENGTH + _MIN_EDGE_RATIO * contrast else None
        )
    if channel_means.max() < _DARK_THRESHOLD:
        return "too dark"
    if channel_means.min() > _BRIGHT_THRESHOLD:
        return "too bright"
    return "noise" if sampled_std >= _MIN_NOISE else "blank"
