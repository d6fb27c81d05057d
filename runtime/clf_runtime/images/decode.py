"""Decoding of any supported image source to 8-bit RGB, with EXIF orientation applied."""

import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from clf_runtime.errors import ImageDecodeError, format_install_hint, get_first_line
from clf_runtime.file_io import PathLike
from clf_runtime.images.fast_decode import compute_reduction_factor, decode_fast_path, is_large

MAX_PIXELS = 250_000_000
BACKGROUND_COLOR = (255, 255, 255)

Pixels = NDArray[np.uint8]
ImageSource = PathLike | bytes | Image.Image | NDArray[Any]
Size = tuple[int, int]
"""Width and height."""

# An allowlist, because Pillow's EPS reader runs an external program.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_MAX_SMALL_FILE_BYTES = 16 << 20
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, cv2.error)
_LARGE_IMAGE_LOCK = threading.RLock()


def allow_large_images() -> None:
    """Raise Pillow's process-wide pixel limit, whose default rejects a 200 MP phone photo."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow raises at twice this value.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_image(
    source: ImageSource,
    min_size: Size | None = None,
    sample_range: tuple[float, float] | None = None,
) -> Pixels:
    """With `min_size`, a JPEG is downscaled by a power of two while decoding, but not below it."""
    dtype = source.dtype if isinstance(source, np.ndarray) else None
    if sample_range is None and dtype in ("int32", "uint32", "uint64"):
        raise ImageDecodeError(
            f"cannot infer the value range of dtype {dtype}; convert the array to uint8 or uint16"
        )
    return _convert_to_rgb(read_samples(source, min_size), sample_range)


def read_samples(source: ImageSource, min_size: Size | None = None) -> NDArray[Any]:
    """Decode `source` at its native bit depth, with EXIF orientation applied."""
    if isinstance(source, np.ndarray):
        return source
    if isinstance(source, str | os.PathLike):
        source = _read_small_file(source)
    if isinstance(source, bytes) and (pixels := decode_fast_path(source, min_size)) is not None:
        return pixels
    with open_image(source) as image, ExitStack() as locks:
        if image.format == "PNG" and is_large(*image.size):  # Its `getexif` decodes the pixels.
            locks.enter_context(_LARGE_IMAGE_LOCK)
        is_16_bit_color = image.mode in ("RGB", "RGBA") and is_high_bit_depth(image)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if not isinstance(source, Image.Image):
            if is_16_bit_color and orientation == 1:
                return _decode_16_bit_color(source)
            if min_size:
                is_transposed = orientation in _TRANSPOSED_ORIENTATIONS
                image.draft("RGB", min_size[::-1] if is_transposed else min_size)
        is_large_image = is_large(*image.size)
        with _LARGE_IMAGE_LOCK if is_large_image else nullcontext():
            oriented = image if orientation == 1 else ImageOps.exif_transpose(image)
            if oriented.mode.startswith(("I", "F")):
                return np.asarray(oriented)
            mode = "RGBA" if oriented.has_transparency_data else "RGB"
            oriented = oriented if oriented.mode == mode else oriented.convert(mode)
            if is_large_image and min_size:  # Reduce as `resize_to_input` would, before the copy.
                oriented = oriented.reduce(compute_reduction_factor(*oriented.size, min_size))
            return np.asarray(oriented)


def read_oriented_shape(source: ImageSource) -> tuple[int, int]:
    """Return (height, width) after EXIF orientation, reading only the header."""
    if isinstance(source, np.ndarray):
        return source.shape[0], source.shape[1]
    with open_image(source) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        return image.size if is_transposed else (image.height, image.width)


@contextmanager
def open_image(source: PathLike | bytes | Image.Image) -> Iterator[Image.Image]:
    """Read the header. A decoding failure inside the block raises `ImageDecodeError`."""
    format_name = "image"
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        with _open_seekable(source) as file, _identify_image(file) as image:
            format_name = image.format or format_name
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except ImageDecodeError:
        raise
    except Image.DecompressionBombError as error:
        megapixels = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)) // 10**6
        raise ImageDecodeError(f"the image exceeds the limit of {megapixels} megapixels") from error
    except MemoryError as error:
        raise ImageDecodeError(f"out of memory while decoding the {format_name}") from error
    except _DECODE_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:
            raise ImageDecodeError(error.strerror.lower()) from error
        if "truncated" in str(error).lower():
            raise ImageDecodeError(f"the {format_name} is truncated") from error
        raise ImageDecodeError(f"the {format_name} is corrupt ({get_first_line(error)})") from error


def is_high_bit_depth(image: Image.Image) -> bool:
    """Whether `image`, which must not be loaded yet, has more than 8 bits per sample."""
    raw_modes = str([tile.args for tile in getattr(image, "tile", [])[:1]])
    is_16_bit = image.format in ("PNG", "TIFF") and ";16" in raw_modes
    return is_16_bit or image.mode.startswith(("I", "F"))


def _convert_to_rgb(samples: NDArray[Any], sample_range: tuple[float, float] | None) -> Pixels:
    channel_count = samples.shape[2] if samples.ndim == 3 else 1
    if samples.ndim not in (2, 3) or channel_count not in (1, 3, 4) or not samples.size:
        raise ImageDecodeError(f"array shape must be (H, W, 1 or 3 or 4), got {samples.shape}")
    pixels = samples
    if samples.dtype != np.uint8:
        pixels = _convert_to_uint8(samples, sample_range)
        if channel_count == 4:
            pixels[..., 3] = _convert_to_uint8(samples[..., 3], None)
    if channel_count == 1:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), np.uint8)
    if channel_count == 4:
        foreground = Image.fromarray(pixels)
        composite = Image.new("RGB", foreground.size, BACKGROUND_COLOR)
        composite.paste(foreground, mask=foreground)
        return np.asarray(composite)
    return pixels


def _convert_to_uint8(samples: NDArray[Any], sample_range: tuple[float, float] | None) -> Pixels:
    if sample_range is None and samples.dtype.kind != "u" and samples.dtype != np.int32:
        # Floats may be in [0, 1], in [0, 255] or standardized; a wrong inference would be silent.
        if samples.dtype.kind not in "fb" or np.nanmin(samples) < 0 or np.nanmax(samples) > 1:
            raise ImageDecodeError(
                f"array must be uint8, uint16 or floats in [0, 1]; rescale this {samples.dtype} one"
            )
        sample_range = (0, 1)
    low, high = sample_range or (0, 65535)
    scaled = (np.nan_to_num(samples.astype(np.float32)) - low) * (255 / (high - low))
    return np.asarray(scaled.round().clip(0, 255), np.uint8)


def _decode_16_bit_color(source: PathLike | bytes) -> NDArray[Any]:
    """Pillow keeps only the high byte of 16-bit color, and sensors often fill only the low bits."""
    with _open_seekable(source) as file:
        samples = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("OpenCV cannot decode its 16-bit samples")
    return samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]


def _open_seekable(source: PathLike | bytes) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        type_name = type(source).__name__
        raise ImageDecodeError(f"image must be a path, bytes, PIL image or array, got {type_name}")
    file = Path(source).open("rb")  # noqa: SIM115
    if file.seekable():
        return file
    with file:  # Pillow must seek, so a pipe is buffered.
        return io.BytesIO(file.read())


def _read_small_file(path: PathLike) -> PathLike | bytes:
    """An unreadable `path` is returned unchanged, so that `open_image` reports the error."""
    with suppress(OSError, ValueError), io.FileIO(path) as file:
        if os.fstat(file.fileno()).st_size <= _MAX_SMALL_FILE_BYTES:
            return file.readall()
    return path


def _identify_image(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=_ALLOWED_FORMATS)
    except UnidentifiedImageError as error:
        file.seek(0)
        header = file.read(12)
        if header[4:8] == b"ftyp" and header[8:11] in (b"hei", b"hev", b"mif", b"msf"):
            _register_heif()
            with suppress(UnidentifiedImageError):
                return Image.open(file, formats=["HEIF"])
        message = "not an image, or its header is corrupt" if header else "the file is empty"
        raise ImageDecodeError(message) from error


@cache
def _register_heif() -> None:
    try:
        import pillow_heif
    except ModuleNotFoundError as error:
        raise ImageDecodeError(f"HEIC needs pillow-heif; {format_install_hint('heic')}") from error
    pillow_heif.register_heif_opener()
