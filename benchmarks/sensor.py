"""The cost of history and metrics, and trigger latency: `python -m benchmarks.sensor MODEL VIDEO`.

Name `overhead`, `timeline` or `trigger` after VIDEO to run only those measurements. Linux only.
"""

import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import numpy as np

from clf_runtime.history.database import open_for_writing
from clf_runtime.history.retention import SECONDS_PER_DAY
from clf_runtime.history.writer import Event, HistoryWriter, Instant
from clf_runtime.prediction import LabelScore, Prediction
from clf_runtime.video.file_reader import get_frame_rate, open_video

GRID_SIZE, VIEW_FPS = 4, 2
VIEW_NAMES = [f"view{index}" for index in range(GRID_SIZE**2)]
ROUND_COUNT, WARMUP_SECONDS, ROUND_SECONDS, SCRAPE_INTERVAL_SECONDS = 5, 3, 30, 15
STORED_EVENT_COUNT, TIMELINE_LOAD_COUNT, TRIGGER_COUNT = 1_000_000, 15, 300
SERVER_FLAGS = ("--serve", "--port=0", "--history-directory=history")


@dataclass
class SensorProcess:
    pid: int
    client: httpx.Client
    prediction_count: int = 0

    def read_cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def start_sensor(directory: Path, *flags: str) -> Iterator[SensorProcess]:
    command = [sys.executable, "-m", "clf_runtime", "--config=edgeclf.toml", *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=directory, stdout=pipe, stderr=pipe, text=True) as process:
        urls = (
            match[1]
            for line in process.stderr or ()
            if (match := re.search(r"serving on (\S+)", line))
        )
        with httpx.Client(base_url=next(urls) if "--serve" in flags else "") as client:
            sensor = SensorProcess(process.pid, client)

            def count_predictions() -> None:
                for line in process.stdout or ():
                    sensor.prediction_count += "label" in json.loads(line)

            thread = threading.Thread(target=count_predictions)
            thread.start()
            try:
                time.sleep(WARMUP_SECONDS)
                yield sensor
            finally:
                process.terminate()
                thread.join()


def write_config(directory: Path, model_path: Path, video_path: Path) -> None:
    lines = [f"model = '{model_path}'", f"camera = '{video_path}'", f"fps = {VIEW_FPS}"]
    for index, name in enumerate(VIEW_NAMES):
        roi = [value / GRID_SIZE for value in (*divmod(index, GRID_SIZE), 1, 1)]
        lines.append(f"views.{name}.roi = {roi}")
    (directory / "edgeclf.toml").write_text("\n".join(lines))


def measure_cpu_per_prediction(directory: Path) -> list[float]:
    """Return the CPU seconds without and with the server, history and metrics.

    Both processes run at once, so that other load affects them alike. A trigger each second
    guarantees an event and a snapshot.
    """
    flags = "--format=jsonl", "--threads=1"
    with (
        start_sensor(directory, *flags) as baseline,
        start_sensor(directory, *flags, *SERVER_FLAGS) as recording,
    ):
        sensors = baseline, recording
        starts = [(sensor.read_cpu_seconds(), sensor.prediction_count) for sensor in sensors]
        for second in range(ROUND_SECONDS):
            recording.client.post("trigger").raise_for_status()
            if second % SCRAPE_INTERVAL_SECONDS == 0:
                recording.client.get("metrics").raise_for_status()
            time.sleep(1)
        return [
            (sensor.read_cpu_seconds() - start_seconds) / (sensor.prediction_count - start_count)
            for sensor, (start_seconds, start_count) in zip(sensors, starts, strict=True)
        ]


def report_overhead(directory: Path) -> None:
    rounds = [measure_cpu_per_prediction(directory) for _ in range(ROUND_COUNT)]
    overheads = [recording / baseline - 1 for baseline, recording in rounds]
    baseline_ms = 1000 * statistics.median(baseline for baseline, _ in rounds)
    print(
        f"server, history and metrics at {len(VIEW_NAMES)} views: "
        f"{statistics.median(overheads):+.1%} "
        f"CPU ({min(overheads):+.1%} to {max(overheads):+.1%} in {ROUND_COUNT} rounds), "
        f"over {baseline_ms:.2f} ms a prediction"
    )


def generate_events(end_time: float) -> Iterator[Event]:
    generator = random.Random(0)
    for index in range(STORED_EVENT_COUNT):
        timestamp = end_time - SECONDS_PER_DAY * (1 - index / STORED_EVENT_COUNT)
        view, (label, other_label) = (
            generator.choice(VIEW_NAMES),
            generator.sample(["open", "shut"], 2),
        )
        top = LabelScore(label, 0.987654), LabelScore(other_label, 0.012346)
        prediction = Prediction("camera 0", label, 0.987654, top=top, frame=index, time=timestamp)
        yield Event(
            "state",
            view,
            prediction.to_record(),
            True,
            label,
            instant=Instant(timestamp, timestamp),
        )


def report_timeline(directory: Path) -> None:
    """A load is the History tab's two requests. All events lie in the day that it shows."""
    with closing(open_for_writing(directory / "large")) as connection:
        HistoryWriter(connection).write_batch(generate_events(time.time()), {})
    durations = []
    with start_sensor(
        directory, *SERVER_FLAGS[:2], "--history-directory=large", "--trigger-only"
    ) as sensor:
        start_cpu_seconds = sensor.read_cpu_seconds()
        for _ in range(TIMELINE_LOAD_COUNT):
            start_time = time.perf_counter()
            timeline = sensor.client.get("history/timeline").json()
            query = {"since": timeline["since"], "until": timeline["until"], "limit": 48}
            sensor.client.get("history", params=query).raise_for_status()
            durations.append(time.perf_counter() - start_time)
        cpu_ms = 1000 * (sensor.read_cpu_seconds() - start_cpu_seconds) / TIMELINE_LOAD_COUNT
    size_mb = (directory / "large" / "history.sqlite").stat().st_size / 1e6
    print(
        f"a day's timeline of {len(timeline['views'])} views, {STORED_EVENT_COUNT} events "
        f"({size_mb:.0f} MB): median {1000 * statistics.median(durations):.0f} ms, "
        f"maximum {1000 * max(durations):.0f} ms, {cpu_ms:.0f} ms of the process's CPU time"
    )


def report_trigger_latency(directory: Path, video_path: Path) -> None:
    with open_video(video_path) as capture:
        frame_interval = 1 / get_frame_rate(capture)
    generator = random.Random(0)
    for flags in (["--trigger-only"], []):
        latencies = []
        with start_sensor(directory, *SERVER_FLAGS, *flags) as sensor:
            for _ in range(TRIGGER_COUNT):
                time.sleep(generator.uniform(0, 3 * frame_interval))  # Any phase of the camera.
                start_time = time.perf_counter()
                sensor.client.post("trigger").raise_for_status()
                latencies.append(time.perf_counter() - start_time)
        median_ms, p95_ms = 1000 * np.percentile(latencies, [50, 95])
        print(
            f"trigger to response, {'trigger-only' if flags else 'continuous'} views: median "
            f"{median_ms:.1f} ms, p95 {p95_ms:.1f} ms, "
            f"at a frame interval of {1000 * frame_interval:.1f} ms"
        )


def main(model: str, video: str, *names: str) -> None:
    video_path = Path(video).absolute()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_config(directory, Path(model).absolute(), video_path)
        reports: dict[str, Callable[[Path], None]] = {
            "overhead": report_overhead,
            "timeline": report_timeline,
            "trigger": partial(report_trigger_latency, video_path=video_path),
        }
        for name in names or reports:
            reports[name](directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
