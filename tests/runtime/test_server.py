import http.client
import json
import shlex
import shutil
import signal
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("fastapi")

import httpx

from clf_runtime import Classifier
from clf_runtime.config.options import ServerOptions
from clf_runtime.config.view_registry import ViewRegistry
from clf_runtime.live.model_reloader import ModelReloader
from clf_runtime.live.pipeline import LivePipeline
from clf_runtime.server.auth import is_loopback
from clf_runtime.server.routes.predict import MAX_BODY_BYTES, MAX_REQUESTS
from tests.support import (
    COLORS,
    MODEL_PATH,
    V1_DIRECTORY,
    build_command,
    encode_image,
    make_test_image,
    start_process,
    start_server,
    wait_until,
    write_video,
)

RED_PNG = encode_image(make_test_image("red"))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    video_path = write_video(directory / "a.avi", [make_test_image("green")] * 10)
    with (
        start_server("--model", MODEL_PATH, "--camera", video_path) as (url, _),
        httpx.Client(base_url=url) as client,
    ):
        yield client


def start_stalled_upload(client, length):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=20)
    connection.request("POST", "/predict", headers={"Content-Length": str(length)})
    return closing(connection)


def test_raw_body_prediction_matches_python_api(client, classifier):
    assert client.post("/predict", content=RED_PNG).json() == classifier.predict(
        RED_PNG
    ).to_record() | {"source": "upload"}


def test_multipart_records_keep_upload_order(client):
    files = [("files", ("<b>.png", RED_PNG)), ("files", ("b.jpg", b"junk"))]
    first, second = client.post("/predict", files=files).json()
    assert (first["source"], first["label"], list(second)) == (
        "<b>.png",
        "red",
        ["source", "error"],
    )


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        (b"", "image/png", "empty"),
        (RED_PNG[:200], "image/png", "truncated"),
        (b"x", "multipart/form-data", "boundary"),
    ],
    ids=["empty", "truncated", "multipart"],
)
def test_invalid_body_returns_400_with_cause(client, body, content_type, message):
    response = client.post("/predict", content=body, headers={"Content-Type": content_type})
    assert response.status_code == 400 and message in response.json()["error"]


def test_oversized_body_returns_413(client):
    with start_stalled_upload(client, MAX_BODY_BYTES + 1) as connection:
        assert connection.getresponse().status == 413
    assert client.post("/predict", content=(bytes(1 << 20) for _ in range(65))).status_code == 413


def test_overload_returns_503_without_stalling_camera(client):
    with ExitStack() as uploads:
        stalled_count = 0
        while client.post("/predict", content=RED_PNG).status_code != 503:
            uploads.enter_context(start_stalled_upload(client, 10))
            stalled_count += 1
            assert stalled_count < 2 * MAX_REQUESTS
        with client.stream("GET", "/events") as stream:
            events = (
                json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: ")
            )
            first, second = next(events), next(events)
        assert first["label"] == "green" and second["frame"] > first["frame"]
    wait_until(lambda: client.post("/predict", content=RED_PNG).status_code == 200)


