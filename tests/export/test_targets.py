import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from clf_export import Options, export
from clf_export.loaders.source import load_source_model
from clf_export.targets.held_out import load_held_out_set
from clf_runtime import Classifier
from clf_runtime.engine.reference import check_reference
from clf_runtime.errors import CheckError, OptionError
from clf_runtime.spec import Target
from clf_train import train
from tests.fixtures import tiny_vit  # noqa: F401 (registers the anomaly fixture's architecture)
from tests.support import (
    REPOSITORY_ROOT,
    create_color_dataset,
    make_test_image,
    run_module,
    save_image,
)

FIXTURES_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures"


def write_blends(directory, color, other_color, weights):
    """Write images of `color` that are blended with `other_color` by each of `weights`."""
    paths = []
    for index, weight in enumerate(weights):
        first, second = (make_test_image(name, [7, index]) for name in (color, other_color))
        pixels = (first * (1 - weight) + second * weight).astype(np.uint8)
        paths.append(save_image(Path(directory, f"blend-{index}.png"), pixels))
    return paths


def count_independent_images(checkpoint_path, **options):
    options = Options(**options)
    held_out = load_held_out_set(load_source_model(checkpoint_path, options), options)
    return len(held_out.select_independent_rows(np.ones(len(held_out.samples), bool)))


def test_target_is_fitted_for_each_file_and_by_later_exports(checkpoint_path):
    result = run_module("clf_export", "model.pth", "--target-precision", "80 %")
    assert "model.int8.onnx: 80% precision at threshold" in result.stdout
    assert "augmented images" in result.stdout
    records = json.loads(Path("model.export.json").read_text())["targets"]
    assert [record["file"] for record in records] == ["model.onnx", "model.int8.onnx"]
    assert " ".join(records[0]) == (
        "file metric label value threshold bound count review_fraction false_positive_rate"
    )
    for record in records:
        (target,) = Classifier(record["file"]).spec.targets
        assert target.to_record().items() <= record.items() and target.bound >= 0.8

    content = Path("model.onnx").read_bytes()
    with pytest.raises(CheckError, match=r"cannot be refitted.*at least 14 .*--no-target"):
        export(data=create_color_dataset(Path("few"), 2, seed=5))
    assert Path("model.onnx").read_bytes() == content
    assert export(precision="fp32").targets[0].target.value == 0.8
    assert not export(precision="fp32", no_target=True).targets
    assert not Classifier().spec.targets


def test_unsupported_target_fails_with_the_image_count(checkpoint_path):
    with pytest.raises(CheckError, match="99% recall of red takes at least 299 independent"):
        export(target_recall=["RED = 0.99"])
    assert not list(Path().glob("*.onnx"))


def test_precision_threshold_sends_ambiguous_images_to_review(checkpoint_path):
    create_color_dataset(Path("new"), 30, seed=3)
    # These are mostly blue and labeled red. Any that is not unknown is wrong.
    paths = write_blends("new/red", "red", "blue", np.linspace(0.6, 0.8, 40))
    export(data="new", precision="fp32", target_precision=0.9)
    predictions = list(Classifier().predict_many(paths))
    assert any(prediction.reason == "low confidence" for prediction in predictions)
    assert sum(prediction.state == "blue" for prediction in predictions) <= 5


def test_recall_threshold_sends_possible_misses_to_review(checkpoint_path):
    create_color_dataset(Path("new"), 2, seed=3)
    paths = write_blends("new/red", "red", "blue", np.linspace(0, 0.85, 27))
    exported = export(data="new", precision="fp32", target_recall={"red": 0.9})
    predictions = list(Classifier().predict_many(paths))
    assert {prediction.state for prediction in predictions} == {"red", "unknown"}
    assert any(prediction.reason == "low confidence" for prediction in predictions)
    assert exported.targets[0].target.count == 29


