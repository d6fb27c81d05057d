"""Anomaly detection, on a dataset in MVTec's layout.

`python -m benchmarks.anomaly DATA` compares with PatchCore on a few normal images.
`python -m benchmarks.anomaly DATA --full` trains on all of DATA, and scores `val/` and `test/`.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.implementations.harness import parse_result
from benchmarks.inputs import PEERS_PYTHON, REPOSITORY_ROOT
from clf_export import export
from clf_runtime import Classifier
from clf_runtime.metrics import compute_auroc
from clf_train import train
from clf_train.data.sampling import subsample_evenly

# For both models. PatchCore's fitting time is quadratic in it, and its inference time grows too.
NORMAL_IMAGE_COUNT = 40


def build_model(dataset: Path, output_directory: Path) -> Path:
    return export(train(dataset, out=output_directory / "model.pth").checkpoint).best_path


def score_images(model_path: Path, paths: list[Path]) -> dict[str, Any]:
    classifier = Classifier(model_path)
    start_time = time.perf_counter()
    scores = [prediction.novelty for prediction in classifier.predict_many(paths)]
    return {"scores": scores, "seconds": time.perf_counter() - start_time}


def find_anomalous_images(paths: list[Path]) -> NDArray[np.bool_]:
    return np.array([path.parent.name != "good" for path in paths])


def print_split_metrics(model_path: Path, dataset: Path) -> None:
    paths = sorted(dataset.glob("val/*/*")) + sorted(dataset.glob("test/*/*"))
    result = score_images(model_path, paths)
    scores, is_anomalous = np.array(result["scores"]), find_anomalous_images(paths)
    splits = np.array([path.parent.parent.name for path in paths])
    print("| Split | AUROC | False positives | Detected defects |")
    for split_names in (["val"], ["test"], ["val", "test"]):
        mask = np.isin(splits, split_names)
        if (auroc := compute_auroc(scores[mask], is_anomalous[mask])) is not None:
            groups = scores[mask & ~is_anomalous], scores[mask & is_anomalous]
            counts = " | ".join(f"{np.sum(group > 1)} of {len(group)}" for group in groups)
            print(f"| {' and '.join(split_names)} | {auroc:.1%} | {counts} |")
    megabytes, rate = model_path.stat().st_size / 1e6, len(paths) / result["seconds"]
    print(f"{model_path.name}: {megabytes:.1f} MB, {rate:.1f} images per second")


def compare_with_patchcore(source: Path, output_directory: Path) -> None:
    dataset = output_directory / "data"
    shutil.copytree(source / "test", dataset / "test")
    (dataset / "train/good").mkdir(parents=True)
    for path in subsample_evenly(sorted(source.glob("train/good/*")), NORMAL_IMAGE_COUNT):
        shutil.copy(path, dataset / "train/good")
    test_paths = sorted(dataset.glob("test/*/*"))

    edgeclf_result = score_images(build_model(dataset, output_directory), test_paths)
    command = [PEERS_PYTHON, "-m", "benchmarks.implementations.patchcore", str(dataset)]
    peer_result = parse_result(subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True))
    for name, result in (("edgeclf", edgeclf_result), ("PatchCore", peer_result)):
        auroc = compute_auroc(np.array(result["scores"]), find_anomalous_images(test_paths))
        print(f"| {name} | {auroc:.1%} | {len(test_paths) / result['seconds']:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--full", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if arguments.full:
            print_split_metrics(build_model(arguments.dataset, directory), arguments.dataset)
        else:
            compare_with_patchcore(arguments.dataset, directory)
