import json
import shutil
from pathlib import Path

from clf_runtime.file_io import compute_file_hash
from clf_runtime.onnx_metadata import read_onnx_spec
from tests.runtime.dataset.format_writers import save_files, write_label_studio_json
from tests.support import (
    MODEL_PATH,
    V1_DIRECTORY,
    create_color_dataset,
    make_test_image,
    parse_jsonl,
    run_clf,
    run_module,
    save_image,
    write_model_copy,
)


def test_evaluation_of_a_zipped_table_reports_its_misclassifications():
    for index, color in enumerate(["red", "red", "blue", "blue"]):
        save_image(Path(f"d/{index}.png"), make_test_image(color, index))
    Path("d/labels.csv").write_text("file,label\n0.png,red\n1.png,red\n2.png,blue\n3.png,red\n")
    shutil.make_archive("set", "zip", "d")
    stdout = run_clf("set.zip", "--evaluate", "--save", "annotated").stdout
    assert "set.zip/3.png: red, predicted blue" in stdout
    assert "accuracy 75.00% on 4 images in set.zip (95% interval 30.1% to 95.4%)" in stdout
    assert [path.name for path in Path("annotated").iterdir()] == ["000001-3.jpg"]
    (record,) = parse_jsonl(run_clf("set.zip", "--evaluate", "--format", "jsonl").stdout)
    assert [error["file"] for error in record["mistakes"]] == ["set.zip/3.png"]


def test_annotation_export_is_evaluated():
    examples = {"porch/0.png": ["red"], "porch/1.png": ["blue"], "garage/2.png": ["green"]}
    for name, (color,) in examples.items():
        save_image(Path("d", name), make_test_image(color))
    path = save_files(Path("d"), write_label_studio_json(examples))
    assert "accuracy 100.00% on 3 images" in run_clf(path, "--evaluate").stdout


def evaluate_directory(*arguments):
    result = run_module("clf_runtime", *arguments, "--evaluate", "--format", "jsonl")
    return result.returncode, *parse_jsonl(result.stdout)


def test_outcome_counts_follow_the_threshold():
    create_color_dataset(Path("d"), 2)
    Path("d/red/0.png").rename("d/blue/red.png")
    save_image(Path("d/red/dark.png"), make_test_image("red") * 0)
    keys = "correct", "unknown", "wrong", "coverage", "precision"
    for threshold, expected in ((0, [5, 1, 1, 6 / 7, 5 / 6]), (1, [0, 7, 0, 0, None])):
        _, record = evaluate_directory("d", "--model", MODEL_PATH, "--threshold", threshold)
        assert [record[key] for key in keys] == expected


def test_training_images_are_recognized_by_content():
    shutil.copytree(V1_DIRECTORY, "models")
    create_color_dataset(Path("d/test"), 2)
    summary = {
        "checkpoint_sha256": read_onnx_spec(MODEL_PATH).checkpoint_sha256,
        "trained_on": [f"{compute_file_hash(path):016x}" for path in Path("d").rglob("*.png")],
    }
    Path("models/model.export.json").write_text(json.dumps(summary))
    stdout = run_module("clf_runtime", "d", "--evaluate").stdout
    assert "all used in training (95%" in stdout and "not held out" in stdout
    save_image(Path("d/test/red/new.png"), make_test_image("red", 99))
    _, record = evaluate_directory("d")
    assert (record["pictures"], record["excluded_pictures"], record["held_out"]) == (1, 6, True)


def test_older_export_is_scored_on_its_validation_files():
    create_color_dataset(Path("d"), 2)
    assert "if the model was trained on them" in run_clf("d", "--evaluate").stdout
    shutil.copytree(V1_DIRECTORY, "models")
    checkpoint_sha256 = read_onnx_spec(MODEL_PATH).checkpoint_sha256
    metrics = {"checkpoint_sha256": checkpoint_sha256, "val_files": ["d/red/0.png"]}
    Path("models/model.metrics.json").write_text(json.dumps(metrics))
    _, record = evaluate_directory(Path("d").absolute())
    assert (record["pictures"], record["excluded_pictures"]) == (1, 5)


def test_baseline_comparison_exits_1_only_for_a_regression():
    create_color_dataset(Path("d"), 4)
    swapped_path = write_model_copy("swapped.onnx", labels=("red", "green", "blue"), folders=())
    code, record = evaluate_directory("d", "--model", swapped_path, "--baseline-model", MODEL_PATH)
    assert (code, record["comparison"]["verdict"]) == (1, "worse")
    assert {Path(item["file"]).parent.name for item in record["differences"]} == {"red", "blue"}
    result = run_clf("d", "--evaluate", "--baseline-model", swapped_path)
    assert result.returncode == 0 and "better than the baseline on 12 images" in result.stdout
    assert "0.png: red, wrong -> correct (baseline blue, model red)" in result.stdout
    assert "requires --evaluate" in run_clf("d", "--baseline-model", swapped_path).stderr