def test_anomaly_recall_target_lowers_the_threshold_in_spec_and_graph():
    directory = FIXTURES_DIRECTORY / "v2-anomaly"
    paths = write_blends("new/scratch", "red", "blue", np.linspace(0, 1, 14))
    write_blends("new/good", "green", "green", [0, 0])
    released = Classifier(directory / "model.onnx")
    assert any(prediction.label == "good" for prediction in released.predict_many(paths))
    options = {"data": "new", "out": "model.onnx", "precision": "fp32"}
    export(directory / "model.pth", target_recall=["scratch=0.8"], **options)
    classifier = Classifier()
    assert {prediction.label for prediction in classifier.predict_many(paths)} == {"anomaly"}
    assert check_reference(classifier.model).passed
    outputs = classifier.run_inference(list(map(classifier.preprocess_image, paths)))
    assert outputs.probabilities.argmax(axis=1).all()
    with pytest.raises(OptionError, match=r"classes \(anomaly\), got good"):
        export(directory / "model.pth", target_recall={"good": 0.5}, **options)


def test_multi_label_recall_target_lowers_one_threshold():
    directory = FIXTURES_DIRECTORY / "v2-multi"
    released = Classifier(directory / "model.onnx").spec
    paths = write_blends("new/red", "red", "blue", np.linspace(0, 1, 14))
    write_blends("new/blue", "blue", "green", [0.1, 0.2])
    options = {"data": "new", "out": "model.onnx", "precision": "fp32"}
    export(directory / "model.pth", target_recall={"red": 0.8}, **options)
    classifier = Classifier()
    assert all("red" in prediction.labels for prediction in classifier.predict_many(paths))
    is_lowered = np.less(classifier.spec.thresholds, released.thresholds)
    assert is_lowered.tolist() == [label == "red" for label in released.labels]


def test_training_images_and_near_duplicates_are_not_independent(checkpoint_path, color_dataset):
    record = torch.load(checkpoint_path)["data"]
    create_color_dataset(Path("new/val"), 2, seed=3)
    create_color_dataset(Path("new/test"), 2, seed=4)
    for index, (name, _) in enumerate(record["train"][::20]):
        directory = Path("new/val", name).parent
        shutil.copy(color_dataset / name, directory / f"copy-{index}.png")
        # Other bytes give another hash.
        (directory / f"edit-{index}.png").write_bytes((color_dataset / name).read_bytes() + b"0")
    for index in range(10):
        save_image(Path(f"new/val/red/frame-{index}.png"), make_test_image("red", 9) + index)
    assert count_independent_images(checkpoint_path, data="new") == 6 + 1


def test_group_column_and_annotation_file_are_read_as_in_training():
    rows = ["file,label,lot"]
    for index in range(80):
        color = ("red", "blue")[index % 2]
        save_image(Path(f"d/{index}.png"), make_test_image(color, index))
        rows.append(f"{index}.png,{color},{index // 8}")
    Path("d/a.csv").write_text("\n".join(rows))
    Path("d/b.csv").write_text("\n".join(rows).replace("red", "green"))
    trained = train("d/a.csv", arch="lenet", size=16, epochs=1, group_column="lot")
    assert count_independent_images(trained.checkpoint) == trained.metrics["val_pictures"] / 8


@pytest.mark.parametrize("text", [0.999, "0.999", "0,999", " 99.9 %"])
def test_target_spellings_are_equivalent(text):
    (target,) = Options(target_recall=[f" a=b = {text}"]).parse_targets()
    assert target == Target("recall", "a=b", 0.999)
    assert target.format_flag() == "--target-recall=a=b=0.999"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"target_precision": value}, "below 1") for value in (0, 1, 99, "nan", "high", "")),
        ({"target_recall": ["0.9"]}, "CLASS=R"),
        ({"target_recall": {"red": 0.9}, "target_precision": 0.9}, "mutually exclusive"),
        ({"target_precision": 0.9, "no_target": True}, "mutually exclusive"),
    ],
)
def test_invalid_target_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        Options(**options)
