import base64
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest.mock import Mock

import pytest

pytest.importorskip("fastapi")

import httpx
import numpy as np
from PIL import Image

from clf_runtime import Classifier
from clf_runtime.dataset.editing.editor import DatasetEditor
from clf_runtime.model_store import ModelStore
from clf_runtime.server.routes.dataset_read import create_router
from tests.runtime.dataset.support import create_files
from tests.support import (
    V1_DIRECTORY,
    create_color_dataset,
    encode_image,
    make_test_image,
    save_image,
    start_server,
    wait_until,
    write_video,
)


@pytest.fixture
def client():
    """A dataset and a model, with no camera."""
    create_color_dataset(Path("d"), 3)
    shutil.copytree(V1_DIRECTORY, "models")
    with start_server("--collect", "d") as (url, _), httpx.Client(base_url=url) as client:
        yield client


def list_files(client, name):
    return client.get("/collect/files", params={"name": name}).json()["files"]


def test_undo_reverts_one_recording_made_without_model(classifier):
    video_path = write_video(Path("a.avi"), [make_test_image("red")] * 10)
    with start_server("--camera", video_path, "--collect", "d") as (url, _):
        httpx.post(f"{url}/collect/classes", params={"name": "Röd"})
        for batch_id in "122":
            frames = httpx.URL(f"{url}/collect/frames", params={"name": "Röd", "take": batch_id})
            wait_until(lambda frames=frames: httpx.post(frames).json().get("saved"))
        httpx.post(f"{url}/collect/undo")
        assert httpx.get(f"{url}/collect").json()["redo"]["description"] == "record 2 images of Röd"
        assert httpx.post(f"{url}/predict", content=b"").status_code == 503
    assert [classifier.predict(path).label for path in Path("d/Röd").iterdir()] == ["red"]


