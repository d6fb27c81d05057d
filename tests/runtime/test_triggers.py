import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from clf_runtime import ClfError, View
from clf_runtime.live import camera_state, triggers
from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.video.camera_reader import CameraReader
from tests.support import (
    MODEL_PATH,
    encode_image,
    make_test_image,
    parse_jsonl,
    run_clf,
    start_server,
    wait_until,
    write_video,
)

RED_JPEG, BLUE_JPEG = (encode_image(make_test_image(color), "JPEG") for color in ("red", "blue"))


class ManualCamera:
    """A pipeline whose camera publishes a frame only when the test does."""

    def __init__(self, view):
        self.view, self.pipeline = view, LivePipeline(keep_images=False)
        self.pipeline.set_views([view])

    def publish_frame(self, jpeg):
        self.pipeline.get_camera_reader(self.view)._publish_frame(lambda: jpeg)

    def process_frame(self):
        camera = self.pipeline._cameras["-"]
        return [*camera.process_latest_frame(is_final=False), *camera.reject_triggers()]

    def add_trigger(self, request_id=None):
        return self.pipeline.trigger_view(self.view, request_id)


@pytest.fixture
def create_camera(classifier, monkeypatch):
    monkeypatch.setattr(CameraReader, "_run_thread", lambda _: None)
    monkeypatch.setattr(CameraReader, "is_lost", False)
    return lambda **options: ManualCamera(View("-", model=classifier, **options))


def test_trigger_ignores_a_frame_that_arrived_before_it(create_camera):
    camera = create_camera(fps=0.001, smooth=1000)
    camera.publish_frame(RED_JPEG)
    future = camera.add_trigger("part-1")
    assert [result.prediction.request_id for result in camera.process_frame()] == [None]
    assert not future.done()
    camera.publish_frame(BLUE_JPEG)  # The rate limit would skip it, and smoothing would keep red.
    (result,) = camera.process_frame()
    assert future.result(0) == result.prediction and not result.is_change
    assert (result.prediction.label, result.prediction.request_id) == ("blue", "part-1")
    camera.publish_frame(BLUE_JPEG)
    assert camera.process_frame() == []


def test_trigger_only_view_classifies_only_triggered_frames(create_camera):
    camera = create_camera(trigger_only=True, hold=5)
    camera.publish_frame(RED_JPEG)
    assert [result.prediction.label for result in camera.process_frame()] == [None]
    futures = [camera.add_trigger(), camera.add_trigger()]
    camera.publish_frame(BLUE_JPEG)
    results = [result for result in camera.process_frame() if result.prediction.label]
    assert [result.is_change for result in results] == [True, False]
    assert len({future.result(0).request_id for future in futures}) == 2


def test_trigger_is_resolved_between_the_batches_of_an_earlier_frame(create_camera, classifier):
    camera = create_camera(name="first")
    other_views = [replace(camera.view, name=str(index)) for index in range(classifier.batch_size)]
    camera.pipeline.set_views([camera.view, *other_views])
    camera.publish_frame(RED_JPEG)
    results = camera.pipeline._cameras["-"].process_latest_frame(is_final=False)
    next(results)
    camera.add_trigger()
    camera.publish_frame(BLUE_JPEG)
    assert [result.prediction.label for result in results][-3:] == ["red", "blue", "red"]


def test_trigger_waits_through_an_undecodable_frame(create_camera):
    camera = create_camera(trigger_only=True)
    future = camera.add_trigger()
    for jpeg in (RED_JPEG[:100], BLUE_JPEG):
        camera.publish_frame(jpeg)
        camera.process_frame()
    assert future.result(0).label == "blue"


def test_pending_trigger_fails_on_timeout_overflow_or_close(create_camera, monkeypatch):
    monkeypatch.setattr(camera_state, "_TRIGGER_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(triggers, "MAX_PENDING_TRIGGERS", 1)
    camera = create_camera()
    with closing(camera.pipeline):
        first_future, excess_future = camera.add_trigger(), camera.add_trigger()
        assert "pending" in excess_future.result(0).error
        camera.process_frame()
        assert "no frame" in first_future.result(0).error
        last_future = camera.add_trigger()
    assert "stopping" in last_future.result(0).error
    with pytest.raises(ClfError, match="request_id"):
        camera.add_trigger("x" * 201)


def test_http_trigger_returns_a_new_frame_or_503():
    httpx = pytest.importorskip("httpx")
    pytest.importorskip("fastapi")
    video_path = write_video(Path("a.avi"), [make_test_image("red")] * 5)
    options = ["--camera", video_path, "--trigger-only", "--format", "jsonl"]
    with start_server("--model", MODEL_PATH, *options) as (url, process):
        request_time = time.time()
        record = httpx.post(f"{url}/trigger", params={"request_id": "a/é"}).json()
        assert (record["label"], record["request_id"]) == ("red", "a/é")
        assert record["time"] >= round(request_time, 3)
        assert parse_jsonl(process.stdout_reader.wait_for_match(".+")[0]) == [record]
        wait_until(lambda: httpx.get(f"{url}/health").status_code == 200)
        assert httpx.post(f"{url}/trigger?view=missing").status_code == 404
        video_path.unlink()
        process.stdout_reader.wait_for_match("lost")
        response = httpx.post(f"{url}/trigger?request_id=7")
        assert response.status_code == 503 and "label" not in response.json()
        assert response.json()["request_id"] == "7"
        assert httpx.get(f"{url}/health").json()["camera"]["state"] == "lost"


def test_trigger_only_requires_a_source_of_triggers():
    result = run_clf("--camera", "a.avi", "--trigger-only")
    assert result.returncode == 2 and "--serve or --mqtt" in result.stderr
