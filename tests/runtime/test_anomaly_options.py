"""An infinite novelty limit would make an anomaly model pass every defect."""

import math
import shutil
from functools import partial
from pathlib import Path

import pytest

from clf_runtime import Classifier, ClfError
from clf_runtime.live.model_reloader import ModelReloader
from tests.support import V1_DIRECTORY, make_test_image, run_module, save_image, write_video

ANOMALY_PATH = V1_DIRECTORY.with_name("v2-anomaly") / "model.onnx"
MESSAGE = "would pass every defect"


def test_classifier_rejects_infinite_novelty_limit_for_anomaly_model():
    with pytest.raises(ClfError, match=MESSAGE):
        Classifier(ANOMALY_PATH, novelty_limit=math.inf)
    assert Classifier(ANOMALY_PATH, novelty_limit=1.2).predict(make_test_image("red")).label


@pytest.mark.parametrize("arguments", [["a.png", "--novelty-limit=inf"], ["--config=a.toml"]])
def test_flag_and_config_reject_infinite_novelty_limit_for_anomaly_model(arguments):
    save_image(Path("a.png"), make_test_image("red"))
    write_video(Path("a.avi"), [make_test_image("red")])
    Path("a.toml").write_text('camera = "a.avi"\nnovelty-limit = inf\n')
    result = run_module("clf_runtime", *arguments, "--model", ANOMALY_PATH)
    assert (result.returncode, result.stdout) == (2, "")
    assert MESSAGE in " ".join(result.stderr.split())


def test_hot_reload_rejects_anomaly_model_at_infinite_novelty_limit():
    shutil.copy(V1_DIRECTORY / "model.onnx", "model.onnx")
    reloader = ModelReloader(partial(Classifier, novelty_limit=math.inf), "model.onnx")
    initial_classifier = reloader.classifier
    shutil.copy(ANOMALY_PATH, "model.onnx")
    for _ in range(2):
        reloader.poll_files()
    assert reloader.classifier is initial_classifier and MESSAGE in reloader.error_message
