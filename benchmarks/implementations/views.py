"""The load of 16 views: four regions on each of four H.264 streams on the loopback interface."""

import queue
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.implementations.harness import STREAM_FPS, Task

STREAM_COUNT = 4
REGIONS = [(x, y, 0.25, 0.4) for x in (0.1, 0.6) for y in (0.05, 0.55)]
FAST_FPS, SLOW_FPS = 5, 0.5
_SERVER_START_SECONDS, _WARMUP_SECONDS, _MEASUREMENT_SECONDS = 2, 10, 10

ViewPredictor = Callable[[str, list[str], float], Iterator[Any]]
"""Takes a model, the URLs of the streams, and the predictions per second of each view."""


def start_streams(video_path: str) -> list[str]:
    """Return the URLs. Each server loops the video in real time, and exits with its client."""
    urls = []
    for _ in range(STREAM_COUNT):
        with socket.create_server(("127.0.0.1", 0)) as port_probe:
            urls.append(f"tcp://127.0.0.1:{port_probe.getsockname()[1]}")
        command = ["ffmpeg", "-nostdin", "-v", "quiet", "-re", "-stream_loop", "-1"]
        command += ["-i", video_path, "-c", "copy", "-flush_packets", "1", "-f", "mpegts"]
        subprocess.Popen([*command, f"{urls[-1]}?listen&listen_timeout=120000"])
    time.sleep(_SERVER_START_SECONDS)
    return urls


def read_streams(urls: list[str], fps: float) -> Iterator[Any]:
    """Decode every frame, as Ultralytics does, and color-convert only those to be classified."""
    import cv2

    def read_stream(url: str) -> None:
        capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        frame_count = 0
        while capture.grab():
            if frame_count % round(STREAM_FPS / fps) == 0:
                frame_queue.put(capture.retrieve()[1])
            frame_count += 1

    frame_queue: queue.Queue[Any] = queue.Queue(1)
    for url in urls:
        threading.Thread(target=read_stream, args=[url], daemon=True).start()
    while True:
        yield frame_queue.get()


def crop_regions(frame: Any) -> list[Any]:
    rows, columns = frame.shape[:2]
    return [
        frame[
            int(y * rows) : int((y + height) * rows), int(x * columns) : int((x + width) * columns)
        ]
        for x, y, width, height in REGIONS
    ]


def build_view_tasks(predict_views: ViewPredictor) -> dict[str, Task]:
    def measure_cpu(fps: float, model: str, video_path: str) -> float:
        """Return the CPU time of a second's predictions, as a percentage of one core."""
        prediction_rate = STREAM_COUNT * len(REGIONS) * fps
        predictions = predict_views(model, start_streams(video_path), fps)
        deque(islice(predictions, round(_WARMUP_SECONDS * prediction_rate)), 0)
        cpu_start = time.process_time()
        deque(islice(predictions, round(_MEASUREMENT_SECONDS * prediction_rate)), 0)
        return 100 * (time.process_time() - cpu_start) / _MEASUREMENT_SECONDS

    def measure_peak_mib(model: str, video_path: str) -> float:
        measure_cpu(FAST_FPS, model, video_path)
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    return {
        "views_cpu": partial(measure_cpu, FAST_FPS),
        "slow_views_cpu": partial(measure_cpu, SLOW_FPS),
        "views_memory": measure_peak_mib,
    }
