import base64
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime import Classifier, ClfError, Prediction, View, watch
from clf_runtime.sinks.threaded_sink import CoalescingQueue
from clf_runtime.urls import list_url_encodings, redact_url
from clf_runtime.video import file_player
from tests.support import (
    MODEL_PATH,
    V1_DIRECTORY,
    build_command,
    encode_image,
    make_test_image,
    parse_jsonl,
    run_clf,
    start_process,
    write_video,
)

LEFT_ROI, RIGHT_ROI = (0, 0, 0.5, 1), (0.5, 0, 0.5, 1)
INT8_MODEL_PATH = V1_DIRECTORY / "model.int8.onnx"


@pytest.fixture
def video_path():
    frame = np.hstack([make_test_image("red"), make_test_image("blue")])
    return write_video(Path("a.avi"), [frame] * 50, fps=50)


@contextmanager
def start_snapshot_camera(credentials=None):
    """Serve one JPEG per request on loopback, and yield the URL without its scheme."""

    class SnapshotHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            received = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
            is_authorized = credentials in (None, received)
            body = encode_image(make_test_image("red"), "JPEG") if is_authorized else b""
            self.send_response(200 if is_authorized else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), SnapshotHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/capture"
        server.shutdown()


def read_states(predictions, count):
    return [(prediction.view, prediction.state) for prediction in islice(predictions, count)]


