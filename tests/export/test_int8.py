import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from clf_export.graph_transforms import add_pixel_input
from clf_export.onnx_export import serialize_model, trace_model
from clf_export.quantization import int8
from clf_export.quantization.equalization import equalize_channels
from clf_export.quantization.gptq_rounding import WEIGHT_QMAX, round_weights
from clf_export.quantization.graph_inspection import (
    compute_activations,
    get_conv_parameters,
    is_constant_conv2d,
    set_conv_parameters,
)
from clf_export.quantization.int8 import generate_int8_candidates
from clf_runtime.engine.providers import CPU, create_session
from clf_runtime.spec import InputSpec
from clf_train.models.classifier import ClassifierModel
from clf_train.models.factory import IMAGENET_NORMALIZATION
from clf_train.models.grad_cam import add_grad_cam
from tests.support import COLORS, make_test_image

PIXELS = np.stack(
    [make_test_image(color, seed, (32, 32)) for color in COLORS for seed in range(16)]
)
NORMALIZATION = (0.5,), (0.25,)


@pytest.fixture(scope="module")
def model():
    """Random weights, with channel ranges as imbalanced as those of a trained model."""
    torch.manual_seed(0)
    convolutions = [
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.Conv2d(16, 16, 3, 1, 1, groups=16),
        nn.Conv2d(16, 32, 1),
    ]
    convolutions[0].weight.data *= torch.logspace(-1, 1, 16)[:, None, None, None]
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU())]
    backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = ClassifierModel(backbone, nn.Sequential(nn.Linear(32, 3)), NORMALIZATION).eval()
    add_grad_cam(model, PIXELS)
    return model


@pytest.fixture(scope="module")
def float_model(model):
    return trace_model(model, InputSpec(32, 32))


@pytest.fixture(scope="module")
def images(model):
    return model.normalize_pixels(torch.tensor(PIXELS)).numpy()


def compute_outputs(onnx_model, inputs):
    session = create_session(serialize_model(onnx_model), CPU, 1)
    return session.run(None, {session.get_inputs()[0].name: inputs})


def test_equalization_balances_channels_without_changing_outputs(float_model, images):
    def measure_imbalance(onnx_model):
        value = next(node.outputs[0] for node in onnx_model.graph if node.op_type == "Relu")
        peaks = next(compute_activations(onnx_model, [value], [images]))[value].max(axis=(0, 2, 3))
        return peaks.max() / np.median(peaks)

    equalized_model = float_model.clone()
    equalize_channels(equalized_model, [images])
    assert measure_imbalance(equalized_model) < measure_imbalance(float_model) / 2
    for expected, actual in zip(
        compute_outputs(float_model, images), compute_outputs(equalized_model, images), strict=True
    ):
        assert np.abs(actual - expected).max() < 0.002 * np.abs(expected).max()


def test_gptq_rounding_has_lower_error_than_nearest_rounding(float_model, images):
    gptq_model, nearest_model = float_model.clone(), float_model.clone()
    round_weights(gptq_model, [images], [])
    for node in filter(is_constant_conv2d, nearest_model.graph):
        weight, bias = get_conv_parameters(node)
        scale = np.abs(weight).max(axis=(1, 2, 3), keepdims=True) / WEIGHT_QMAX
        set_conv_parameters(node, (weight / scale).round() * scale, bias)
    expected = compute_outputs(float_model, images)[1]
    gptq_error, nearest_error = (
        np.abs(compute_outputs(onnx_model, images)[1] - expected).mean()
        for onnx_model in (gptq_model, nearest_model)
    )
    assert gptq_error < 0.9 * nearest_error


def test_every_int8_candidate_approximates_fp32(float_model, model, images):
    candidates = dict(generate_int8_candidates(float_model, model, PIXELS)).values()
    assert len(set(map(serialize_model, candidates))) == len(candidates) > 3
    expected = compute_outputs(float_model, images)[0]
    for int8_model in candidates:
        assert np.abs(compute_outputs(int8_model, PIXELS)[0] - expected).max() < 0.02


@pytest.mark.parametrize(("kernel_size", "padding"), [(3, 1), (7, 3), (2, 0)])
def test_stem_packing_gives_identical_outputs(kernel_size, padding, monkeypatch):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 8, kernel_size, 2, padding)
    backbone = nn.Sequential(stem, nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(288, 3))
    model = ClassifierModel(backbone, nn.Sequential(), IMAGENET_NORMALIZATION).eval()
    float_model = trace_model(model, InputSpec(16, 16))
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    _, packed_model = next(generate_int8_candidates(float_model, model, pixels))
    monkeypatch.setattr(int8, "pack_stem", lambda graph: None)
    _, unpacked_model = next(generate_int8_candidates(float_model, model, pixels))
    assert len(packed_model.graph) > len(unpacked_model.graph)
    assert np.array_equal(
        compute_outputs(packed_model, pixels)[0], compute_outputs(unpacked_model, pixels)[0]
    )


def test_onnx_runtime_fuses_exported_gelu():
    backbone = nn.Sequential(nn.Flatten(2), nn.Linear(32 * 32, 8), nn.GELU(), nn.Flatten())
    model = ClassifierModel(backbone, nn.Sequential(nn.Linear(24, 3)), NORMALIZATION).eval()
    onnx_model = add_pixel_input(trace_model(model, InputSpec(32, 32)), model)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "fused.onnx"
    session = onnxruntime.InferenceSession(serialize_model(onnx_model), options)
    assert any("Gelu" in node.op_type for node in onnx.load("fused.onnx").graph.node)
    expected, _ = model(model.normalize_pixels(torch.from_numpy(PIXELS)))
    assert np.allclose(session.run(None, {"pixels": PIXELS})[0], expected.detach(), atol=1e-5)
