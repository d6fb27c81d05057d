"""Soak test: 400,000 predictions from four views, with 20 failures each of camera and broker.

Run `python -m benchmarks.soak`. It needs mosquitto. The history's retention is a few seconds, so
that it reaches its steady size.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.inputs import REPOSITORY_ROOT
from clf_runtime.history.database import open_for_reading, read_value
from clf_runtime.images.encode import encode_jpeg

PREDICTION_COUNT, FAILURE_COUNT, VIEW_COUNT = 400_000, 20, 4
FAILURE_INTERVAL = PREDICTION_COUNT // FAILURE_COUNT
FRAME_COLORS = (215, 40, 35), (30, 60, 210)
MODEL_PATH = REPOSITORY_ROOT / "tests/fixtures/v1/model.int8.onnx"

CONFIG_TEMPLATE = """camera = "csi:0"
model = '{model}'
mqtt = "mqtt://127.0.0.1:{port}"
format = "jsonl"
threads = 1
history-directory = "history"
retention-days = 0.0001
novelty-limit = inf
views = {{a = {{}}, b = {{smooth = 1}}, c = {{roi = [0, 0, 0.5, 1]}}, d = {{hold = 0}}}}
"""

# A fake `rpicam-vid` that changes color five times a second, and exits when the stop file exists.
CAMERA_SCRIPT = """#!{python}
import os, sys, time
if "--list-cameras" in sys.argv:
    sys.exit(print("0 : soak\\n640x480 [30 fps - (0, 0)/640x480 crop]"))
while not os.path.exists({stop_path!r}):
    os.write(int(sys.argv[-1].split("/")[-1]), {frames!r}[int(5 * time.monotonic()) % 2])
    time.sleep(0.0001)
os.remove({stop_path!r})
"""


def read_rss_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def describe_history(directory: Path) -> str:
    with open_for_reading(directory) as connection:
        event_count = read_value(connection, "SELECT max(id) FROM events")
    size_mb = sum(path.stat().st_size for path in directory.iterdir()) / 1e6
    return f"{event_count} events recorded, {size_mb:.1f} MB on disk"


def start_broker(port: int) -> "subprocess.Popen[bytes]":
    """With no config file, mosquitto listens on loopback only."""
    program = shutil.which("mosquitto") or "/usr/sbin/mosquitto"
    return subprocess.Popen([program, "-p", str(port)], stderr=subprocess.DEVNULL)


def main(directory: Path) -> None:
    stop_path = directory / "stop"
    frames = [encode_jpeg(np.full((24, 32, 3), color, np.uint8)) for color in FRAME_COLORS]
    (directory / "rpicam-vid").write_text(
        CAMERA_SCRIPT.format(python=sys.executable, stop_path=str(stop_path), frames=frames)
    )
    (directory / "rpicam-vid").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    (directory / "soak.toml").write_text(CONFIG_TEMPLATE.format(model=MODEL_PATH, port=port))
    command = [sys.executable, "-m", "clf_runtime", "--config", str(directory / "soak.toml")]
    broker = start_broker(port)
    environment = os.environ | {"PATH": str(directory)}
    prediction_count = lost_event_count = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        for line in process.stdout or []:
            record = json.loads(line)
            lost_event_count += record.get("event") == "lost"
            if "label" not in record:
                continue
            prediction_count += 1
            if prediction_count % FAILURE_INTERVAL == FAILURE_INTERVAL // 2:
                stop_path.touch()
            if prediction_count % FAILURE_INTERVAL == 0:
                broker.kill()
                broker.wait()
                broker = start_broker(port)
            if prediction_count % (PREDICTION_COUNT // 10) == 0:
                descriptor_count = len(list(Path(f"/proc/{process.pid}/fd").iterdir()))
                print(
                    f"{prediction_count} predictions, "
                    f"{lost_event_count // VIEW_COUNT} camera failures: "
                    f"{read_rss_mib(process.pid):.1f} MiB, {descriptor_count} open descriptors, "
                    f"{describe_history(directory / 'history')}",
                    flush=True,
                )
            if prediction_count == PREDICTION_COUNT:
                process.terminate()
    broker.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