def test_uncertain_frame_is_labeled_with_one_request():
    video_path = write_video(Path("a.avi"), [make_test_image("red") // 8] * 10)
    with (
        start_server(
            "--model", V1_DIRECTORY / "model.onnx", "--camera", video_path, "--collect", "d"
        ) as (url, _),
        httpx.Client(base_url=url) as client,
    ):
        (uncertain_frame,) = wait_until(lambda: list_files(client, "_unlabelled"))
        responses = [
            client.post("/collect/move?name=dark", json=[uncertain_frame["file"]]) for _ in range(2)
        ]
    assert [response.status_code for response in responses] == [200, 404]
    assert [path.parent.name for path in Path("d").rglob("*.jpg")] == ["dark"]


def test_unlabeled_images_are_ranked_by_margin(client):
    save_image(Path("d/_unlabelled/z.png"), make_test_image("red"))
    save_image(
        Path("d/_unlabelled/a.png"), np.hstack([make_test_image("red"), make_test_image("blue")])
    )
    first, second = list_files(client, "_unlabelled")
    assert (first["name"], second["predicted_class"]) == ("_unlabelled/a.png", "red")


def test_routes_accept_non_utf8_file_name(client, classifier):
    Path("d/red/0.png").rename(os.fsdecode(b"d/red/\xff 100%.png"))
    file = list_files(client, "red")[0]["file"]
    assert classifier.predict(client.get("/collect/picture", params={"file": file}).content)
    assert client.post("/collect/remove", json=[file]).status_code == 200
    assert len(list_files(client, "red")) == 2 and len(list_files(client, ".bin")) == 1


def test_import_stores_exact_bytes_under_unused_name(client):
    image_bytes = encode_image(make_test_image("red", 7))
    video_path = write_video(Path("c.avi"), [make_test_image("red")] * 4).read_bytes()
    uploads = [
        ("../0.png", image_bytes),
        ("c.avi", video_path),
        ("x.png", b"junk"),
        ("x.py", image_bytes),
    ]
    responses = [
        client.post(
            "/collect/import", params={"name": "red", "file": name, "take": "1"}, content=body
        )
        for name, body in uploads
    ]
    assert [response.status_code for response in responses] == [200, 200, 400, 400]
    assert (Path("d/red/0-2.png").read_bytes(), Path("d/red/c.avi").read_bytes()) == (
        image_bytes,
        video_path,
    )
    assert client.get("/collect/picture?file=red/c.avi").content.startswith(b"\xff\xd8")
    client.post("/collect/undo")
    assert len(list_files(client, "red")) == 3 and not list(Path("d").glob(".import*"))


def test_import_skips_duplicates_and_names_no_python_object(client):
    def import_file(class_name, file_name, content):
        query = {"name": class_name, "file": file_name, "take": "1"}
        return client.post("/collect/import", params=query, content=content).json()

    content = encode_image(make_test_image("red", 7))
    assert import_file("red", "a.png", content)["filed_copy"]["name"] == "red/a.png"
    for class_name in ("red", "blue", "_unlabelled"):
        assert import_file(class_name, "b.png", content) == {"duplicate_in": "red"}
    error_message = import_file("red", "a.heic", b"\0\0\0\x18ftypheic" + bytes(20))["error"]
    assert "<" not in error_message and len(list(Path("d").rglob("*.png"))) == 10


def test_outdated_names_and_file_ids_reach_the_renamed_class(client):
    save_image(Path("d/_unlabelled/a.png"), make_test_image("red"))
    (unlabeled,), red_file = list_files(client, "_unlabelled"), list_files(client, "red")[0]
    client.patch("/collect/classes?name=red&to=crimson")
    client.post("/collect/classes?name=red")
    assert list_files(client, "_unlabelled")[0]["predicted_class"] == "crimson"
    assert client.get("/collect").json()["missing_classes"] == []
    client.post("/collect/move?name=red&revision=0", json=[unlabeled["file"]])
    (move,) = client.post("/collect/remove", json=[red_file["file"]]).json()["moves"]
    assert move["original_name"] == "crimson/2.png" and Path("d/crimson/a.png").exists()
    client.delete("/collect/classes?name=blue")
    response = client.post("/collect/move?name=blue&revision=0", json=["green/0.png"])
    assert response.status_code == 400 and not Path("d/blue").exists()


def test_inspection_predicts_images_clip_frames_and_uploads(client):
    frames = [make_test_image(color) for color in ("red", "blue") for _ in range(20)]
    write_video(Path("d/red/clip.avi"), frames)
    first, last = (
        client.get("/collect/inspection", params={"file": "red/clip.avi", "frame": index}).json()
        for index in (0, 999)
    )
    assert (first["record"]["label"], last["record"]["label"], last["frame_count"]) == (
        "red",
        "blue",
        8,
    )
    path = save_image(Path("d/red/large.png"), make_test_image("red", size=(640, 480)))
    for response in (
        client.get("/collect/inspection?file=red/large.png&size=320"),
        client.post("/inspection?size=320", content=path.read_bytes()),
    ):
        inspection = response.json()
        assert inspection["record"]["top"] == Classifier().predict(path).to_record()["top"]
        preview = Image.open(io.BytesIO(base64.b64decode(inspection["image"].partition(",")[2])))
        assert (preview.size, inspection["width"]) == ((320, 240), 640)
    assert client.post("/inspection", content=b"junk").status_code == 400


def test_any_listed_model_version_can_be_activated(client):
    def list_versions():
        return {item["id"]: item for item in client.get("/train/versions").json()["versions"]}

    (first_id,) = list_versions()
    for name in ("v2-single", "v2-anomaly"):
        source = ModelStore(shutil.copytree(V1_DIRECTORY.with_name(name), Path(name)) / "model.pth")
        sha256 = Classifier(source.get_onnx_path()).spec.checkpoint_sha256
        source.metrics_path.write_text(json.dumps({"checkpoint_sha256": sha256, "headline": name}))
        source.report_path.write_text(name)
        ModelStore("models/model.pth").activate_files(source, Classifier)
    create_files("models/previous/20260101-000000/model.onnx")  # An empty file is no model.
    model_ids = list(list_versions())
    for model_id in [first_id, *model_ids]:
        client.post("/train/back", params={"to": list_versions()[model_id]["version"]})
        versions = list_versions()
        assert [key for key in versions if versions[key]["is_active"]] == [model_id]
        assert client.get("/model").json()["model_id"] == model_id and len(versions) == 3
        for metrics in filter(None, (item["metrics"] for item in versions.values())):
            report = client.get("/train/report", params={"version": metrics["report"]})
            assert report.text == metrics["headline"]
    assert client.get("/train/report?version=..").status_code == 400


def test_zip_contains_only_labeled_images(client):
    save_image(Path("d/_unlabelled/a.png"), make_test_image("red"))
    client.post("/collect/remove", json=["red/0.png"])
    archive = zipfile.ZipFile(io.BytesIO(client.get("/collect/pictures.zip").content))
    assert {name: archive.read(name) for name in archive.namelist()} == {
        path.relative_to("d").as_posix(): path.read_bytes() for path in Path("d").glob("[a-z]*/*")
    }


def test_resolved_review_items_are_not_listed(client):
    metrics = {
        "checkpoint_sha256": Classifier().spec.checkpoint_sha256,
        "suspects": [
            {"file": f"pictures.zip/red/{n}.png", "label": "red", "suggested": "blue"} for n in "01"
        ],
        "audit": {"Duplicates": ["a and b"], "Few": ["red (3)"]},
        "audit_files": {"Duplicates": [["/far/d/green/0.png", "/far/d/blue/0.png"]]},
    }
    Path("models/model.metrics.json").write_text(json.dumps(metrics))

    def list_review_items():
        items = client.get("/collect/review").json()
        return [issue["file"] for issue in items["label_issues"]] + [
            issue["title"] for issue in items["audit_issues"]
        ]

    assert list_review_items() == ["red/0.png", "red/1.png", "Duplicates", "Few"]
    client.post("/collect/move?name=blue", json=["red/0.png"])
    client.post("/collect/accept", json=["red/1.png"])
    client.post("/collect/accept", json=["green/0.png", "blue/0.png"])
    assert list_review_items() == ["Few"]
    client.post("/collect/undo")
    assert list_review_items() == ["Duplicates", "Few"]


def test_failed_training_job_preserves_model_files(client):
    pytest.importorskip("torch")
    original_files = {path: path.read_bytes() for path in Path("models").iterdir()}
    shutil.rmtree("d/red"), shutil.rmtree("d/blue")
    responses = [
        client.post("/train", params={"effort": mode}) for mode in ("; ls", "quick", "quick")
    ]
    assert [response.status_code for response in responses] == [422, 204, 400]
    wait_until(lambda: not client.get("/train").json()["is_busy"], 120)
    job = client.get("/train").json()["job"]
    assert job["state"] == "failed" and job["lines"][-1].startswith("error: ")
    Path("models/.model.workspace.lock").unlink(missing_ok=True)
    assert original_files == {path: path.read_bytes() for path in Path("models").iterdir()}


def test_concurrent_previews_of_large_image_take_the_memory_of_one():
    Image.new("RGB", (8000, 6000), "red").save("large.png", compress_level=1)
    script = """
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from clf_runtime.server.routes.dataset_files import load_preview
for request_count in (1, 6):
    list(ThreadPoolExecutor(6).map(load_preview, [Path("large.png")] * request_count, [200] * 6))
    print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script])
    single_peak_kb, concurrent_peak_kb = map(int, output.split())
    assert concurrent_peak_kb - single_peak_kb < 100_000


def test_zip_lists_class_directories_once(monkeypatch):
    create_color_dataset(Path("d"), 1)
    editor = DatasetEditor(Path("d"))
    spy = Mock(wraps=editor.index.get_class_directories)
    monkeypatch.setattr(editor.index, "get_class_directories", spy)
    (route,) = (route for route in create_router(Mock()).routes if route.path == "/pictures.zip")
    route.endpoint(editor)
    assert spy.call_count == 1