def test_info_routes_describe_running_model(client, classifier):
    assert client.get("/health").json()["camera"]["state"] == "live"
    assert client.get("/model").json()["labels"] == list(COLORS)
    assert {"/predict", "/events"} <= set(client.get("/openapi.json").json()["paths"])
    assert [
        classifier.predict(client.get(f"/{name}.jpg").content).label for name in ("frame", "seen")
    ] == ["green"] * 2
    assert not any("://" in client.get(path).text for path in ("/", "/main.js", "/styles.css"))


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.example"},
        {"Origin": "http://evil.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_cross_origin_requests_return_403(client, headers):
    assert client.get("/frame.jpg", headers=headers).status_code == 403


def test_every_route_requires_token():
    token = "correct-horse"
    with (
        start_server("--model", MODEL_PATH, "--collect", "d", "--token", token) as (url, process),
        httpx.Client(base_url=url) as client,
    ):
        paths = client.get("/openapi.json", headers={"Authorization": f"Bearer {token}"}).json()[
            "paths"
        ]
        for path, methods in (paths | {"/": ["get"], "/openapi.json": ["get"]}).items():
            for method in methods:
                assert (
                    client.request(method, path, headers={"Authorization": "Bearer no"}).status_code
                    == 401
                )
        assert 'name="token"' in client.get("/").text
        assert client.get("/", params={"token": token}, follow_redirects=True).status_code == 200
        assert client.get("/model").status_code == 200
        assert client.get("/model", headers={"Host": "evil.example"}).status_code == 403
    assert token not in "".join(process.stderr_reader.consumed_lines)


def test_non_loopback_host_generates_token(monkeypatch, caplog):
    from clf_runtime.server import lifecycle

    create_listener = lifecycle._create_listener
    monkeypatch.setattr(
        lifecycle, "_create_listener", lambda host, port: create_listener("127.0.0.1", 0)
    )
    registry = ViewRegistry([], [ModelReloader(Classifier, MODEL_PATH)])
    with (
        caplog.at_level("INFO", "edgeclf"),
        closing(
            lifecycle.Server(registry, LivePipeline(True), ServerOptions(host="0.0.0.0"))
        ) as server,
    ):
        server.start()
    assert len(server._token) >= 20 and server._token in caplog.text
    assert [is_loopback(host) for host in ("::1", "localhost", "", "127.0.0.1.example")] == [
        True,
        True,
        False,
        False,
    ]


def test_hot_reload_fails_no_request():
    shutil.copy(MODEL_PATH, "model.onnx")
    statuses, stop = [], threading.Event()
    with start_server() as (url, _), httpx.Client(base_url=url) as client:

        def send_requests():
            while not stop.wait(0.005):
                statuses.append(client.post("/predict", content=RED_PNG).status_code)

        (client_thread := threading.Thread(target=send_requests)).start()
        try:
            Path("model.onnx").write_bytes(b"broken")
            wait_until(lambda: client.get("/health").json()["model_problem"])
            shutil.copytree(V1_DIRECTORY, ".", dirs_exist_ok=True)
            wait_until(lambda: client.get("/model").json()["precision"] == "int8")
        finally:
            stop.set()
            client_thread.join()
    assert set(statuses) == {200}


def test_sigterm_exits_cleanly_with_open_event_stream():
    video_path = write_video(Path("a.avi"), [make_test_image("green")] * 10)
    with (
        start_server("--model", MODEL_PATH, "--camera", video_path) as (url, process),
        httpx.stream("GET", f"{url}/events"),
    ):
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0


def test_sigterm_during_stalled_upload_logs_nothing():
    with (
        start_server("--model", MODEL_PATH) as (url, process),
        httpx.Client(base_url=url) as client,
    ):
        with start_stalled_upload(client, 10):
            assert client.get("/health").status_code == 200
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) == 0
        assert process.stderr_reader.read_remaining() == []


def test_multipart_without_final_boundary_returns_400(client):
    form_part = (
        b'--x\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n' + RED_PNG
    )
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    responses = [
        client.post("/predict", content=form_part + b"\r\n" + form_part + end, headers=headers)
        for end in (b"\r\n--x--\r\n", b"")
    ]
    assert [response.status_code for response in responses] == [200, 400]


def test_closed_stdin_camera_serves_no_stale_frame():
    arguments = build_command(
        "clf_runtime", "--model", MODEL_PATH, "--camera", "-", "--serve", "--port", 0
    )
    with start_process([*arguments, "--changes", "--hold", "0"]) as process:
        process.stdin.write(encode_image(make_test_image("red"), "JPEG"))
        url = process.stderr_reader.wait_for_match(r"serving on (\S+)/")[1]
        process.stdout_reader.wait_for_match("red")
        process.stdin.close()
        process.stdout_reader.wait_for_match("lost")
        assert [httpx.get(url + path).status_code for path in ("/frame.jpg", "/health")] == [
            503
        ] * 2
        with httpx.stream("GET", f"{url}/events") as stream:
            assert '"lost"' in next(line for line in stream.iter_lines() if "data" in line)


