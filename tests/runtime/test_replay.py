from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.runtime.dataset.support import read_tree
from tests.support import (
    MODEL_PATH,
    V1_DIRECTORY,
    make_test_image,
    parse_jsonl,
    run_clf,
    run_module,
    save_image,
    write_video,
)

CONFIG = f"""camera = "absent.avi"
model = '{MODEL_PATH}'
novelty-limit = inf
mqtt = "mqtt://127.0.0.1:1"
serve = true
save = "saved"
collect = "collected"
trigger-only = true
views.left.roi = [0, 0, 0.5, 1]
views."../right" = {{roi = [0.5, 0, 0.5, 1], fps = 2}}
"""


def make_frame(left_color, right_color, seed=0):
    return np.hstack([make_test_image(left_color, seed), make_test_image(right_color, seed)])


def run_replay(*arguments):
    return run_module("clf_runtime", "--config", "c.toml", *arguments)


@pytest.fixture(autouse=True)
def _input_files(_empty_working_directory):
    Path("c.toml").write_text(CONFIG)
    save_image(Path("a.png"), make_frame("green", "red"))
    frames = [make_frame("red" if index < 20 else "green", "blue", index) for index in range(40)]
    write_video(Path("a.avi"), frames)


def test_replay_applies_each_view_and_ignores_live_outputs():
    result = run_replay("a.png", "a.avi", "--format", "jsonl")
    records = parse_jsonl(result.stdout)
    labels = [record["label"] for record in records if record["view"] == "../right"]
    assert labels == ["red"] + ["blue"] * 5 and result.returncode == 0
    expected = run_clf("a.png", "a.avi", "--format=jsonl", "--roi=0,0,.5,1", "--novelty-limit=inf")
    left_records = [record for record in records if record.pop("view") == "left"]
    assert [record["top"] for record in left_records] == [
        [pytest.approx(score, abs=1e-4) for score in record["top"]]
        for record in parse_jsonl(expected.stdout)
    ]
    assert sorted(path.name for path in Path().iterdir()) == ["a.avi", "a.png", "c.toml"]
    assert run_replay("a.png").stdout.startswith("a.png left: green")


def test_replay_debounces_each_view_by_video_time():
    lines = run_replay("a.avi", "--changes").stdout.splitlines()
    assert lines == ["left: red", "../right: blue", "left: green"]


@pytest.mark.parametrize(
    "flag", ["--serve", "--camera=a.avi", "--mqtt=127.0.0.1:1", "--trigger-only"]
)
def test_replay_rejects_a_live_flag(flag):
    assert run_replay("a.png", flag).returncode == 2


def test_sort_saves_the_region_of_sampled_frames_once():
    assert run_replay("a.avi", "a.png", "--sort", "out").returncode == 0
    tree = read_tree("out")
    assert {Image.open(path).size for path in Path("out").rglob("*.jpg")} == {(48, 36)}
    assert len(list(Path("out").glob("*/a-left-*.jpg"))) == 8
    assert len(list(Path("out/blue").iterdir())) == 5
    assert Path("out/red/a-left-000005.jpg").exists() and Path("out/green/a-left.jpg").exists()
    assert "15 duplicates skipped" in run_replay("a.avi", "a.png", "--sort", "out").stderr
    assert read_tree("out") == tree


def test_sort_crops_video_frames_to_the_roi_flag():
    run_clf("a.avi", "--sort=out", "--roi=.5,0,.5,1", "--fps=10", "--novelty-limit=inf")
    assert [Image.open(path).size for path in Path("out/blue").iterdir()] == [(48, 36)] * 20


def test_sort_rejects_views_with_different_labels():
    other_model = V1_DIRECTORY.with_name("v2-anomaly") / "model.onnx"
    Path("c.toml").write_text(f"{CONFIG}views.left.model = '{other_model}'\n")
    assert "same labels" in run_replay("a.png", "--sort", "out", "--novelty-limit", "1").stderr
