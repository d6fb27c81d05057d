import csv
import io
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("fastapi")

import httpx

from clf_runtime.onnx_metadata import read_onnx_spec
from tests.support import (
    MODEL_PATH,
    make_test_image,
    run_clf,
    start_server,
    wait_until,
    write_video,
)

VIEW_NAME = "=1+1'; --"


@pytest.fixture(autouse=True)
def _input_files(_empty_working_directory):
    write_video(Path("a.avi"), [np.hstack([make_test_image("red"), make_test_image("blue")])] * 5)
    Path("c.toml").write_text(f"""camera = "a.avi"
model = '{MODEL_PATH}'
novelty-limit = inf
history-directory = "history"
hold = 0
views.left.roi = [0, 0, 0.5, 1]
views."{VIEW_NAME}".roi = [0.5, 0, 0.5, 1]
""")


@contextmanager
def start_recording(*options):
    with (
        start_server("--config", "c.toml", *options) as (url, process),
        httpx.Client(base_url=url) as client,
    ):
        wait_until(lambda: client.get("/health").status_code == 200)
        yield client, process


def list_events(client, **query):
    return client.get("/history", params=query).json()["events"]


def test_every_event_type_is_recorded_and_survives_a_kill():
    with start_recording() as (client, process):
        record = client.post("/trigger?view=left&request_id=@1").json()
        Path("a.avi").rename("moved.avi")
        wait_until(lambda: list_events(client, view="left")[0]["type"] == "camera")
        assert client.post("/trigger?view=left").status_code == 503
        Path("moved.avi").rename("a.avi")
        wait_until(lambda: list_events(client, view="left")[0]["type"] == "state")
        events = list_events(client, view="left")[::-1]
        process.kill()
    assert [(event["type"], event.get("state"), event["has_snapshot"]) for event in events] == [
        ("model", None, True),
        ("state", "red", True),
        ("trigger", "red", True),
        ("camera", "lost", False),
        ("trigger", None, False),
        ("camera", None, True),
        ("state", "red", True),
    ]
    assert events[-2]["time"] == events[-1]["time"]
    assert record.items() <= events[2].items()
    assert {event["model_id"] for event in events} == {
        read_onnx_spec(MODEL_PATH).checkpoint_sha256[:8]
    }
    with start_recording() as (client, _):
        assert list_events(client, view="left")[::-1][: len(events)] == events
        timeline = client.get("/history/timeline").json()["views"][1]
        assert dict(timeline["state_seconds"]).keys() == {"red", "lost"}
        assert timeline["prediction_count"] > 0 == timeline["unknown_count"]


def test_events_are_paged_and_exported_as_text():
    with start_recording() as (client, _):
        events = list_events(client)
        page = client.get("/history?limit=3").json()
        last_page = client.get("/history", params={"limit": 3, "before": page["next"]}).json()
        assert page["events"] + last_page["events"] == events and last_page["next"] is None
        assert list_events(client, until=events[-1]["time"]) == []
        assert list_events(client, since=events[0]["time"] + 1) == []
        text = client.get("/history/events.csv", params={"view": VIEW_NAME}).content.decode(
            "utf-8-sig"
        )
        rows = [
            (row["view"], row["type"], row["state"]) for row in csv.DictReader(io.StringIO(text))
        ]
        assert rows == [(f"'{VIEW_NAME}", "state", "blue"), (f"'{VIEW_NAME}", "model", "")]
        for query in ("limit=0", "since=nan", "until=inf", f"before={2**63}"):
            assert client.get(f"/history?{query}").status_code == 422
        assert client.get("/history/snapshot.jpg?id=999").status_code == 404
        assert client.put("/history/label?id=1&name=a").status_code == 404  # There is no dataset.


def test_snapshot_is_filed_once_under_its_latest_class():
    with start_recording("--collect", "data") as (client, _):
        event_id = list_events(client, view="left")[0]["id"]
        jpeg = client.get(f"/history/snapshot.jpg?id={event_id}").content
        pixels = np.asarray(Image.open(io.BytesIO(jpeg)), int)
        assert np.abs(pixels - make_test_image("red")).mean() < 10
        for name in ("green", "green", "Blue"):
            assert client.put(f"/history/label?id={event_id}&name={name}").json()["name"] == name
        (path,) = Path("data").glob("[!_]*/*.jpg")
        assert path.parent.name == "Blue" and path.read_bytes() == jpeg
        assert client.put(f"/history/label?id={event_id}&name=../up").status_code == 400
        client.post("/collect/undo")
        inspection = client.get(f"/history/inspection?id={event_id}").json()
        assert inspection["filed_copy"]["class_name"] == "green"
        assert inspection["record"]["label"] == "red"


def test_corrupt_history_is_reported_and_stops_no_prediction():
    Path("history").mkdir()
    Path("history/history.sqlite").write_bytes(b"x" * 5000)
    with start_recording() as (client, _):
        assert "not a database" in wait_until(
            lambda: client.get("/health").json()["history_problem"]
        )
        assert client.post("/trigger").json()["label"] == "red"
        assert client.get("/history").status_code == 503
        assert "edgeclf_history_up 0" in client.get("/metrics").text
        Path("history/history.sqlite").rename("corrupt.sqlite")
        wait_until(lambda: not client.get("/health").json()["history_problem"])
        assert list_events(client)[0]["type"] == "trigger"


def test_history_is_recorded_without_a_server_and_only_on_request():
    assert run_clf("--camera", "a.avi", "--frames", 2).returncode == 0
    assert not Path("history").exists()
    assert run_clf("--config", "c.toml", "--frames", 6).returncode == 0
    assert [path.name for path in Path("history").iterdir()] == ["history.sqlite"]
    with closing(sqlite3.connect("history/history.sqlite")) as connection:
        assert (
            connection.execute("SELECT sum(prediction_count) FROM hourly_predictions").fetchone()[0]
            >= 6
        )
    assert run_clf("--config", "c.toml", "--retention-days", 0).returncode == 2
    assert run_clf("a.avi", "--history-directory", "history").returncode == 2
