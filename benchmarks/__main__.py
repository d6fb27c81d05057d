"""Measure each implementation, and write the comparison table into docs/benchmarks.md."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.implementations.harness import parse_result
from benchmarks.implementations.views import FAST_FPS, SLOW_FPS
from benchmarks.inputs import (
    IMAGE_SETS,
    INPUT_DIRECTORY,
    PEERS_PYTHON,
    REPOSITORY_ROOT,
    TRAINING_DATASET,
    generate_inputs,
)
from benchmarks.launch import CommandUsage, measure_command
from benchmarks.load import measure_request_rate

DOCUMENT_PATH = REPOSITORY_ROOT / "docs" / "benchmarks.md"
TABLE_HEADER = "| Work | edgeclf | Peer | Best peer | Ratio | Bound |\n|---|--:|--:|---|--:|--:|\n"
ROUND_COUNT = 3

YOLO_ONNX = INPUT_DIRECTORY / "single.onnx"
YOLO_UNBATCHED = {"ONNX": YOLO_ONNX, "OpenVINO": INPUT_DIRECTORY / "single_openvino_model"}
YOLO_EXPORTS = YOLO_UNBATCHED | {"OpenVINO, batch 8": INPUT_DIRECTORY / "batched_openvino_model"}
VIEW_TASKS = {
    "views_cpu": f"at {FAST_FPS} a second, % of a core",
    "slow_views_cpu": f"at {SLOW_FPS} a second, % of a core",
    "views_memory": f"at {FAST_FPS} a second, MiB",
}
# The instruction sets that decide the speed of INT8 convolutions, as Linux names them.
CPU_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm")


class Metric(NamedTuple):
    title: str
    higher_is_better: bool
    round_count: int = ROUND_COUNT


class Row(NamedTuple):
    metric: Metric
    edgeclf_value: float
    peer_value: float
    peer_name: str
    bound: float | None = None

    def to_markdown(self) -> str:
        if self.metric.higher_is_better:
            ratio = self.edgeclf_value / self.peer_value
        else:
            ratio = self.peer_value / self.edgeclf_value
        values = f"{format_value(self.edgeclf_value)} | {format_value(self.peer_value)}"
        bound = "" if self.bound is None else format_value(self.bound)
        return f"| {self.metric.title} | {values} | {self.peer_name} | **{ratio:.1f}x** | {bound} |"


def format_value(value: float) -> str:
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def build_command(implementation: str, task: str, model: Path, source: object) -> list[str]:
    """`implementation` names a module, and `task` a key of the tasks that it registers."""
    python = PEERS_PYTHON if implementation == "yolo" else sys.executable
    module = f"benchmarks.implementations.{implementation}"
    return [python, "-m", module, task, str(model), str(source)]


def run_measurement(implementation: str, task: str, model: Path, source: object = "") -> float:
    command = build_command(implementation, task, model, source)
    process = subprocess.run(command, capture_output=True, text=True, cwd=REPOSITORY_ROOT)
    if process.returncode:
        sys.exit(process.stderr)
    return float(parse_result(process.stdout))


def measure_interleaved(
    *measurements: Callable[[], float], round_count: int = ROUND_COUNT
) -> list[float]:
    """Return each one's median. Interleaving exposes all of them to the same drift in speed."""
    rounds = [[measure() for measure in measurements] for _ in range(round_count)]
    return [statistics.median(values) for values in zip(*rounds, strict=True)]


def compare_with_yolo(
    metric: Metric, task: str, model: Path, source_name: str, exports: dict[str, Path]
) -> Row:
    """Compare with the best of `exports`, which is selected by one measurement of each."""
    source = INPUT_DIRECTORY / source_name
    values = {name: run_measurement("yolo", task, path, source) for name, path in exports.items()}
    select_best = max if metric.higher_is_better else min
    best_name = select_best(values, key=lambda name: values[name])
    edgeclf_value, peer_value, bound = measure_interleaved(
        partial(run_measurement, "edgeclf", task, model, source),
        partial(run_measurement, "yolo", task, exports[best_name], source),
        partial(run_measurement, "upper_bound", task, model, source),
        round_count=metric.round_count,
    )
    return Row(metric, edgeclf_value, peer_value, f"Ultralytics, {best_name}", bound)


def measure_cold_start(command: list[str]) -> CommandUsage:
    usages = [measure_command(command) for _ in range(5)]
    return CommandUsage(*map(statistics.median, zip(*usages, strict=True)))


