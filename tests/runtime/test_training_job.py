import shutil
from pathlib import Path

import pytest

pytest.importorskip("fastapi")

from clf_runtime import Classifier
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.server import training_job
from clf_runtime.spec import Target
from tests.support import V1_DIRECTORY, wait_until, write_model_copy

NEW_DIRECTORY = V1_DIRECTORY.with_name("v2-single")
# Stand-ins for clf-train and clf-export, which copy a fixture to the checkpoint's directory.
COPY_SCRIPT = """import pathlib, shutil, sys, time
source, pattern, checkpoint, seconds = sys.argv[1:]
for path in pathlib.Path(source).glob(pattern):
    shutil.copy(path, pathlib.Path(checkpoint).parent)
print(f"progress: {pattern} 1/2", flush=True)
time.sleep(float(seconds))
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("model.*")}


def start_job(monkeypatch, export_seconds):
    shutil.copytree(V1_DIRECTORY, "models")
    Path("copy_fixture.py").write_text(COPY_SCRIPT)

    def build_commands(dataset_path, checkpoint_path, mode):
        return [
            ["copy_fixture", str(NEW_DIRECTORY), pattern, str(checkpoint_path), str(seconds)]
            for pattern, seconds in (("*.pth", 0), ("*.onnx", export_seconds))
        ]

    monkeypatch.setattr(training_job, "build_commands", build_commands)
    monkeypatch.setattr(training_job, "can_train", lambda: True)
    runner = training_job.TrainingJobRunner()
    runner.start_job(Path("data"), ModelReloader(Classifier, None), "quick")
    return runner


def test_job_cancelled_during_export_changes_nothing(monkeypatch):
    runner = start_job(monkeypatch, 60)
    wait_until(lambda: (runner.job.stage, runner.job.progress) == ("*.onnx", 0.5))
    runner.cancel_job()
    assert (runner.job.state, read_files("models")) == ("cancelled", read_files(V1_DIRECTORY))
    assert not any(path.is_dir() for path in Path("models").iterdir())


def test_export_command_requests_the_targets_of_the_active_model(monkeypatch):
    write_model_copy("model.onnx", targets=(Target("recall", "red", 0.9),))
    runner, commands = training_job.TrainingJobRunner(), []
    monkeypatch.setattr(training_job, "can_train", lambda: True)
    monkeypatch.setattr(runner, "_run_command", lambda _, command: commands.append(command) or True)
    runner.start_job(Path("data"), ModelReloader(Classifier, None), "quick")
    wait_until(lambda: not runner.is_busy)
    assert (commands[-1][0], commands[-1][-1]) == ("clf-export", "--target-recall=red=0.9")


def test_finished_job_activates_all_files(monkeypatch):
    runner = start_job(monkeypatch, 0)
    wait_until(lambda: not runner.is_busy)
    assert (runner.job.state, read_files("models")) == ("done", read_files(NEW_DIRECTORY))
    (version,) = Path("models/previous").iterdir()
    assert read_files(version) == read_files(V1_DIRECTORY)
