"""Ultralytics' smallest classifier, untrained, since speed does not depend on the weights."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ultralytics import YOLO

from benchmarks.implementations import harness, views

ARCHITECTURE = "yolo26n-cls.yaml"
# By the stem of the exported model's name.
BATCH_SIZES = {"single": 1, "batched": 8}


def export_models(output_directory: str, source: str) -> float:
    os.chdir(output_directory)
    for stem, model_format in (("single", "onnx"), ("single", "openvino"), ("batched", "openvino")):
        YOLO(ARCHITECTURE).save(f"{stem}.pt")
        batch_size = BATCH_SIZES[stem]
        YOLO(f"{stem}.pt").export(
            format=model_format, imgsz=224, dynamic=batch_size > 1, batch=batch_size
        )
    return 0


def get_batch_size(model: str) -> int:
    return BATCH_SIZES[Path(model).stem.removesuffix("_openvino_model")]


def load_predictor(model: str) -> Callable[..., Any]:
    predict = YOLO(model, task="classify").predict
    return partial(predict, imgsz=224, batch=get_batch_size(model), verbose=False)


def measure_stream_rate(model: str, source: str) -> float:
    return harness.measure_throughput(partial(load_predictor(model), source, stream=True))


def measure_frame_latency(model: str, directory: str) -> float:
    return harness.measure_latency_ms(load_predictor(model), harness.load_frames(directory))


def measure_live_cpu(model: str, video_path: str) -> float:
    frames = harness.read_video(video_path, harness.STREAM_FPS)
    return harness.measure_cpu_percent(map(load_predictor(model), frames))


def predict_views(model: str, urls: list[str], fps: float) -> Iterator[Any]:
    predict, is_batched = load_predictor(model), get_batch_size(model) > 1
    for frame in views.read_streams(urls, fps):
        crops = views.crop_regions(frame)
        yield from predict(crops) if is_batched else map(predict, crops)


def predict_once(model: str, source: str) -> float:
    return float(sum(result.probs.top1 for result in load_predictor(model)(source, stream=True)))


def measure_training_rate(output_directory: str, dataset: str) -> float:
    """Exit with the images per second over 20 batches, after 5 for warmup."""
    model, end_times = YOLO(ARCHITECTURE), []

    def record_batch_end(trainer: Any) -> None:
        end_times.append(time.perf_counter())
        if len(end_times) == 25:
            harness.exit_with_result(trainer.batch_size * 20 / (end_times[-1] - end_times[4]))

    model.add_callback("on_train_batch_end", record_batch_end)
    model.train(
        data=dataset,
        imgsz=224,
        batch=harness.TRAINING_BATCH_SIZE,
        project=output_directory,
        plots=False,
        pretrained=False,
    )
    raise RuntimeError(
        f"{dataset} is too small: training ended after {len(end_times)} of 25 batches"
    )


if __name__ == "__main__":
    harness.run_task(
        {
            "export": export_models,
            "images": measure_stream_rate,
            "frame_latency": measure_frame_latency,
            "video": measure_stream_rate,
            "live_cpu": measure_live_cpu,
            "predict_once": predict_once,
            "training": measure_training_rate,
            **views.build_view_tasks(predict_views),
        }
    )
