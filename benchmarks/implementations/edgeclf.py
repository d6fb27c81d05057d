"""edgeclf's Python API with its defaults."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.implementations import harness, views
from clf_runtime import Classifier, View, watch


def measure_image_rate(model: str, directory: str) -> float:
    paths = harness.list_images(directory)
    return harness.measure_throughput(partial(Classifier(model).predict_many, paths))


def measure_frame_latency(model: str, directory: str) -> float:
    predict = partial(Classifier(model).predict, bgr=True)
    return harness.measure_latency_ms(predict, harness.load_frames(directory))


def measure_video_rate(model: str, video_path: str) -> float:
    return harness.measure_throughput(partial(Classifier(model).stream, video_path))


def measure_live_cpu(model: str, video_path: str) -> float:
    return harness.measure_cpu_percent(watch([View(video_path, model=model)]))


def predict_views(model: str, urls: list[str], fps: float) -> Iterator[object]:
    return watch(
        View(url, name=f"{index} {roi}", roi=roi, model=model, fps=fps)
        for index, url in enumerate(urls)
        for roi in views.REGIONS
    )


def measure_training_rate(output_directory: str, dataset: str) -> float:
    """Exit with the images per second over the last 15% of an epoch, which runs at 224 px."""
    from clf_train import train
    from clf_train.process_tuning import tune_for_torch
    from clf_train.training.finetune import TRAINING_STAGE

    tune_for_torch()  # As `clf-train` does.
    end_times: list[float] = []

    def record_batch_end(stage: str, completed_count: int, total_count: int) -> None:
        if stage == TRAINING_STAGE and completed_count >= 0.85 * total_count:
            end_times.append(time.perf_counter())
            if completed_count == total_count:
                image_count = harness.TRAINING_BATCH_SIZE * (len(end_times) - 1)
                harness.exit_with_result(image_count / (end_times[-1] - end_times[0]))

    output_path = Path(output_directory, "model.pth")
    train(
        dataset,
        out=output_path,
        epochs=1,
        batch_size=harness.TRAINING_BATCH_SIZE,
        teacher=False,
        progress=record_batch_end,
    )
    raise RuntimeError(f"training on {dataset} ended without fine-tuning")


if __name__ == "__main__":
    harness.run_task(
        {
            "images": measure_image_rate,
            "frame_latency": measure_frame_latency,
            "video": measure_video_rate,
            "live_cpu": measure_live_cpu,
            "training": measure_training_rate,
            **views.build_view_tasks(predict_views),
        }
    )
