"""Helpers shared by the training tests."""

from pathlib import Path

import torch

from clf_runtime.spec import InputSpec
from clf_train import Options
from clf_train.data.builder import build_dataset, read_training_manifest
from clf_train.data.image_cache import ImageCache
from clf_train.models.state_dict import read_state_dict

QUICK = {"arch": "lenet", "size": 16, "epochs": 4}
INPUT_SPEC = InputSpec(24, 24)


def ignore_progress(*_):
    pass


def create_image_cache(paths, progress=ignore_progress):
    return ImageCache(Path(), paths, INPUT_SPEC, progress)


def load_dataset(source, **keywords):
    options = Options(**keywords)
    manifest = read_training_manifest(source, ignore_progress, options.group_column)
    return build_dataset(
        manifest, create_image_cache([sample.path for sample in manifest.samples]), options
    )


def are_weights_equal(path_a, path_b):
    weights_a, weights_b = read_state_dict(Path(path_a)), read_state_dict(Path(path_b))
    return weights_a.keys() == weights_b.keys() and all(
        torch.equal(weights_a[key], weights_b[key]) for key in weights_a
    )
