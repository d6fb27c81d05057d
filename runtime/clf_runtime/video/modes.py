"""Selection of a camera's capture mode."""

import logging
import re
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from clf_runtime.errors import DeviceError, OptionError
from clf_runtime.images.decode import Size

logger = logging.getLogger("edgeclf")

# Slower modes are for still images.
_MIN_VIDEO_FPS = 5
_PREFERRED_MIN_FPS = 15


class ModeRequest(NamedTuple):
    min_size: Size
    """The smallest frame size that has enough pixels for every view."""
    exact_size: Size | None = None
    """The value of `camera_mode`, which overrides the automatic selection."""


def parse_camera_mode(text: str | None) -> Size | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,4}) *[xX\u00d7] *([1-9]\d{0,4})", text.strip())):
        raise OptionError(f"camera-mode must be WIDTHxHEIGHT, such as 1280x720, got {text!r}")
    return int(match[1]), int(match[2])


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def compute_area(size: Size) -> int:
    return size[0] * size[1]


def check_listed_size(size: Size, listed_sizes: Collection[Size]) -> Size:
    if size not in listed_sizes:
        choices = ", ".join(map(format_size, sorted(listed_sizes)))
        raise DeviceError(f"--camera-mode {format_size(size)} is not one of its modes: {choices}")
    return size


def select_sufficient_size(sizes: Collection[Size], min_size: Size) -> Size:
    """Select the smallest of `sizes` that reaches `min_size`, or else the largest."""
    sufficient = (size for size in sizes if _is_at_least(size, min_size))
    return min(sufficient, key=compute_area, default=max(sizes, key=compute_area))


def select_video_size(fps_by_size: dict[Size, float], min_size: Size) -> Size:
    """Select a size for `min_size` that has the sensor's aspect ratio and a video frame rate.

    Other aspect ratios crop the sensor. Its ratio is taken from the largest size that the camera
    also scales down, so that a single photo or cinema mode does not exclude all others.
    """
    min_fps = min(_MIN_VIDEO_FPS, max(fps_by_size.values()))
    video_sizes = [size for size, fps in fps_by_size.items() if fps >= min_fps]
    candidates = [max(video_sizes, key=compute_area)]
    for reference in sorted(fps_by_size, key=compute_area, reverse=True):
        matches = [size for size in video_sizes if _has_same_aspect_ratio(size, reference)]
        if set(matches) - {reference}:
            candidates = matches
            break
    fast_sizes = [
        size
        for size in candidates
        if fps_by_size[size] >= _PREFERRED_MIN_FPS and _is_at_least(size, min_size)
    ]
    return select_sufficient_size(fast_sizes or candidates, min_size)


@cache
def log_mode_once(camera: str, description: str) -> None:
    """Cached, so that a reconnection in the same mode logs nothing."""
    logger.info("camera %s: mode %s", camera, description)


def _is_at_least(size: Size, min_size: Size) -> bool:
    return size[0] >= min_size[0] and size[1] >= min_size[1]


def _has_same_aspect_ratio(size: Size, reference: Size) -> bool:
    return abs(size[0] * reference[1] / (size[1] * reference[0]) - 1) < 0.02
