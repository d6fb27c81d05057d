import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from clf_runtime import Classifier, ModelSpec
from clf_runtime.config.loading import create_loader
from clf_runtime.config.options import ModelOptions
from clf_runtime.engine.onnx_model import ModelOutputs
from clf_runtime.model_store import ModelStore
from clf_runtime.postprocessing import PostprocessOptions, PreprocessedImage, build_prediction
from clf_runtime.prediction import FrameMetadata
from clf_runtime.spec import InputSpec, Target
from tests.support import MODEL_PATH, make_test_image, run_module, save_image, write_model_copy

TARGETS = (Target("precision", None, 0.99),)


@pytest.mark.parametrize(
    ("spec_fields", "threshold", "expected_state"),
    [
        ({"confidence_threshold": 0.7}, 0, "good"),
        ({"confidence_threshold": 0.7}, 0.9, "unknown"),
        ({"confidence_threshold": 0.9}, 0.5, "unknown"),
        ({"review_thresholds": (1, 0.1)}, 0, "unknown"),
        ({"review_thresholds": (0.1, 0.3)}, 0, "good"),
    ],
)
def test_stored_thresholds_decide_unknown(spec_fields, threshold, expected_state):
    spec = ModelSpec(("good", "defect"), InputSpec(8, 8), **spec_fields)
    sample = PreprocessedImage(FrameMetadata("a"), make_test_image("red"))
    outputs, options = ModelOutputs(np.array([[0.8, 0.2]])), PostprocessOptions(2, threshold, 1)
    assert build_prediction(sample, outputs, 0, spec, options).state == expected_state


def test_novelty_limit_cannot_loosen_a_model_with_a_target():
    path = write_model_copy("model.onnx", targets=TARGETS)
    classifiers = [Classifier(path, novelty_limit=limit) for limit in (0.5, 2, math.inf)]
    assert [item.postprocess_options.novelty_limit for item in classifiers] == [0.5, 1, 1]


def test_older_int8_file_without_the_target_is_not_selected():
    os.utime(shutil.copy(MODEL_PATH.with_name("model.int8.onnx"), "."), (0, 0))
    write_model_copy("model.onnx", targets=TARGETS)
    assert Classifier(device="cpu").spec.targets == TARGETS


def test_targets_survive_a_corrupt_onnx_file():
    store = ModelStore(write_model_copy("model.onnx", targets=TARGETS))
    store.spec_path.write_text(Classifier().spec.to_json())
    Path("model.onnx").write_bytes(b"")
    assert store.read_targets() == TARGETS


def test_raised_novelty_limit_does_not_apply_to_a_reloaded_model():
    retrained_path = write_model_copy("new.onnx", checkpoint_sha256="ab" * 32)
    for limit, expected in ((3, [3, 1, 3]), (0.5, [0.5] * 3), (math.inf, [math.inf] * 3)):
        load_classifier = create_loader(ModelOptions(novelty_limit=limit))
        classifiers = map(load_classifier, (MODEL_PATH, retrained_path, MODEL_PATH))
        assert [item.postprocess_options.novelty_limit for item in classifiers] == expected


@pytest.mark.parametrize(
    ("config_line", "arguments", "is_applied"),
    [
        ("", (), False),
        ('tuned-for = "01234567"', (), False),
        ('tuned-for = "ABABABAB"', (), True),
        ('tuned-for = "01234567"', ("--novelty-limit", 1e6), True),
        ("", ("--model", MODEL_PATH), True),
    ],
)
def test_raised_novelty_limit_in_a_config_needs_the_model_id(config_line, arguments, is_applied):
    write_model_copy("model.onnx", checkpoint_sha256="ab" * 32)
    save_image(Path("magenta.png"), make_test_image("green")[..., [1, 0, 1]])
    Path("config.toml").write_text(f"novelty-limit = 1e6\n{config_line}")
    result = run_module("clf_runtime", "magenta.png", "--config", "config.toml", *arguments)
    assert ("unknown" not in result.stdout) == is_applied
    assert ('tuned-for = "abababab"' not in result.stderr) == is_applied
