"""The benchmark's images and videos, generated from a directory of real photos."""

import shutil
import subprocess
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from PIL import Image

from clf_runtime.images.discovery import walk_files

REPOSITORY_ROOT = Path(__file__).parent.parent
INPUT_DIRECTORY = REPOSITORY_ROOT / "build" / "benchmark"
TRAINING_DATASET = INPUT_DIRECTORY / "dataset"
PEERS_PYTHON = str(REPOSITORY_ROOT / ".venv-peers" / "bin" / "python")

# Width, height and image count, by directory name.
IMAGE_SETS = {"640x480": (640, 480, 1000), "1080p": (1920, 1080, 300), "12 MP": (4000, 3000, 40)}
SPLIT_SIZES = {"train": 3000, "val": 100}
VIDEO_SIZES = {"640x480": (640, 480), "1080p": (1920, 1080)}


def generate_inputs(photo_directory: Path, output_directory: Path) -> None:
    photo_paths = cycle(list(walk_files(photo_directory))[::3])
    for name, (width, height, image_count) in IMAGE_SETS.items():
        if not (directory := output_directory / name).is_dir():
            directory.mkdir(parents=True)
            for index in range(image_count):
                _build_mosaic(photo_paths, width, height).save(
                    directory / f"{index}.jpg", quality=90
                )
    if not TRAINING_DATASET.is_dir():
        _copy_training_dataset(walk_files(photo_directory))
    mosaic_path = output_directory / "12 MP" / "0.jpg"
    for name, (width, height) in VIDEO_SIZES.items():
        if not (video_path := output_directory / f"{name}.mp4").exists():
            pan_filter = f"loop=299:1,crop={width}:{height}:4*n:2*n,format=yuv420p"
            command = ["ffmpeg", "-v", "error", "-framerate", "30", "-i", str(mosaic_path)]
            command += ["-vf", pan_filter, "-c:v", "libx264", "-preset", "veryfast"]
            subprocess.run([*command, str(video_path)], check=True)
    if not (stream_path := output_directory / "stream.mp4").exists():
        # As a security camera encodes: a keyframe each second, no B-frames, and 4 Mbit/s.
        command = ["ffmpeg", "-v", "error", "-i", str(output_directory / "1080p.mp4")]
        command += ["-c:v", "libx264", "-preset", "veryfast", "-g", "30", "-bf", "0", "-b:v", "4M"]
        subprocess.run([*command, str(stream_path)], check=True)


def _copy_training_dataset(photo_paths: Iterator[Path]) -> None:
    """The two classes are arbitrary, since speed does not depend on the labels."""
    for split, image_count in SPLIT_SIZES.items():
        for index, path in enumerate(islice(photo_paths, image_count)):
            (directory := TRAINING_DATASET / split / str(index % 2)).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(path, directory / f"{index}{path.suffix}")


def _build_mosaic(photo_paths: Iterator[Path], width: int, height: int) -> Image.Image:
    """Tile photos near their native resolution, since an upscaled photo decodes too fast."""
    mosaic = Image.new("RGB", (width, height))
    for y_offset in range(0, height, 480):
        for x_offset in range(0, width, 640):
            with Image.open(next(photo_paths)) as photo:
                mosaic.paste(photo.convert("RGB").resize((640, 480)), (x_offset, y_offset))
    return mosaic
