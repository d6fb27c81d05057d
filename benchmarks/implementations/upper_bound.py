"""The best performance possible with these libraries: only decoding and the forward pass."""

import os
from collections.abc import Iterator

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.implementations import harness, views

CORE_COUNT = len(os.sched_getaffinity(0))


def measure_forward_ms(model: str, thread_count: int) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(model, options)
    (model_input,) = session.get_inputs()
    dtype = np.uint8 if "uint8" in model_input.type else np.float32
    input_feed = {model_input.name: np.zeros([1, *model_input.shape[1:]], dtype)}
    return harness.measure_latency_ms(lambda feed: session.run(None, feed), [input_feed])


def measure_image_rate(model: str, directory: str) -> float:
    def decode_image(path: str) -> None:
        with Image.open(path) as image:
            image.draft("RGB", (224, 224))
            image.load()

    decoding_ms = harness.measure_latency_ms(decode_image, harness.list_images(directory))
    return 1000 * CORE_COUNT / (decoding_ms + measure_forward_ms(model, 1))


def measure_video_rate(model: str, video_path: str) -> float:
    decoding_ms = 1000 / harness.measure_throughput(lambda: harness.read_video(video_path))
    return 1000 / (decoding_ms + measure_forward_ms(model, 1) / CORE_COUNT)


def measure_live_cpu(model: str, video_path: str) -> float:
    decoding_percent = harness.measure_cpu_percent(
        harness.read_video(video_path, harness.STREAM_FPS)
    )
    return decoding_percent + 100 * harness.STREAM_FPS * measure_forward_ms(model, 1) / 1000


def decode_views(model: str, urls: list[str], fps: float) -> Iterator[object]:
    for frame in views.read_streams(urls, fps):
        yield from views.crop_regions(frame)


if __name__ == "__main__":
    harness.run_task(
        {
            "images": measure_image_rate,
            "frame_latency": lambda model, _: measure_forward_ms(model, CORE_COUNT),
            "video": measure_video_rate,
            "live_cpu": measure_live_cpu,
            **views.build_view_tasks(decode_views),
        }
    )