def test_camera_roi_does_not_crop_uploads(classifier):
    video_path = write_video(Path("a.avi"), [make_test_image("green")] * 10)
    with start_server("--model", MODEL_PATH, "--camera", video_path, "--roi", "0,0,0.2,0.2") as (
        url,
        _,
    ):
        record = httpx.post(f"{url}/predict", content=RED_PNG).json()
    assert record["top"] == classifier.predict(RED_PNG).to_record()["top"]


def test_generated_config_restores_edited_views():
    Path("edgeclf.toml").write_text("# Mine.")
    video_path = write_video(
        Path("a.avi"), [np.hstack([make_test_image("red"), make_test_image("blue")])] * 10
    )
    left, right = ({"x": x, "y": 0, "width": 0.5, "height": 1} for x in (0, 0.5))

    def get_view_labels(url):
        views = httpx.get(f"{url}/views").json()["views"]
        return {view["name"]: (view["record"] or {}).get("label") for view in views}

    expected_labels = {"a/b": "red", 'the "right"': "blue", "third": "blue"}
    shutil.copy(MODEL_PATH, "model.onnx")
    with start_server("--camera", video_path, "--roi", "0,0,0.9,1") as (url, _):
        edits = [
            left | {"name": "left"},
            right | {"name": 'the "right"', "new": True},
            left | {"name": "a/b", "view": "left"},
            right | {"name": "third", "view": 'the "right"', "new": True},
            left | {"name": "a/b", "new": True},
        ]
        responses = [httpx.put(f"{url}/views", params=edit) for edit in edits]
        assert [response.status_code for response in responses] == [204, 204, 204, 204, 400]
        wait_until(lambda: get_view_labels(url) == expected_labels)
        command = httpx.get(f"{url}/views").json()["command"]
    assert Path("edgeclf.toml").read_text() == "# Mine."
    Path("elsewhere").mkdir()
    command = command.replace("clf-run", f"exec {shlex.join(build_command('clf_runtime'))}")
    with start_process(["sh", "-c", command], cwd="elsewhere") as process:
        url = process.stderr_reader.wait_for_match(r"serving on (http://\S+?)/")[1]
        wait_until(lambda: get_view_labels(url) == expected_labels)


def test_editing_a_view_is_no_state_change():
    write_video(Path("a.avi"), [make_test_image("red")] * 10)
    shutil.copy(MODEL_PATH, "model.onnx")
    with start_server("--camera", "a.avi", "--hold", 0, "--changes") as (url, server):

        def get_view():
            return httpx.get(f"{url}/views").json()["views"][0]

        expected_changes = wait_until(lambda: get_view()["state_changes"])
        for name, width in (("", 0.99), ("left", 0.99), ("left", 0.98)):
            edit = {"x": 0, "y": 0, "width": width, "height": 1, "name": name}
            assert httpx.put(f"{url}/views", params=edit).status_code == 204
            for _ in range(3):  # Each waits for a new frame.
                httpx.post(f"{url}/trigger")
            assert (get_view()["state"], get_view()["state_changes"]) == ("red", expected_changes)
        server.terminate()
        assert server.stdout_reader.read_remaining() == ["red\n", "left: red\n"]


def test_paused_video_stays_at_seek_position():
    video_path = write_video(
        Path("a.avi"), [make_test_image("red")] * 400 + [make_test_image("blue")] * 400
    )
    with start_server("--model", MODEL_PATH, "--camera", video_path) as (url, _):

        def get_playback_status():
            (view,) = httpx.get(f"{url}/views").json()["views"]
            return (view["record"] or {}).get("label"), round(view["playback"]["position"], 1)

        httpx.post(f"{url}/clip", params={"paused": True, "seconds": 30})
        wait_until(lambda: get_playback_status() == ("blue", 30))
        time.sleep(0.4)
        assert get_playback_status() == ("blue", 30)
