import http.client
import shutil
from pathlib import Path

import pytest

pytest.importorskip("fastapi")

import httpx

from clf_runtime.onnx_metadata import has_external_data, read_onnx_spec
from clf_runtime.server.routes.model import MAX_MODEL_BYTES
from tests.runtime.dataset.support import read_tree
from tests.support import MODEL_PATH, V1_DIRECTORY, start_server

TOKEN = "test-token"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}
NEW_MODEL_PATH = V1_DIRECTORY.with_name("v2-single") / "model.int8.onnx"


def read_model_id(path):
    return read_onnx_spec(path).checkpoint_sha256[:8]


def read_model_files():
    return {
        path.name: content
        for path, content in read_tree("models").items()
        if "lock" not in path.name
    }


@pytest.fixture(autouse=True)
def _installed_model(_empty_working_directory):
    shutil.copytree(V1_DIRECTORY, "models")


@pytest.mark.parametrize(
    ("options", "file_name"), [([], "model.int8.onnx"), (["--model=model.onnx"], "model.onnx")]
)
def test_uploaded_model_runs_until_it_is_rolled_back(options, file_name):
    with (
        start_server("--token", TOKEN, *options) as (url, _),
        httpx.Client(base_url=url, headers=HEADERS, timeout=30) as client,
    ):
        assert client.post("/model/rollback").status_code == 409
        for _ in range(2):  # A repeated upload must not displace the previous model.
            info = client.put("/model", content=NEW_MODEL_PATH.read_bytes()).json()
            assert (info["model_id"], info["file"]) == (read_model_id(NEW_MODEL_PATH), file_name)
        assert client.get("/model").json() == info
        assert f'model_id="{info["model_id"]}"' in client.get("/metrics").text
        assert client.post("/model/rollback").json()["model_id"] == read_model_id(MODEL_PATH)
    for path in V1_DIRECTORY.iterdir():
        assert Path("models", path.name).read_bytes() == path.read_bytes()


def test_updates_are_refused_without_a_token():
    with start_server() as (url, _):
        response = httpx.put(f"{url}/model", content=NEW_MODEL_PATH.read_bytes())
        assert response.status_code == 403 and "--token" in response.text
        assert httpx.post(f"{url}/model/rollback").status_code == 403


def test_invalid_upload_changes_nothing():
    onnx = pytest.importorskip("onnx")
    onnx.save(onnx.load(MODEL_PATH), "models/e.onnx", save_as_external_data=True, location="e.data")
    corrupt_model = onnx.load(NEW_MODEL_PATH.with_name("model.onnx"))
    weights = max(corrupt_model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weights.raw_data = bytes(len(weights.raw_data))
    uploads = {
        "empty": b"",
        "truncated": MODEL_PATH.read_bytes()[:1000],
        "external data": Path("models/e.onnx").read_bytes(),
        "reference check": corrupt_model.SerializeToString(),
    }
    with (
        start_server("--token", TOKEN) as (url, _),
        httpx.Client(base_url=url, headers=HEADERS, timeout=30) as client,
    ):
        files = read_model_files()
        for cause, content in uploads.items():
            response = client.put("/model", content=content)
            assert response.status_code == 400 and cause in response.text
        assert httpx.put(f"{url}/model", content=b"x").status_code == 401
        connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
        connection.request("PUT", "/model", None, HEADERS | {"Content-Length": MAX_MODEL_BYTES + 1})
        assert connection.getresponse().status == 413
        assert client.get("/model").json()["model_id"] == read_model_id(MODEL_PATH)
    assert read_model_files() == files


@pytest.mark.parametrize("container", ["constant", "subgraph", "function", "sparse"])
@pytest.mark.parametrize("is_external", [False, True])
def test_external_data_is_found_in_any_container(container, is_external):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    tensor = helper.make_tensor("t", onnx.TensorProto.UINT8, [1], b"x", raw=True)
    if is_external:
        onnx.external_data_helper.set_external_data(tensor, "weights.data")
    constant = helper.make_node("Constant", [], ["t"], value=tensor)
    model = helper.make_model(helper.make_graph([], "location", [], []))
    if container == "constant":
        model.graph.node.append(constant)
    elif container == "subgraph":
        branch = helper.make_graph([], "branch", [], [], [tensor])
        model.graph.node.append(helper.make_node("If", ["c"], ["y"], then_branch=branch))
    elif container == "function":
        model.functions.add().node.append(constant)
    else:
        model.graph.sparse_initializer.add().values.CopyFrom(tensor)
    assert has_external_data(model.SerializeToString()) == is_external
