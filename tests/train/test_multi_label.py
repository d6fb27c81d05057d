import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from clf_export import export
from clf_runtime import Classifier, ClfError
from clf_train import train
from tests.support import COLORS, encode_image, parse_jsonl, run_module, save_image, write_video

NETWORK_SOURCE = """from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(
            nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(),
            nn.Conv2d(16, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(),
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes),
        )
"""


def draw_discs(centers, size=(32, 32), seed=0):
    """Draw discs on gray noise. `centers` maps a color to (x, y) in fractions of `size`."""
    pixels = np.random.default_rng(seed).integers(90, 160, (*size[::-1], 1), np.uint8).repeat(3, 2)
    for color, center in centers.items():
        pixel_center = (np.array(center) * size).astype(int).tolist()
        cv2.circle(pixels, pixel_center, min(size) // 6, COLORS[color], cv2.FILLED)
    return pixels


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory, rng, rows = tmp_path_factory.mktemp("multi_label"), np.random.default_rng(0), []
    for index in range(300):
        corners = rng.permutation([(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)])
        centers = {
            color: corner
            for color, corner in zip(COLORS, corners, strict=False)
            if rng.random() < 0.5
        }
        save_image(directory / "data" / f"{index}.png", draw_discs(centers, seed=index))
        rows.append(f"{index}.png,{' '.join(centers)}\n")
    (directory / "data/labels.csv").write_text("file,tags\n" + "".join(rows))
    (directory / "net.py").write_text(NETWORK_SOURCE)
    arch = f"{directory / 'net.py'}:Net"
    for epochs in (1, 25):
        train(directory / "data", out=directory / "model.pth", arch=arch, epochs=epochs, lr=0.02)
    export(directory / "model.pth", arch=arch, precision="int8")
    return directory


def test_training_reports_per_label_metrics_with_a_model_comparison(model_directory):
    metrics = json.loads((model_directory / "model.metrics.json").read_text())
    assert [record["label"] for record in metrics["val_labels"]] == list(COLORS)
    assert metrics["val_f1"] > 0.95 and metrics["comparison"]["verdict"] == "better"
    assert "Average precision" in (model_directory / "model.report.html").read_text()


@pytest.mark.parametrize("file_name", ["model.onnx", "model.int8.onnx"])
def test_prediction_has_exactly_the_applicable_labels(model_directory, file_name):
    classifier = Classifier(model_directory / file_name, novelty_limit=float("inf"))
    prediction = classifier.predict(draw_discs({"red": (0.25, 0.25), "blue": (0.75, 0.75)}))
    assert (prediction.labels, prediction.state) == (("blue", "red"), "blue,red")
    assert prediction.label in prediction.labels
    prediction = classifier.predict(draw_discs({}))
    assert (prediction.labels, prediction.state) == ((), "none")


def test_every_output_format_includes_the_labels(model_directory):
    image = draw_discs({"red": (0.25, 0.25), "green": (0.75, 0.75)})
    write_video(Path("a.avi"), [draw_discs({})] * 15 + [image] * 15)

    def capture_stdout(*arguments):
        flags = ("--model", model_directory / "model.onnx", "--novelty-limit", "inf")
        return run_module("clf_runtime", *flags, *arguments).stdout

    assert capture_stdout("a.avi", "--changes") == "none\ngreen,red\n"
    records = parse_jsonl(capture_stdout("a.avi", "--format", "jsonl"))
    assert records[-1]["labels"] == ["green", "red"]
    rows = list(csv.DictReader(capture_stdout("a.avi", "--format", "csv").splitlines()))
    assert rows[-1]["labels"] == "green|red"
    output = capture_stdout(
        model_directory / "data", "--evaluate", "--format", "jsonl", "--top-k", 1
    )
    metrics = json.loads(output)
    training = json.loads((model_directory / "model.metrics.json").read_text())
    assert metrics["pictures"] == training["val_pictures"] == 300 - metrics["excluded_pictures"]
    assert metrics["mean_average_precision"] > 0.95


@pytest.mark.parametrize("file_name", ["model.onnx", "model.int8.onnx"])
def test_heatmap_peaks_on_the_object_for_any_roi_or_exif_orientation(model_directory, file_name):
    image, exif = draw_discs({"red": (0.8, 0.3)}, size=(240, 120)), Image.Exif()
    exif[0x0112] = 6
    rotated_jpeg = encode_image(np.ascontiguousarray(np.rot90(image)), "JPEG", exif=exif)
    for source, roi in ((image, (0, 0, 1, 1)), (rotated_jpeg, (0.5, 0, 0.5, 1))):
        heatmap = Classifier(model_directory / file_name, roi=roi).predict(source, heat=True).heat
        row, column = np.unravel_index(heatmap.argmax(), heatmap.shape)
        assert heatmap.shape == (120, 240) and np.hypot(row - 36, column - 192) < 25


def test_heatmap_request_fails_for_a_model_without_that_output(classifier):
    with pytest.raises(ClfError, match="no heatmap output"):
        classifier.predict(draw_discs({}), heat=True)
