import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from clf_export import export, pipeline
from clf_export.graph_transforms import add_pixel_input
from clf_export.quantization import fp16, int8
from clf_runtime import Classifier
from clf_runtime.engine.reference import check_reference
from clf_runtime.errors import CheckError, ClfError
from tests.support import (
    COLORS,
    REPOSITORY_ROOT,
    V1_DIRECTORY,
    create_color_dataset,
    make_test_image,
    parse_jsonl,
    run_module,
)


def list_file_names():
    """Omits the model store's lock file."""
    return sorted({path.name for path in Path().iterdir() if path.is_file()} - {".model.lock"})


def test_three_commands_work_end_to_end():
    create_color_dataset(Path("data/train"), 30)
    create_color_dataset(Path("data/test"), 10, seed=1)
    training = run_module("clf_train", "--arch", "convnet", "--epochs", 8)
    assert "clf-export models/model.pth" in training.stdout
    assert "agreement" in run_module("clf_export", "model.pth").stdout
    records = parse_jsonl(run_module("clf_runtime", "data/test", "--format", "jsonl").stdout)
    accuracy = np.mean(
        [Path(record["source"]).parent.name == record["label"] for record in records]
    )
    metrics = json.loads(Path("models/model.metrics.json").read_text())
    assert accuracy == metrics["test_accuracy"] == 1
    assert json.loads(Path("models/model.labels.json").read_text()) == list(COLORS)


def test_exported_files_are_self_contained_without_private_paths(checkpoint_path, color_dataset):
    export(checkpoint_path, precision="int8")
    assert list_file_names() == [
        "model.export.json",
        "model.int8.onnx",
        "model.labels.json",
        "model.onnx",
        "model.pth",
        "model.spec.json",
    ]
    for path in Path().glob("*.onnx"):
        for private_text in (REPOSITORY_ROOT, color_dataset, sys.prefix, ".py", ".png"):
            assert str(private_text).encode() not in path.read_bytes()
        assert check_reference(Classifier(path).model).passed


def test_int8_weights_use_seven_bits(checkpoint_path):
    graph = onnx.load(export(checkpoint_path, precision="int8").best_path).graph
    arrays = map(onnx.numpy_helper.to_array, graph.initializer)
    assert max(np.abs(array.astype(int)).max() for array in arrays if array.dtype == np.int8) <= 64


def test_parity_failure_writes_no_files(checkpoint_path, monkeypatch):
    def add_transposed_input(float_model, model):
        onnx_model = add_pixel_input(float_model, model)
        onnx_model.graph[1].attributes.add(ir.AttrInt64s("perm", [0, 3, 2, 1]))
        return onnx_model

    monkeypatch.setattr(pipeline, "add_pixel_input", add_transposed_input)
    with pytest.raises(CheckError, match="parity failed"):
        export(checkpoint_path)
    assert list_file_names() == ["model.pth"]


def test_int8_accuracy_loss_retires_previous_int8_file(checkpoint_path, monkeypatch):
    def quantize_with_wrong_mean(float_model, model, *_):
        wrong_mean = model.mean + torch.tensor([0, 200, 200]).view(1, 3, 1, 1)
        return add_pixel_input(float_model, SimpleNamespace(mean=wrong_mean, std=model.std))

    shutil.copy(V1_DIRECTORY / "model.int8.onnx", ".")
    monkeypatch.setattr(int8, "_quantize_statically", quantize_with_wrong_mean)
    assert "points of accuracy" in export(checkpoint_path).notes[0]
    assert "model.int8.onnx" not in list_file_names()
    assert list(Path("previous").glob("*/model.int8.onnx"))


def test_quantizer_exception_retires_only_the_int8_file(checkpoint_path, monkeypatch):
    export(checkpoint_path)
    assert "model.int8.onnx" in list_file_names()
    monkeypatch.setattr(int8, "_quantize_statically", lambda *_: 1 / 0)
    assert "quantization failed" in export(checkpoint_path).notes[0]
    assert "model.onnx" in list_file_names() and "model.int8.onnx" not in list_file_names()


def test_fp16_file_is_about_half_the_fp32_size(checkpoint_path):
    fp32_metrics, fp16_metrics = export(checkpoint_path, precision="fp16").files
    assert fp16_metrics.bytes < 0.65 * fp32_metrics.bytes
    assert Classifier("model.fp16.onnx").predict(make_test_image("red")).label == "red"


def test_fp16_export_removes_duplicate_casts(checkpoint_path, monkeypatch):
    original_converter = fp16.convert_float_to_float16

    def convert_with_duplicate_casts(*arguments, **options):
        proto = original_converter(*arguments, **options)
        proto.graph.node.extend([node for node in proto.graph.node if node.op_type == "Cast"])
        return proto

    monkeypatch.setattr(fp16, "convert_float_to_float16", convert_with_duplicate_casts)
    exported = export(checkpoint_path, precision="fp16")
    assert [metrics.agreement for metrics in exported.files] == [1, 1]


def test_version_1_checkpoint_without_data_exports_to_same_predictions(caplog):
    (metrics,) = export(V1_DIRECTORY / "model.pth", out="new.onnx").files
    assert metrics.accuracy is None and "generated" in caplog.text
    actual, expected = (
        Classifier(path).predict(make_test_image("green"))
        for path in ("new.onnx", V1_DIRECTORY / "model.onnx")
    )
    assert actual.confidence == pytest.approx(expected.confidence, 1e-4)
    assert actual.novelty == pytest.approx(expected.novelty, 1e-4)


def test_data_option_locates_moved_dataset(color_dataset):
    exported = export(
        V1_DIRECTORY / "model.pth", out="new.onnx", data=color_dataset, precision="fp32"
    )
    assert exported.files[0].accuracy > 0.95


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: content[:9000], "truncated"),
        (lambda content: content[:20_000] + b"junk" + content[20_004:], "corrupt"),
        (lambda content: (V1_DIRECTORY / "model.onnx").read_bytes(), "it is an ONNX file"),
        (lambda content: b"", "empty"),
    ],
)
def test_invalid_checkpoint_error_names_cause(checkpoint_path, corrupt_content, message):
    checkpoint_path.write_bytes(corrupt_content(checkpoint_path.read_bytes()))
    with pytest.raises(ClfError, match=message):
        export(checkpoint_path)


@pytest.mark.parametrize("package", ["clf_train", "clf_export"])
def test_version_flag_prints_the_installed_version(package):
    assert run_module(package, "--version").stdout == f"edgeclf {version('edgeclf')}\n"


def test_newer_format_version_error_suggests_upgrade():
    torch.save({"edgeclf.spec": '{"format_version": 4}'}, "model.pth")
    with pytest.raises(ClfError, match="upgrade edgeclf"):
        export()
