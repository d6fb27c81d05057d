"""Helpers that create test images, videos and subprocesses."""

import io
import json
import queue
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from clf_runtime.onnx_metadata import read_onnx_spec
from clf_runtime.spec import SPEC_KEY

REPOSITORY_ROOT = Path(__file__).parent.parent
V1_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "v1"
MODEL_PATH = V1_DIRECTORY / "model.onnx"
COLORS = {"blue": (30, 60, 210), "green": (40, 190, 60), "red": (215, 40, 35)}


def make_test_image(color, seed=0, size=(48, 36)):
    """Draw a disc of `color` on a gray texture. The model fixtures were trained on these images."""
    rng = np.random.default_rng(seed)
    texture = rng.integers(40, 216, (5, 6, 1), np.uint8).repeat(3, axis=2)
    pixels = cv2.resize(texture, size, interpolation=cv2.INTER_LINEAR)
    center = (rng.uniform(0.3, 0.7, 2) * size).astype(int).tolist()
    jittered_color = (COLORS[color] + rng.integers(-25, 25, 3)).tolist()
    radius = int(min(size) * rng.uniform(0.25, 0.4))
    return cv2.circle(pixels, center, radius, jittered_color, cv2.FILLED)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def encode_image(image, image_format="PNG", **options):
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def create_color_dataset(root, count=20, seed=0, class_names=tuple(COLORS)):
    """Write one class directory of `count` images per class name."""
    for class_index, (class_name, color) in enumerate(zip(class_names, COLORS, strict=False)):
        for image_index in range(count):
            pixels = make_test_image(color, [seed, class_index, image_index])
            save_image(root / class_name / f"{image_index}.png", pixels)
    return root


def write_model_copy(path, **spec_fields):
    """Copy the fixture model, with another spec in the current format version."""

    def encode_field(number, content):
        length = len(content)
        assert length < 1 << 14
        return bytes([number << 3 | 2, length & 127 | 128, length >> 7]) + content

    spec = replace(read_onnx_spec(MODEL_PATH), **spec_fields)
    entry = encode_field(1, SPEC_KEY.encode()) + encode_field(2, spec.to_json().encode())
    # The runtime's tests lack the onnx package, so this hides the old entry and appends a new one.
    content = MODEL_PATH.read_bytes().replace(SPEC_KEY.encode(), SPEC_KEY.upper().encode())
    Path(path).write_bytes(content + encode_field(14, entry))
    return Path(path)


def write_video(path, frames, fps=20):
    frame_size = frames[0].shape[1::-1]
    codec = cv2.VideoWriter.fourcc(*("mp4v" if path.suffix == ".mp4" else "MJPG"))
    writer = cv2.VideoWriter(str(path), codec, fps, frame_size)
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path


def build_command(package, *arguments):
    return [sys.executable, "-m", package, *map(str, arguments)]


def run_module(package, *arguments, **options):
    command = build_command(package, *arguments)
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=240, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_clf(*arguments, **options):
    """Run `clf-run` with the fixture model."""
    return run_module("clf_runtime", "--model", MODEL_PATH, *arguments, **options)


def parse_jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_until(condition, timeout_seconds=20):
    """Poll `condition` and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"condition {condition!r} still returned {result!r} after {timeout_seconds} s"
        )
        time.sleep(0.02)
    return result


class LineReader:
    """Reads a pipe on a thread, so that each wait for a line can time out."""

    def __init__(self, pipe):
        self.consumed_lines = []
        self._queue = queue.Queue()
        self._thread = threading.Thread(target=self._read_lines, args=[pipe], daemon=True)
        self._thread.start()

    def read_remaining(self):
        """Wait for the pipe to close and return the lines that are not yet consumed."""
        self._thread.join(20)
        return list(self._queue.queue)

    def wait_for_match(self, pattern, timeout_seconds=30):
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                line = self._queue.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise AssertionError(
                    f"no line matched {pattern!r} within {timeout_seconds} s; "
                    f"last lines: {self.consumed_lines[-5:]}"
                ) from None
            self.consumed_lines.append(line)
            if match := re.search(pattern, line):
                return match

    def _read_lines(self, pipe):
        for line in pipe:
            self._queue.put(line.decode())


@contextmanager
def start_process(arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(arguments, bufsize=0, **pipes, **options)
    process.stdout_reader = LineReader(process.stdout)
    process.stderr_reader = LineReader(process.stderr)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def start_server(*arguments, **options):
    """Start `clf-run --serve` on a free loopback port and yield its base URL and process."""
    command = build_command("clf_runtime", "--serve", "--port", 0, *arguments)
    with start_process(command, **options) as process:
        yield process.stderr_reader.wait_for_match(r"serving on (http://\S+?)/")[1], process