def measure_inference(fp32_path: Path, int8_path: Path) -> Iterator[Row]:
    for name in IMAGE_SETS:
        metric = Metric(f"{name} JPEGs per second", higher_is_better=True)
        yield (row := compare_with_yolo(metric, "images", int8_path, name, YOLO_EXPORTS))
        (baseline_rate,) = measure_interleaved(
            partial(run_measurement, "baseline_script", "images", fp32_path, INPUT_DIRECTORY / name)
        )
        yield row._replace(peer_name="baseline script", peer_value=baseline_rate)
    metric = Metric("1080p JPEGs per second, both with their FP32 file", higher_is_better=True)
    yield compare_with_yolo(metric, "images", YOLO_ONNX, "1080p", {"ONNX": YOLO_ONNX})
    for name in ("640x480", "1080p"):
        metric = Metric(f"One {name} frame, ms", higher_is_better=False)
        yield compare_with_yolo(metric, "frame_latency", int8_path, name, YOLO_UNBATCHED)
    metric = Metric("1080p H.264 frames per second", higher_is_better=True)
    yield compare_with_yolo(metric, "video", int8_path, "1080p.mp4", YOLO_EXPORTS)
    metric = Metric("30 fps source, % of a core", higher_is_better=False)
    yield compare_with_yolo(metric, "live_cpu", int8_path, "640x480.mp4", YOLO_UNBATCHED)
    for task, title in VIEW_TASKS.items():
        round_count = 1 if task == "views_memory" else ROUND_COUNT
        metric = Metric(f"16 views of four 1080p streams {title}", False, round_count)
        yield compare_with_yolo(metric, task, int8_path, "stream.mp4", YOLO_EXPORTS)


def measure_rows(fp32_path: Path) -> Iterator[Row]:
    int8_path = fp32_path.with_suffix(".int8.onnx")
    yield from measure_inference(fp32_path, int8_path)

    run_command = [sys.executable, "-m", "clf_runtime", "--model", str(int8_path)]
    image_path = INPUT_DIRECTORY / "640x480" / "0.jpg"
    usage = measure_cold_start([*run_command, str(image_path)])
    peer_usage = measure_cold_start(build_command("yolo", "predict_once", YOLO_ONNX, image_path))
    metric = Metric("Time to first prediction, s", higher_is_better=False)
    yield Row(metric, usage.seconds, peer_usage.seconds, "Ultralytics, ONNX")
    metric = Metric("Peak memory, MiB", higher_is_better=False)
    yield Row(metric, usage.peak_mib, peer_usage.peak_mib, "Ultralytics, ONNX")

    directory, peer_name = image_path.parent, "OpenVINO, batch 8"
    peer_command = build_command("yolo", "predict_once", YOLO_EXPORTS[peer_name], directory)
    seconds, peer_seconds = measure_interleaved(
        lambda: measure_command([*run_command, str(directory)]).seconds,
        lambda: measure_command(peer_command).seconds,
    )
    metric = Metric("Whole command on 1,000 JPEGs of 640x480, s", higher_is_better=False)
    yield Row(metric, seconds, peer_seconds, f"Ultralytics, {peer_name}")

    bodies = [path.read_bytes() for path in sorted(directory.iterdir())[:50]]
    build_baseline_command = partial(build_command, "baseline_script", "serve", fp32_path)
    rate, peer_rate = measure_interleaved(
        lambda: measure_request_rate(
            lambda port: [*run_command, "--serve", f"--port={port}"], bodies
        ),
        lambda: measure_request_rate(build_baseline_command, bodies),
    )
    metric = Metric("HTTP requests per second", higher_is_better=True)
    yield Row(metric, rate, peer_rate, "baseline FastAPI")

    output_directory = INPUT_DIRECTORY / "training"
    rate, peer_rate = measure_interleaved(
        partial(run_measurement, "edgeclf", "training", output_directory, TRAINING_DATASET),
        partial(run_measurement, "yolo", "training", output_directory, TRAINING_DATASET),
    )
    metric = Metric("Training images per second, 224 px", higher_is_better=True)
    yield Row(metric, rate, peer_rate, "Ultralytics")


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text()
    model_match = re.search(r"model name\s*: (.*)", cpu_info)
    flags = ", ".join(flag for flag in CPU_FLAGS if flag in cpu_info.split())
    return (
        f"The table is from one run on {len(os.sched_getaffinity(0))} cores of "
        f"{model_match[1] if model_match else platform.machine()} ({flags}), with Python "
        f"{platform.python_version()} and the peers in `benchmarks/peers.txt`."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory of thousands of photos")
    parser.add_argument("--model", type=Path, default=REPOSITORY_ROOT / "models" / "model.onnx")
    arguments = parser.parse_args()
    table_pattern = re.compile(re.escape(TABLE_HEADER) + r"(\|.*\n)*")
    if not table_pattern.search(DOCUMENT_PATH.read_text()):
        sys.exit(f"{DOCUMENT_PATH} has no table with the header {TABLE_HEADER!r}")
    os.environ.update(
        YOLO_OFFLINE="True", YOLO_AUTOINSTALL="False", YOLO_CONFIG_DIR=str(INPUT_DIRECTORY)
    )
    generate_inputs(arguments.photos, INPUT_DIRECTORY)
    if not all(path.exists() for path in YOLO_EXPORTS.values()):
        run_measurement("yolo", "export", INPUT_DIRECTORY)

    table = TABLE_HEADER
    for row in measure_rows(arguments.model.resolve()):
        print(row.to_markdown(), flush=True)
        table += f"{row.to_markdown()}\n"
    document = table_pattern.sub(table, DOCUMENT_PATH.read_text(), count=1)
    DOCUMENT_PATH.write_text(re.sub("The table is from one run.*", describe_machine(), document))


if __name__ == "__main__":
    main()
