"""`--weights` continues from one of edgeclf's own checkpoints."""

import shutil
from pathlib import Path

import pytest
import torch

from clf_export import export
from clf_runtime import Classifier
from clf_runtime.errors import OptionError
from clf_train import train
from clf_train.checkpoint import restore_checkpoint
from clf_train.data.image_statistics import ImageStatistics
from clf_train.models.classifier import build_classifier
from clf_train.options import Options
from clf_train.training import linear_probe
from clf_train.training.recipe import resolve_recipe
from clf_train.training.warm_start import preserve_base_predictions, transfer_weights
from tests.support import REPOSITORY_ROOT, create_color_dataset, make_test_image

FIXTURES = REPOSITORY_ROOT / "tests" / "fixtures"


def load_checkpoint(path):
    return restore_checkpoint(torch.load(path), path)


def test_added_class_is_learned_and_trained_images_stay_out_of_validation():
    create_color_dataset(Path("d"), 40)
    shutil.move("d/blue", "blue")
    base = train("d", arch="convnet", size=24, epochs=8, out="base.pth")
    shutil.move("blue", "d/blue")
    trained = train("d", weights=base.checkpoint, seed=1)

    old_class_files = {name for name in trained.metrics["val_files"] if "blue" not in name}
    assert old_class_files == set(base.metrics["val_files"])
    assert (trained.metrics["recipe"]["arch"], trained.metrics["recipe"]["size"]) == ("convnet", 24)
    assert trained.metrics["val_accuracy"] == 1
    classifier = Classifier(export(trained.checkpoint, precision="fp32").path)
    assert classifier.predict(make_test_image("blue", 999)).state == "blue"


@pytest.mark.parametrize("image_count", [100, 2000, 50_000])
def test_fine_tuning_takes_at_most_a_fifth_of_the_epochs(image_count):
    statistics = ImageStatistics(image_count, 640, False, None)
    warm_recipe = resolve_recipe(Options(), statistics, is_warm_start=True)
    assert warm_recipe.epochs <= resolve_recipe(Options(), statistics).epochs / 5


def test_head_rows_are_matched_by_name(caplog):
    base = load_checkpoint(FIXTURES / "v2-single" / "model.pth")
    model = build_classifier(base.config, "single")
    first_name, *_, last_name = base.spec.class_names
    transfer_weights(base, model, (last_name.upper(), "new", first_name))
    assert torch.equal(model.output_layer.weight[[0, 2]], base.model.output_layer.weight[[-1, 0]])
    assert f"will not predict {base.spec.labels[1]}" in caplog.text


@pytest.mark.parametrize("fixture", ["v1", "v2-single"])
def test_released_checkpoints_are_continued(fixture):
    dataset_directory = create_color_dataset(Path("d"), 30, 5, ("blue", "green", "crimson"))
    trained = train(dataset_directory, weights=FIXTURES / fixture / "model.pth")
    assert trained.metrics["val_accuracy"] >= 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "mlp"}, "--arch mlp conflicts with --weights"),
        ({"size": 99}, "--size 99 conflicts with --weights"),
        ({"preset": "accurate"}, "--preset accurate conflicts with --weights"),
    ],
)
def test_conflicting_option_is_refused(color_dataset, options, message):
    with pytest.raises(OptionError, match=message):
        train(color_dataset, weights=FIXTURES / "v2-single" / "model.pth", **options)


def test_only_new_and_corrected_images_get_their_label_as_the_target(monkeypatch):
    create_color_dataset(Path("d"), 30)
    base = train("d", arch="convnet", size=24, epochs=8, out="base.pth")
    val_paths = {Path(name).resolve() for name in base.metrics["val_files"]}
    corrected_path = next(p for p in Path("d/red").iterdir() if p.resolve() not in val_paths)
    corrected_path.rename("d/blue/corrected.png")
    shutil.copytree(create_color_dataset(Path("new"), 10, 7, ("crimson",)), "d", dirs_exist_ok=True)
    hard_target_paths = set()

    def record_targets(base, context, features, labels, prior):
        targets = preserve_base_predictions(base, context, features, labels, prior)
        for variant, target, label in zip(context.train_variants, targets, labels, strict=True):
            if torch.equal(target, label):
                hard_target_paths.add(context.dataset.manifest.samples[variant.sample_index].path)
        return targets

    monkeypatch.setattr(linear_probe, "preserve_base_predictions", record_targets)
    train("d", weights=base.checkpoint, freeze=True)
    old_class_names = [path.name for path in hard_target_paths if path.parent.name != "crimson"]
    assert old_class_names == ["corrected.png"] and len(hard_target_paths) > 5
