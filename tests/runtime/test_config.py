import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

from clf_runtime import cli
from clf_runtime.config.options import ConfigOptions, ViewOptions, list_keys
from clf_runtime.config.writer import delete_view, save_view
from tests.support import MODEL_PATH, make_test_image, parse_jsonl, run_module, write_video

CONFIG = """# The shelf.
camera = "a.avi"  # By the door.
model = "m.onnx"
novelty-limit = inf
top_k = 2

# The left half.
[views.left]
roi = [0, 0, 0.5, 1]  # Measured.

# The right half.
[views.right]
roi = "0.5,0,0.5,1"
top-k = 1
"""

# These names are public: users' config files and scripts depend on them.
VIEW_KEYS = {
    *("camera", "roi", "model", "fps", "smooth", "hold", "collect", "threshold", "novelty_limit"),
    "tuned_for",
    *("top_k", "device", "provider", "threads", "labels", "mean", "std", "size", "fit"),
    *("camera_mode", "unknown_policy", "trigger_only"),
}
PROCESS_KEYS = {
    *("format", "changes", "frames", "save", "mqtt", "serve", "show", "port", "host", "token"),
    *("history_directory", "retention_days"),
}
FLAG_ONLY_KEYS = {"baseline_model", "config", "sort", "evaluate", "check", "benchmark", "version"}


@pytest.fixture
def config_path():
    Path("project/models").mkdir(parents=True)
    shutil.copy(MODEL_PATH, "project/models/m.onnx")
    frame = np.hstack([make_test_image("red"), make_test_image("blue")])
    write_video(Path("project/a.avi"), [frame] * 10)
    path = Path("project/edgeclf.toml")
    path.write_text(CONFIG)
    return path


def predict_views(config_path, *flags):
    """Return each view's label and number of scores."""
    arguments = ("--config", config_path, "--frames", 4, "--format", "jsonl", *flags)
    records = parse_jsonl(run_module("clf_runtime", *arguments).stdout)
    return {record["view"]: (record["label"], len(record["top"])) for record in records}


def test_config_keys_match_the_public_set():
    assert set(list_keys(ViewOptions)) == VIEW_KEYS
    assert set(list_keys(ConfigOptions)) == VIEW_KEYS | PROCESS_KEYS


def test_flags_match_the_public_set():
    app = typer.Typer(add_completion=False)
    app.command()(cli.run)
    _inputs, *options = typer.main.get_command(app).params
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    expected_keys = VIEW_KEYS | PROCESS_KEYS | FLAG_ONLY_KEYS
    assert flags == {f"--{key.replace('_', '-')}" for key in expected_keys}
    environment_variables = {option.name: option.envvar for option in options if option.envvar}
    assert environment_variables == {"mqtt": "CLF_MQTT", "token": "CLF_TOKEN"}


def test_precedence_is_flag_then_view_then_top_level(config_path):
    assert predict_views(config_path) == {"left": ("red", 2), "right": ("blue", 1)}
    assert predict_views(config_path, "--top-k", 3) == {"left": ("red", 3), "right": ("blue", 3)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_accepts_windows_notepad_encodings(config_path, encoding):
    config_path.write_text(CONFIG.replace("camera", "Camera"), encoding, newline="\r\n")
    assert predict_views(config_path) == {"left": ("red", 2), "right": ("blue", 1)}


def test_output_includes_the_view_name(config_path):
    arguments = ("clf_runtime", "--config", config_path, "--frames", 4)
    assert run_module(*arguments, "--changes", "--hold", 0).stdout == "left: red\nright: blue\n"
    rows = csv.DictReader(run_module(*arguments, "--format", "csv").stdout.splitlines())
    assert {row["view"]: row["label"] for row in rows} == {"left": "red", "right": "blue"}


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "message"),
    [
        ("camera =", "camrea =", "did you mean camera?"),
        ("[views.left]", "[view.left]", "did you mean views?"),
        ("top-k = 1", "serve = true", "move it above"),
        ("top-k = 1", "fps = 'fast'", "view right: fps"),
        ("top-k = 1", "top-k = 0", "view right: top-k"),
        ("0.5,0,0.5,1", "320,0,320,480", "view right: roi must be"),
        ('camera = "a.avi"', "", "view left: camera is not set"),
        ('"a.avi"', "rtsp://me:s3cret@127.0.0.1/a", "line 2"),
        ("[views.right]", "[views.left]", "not valid TOML"),
        ("top_k = 2", "mqtt = 'http://me:s3cret@127.0.0.1'", "mqtts:// for TLS"),
    ],
)
def test_invalid_config_exits_2_with_its_cause(config_path, valid_text, invalid_text, message):
    config_path.write_text(CONFIG.replace(valid_text, invalid_text))
    result = run_module("clf_runtime", "--config", config_path)
    assert result.returncode == 2 and message in result.stderr and "s3cret" not in result.stderr


def test_config_in_the_working_directory_is_not_read_implicitly(config_path):
    result = run_module("clf_runtime", "--model", MODEL_PATH, cwd=config_path.parent)
    assert "nothing to classify" in result.stderr


@pytest.mark.parametrize("flag", ["--camera", "--roi", "--model"])
def test_repeated_view_flag_is_rejected(flag):
    result = run_module("clf_runtime", flag, "a", flag, "b")
    assert result.returncode == 2 and "--config" in result.stderr


def test_editing_views_preserves_the_rest_of_the_file(config_path):
    config_path.chmod(0o600)
    save_view(config_path, "first", [0, 0, 0.25, 1], "left", rename=True)
    expected = CONFIG.replace("views.left", "views.first").replace("[0, 0, 0.5,", "[0, 0, 0.25,")
    assert config_path.read_text() == expected and config_path.stat().st_mode & 0o777 == 0o600
    save_view(config_path, "third", [0.5, 0, 0.5, 1], "right")
    delete_view(config_path, "first")
    assert "# The right half.\n[views.right]" in config_path.read_text()
    assert predict_views(config_path) == {"right": ("blue", 1), "third": ("blue", 1)}


@pytest.mark.parametrize(
    "views_toml",
    [
        "views.a.roi = [0, 0, 1, 1]\nviews.a.fps = 9\nviews.b.roi = [0.5, 0, 0.5, 1]",
        "views = {a = {fps = 9}, b = {roi = [0.5, 0, 0.5, 1]}}",
        "[views]\na = {fps = 9}\nb.roi = [0.5, 0, 0.5, 1]",
    ],
)
def test_view_without_a_table_header_can_be_renamed(config_path, views_toml):
    config_path.write_text(CONFIG.partition("# The left")[0] + views_toml)
    save_view(config_path, "c", [0, 0, 0.5, 1], "a", rename=True)
    assert predict_views(config_path) == {"c": ("red", 2), "b": ("blue", 2)}
    assert "# By the door." in config_path.read_text()
