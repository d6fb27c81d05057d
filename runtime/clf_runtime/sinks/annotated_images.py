"""Writes one image per prediction: the source, the model input, the heatmap and the top scores."""

import io
import os
import re
import shutil
from collections import deque
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from clf_runtime.console import escape_control_characters
from clf_runtime.file_io import MIN_FREE_BYTES
from clf_runtime.images.decode import Pixels
from clf_runtime.images.heatmap import overlay_heatmap
from clf_runtime.images.resize import create_thumbnail
from clf_runtime.live.view import FrameResult
from clf_runtime.prediction import Prediction

MAX_LIVE_BYTES = 1_000_000_000

_TILE_SIZE, _MARGIN, _ROW_HEIGHT = 320, 12, 28

# Pillow's built-in font covers little more than ASCII.
_FONT_NAMES = ("NotoSansCJK-Regular.ttc", "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")


class AnnotatedImageWriter:
    """Numbers its files so that none is overwritten.

    With `max_bytes`, it deletes the oldest files of bounded writers to stay within that size.
    """

    def __init__(self, directory: Path, max_bytes: int | None = None) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        numbers = {
            path: int(match[1])
            for path in directory.iterdir()
            if (match := re.match(r"(\d{6,12})-", path.name))
        }
        self._directory, self._max_bytes = directory, max_bytes
        self._numbers = count(max(numbers.values(), default=0) + 1)
        paths = sorted(numbers, key=numbers.__getitem__) if max_bytes else []
        self._files = deque((path, path.stat().st_size) for path in filter(_is_evictable, paths))
        self._total_bytes = sum(size for _, size in self._files)

    def __call__(self, result: FrameResult) -> None:
        self.write_image(result.prediction)

    def write_image(self, prediction: Prediction, target_label: str | None = None) -> None:
        if prediction.label is None:
            return
        stem = re.sub(r"\W+", "_", prediction.view or Path(prediction.source).stem)[:50]
        path, buffer = self._directory / f"{next(self._numbers):06d}-{stem}.jpg", io.BytesIO()
        comment = _build_marker(path) if self._max_bytes else b""
        _draw_prediction(prediction, target_label).save(buffer, "JPEG", quality=92, comment=comment)
        if self._max_bytes:
            self._delete_oldest_files(self._max_bytes - buffer.tell())
        with path.open("xb") as file:
            try:
                file.write(buffer.getvalue())
                file.flush()
            except OSError:
                path.unlink()
                raise
        if self._max_bytes:
            self._files.append((path, buffer.tell()))
            self._total_bytes += buffer.tell()

    def _delete_oldest_files(self, max_bytes: int) -> None:
        # On a nearly full disk, each new file replaces an old one.
        if shutil.disk_usage(self._directory).free < MIN_FREE_BYTES:
            max_bytes = min(max_bytes, self._total_bytes - 1)
        while self._files and self._total_bytes > max_bytes:
            path, size = self._files.popleft()
            self._total_bytes -= size
            if _is_evictable(path):
                path.unlink()


def _build_marker(path: Path) -> bytes:
    """A JPEG comment. It includes the file's name, so a renamed copy belongs to the user."""
    return b"edgeclf live " + os.fsencode(path.name) + b"\0"


def _is_evictable(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _build_marker(path) in file.read(512)
    return False


def _draw_prediction(prediction: Prediction, target_label: str | None) -> Image.Image:
    tiles, scores, font = _list_tiles(prediction, target_label), prediction.top[:5], _load_font()
    width = len(tiles) * (_TILE_SIZE + _MARGIN) + _MARGIN
    bars_y = _ROW_HEIGHT + _TILE_SIZE + 2 * _MARGIN
    canvas = Image.new("RGB", (width, bars_y + len(scores) * _ROW_HEIGHT + _MARGIN), "white")
    draw = ImageDraw.Draw(canvas)
    for x, (caption, pixels) in zip(count(_MARGIN, _TILE_SIZE + _MARGIN), tiles, strict=False):
        draw.text((x, _MARGIN), escape_control_characters(caption), "black", font)
        tile = Image.fromarray(create_thumbnail(pixels, _TILE_SIZE))
        scale = _TILE_SIZE / max(tile.size)
        size = (max(1, round(tile.width * scale)), max(1, round(tile.height * scale)))
        canvas.paste(tile.resize(size, Image.Resampling.NEAREST), (x, _MARGIN + _ROW_HEIGHT))
    bar_color = "#f3d58a" if prediction.unknown else "#9fd8b4"
    for y, (label, confidence) in zip(count(bars_y, _ROW_HEIGHT), scores, strict=False):
        bar_end = _MARGIN + confidence * (width - 2 * _MARGIN)
        draw.rectangle((_MARGIN, y, bar_end, y + _ROW_HEIGHT - 4), bar_color)
        text = f"{label}: yes" if label in (prediction.labels or ()) else label
        draw.text((_MARGIN + 6, y + 12), escape_control_characters(text)[:60], "black", font, "lm")
        draw.text((width - _MARGIN - 6, y + 12), f"{confidence:.1%}", "black", font, "rm")
    return canvas


def _list_tiles(prediction: Prediction, target_label: str | None) -> list[tuple[str, Pixels]]:
    assert prediction.picture is not None and prediction.pixels is not None
    source_caption = (prediction.view or Path(prediction.source).name)[-32:]
    if prediction.frame is not None:
        source_caption += f" #{prediction.frame}"
    input_caption = f"Unknown: {prediction.reason}" if prediction.unknown else "Model input"
    if target_label:
        input_caption = f"Labeled {target_label}"[:36]
    tiles = [(source_caption, prediction.picture), (input_caption, prediction.pixels)]
    if prediction.coarse_heatmap is not None:
        tiles.append(("Heatmap", overlay_heatmap(prediction.pixels, prediction.coarse_heatmap)))
    return tiles


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONT_NAMES:
        try:
            return ImageFont.truetype(name, 16)
        except OSError:
            continue
    return ImageFont.load_default(16)
