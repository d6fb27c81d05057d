"""Continuing from one of edgeclf's own checkpoints, given as `--weights`."""

import logging
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clf_runtime.dataset.manifest import DatasetManifest
from clf_runtime.errors import OptionError
from clf_runtime.name_matching import build_name_lookup
from clf_runtime.tasks import TASKS
from clf_runtime.text import format_truncated_list
from clf_train.checkpoint import Checkpoint, is_checkpoint, restore_checkpoint
from clf_train.data.dataset import get_relative_path
from clf_train.data.image_cache import ImageCache
from clf_train.models.classifier import ClassifierModel
from clf_train.models.custom_model import is_custom_class
from clf_train.models.introspection import is_transformer
from clf_train.models.state_dict import read_torch_file
from clf_train.options import Options, format_flag
from clf_train.training.context import StageContext
from clf_train.training.features import compute_logits

logger = logging.getLogger("edgeclf")


def load_base_checkpoint(options: Options) -> Checkpoint | None:
    """Return None if `--weights` is absent, or holds only a backbone's weights."""
    path = options.weights_path
    if not path or not is_checkpoint(contents := read_torch_file(path)):
        return None
    custom_arch = options.arch if options.arch and is_custom_class(options.arch) else None
    base = restore_checkpoint(contents, path, custom_arch)
    if TASKS[base.spec.task].is_anomaly:
        raise OptionError(
            f"--weights {path} is an anomaly model, which has no trained weights to continue from; "
            "train again without it"
        )
    return base


def inherit_options(options: Options, base: Checkpoint) -> Options:
    """Take the architecture and the input from `base`. A transformer's backbone stays frozen."""
    config, defaults = base.config, Options()
    inherited = {"arch": config.arch, "size": config.image_size, "hidden": config.hidden_units}
    for name, value in inherited.items():
        if getattr(options, name) not in (value, getattr(defaults, name)):
            raise OptionError(
                f"{format_flag(name)} {getattr(options, name)} conflicts with --weights "
                f"{options.weights}, which has {value}; remove one"
            )
    is_frozen = is_transformer(base.model.backbone)
    if options.preset != defaults.preset and not is_frozen:
        raise OptionError(
            f"--preset {options.preset} conflicts with --weights {options.weights}, which has "
            f"{config.arch}; remove one"
        )
    return replace(
        options,
        preset=defaults.preset,
        arch=config.arch,
        size=config.image_size,
        hidden=config.hidden_units,
        fit=base.spec.input.fit if options.fit == defaults.fit else options.fit,
        freeze=options.freeze or is_frozen,
    )


def find_trained_samples(
    base: Checkpoint, manifest: DatasetManifest, image_cache: ImageCache
) -> NDArray[np.bool_]:
    """Return whether `base` may have been trained on each sample."""
    record = base.dataset_record
    if record.trained_on is not None:
        return np.isin(image_cache.file_hashes.view(np.int64), record.trained_on.numpy())
    # Format version 1 lists only its validation images completely.
    val_paths = {path for path, _ in record.val_samples}
    find_class = build_name_lookup(base.spec.folders, base.spec.labels)
    return np.array(
        [
            sample.split != "test"
            and get_relative_path(manifest, sample) not in val_paths
            and any(find_class(name) is not None for name in sample.class_names)
            for sample in manifest.samples
        ]
    )


@torch.no_grad()
def transfer_weights(base: Checkpoint, model: ClassifierModel, names: tuple[str, ...]) -> None:
    """Copy the weights of `base`. The output layer's rows are matched to the classes `names`."""
    model.backbone.load_state_dict(base.model.backbone.state_dict())
    model.head[:-1].load_state_dict(base.model.head[:-1].state_dict())
    base_indices = list(map(build_name_lookup(base.spec.folders, base.spec.labels), names))
    parameters = zip(
        model.output_layer.parameters(), base.model.output_layer.parameters(), strict=True
    )
    for parameter, base_parameter in parameters:
        for row, index in enumerate(base_indices):
            parameter[row] = base_parameter.mean(dim=0) if index is None else base_parameter[index]

    added = [name for name, index in zip(names, base_indices, strict=True) if index is None]
    removed = [name for index, name in enumerate(base.spec.labels) if index not in base_indices]
    logger.info("warm start; new classes: %s", format_truncated_list(added) or "none")
    if removed:
        logger.warning(
            "the new model will not predict %s, of which the dataset has no training images",
            format_truncated_list(removed),
        )


def preserve_base_predictions(
    base: Checkpoint, context: StageContext, features: Tensor, targets: Tensor, prior: Tensor
) -> Tensor:
    """Return `targets`, with the probabilities of `base` for the images that it has learned.

    This is learning without forgetting (Li and Hoiem, 2016): only new and corrected images move the
    head. `context.model` must hold the transferred weights, and `prior` is that of the loss.
    """
    dataset, variants = context.dataset, context.train_variants
    if not dataset.encoding.has_exclusive_classes or TASKS[base.spec.task].is_multi_label:
        return targets
    find_class = build_name_lookup(base.spec.folders, base.spec.labels)
    logits = compute_logits(context.model, features)
    logits[:, [find_class(name) is None for name in dataset.class_names]] = -torch.inf
    sample_indices = np.array([variant.sample_index for variant in variants])
    probabilities = (logits + prior.log()).softmax(dim=1)
    is_correct = ((probabilities * targets).sum(dim=1) > 0.5).numpy()
    is_unaugmented = np.array([not variant.magnitudes for variant in variants])
    is_learned = np.isin(sample_indices, sample_indices[is_correct & is_unaugmented])
    is_learned &= find_trained_samples(base, dataset.manifest, dataset.image_cache)[sample_indices]
    return torch.where(torch.from_numpy(is_learned)[:, None], probabilities, targets)
