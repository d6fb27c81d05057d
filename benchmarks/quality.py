"""Accuracy, robustness and out-of-distribution detection of a recipe, over datasets and seeds."""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

from PIL import Image

from benchmarks.corruptions import CORRUPTIONS, simulate_infrared
from clf_export import export
from clf_runtime import Classifier
from clf_runtime.images.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk_files
from clf_train import train

MAX_CORRUPTED_IMAGES = 500
REDUCED_TRAIN_PER_CLASS, REDUCED_TEST_IMAGES, REDUCED_EPOCHS = 20, 150, 8


@dataclass(frozen=True)
class Scenario:
    """Paths are relative to the data root. Each pair is for validation, and then for testing."""

    train: str
    evaluation: tuple[str | None, str]
    """None stands for the images that training held out."""
    outliers: dict[str, tuple[str, str]] = field(default_factory=dict)
    max_per_class: int | None = None
    measures_robustness: bool = False
    class_count: int | None = None
    """If set, it trains on this many random classes, and the others are outliers."""


FLOWERS, OFFICE = ("flowers/valid", "flowers/test"), ("office/dslr", "office/webcam")
SCENARIOS = {
    "trashnet": Scenario(
        "trashnet/train",
        (None, "trashnet/test"),
        {"flowers": FLOWERS, "office": OFFICE},
        measures_robustness=True,
    ),
    "trashnet-10": Scenario("trashnet/train", (None, "trashnet/test"), max_per_class=10),
    "occupancy": Scenario(
        "occupancy/train",
        (None, "occupancy/test"),
        {"moved camera": ("occupancy-camera-moved", "occupancy-camera-moved")},
    ),
    "office": Scenario("office/amazon", OFFICE, {"flowers": FLOWERS}),
    "flowers": Scenario("flowers/train", FLOWERS),
    "flowers-17": Scenario("flowers/train", FLOWERS, class_count=17),
    "cifar10": Scenario("cifar10/train", (None, "cifar10/test")),
    "mnist": Scenario("mnist/train", (None, "mnist/test")),
}


def copy_subset(
    directories: list[Path], target: Path, max_per_class: int | None, seed: int
) -> list[Path]:
    """Copy up to `max_per_class` files of each class, and return the other files."""
    unused_paths = []
    for directory in directories:
        paths = list(walk_files(directory, IMAGE_SUFFIXES + VIDEO_SUFFIXES))
        random.Random(seed).shuffle(paths)
        (target / directory.name).mkdir(parents=True)
        for path in paths[:max_per_class]:
            shutil.copy(path, target / directory.name)
        unused_paths += paths[max_per_class or len(paths) :]
    return unused_paths


def subsample_paths(paths: Iterable[Path], max_count: int) -> list[Path]:
    paths = sorted(paths)
    return random.Random(0).sample(paths, min(max_count, len(paths)))


def measure_rates(
    classifier: Classifier, paths: list[Path], images: Iterable[Path | Image.Image]
) -> tuple[float, float]:
    """Return the fractions that are correct, and that are correct and not unknown."""
    pairs = zip(paths, classifier.predict_many(images), strict=True)
    unknown_flags = [item.unknown for path, item in pairs if item.label == path.parent.name]
    return len(unknown_flags) / len(paths), unknown_flags.count(False) / len(paths)


def run_scenario(
    scenario: Scenario, seed: int, directory: Path, arguments: argparse.Namespace
) -> Iterator[tuple[str, float]]:
    """Yield each metric's name and value for the file that `clf-run` would select."""
    root, split_index = arguments.root, int(arguments.split == "test")
    max_per_class, max_images = scenario.max_per_class, sys.maxsize
    options: dict[str, Any] = arguments.options
    if arguments.reduced:
        max_per_class, max_images = max_per_class or REDUCED_TRAIN_PER_CLASS, REDUCED_TEST_IMAGES
        options = {"epochs": REDUCED_EPOCHS} | options
    classes = sorted(filter(Path.is_dir, (root / scenario.train).iterdir()))
    classes = random.Random(seed).sample(classes, scenario.class_count or len(classes))
    unused_paths = copy_subset(classes, directory / "data", max_per_class, seed)
    trained = train(directory / "data", out=directory / "model.pth", seed=seed, **options)
    classifier = Classifier(export(trained.checkpoint).best_path, "cpu")

    candidates = unused_paths + list(map(Path, trained.metrics["val_files"]))
    if evaluation_directory := scenario.evaluation[split_index]:
        candidates = list(walk_files(root / evaluation_directory))
    if scenario.class_count:
        paths = [path for path in candidates if path.parent.name not in classifier.labels]
        yield "other classes flagged", mean(item.unknown for item in classifier.predict_many(paths))
        candidates = sorted(set(candidates) - set(paths))
    # Held-out video frames are not files, so a dataset of clips has no validation rows.
    if paths := subsample_paths(filter(Path.is_file, candidates), max_images):
        yield from zip(("correct", "usable"), measure_rates(classifier, paths, paths), strict=True)
    if scenario.measures_robustness:
        paths = paths[:MAX_CORRUPTED_IMAGES]
        images = [Image.open(path).convert("RGB") for path in paths]
        usable_rates = [
            measure_rates(classifier, paths, map(corrupt, images))[1]
            for corrupt in (*CORRUPTIONS, simulate_infrared)
        ]
        yield "usable under corruption, mean", mean(usable_rates)
        yield "usable under corruption, worst", min(usable_rates)
    for name, directories in scenario.outliers.items():
        paths = subsample_paths(walk_files(root / directories[split_index]), max_images)
        yield f"{name} flagged", mean(item.unknown for item in classifier.predict_many(paths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the directory that contains the datasets")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--split", choices=("validation", "test"), default="validation")
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs of each scenario")
    parser.add_argument("--reduced", action="store_true", help="few images and few epochs")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords of train, as JSON")
    arguments = parser.parse_args()
    print("| Scenario | Metric | Mean | Range over seeds |\n|---|---|--:|--:|")
    for name in arguments.scenarios:
        results = defaultdict(list)
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as directory:
                for metric, value in run_scenario(
                    SCENARIOS[name], seed, Path(directory), arguments
                ):
                    results[metric].append(value)
        for metric, values in results.items():
            cells = f"{mean(values):.1%} | {min(values):.1%} to {max(values):.1%}"
            print(f"| {name} | {metric} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
