import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime import Prediction, View
from clf_runtime.live.view import FrameResult
from clf_runtime.sinks import annotated_images, threaded_sink
from clf_runtime.sinks.annotated_images import AnnotatedImageWriter
from clf_runtime.sinks.threaded_sink import CoalescingQueue, ThreadedSink
from tests.support import (
    MODEL_PATH,
    LineReader,
    build_command,
    make_test_image,
    save_image,
    start_process,
    wait_until,
    write_video,
)


@pytest.fixture
def live_command():
    frames = [make_test_image(color) for color in ("red", "blue")] * 10
    video_path = write_video(Path("a.avi"), frames)
    return build_command("clf_runtime", "--model", MODEL_PATH, "--camera", video_path)


@pytest.fixture
def prediction(classifier):
    return classifier.predict(make_test_image("red"), keep_pictures=True)


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@given(st.integers(1, 5), st.integers(0, 20))
def test_full_queue_keeps_newest_items(max_length, item_count):
    queue = CoalescingQueue(max_length)
    for item in range(item_count):
        queue.put_item(item, None, is_replaceable=False)
    assert list(iter(queue.pop_item, None)) == list(range(item_count))[-max_length:]


def test_close_abandons_blocked_sink(monkeypatch):
    monkeypatch.setattr(threaded_sink, "CLOSE_TIMEOUT_SECONDS", 0.05)
    release_event, delivered = threading.Event(), []
    sink = ThreadedSink(lambda result: delivered.append(release_event.wait(20)), lambda: None)
    sink.put_item(FrameResult(View(0), Prediction("a")), None, is_replaceable=False)
    sink.close()
    assert delivered == []
    release_event.set()


def test_sigterm_exits_while_stdout_pipe_is_full(live_command):
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(write_descriptor, bytes(4096))
    os.set_blocking(write_descriptor, True)
    arguments = [*live_command, "--changes", "--hold", "0", "--save", "saved"]
    with subprocess.Popen(arguments, stdout=write_descriptor, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: len(list(Path("saved").glob("*"))) > 3)
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) == 0
        finally:
            process.kill()
            os.close(read_descriptor), os.close(write_descriptor)
        assert b"Fatal" not in process.stderr.read()


def test_closed_stdout_descriptor_is_not_an_error():
    image_path = save_image(Path("a.png"), make_test_image("red"))
    arguments = build_command("clf_runtime", "--model", MODEL_PATH, image_path, "--save", "saved")
    result = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *arguments], stderr=subprocess.PIPE)
    assert (result.returncode, list_names("saved")) == (0, ["000001-a.jpg"])


def test_broken_stdout_pipe_does_not_stop_server(live_command):
    pytest.importorskip("fastapi")
    import httpx

    arguments = [*live_command, "--serve", "--port", "0", "--format", "jsonl"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.close()
            stderr_reader = LineReader(process.stderr)
            url = stderr_reader.wait_for_match(r"serving on (\S+)/")[1]
            stderr_reader.wait_for_match("stdout failed")
            assert httpx.get(f"{url}/health").status_code == 200
        finally:
            process.kill()
            stderr_reader.read_remaining()


def test_failing_save_is_retried_while_predictions_continue(live_command):
    with start_process([*live_command, "--save", "saved"]) as process:
        process.stdout_reader.wait_for_match("#")
        Path("saved").rename("moved")
        process.stderr_reader.wait_for_match("--save failed")
        Path("saved").mkdir()
        wait_until(lambda: list_names("saved"))
        assert process.poll() is None


def test_bounded_writer_deletes_only_its_oldest_files_across_restarts(prediction):
    directory = Path("saved")
    AnnotatedImageWriter(directory).write_image(prediction)
    (unbounded_path,) = directory.iterdir()
    max_bytes = int(2.5 * unbounded_path.stat().st_size)
    AnnotatedImageWriter(directory, max_bytes).write_image(prediction)
    shutil.copy(directory / list_names(directory)[-1], directory / "000000-copy.jpg")
    for _ in range(2):
        writer = AnnotatedImageWriter(directory, max_bytes)
        for _ in range(3):
            writer.write_image(prediction)
    assert [int(name[:6]) for name in list_names(directory)] == [0, 1, 7, 8]


def test_bounded_writer_does_not_grow_on_nearly_full_disk(prediction, monkeypatch):
    writer = AnnotatedImageWriter(Path("saved"), annotated_images.MAX_LIVE_BYTES)
    for index in range(5):
        if index == 2:
            monkeypatch.setattr(annotated_images, "MIN_FREE_BYTES", float("inf"))
        writer.write_image(prediction)
    assert [int(name[:6]) for name in list_names("saved")] == [4, 5]