def test_program_may_exit_without_closing_watch(video_path):
    program = f"""
from clf_runtime import View, watch
predictions = watch([View({str(video_path)!r}, model={str(MODEL_PATH)!r})])
next(predictions)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_views_of_one_camera_use_one_connection_for_any_path_spelling(video_path, monkeypatch):
    connected_players, connect = [], file_player.VideoPlayer.connect

    def record_connection(player):
        connected_players.append(player)
        return connect(player)

    monkeypatch.setattr(file_player.VideoPlayer, "connect", record_connection)
    views = [
        View(video_path, name="left", roi=LEFT_ROI, model=MODEL_PATH),
        View(video_path.absolute(), name="right", roi=RIGHT_ROI, model=MODEL_PATH),
    ]
    with closing(watch(views)) as predictions:
        left_prediction, right_prediction = islice(predictions, 2)
    assert (left_prediction.view, left_prediction.label) == ("left", "red")
    assert (right_prediction.view, right_prediction.label) == ("right", "blue")
    assert left_prediction.frame == right_prediction.frame and len(connected_players) == 1


def test_session_is_reused_until_the_model_file_is_replaced():
    classifier = Classifier(shutil.copy(MODEL_PATH, "m.onnx"))
    assert Classifier("m.onnx", threshold=0.9).model is classifier.model
    assert Classifier(shutil.copy(INT8_MODEL_PATH, "m.onnx")).spec.precision == "int8"


def test_fps_applies_per_view(video_path):
    views = [View(video_path, name=str(fps), model=MODEL_PATH, fps=fps) for fps in (25, 5)]
    with closing(watch(views)) as stream:
        times = [prediction.time for prediction in islice(stream, 30) if prediction.view == "5"]
    assert len(times) > 1 and (times[-1] - times[0]) / (len(times) - 1) > 0.15


def test_missing_camera_connects_later_without_blocking_other_views(video_path):
    classifier = Classifier(MODEL_PATH, novelty_limit=float("inf"))
    views = [
        View(video_path, name="present", roi=LEFT_ROI, model=classifier, hold=0),
        View("delayed.avi", name="delayed", roi=RIGHT_ROI, model=classifier, hold=0),
    ]
    with closing(watch(views, changes=True)) as predictions:
        assert set(read_states(predictions, 2)) == {("present", "red"), ("delayed", "lost")}
        Path(shutil.copy(video_path, "temporary")).rename("delayed.avi")
        assert read_states(predictions, 2) == [("delayed", "back"), ("delayed", "blue")]


def test_unexpected_camera_exception_propagates_to_the_consumer(video_path, monkeypatch):
    views = [View(video_path, model=MODEL_PATH)]
    with closing(watch(views)) as predictions, pytest.raises(ZeroDivisionError):
        next(predictions)
        monkeypatch.setattr(file_player, "retrieve_frame", lambda _: 1 / 0)
        list(islice(predictions, 500))


@pytest.mark.parametrize(
    "create_views",
    [
        lambda: [],
        lambda: [View(0), View(1)],
        lambda: [View(0, hold=-1)],
        lambda: [View(0, name="")],
    ],
)
def test_invalid_views_are_rejected(create_views):
    shutil.copy(MODEL_PATH, "model.onnx")
    with pytest.raises(ClfError, match=r"views|name|hold"):
        next(watch(create_views()))


def test_model_is_reloaded_without_a_server(video_path):
    shutil.copy(MODEL_PATH, "m.onnx")
    command = build_command("clf_runtime", "--model", "m.onnx", "--camera", video_path)
    with start_process(command) as process:
        process.stdout_reader.wait_for_match("%")
        shutil.copy(INT8_MODEL_PATH, "m.onnx")
        process.stderr_reader.wait_for_match(r"\(int8\)")
        assert process.poll() is None


def test_snapshot_url_is_polled():
    with start_snapshot_camera() as address:
        result = run_clf("--camera", f"http://{address}", "--frames", 5, "--format", "jsonl")
    assert [record.get("label") for record in parse_jsonl(result.stdout)] == ["red"] * 5


@pytest.mark.parametrize("password", ["a#b/c?d@e^f+ g", "100%", "literal%41"])
def test_camera_password_needs_no_percent_encoding(password, classifier):
    with start_snapshot_camera(f"me:{password}") as address:
        stream = classifier.stream(f"http://me:{password}@{address}")
        with closing(stream):
            assert next(stream).label == "red"


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_password_encoding_preserves_the_url_location(password):
    url = urlsplit(list_url_encodings(f"rtsp://me:{password}@10.0.0.2:554/a@b?c")[-1])
    assert (url.hostname, url.path, unquote(url.password)) == ("10.0.0.2", "/a@b", password)


def test_redacted_url_identifies_the_channel_independently_of_the_password():
    def redact_channel_url(channel, password):
        return redact_url(f"rtsp://me:{password}@nvr/ch{channel}?password={password}")

    assert redact_channel_url(1, "a") == redact_channel_url(1, "b") != redact_channel_url(2, "a")


def test_slow_stdout_reader_receives_no_backlog(video_path):
    arguments = ("--model", MODEL_PATH, "--camera", video_path, "--format", "jsonl")
    command = build_command("clf_runtime", *arguments)
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdout.readline()
        time.sleep(1)
        buffered_lines = os.read(process.stdout.fileno(), 1 << 16).splitlines()
        next_record = json.loads(process.stdout.readline())
        process.terminate()
    assert len(buffered_lines) == 1
    assert next_record["frame"] > json.loads(buffered_lines[0])["frame"] + 10


def test_frames_option_ends_the_run_while_stdout_is_unread(video_path):
    arguments = ("--model", MODEL_PATH, "--camera", video_path, "--frames", 6, "--save", "out")
    command = build_command("clf_runtime", *arguments)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.wait(30) == 0
        assert len(process.stdout.readlines()) == len(list(Path("out").iterdir())) == 6


@given(st.lists(st.tuples(st.sampled_from("ab"), st.booleans())))
def test_coalescing_queue_preserves_event_order_per_view(entries):
    queue = CoalescingQueue()
    for index, (view_name, is_replaceable) in enumerate(entries):
        queue.put_item(index, view_name, is_replaceable)
    popped_indices = list(iter(queue.pop_item, None))
    for view_name in "ab":
        indices = [index for index, entry in enumerate(entries) if entry[0] == view_name]
        expected = [index for index in indices if not entries[index][1] or index == indices[-1]]
        assert [index for index in popped_indices if index in indices] == expected


@pytest.mark.parametrize(("hold", "expected_states"), [(0.1, ["red", "blue", "red"]), (1, ["red"])])
def test_hold_sets_the_minimum_duration_of_a_state(hold, expected_states):
    red, blue = map(make_test_image, ("red", "blue"))
    video_path = write_video(Path("a.avi"), [red] * 30 + [blue] * 6 + [red] * 30)
    result = run_clf(video_path, "--changes", "--hold", hold, "--novelty-limit", "inf")
    assert result.stdout.split() == expected_states


@pytest.mark.parametrize(
    ("prediction", "expected_state"),
    [
        (Prediction("c", "lost"), '"lost"'),
        (Prediction("c", event="lost"), "lost"),
        (Prediction("c", '"lost"'), '""lost""'),
        (Prediction("c", "unknown"), '"unknown"'),
        (Prediction("c", "cat", unknown=True), "unknown"),
    ],
)
def test_class_name_equal_to_a_reserved_state_is_quoted(prediction, expected_state):
    assert prediction.state == expected_state


@pytest.mark.parametrize(("novelty_limit", "expected_count"), [(0.001, 1), ("inf", 0)])
def test_out_of_distribution_view_logs_one_roi_warning(video_path, novelty_limit, expected_count):
    result = run_clf("--camera", video_path, "--frames", 40, "--novelty-limit", novelty_limit)
    assert result.stderr.count("--roi") == expected_count
