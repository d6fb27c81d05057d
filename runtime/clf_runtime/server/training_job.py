"""Running `clf-train` and `clf-export` as subprocesses, while inference continues."""

import os
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from clf_runtime.console import PROGRESS_ENV_VAR, PROGRESS_LINE_PATTERN
from clf_runtime.errors import ClfError, OptionError, format_install_hint
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.model_store import ModelStore
from clf_runtime.parallel import terminate_process

TrainingMode = Literal["quick", "thorough", "accurate"]

_MODE_FLAGS = {"quick": ["--freeze"], "thorough": [], "accurate": ["--preset", "accurate"]}
_MAX_LOG_LINES = 200
_TERMINATE_TIMEOUT_SECONDS = 5


@dataclass
class TrainingJob:
    model: ModelReloader
    state: Literal["running", "done", "failed", "cancelled"] = "running"
    stage: str = "Starting"
    progress: float | None = None
    log_lines: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_LOG_LINES))
    start_time: float = field(default_factory=time.monotonic)
    end_time: float | None = None
    workspace_directory: Path | None = None
    """Log lines that name this temporary directory are omitted, except errors."""

    def to_record(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "stage": self.stage,
            "progress": self.progress,
            "seconds": round((self.end_time or time.monotonic()) - self.start_time),
            "lines": list(self.log_lines),
        }


def can_train() -> bool:
    return all(find_spec(name) for name in ("torch", "timm", "onnx"))


def build_commands(dataset_path: Path, model_path: Path, mode: TrainingMode) -> list[list[str]]:
    """The arguments hold only paths that the server was started with."""
    checkpoint = str(ModelStore(model_path).checkpoint_path)
    train_command = ["clf-train", str(dataset_path), "--out", checkpoint, *_MODE_FLAGS[mode]]
    return [train_command, ["clf-export", checkpoint]]


class TrainingJobRunner:
    """Runs one job at a time, since a second would only slow both."""

    def __init__(self) -> None:
        self.job: TrainingJob | None = None
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._thread: threading.Thread | None = None
        self._is_cancelled = False

    @property
    def is_busy(self) -> bool:
        return self.job is not None and self.job.state == "running"

    def start_job(self, dataset_path: Path, model: ModelReloader, mode: TrainingMode) -> None:
        if not can_train():
            raise OptionError(f"training is not installed; {format_install_hint('train')}")
        with self._lock:
            if self.is_busy:
                raise OptionError("a model is being trained already")
            self.job, self._is_cancelled = TrainingJob(model), False
        arguments = self.job, dataset_path, mode
        self._thread = threading.Thread(target=self._run_job, args=arguments, daemon=True)
        self._thread.start()

    def cancel_job(self) -> None:
        with self._lock:
            self._is_cancelled, process = True, self._process
        if process:
            terminate_process(process, _TERMINATE_TIMEOUT_SECONDS)
        if self._thread:  # It removes its workspace.
            self._thread.join(_TERMINATE_TIMEOUT_SECONDS)

    def _run_job(self, job: TrainingJob, dataset_path: Path, mode: TrainingMode) -> None:
        """Train and export in a workspace, so that an unfinished job changes nothing."""
        is_done = False
        try:
            with ModelStore(job.model.path.absolute()).open_workspace() as workspace:
                job.workspace_directory = workspace.directory
                active = job.model.find_training_files()
                if active and active.checkpoint_path.is_file():  # The baseline of the comparison.
                    shutil.copyfile(active.checkpoint_path, workspace.checkpoint_path)
                commands = build_commands(dataset_path, workspace.checkpoint_path, mode)
                targets = ModelStore(job.model.path).read_targets()  # The workspace has none.
                commands[-1] += [target.format_flag() for target in targets]
                if all(self._run_command(job, command) for command in commands):
                    job.model.activate_files(workspace)
                    is_done = True
        except (ClfError, OSError) as error:
            job.log_lines.append(f"error: {error}")
        finally:
            job.end_time = time.monotonic()
            job.state = "done" if is_done else "cancelled" if self._is_cancelled else "failed"

    def _run_command(self, job: TrainingJob, command: list[str]) -> bool:
        name, *arguments = command
        job.stage, job.progress = "Exporting" if name == "clf-export" else "Starting", None
        with self._lock:
            if self._is_cancelled:
                return False
            process = self._process = subprocess.Popen(
                [sys.executable, "-m", name.replace("-", "_"), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {PROGRESS_ENV_VAR: "1", "PYTHONIOENCODING": "utf-8"},
            )
        with process:
            for line in process.stdout or ():
                if match := PROGRESS_LINE_PATTERN.fullmatch(line.strip()):
                    job.stage, job.progress = match[1], int(match[2]) / max(1, int(match[3]))
                elif line.startswith("error: ") or str(job.workspace_directory) not in line:
                    job.log_lines.append(line.rstrip())
        if process.returncode < 0 and not self._is_cancelled:
            job.log_lines.append(f"error: {name} was killed, possibly because memory ran out")
        return process.returncode == 0
