"""Timing code shared by all implementations. Importing it needs only the standard library."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

MEASUREMENT_SECONDS = 1.5
WARMUP_CALL_COUNT = 5
STREAM_FPS = 30
TRAINING_BATCH_SIZE = 32
# Distinguishes the result from what the measured libraries log to stdout.
_RESULT_PREFIX = "benchmark_result="

Task = Callable[[str, str], float]


def list_images(directory: str) -> list[str]:
    return sorted(map(str, Path(directory).glob("*.jpg")))


def measure_throughput(generate_predictions: Callable[[], Iterable[Any]]) -> float:
    """Return predictions per second, after one warmup prediction."""
    next(iter(generate_predictions()))
    count, start_time = 0, time.perf_counter()
    while time.perf_counter() < start_time + MEASUREMENT_SECONDS:
        count += sum(1 for _ in generate_predictions())
    return count / (time.perf_counter() - start_time)


def measure_latency_ms(function: Callable[[Any], object], inputs: list[Any]) -> float:
    """Return the median duration of a call."""
    durations: list[float] = []
    while sum(durations[WARMUP_CALL_COUNT:]) < MEASUREMENT_SECONDS:
        start_time = time.perf_counter()
        function(inputs[len(durations) % len(inputs)])
        durations.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations[WARMUP_CALL_COUNT:])


def measure_cpu_percent(predictions: Iterator[Any]) -> float:
    """Return the percentage of one core used for 120 predictions, after 10 for warmup."""
    for _ in range(10):
        next(predictions)
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    for _ in range(120):
        next(predictions)
    return 100 * (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)


def load_frames(directory: str) -> list[Any]:
    import cv2

    return [cv2.imread(path) for path in list_images(directory)[:8]]


def read_video(path: str, fps: float = float("inf")) -> Iterator[Any]:
    import cv2

    capture, next_frame_time = cv2.VideoCapture(path), time.perf_counter()
    while (result := capture.read())[0]:
        yield result[1]
        next_frame_time = max(next_frame_time + 1 / fps, time.perf_counter())
        time.sleep(max(0, next_frame_time - time.perf_counter()))


def run_task(tasks: dict[str, Task]) -> NoReturn:
    task_name, model, source = sys.argv[1:]
    exit_with_result(tasks[task_name](model, source))


def exit_with_result(result: object) -> NoReturn:
    print(f"\n{_RESULT_PREFIX}{json.dumps(result)}", flush=True)
    os._exit(0)  # Decoder threads may still be running.


def parse_result(stdout: str) -> Any:
    """Return the value that a subprocess passed to `exit_with_result`."""
    _, prefix, result_text = stdout.rpartition(_RESULT_PREFIX)
    if not prefix:
        raise ValueError(f"stdout has no {_RESULT_PREFIX!r} line; it ends with {stdout[-200:]!r}")
    return json.loads(result_text.splitlines()[0])
