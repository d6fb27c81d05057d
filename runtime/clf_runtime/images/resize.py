"""Resizing to the model's input, shared by training, export and inference."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clf_runtime.errors import OptionError
from clf_runtime.images.decode import ImageSource, Pixels, Size, decode_image
from clf_runtime.spec import InputSpec

PAD_VALUE = 114


class Region(NamedTuple):
    """A region of interest, in fractions of the frame's width and height."""

    x: float = 0.0
    y: float = 0.0
    width: float = 1.0
    height: float = 1.0

    def validate_bounds(self) -> "Region":
        is_inside = self.x + self.width <= 1.0001 and self.y + self.height <= 1.0001
        if is_inside and min(self.x, self.y) >= 0 and min(self.width, self.height) > 0:
            return self
        raise OptionError(
            f"roi must be x,y,width,height in fractions of the frame (0 to 1), got {tuple(self)}"
        )

    def crop_image(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return a view of `pixels` that is at least 1 x 1."""
        height, width = pixels.shape[:2]
        top, left = min(round(self.y * height), height - 1), min(round(self.x * width), width - 1)
        bottom = top + max(1, round(self.height * height))
        return pixels[top:bottom, left : left + max(1, round(self.width * width))]


FULL_FRAME = Region()


def compute_min_frame_size(input_spec: InputSpec, region: Region = FULL_FRAME) -> Size:
    """Return the smallest frame size at which `region` needs no upscaling."""
    return (
        math.ceil(input_spec.width / input_spec.crop_fraction / region.width),
        math.ceil(input_spec.height / input_spec.crop_fraction / region.height),
    )


def load_image(source: ImageSource, input_spec: InputSpec, region: Region = FULL_FRAME) -> Pixels:
    """Decode `region` of `source` at the lowest resolution that the model needs."""
    min_size = None if input_spec.filter else compute_min_frame_size(input_spec, region)
    return region.crop_image(decode_image(source, min_size, input_spec.sample_range))


def resize_to_input(pixels: Pixels, input_spec: InputSpec) -> Pixels:
    """Stretch, center-crop or letterbox `pixels` to the input size.

    Large images are first halved exactly as reduced JPEG decoding halves them, so that a JPEG
    and a camera frame of the same scene produce nearly identical inputs.
    """
    if input_spec.filter:
        return _resize_with_pillow(pixels, input_spec, Image.Resampling[input_spec.filter.upper()])
    min_width, min_height = compute_min_frame_size(input_spec)
    while pixels.shape[1] >= 2 * min_width and pixels.shape[0] >= 2 * min_height:
        pixels = _downsample_image(pixels, 2, 2)
    if input_spec.fit == "pad":
        return _resize_with_letterbox(pixels, input_spec)
    if input_spec.fit == "crop":
        pixels = compute_input_region(input_spec, *pixels.shape[:2]).crop_image(pixels)
    return resize_image(pixels, input_spec.width, input_spec.height, input_spec.supersampling_ratio)


def compute_input_region(input_spec: InputSpec, height: int, width: int) -> Region:
    """Return the region of an image that the input covers. With `pad`, it exceeds the image."""
    if input_spec.fit == "stretch":
        return FULL_FRAME
    scales = width / input_spec.width, height / input_spec.height
    scale = max(scales) if input_spec.fit == "pad" else min(scales) * input_spec.crop_fraction
    x_extent, y_extent = input_spec.width * scale / width, input_spec.height * scale / height
    return Region((1 - x_extent) / 2, (1 - y_extent) / 2, x_extent, y_extent)


def resize_image(pixels: Pixels, width: int, height: int, supersampling_ratio: float = 1) -> Pixels:
    """Resize with antialiasing, several times faster than `cv2.INTER_AREA`."""
    source_height, source_width = pixels.shape[:2]
    if (source_width, source_height) == (width, height):
        return pixels
    factor_x = 2 if source_width > 3 * width else 1
    factor_y = 2 if source_height > 3 * height else 1
    if factor_x > 1 or factor_y > 1:
        pixels = _downsample_image(pixels, factor_x, factor_y)
        return resize_image(pixels, width, height, supersampling_ratio)
    if max(source_width / width, source_height / height) <= supersampling_ratio:
        return np.asarray(cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR))
    doubled = cv2.resize(pixels, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR)
    return _downsample_image(doubled, 2, 2)


def create_thumbnail(pixels: Pixels, max_size: int) -> Pixels:
    """Downscale so that neither dimension exceeds `max_size`, keeping the aspect ratio."""
    return _resize_by_factor(pixels, min(1.0, max_size / max(pixels.shape[:2])))


def _resize_by_factor(pixels: Pixels, scale: float, supersampling_ratio: float = 1) -> Pixels:
    height, width = (max(1, round(size * scale)) for size in pixels.shape[:2])
    return resize_image(pixels, width, height, supersampling_ratio)


def _resize_with_letterbox(pixels: Pixels, input_spec: InputSpec) -> Pixels:
    width, height = input_spec.width, input_spec.height
    scale = min(width / pixels.shape[1], height / pixels.shape[0])
    scaled = _resize_by_factor(pixels, scale, input_spec.supersampling_ratio)
    top, left = (height - scaled.shape[0]) // 2, (width - scaled.shape[1]) // 2
    padded = np.full((height, width, 3), PAD_VALUE, np.uint8)
    padded[top : top + scaled.shape[0], left : left + scaled.shape[1]] = scaled
    return padded


def _resize_with_pillow(pixels: Pixels, spec: InputSpec, resampling: Image.Resampling) -> Pixels:
    """Equivalent to a resize followed by a center crop, as in torchvision and transformers."""
    height, width = pixels.shape[:2]
    region = compute_input_region(spec, height, width) if spec.fit == "crop" else FULL_FRAME
    resized_width = int(spec.width / region.width + 1e-6)
    resized_height = int(spec.height / region.height + 1e-6)
    left, top = (resized_width - spec.width) // 2, (resized_height - spec.height) // 2
    scale_x, scale_y = width / resized_width, height / resized_height
    box_end = min((left + spec.width) * scale_x, width), min((top + spec.height) * scale_y, height)
    box = left * scale_x, top * scale_y, *box_end
    return np.asarray(Image.fromarray(pixels).resize((spec.width, spec.height), resampling, box))


def _downsample_image(pixels: NDArray[Any], factor_x: int, factor_y: int) -> Pixels:
    """Box-filter by factors of 1 or 2. An odd dimension is first padded by replication."""
    pad_y, pad_x = pixels.shape[0] % factor_y, pixels.shape[1] % factor_x
    if pad_y or pad_x:
        pixels = cv2.copyMakeBorder(pixels, 0, pad_y, 0, pad_x, cv2.BORDER_REPLICATE)
    size = (pixels.shape[1] // factor_x, pixels.shape[0] // factor_y)
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA))
