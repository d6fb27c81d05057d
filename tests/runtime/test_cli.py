import csv
import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clf_runtime import Prediction
from clf_runtime.prediction import LabelScore
from clf_runtime.sinks.formatters import format_csv_line, format_text_line, list_csv_columns
from tests.support import (
    MODEL_PATH,
    V1_DIRECTORY,
    build_command,
    create_color_dataset,
    make_test_image,
    parse_jsonl,
    run_clf,
    run_module,
    save_image,
    write_video,
)


def test_each_input_yields_one_record_in_order_despite_errors():
    save_image(Path("a.png"), make_test_image("red"))
    save_image(Path("in/b.png"), make_test_image("blue"))
    Path("in/c.jpg").write_text("junk")
    Path("empty").mkdir()
    write_video(Path("d.avi"), [make_test_image("green")] * 2)
    result = run_clf("a.png", "in", "d.avi", "empty", "--format", "jsonl", "--top-k", 2)
    records = parse_jsonl(result.stdout)
    assert [(record["source"], record.get("label")) for record in records] == [
        *(("a.png", "red"), ("in/b.png", "blue"), ("in/c.jpg", None)),
        *(("d.avi", "green"), ("d.avi", "green"), ("empty", None)),
    ]
    assert list(records[0]) == [
        "source",
        "label",
        "confidence",
        "unknown",
        "novelty",
        "model_id",
        "top",
    ]
    assert len(records[0]["top"]) == 2
    assert list(records[2]) == ["source", "error"]
    assert records[4]["frame"] == 1
    assert result.returncode == 1
    assert result.stderr == f"using {MODEL_PATH} (fp32) on CPUExecutionProvider\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.png"], "clf-train PHOTOS"),
        (["--model", MODEL_PATH], "nothing to classify"),
        (["--model", MODEL_PATH, "--camera", "/dev/video99"], "/dev/video99: no such file"),
        (["--model", MODEL_PATH, "--camera", "front"], "camera must be an index"),
        (["--model", MODEL_PATH, "--roi", "0,0,640,480", "a.png"], "fractions"),
        (["--model", MODEL_PATH, ".", "--save", "out"], "outside"),
    ],
)
def test_usage_error_exits_2_with_its_cause(arguments, message):
    result = run_module("clf_runtime", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and len(result.stderr.splitlines()) <= 2


@pytest.mark.parametrize("package", ["clf_runtime", "clf_train", "clf_export"])
def test_help_imports_no_heavy_library(package):
    command = [sys.executable, "-X", "importtime", "-m", package, "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout and "typer" in imported_modules
    assert not imported_modules & {"numpy", "cv2", "torch", "onnxruntime"}


def test_closed_stdout_pipe_exits_0_without_error_output():
    video_path = write_video(Path("a.avi"), [make_test_image("red")] * 5)
    command = build_command("clf_runtime", "--model", MODEL_PATH, "--camera", video_path)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"red" in process.stdout.readline()
        process.stdout.close()
        assert (process.wait(20), len(process.stderr.readlines())) == (0, 1)


def test_checkpoint_newer_than_the_model_logs_a_warning():
    shutil.copytree(V1_DIRECTORY, "models")
    save_image(Path("a.png"), make_test_image("red"))
    Path("models/model.pth").touch()
    assert "newer" not in run_module("clf_runtime", "a.png").stderr
    Path("models/model.pth").write_bytes(b"trained again")
    assert "model.pth is newer" in run_module("clf_runtime", "a.png").stderr


def test_csv_escapes_a_formula_in_a_file_name():
    file_name = '=cmd|"x", ü.png'
    output = run_clf(save_image(Path(file_name), make_test_image("red")), "--format", "csv").stdout
    (row,) = csv.DictReader(io.StringIO(output.encode().decode("utf-8-sig")))
    assert (row["source"], row["label"], len(row)) == (f"'{file_name}", "red", 14)


@given(st.text(st.characters()), st.text(min_size=1))
def test_names_cannot_inject_lines_formulas_or_escape_sequences(source, label):
    prediction = Prediction(source, label, 1.0, top=(LabelScore(label, 1.0),))
    (cells,) = csv.reader([format_csv_line(prediction, list_csv_columns(top_k=1))])
    assert len(cells) == 10 and not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    line = format_text_line(prediction).encode()
    assert len(line.decode().splitlines()) == 1 and b"\x1b" not in line


def test_save_writes_annotated_images_without_overwriting():
    save_image(Path("a.png"), make_test_image("red"))
    for _ in range(2):
        run_clf("a.png", "--save", "out")
    first_path, _ = sorted(Path("out").iterdir())
    for tile in np.array_split(np.asarray(Image.open(first_path)).astype(int), 2, axis=1):
        assert (tile[..., 0] > tile[..., 2] + 100).mean() > 0.05


def test_evaluate_matches_class_directories_by_name():
    create_color_dataset(Path("data/Test"), 4, class_names=("BLUE", "green", "purple"))
    create_color_dataset(Path("data/train"), 1)
    save_image(Path("data/Test/green/mislabeled.png"), make_test_image("red"))
    result = run_clf("data", "--evaluate", "--format", "jsonl")
    summary = json.loads(result.stdout)
    assert (summary["pictures"], summary["accuracy"]) == (9, 8 / 9)
    confusions = [(row["label"], row["mistaken_for"]) for row in summary["classes"]]
    assert confusions == [("blue", None), ("green", "red")]
    assert result.returncode == 1 and "purple" in result.stderr


@pytest.mark.parametrize("file_name", ["model.onnx", "model.int8.onnx"])
def test_check_passes_for_an_unmodified_model(file_name):
    result = run_module("clf_runtime", "--check", "--model", V1_DIRECTORY / file_name)
    assert result.returncode == 0
    assert all(word in result.stdout for word in ("onnxruntime", "providers", "cameras", "passed"))


def test_check_fails_for_a_model_with_modified_constants():
    original_mean, modified_mean = (np.full(3, mean, np.float32).tobytes() for mean in (127.5, 120))
    Path("modified.onnx").write_bytes(MODEL_PATH.read_bytes().replace(original_mean, modified_mean))
    result = run_module("clf_runtime", "--check", "--model", "modified.onnx")
    assert result.returncode == 1 and "failed the reference check" in result.stderr


def test_benchmark_prints_one_column_per_precision():
    shutil.copytree(V1_DIRECTORY, "models")
    header, *rows = run_module("clf_runtime", "--benchmark").stdout.splitlines()
    assert header.split()[-2:] == ["model.onnx", "model.int8.onnx"]
    assert [row.split()[0] for row in rows] == ["decode", "resize", "network", "whole", "images"]


def test_live_output_to_a_terminal_is_a_panel():
    video_path = write_video(Path("a.avi"), [make_test_image("red")] * 5)
    primary_fd, terminal_fd = pty.openpty()
    arguments = ("--model", MODEL_PATH, "--camera", video_path, "--frames", 2)
    command, environment = build_command("clf_runtime", *arguments), os.environ | {"TERM": "xterm"}
    subprocess.run(command, stdout=terminal_fd, env=environment, check=True, timeout=30)
    output = os.read(primary_fd, 1 << 16).decode()
    assert "█" in output and "red" in output and "fps" in output


@pytest.mark.parametrize(
    ("source_arguments", "pattern"),
    [(["--camera", "a.avi"], r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"), (["a.avi"], r"a\.avi 0:00\.0")],
)
def test_changes_have_a_timestamp_only_on_a_terminal(source_arguments, pattern):
    write_video(Path("a.avi"), [make_test_image("red")] * 5)
    arguments = (*source_arguments, "--changes", "--hold", 0, "--frames", 2)
    assert run_clf(*arguments).stdout == "red\n"
    primary_fd, terminal_fd = pty.openpty()
    command = build_command("clf_runtime", "--model", MODEL_PATH, *arguments)
    subprocess.run(command, stdout=terminal_fd, check=True, timeout=30)
    assert re.fullmatch(rf"{pattern}  red\s+", os.read(primary_fd, 1 << 16).decode())


def test_version_flag_prints_the_installed_version():
    assert run_module("clf_runtime", "--version").stdout == f"edgeclf {version('edgeclf')}\n"
