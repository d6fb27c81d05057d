"""A paired comparison of the new model with the model that it replaces."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from clf_runtime.errors import ClfError
from clf_runtime.images.decode import Pixels
from clf_runtime.images.resize import load_image, resize_to_input
from clf_runtime.name_matching import build_name_lookup
from clf_runtime.outcomes import ModelComparison, classify_outcomes, compare_outcomes
from clf_runtime.postprocessing import compute_predicted_labels
from clf_train.augmentation.variants import Variant, create_unaugmented_variants, read_variants
from clf_train.checkpoint import Checkpoint, DatasetRecord, is_checkpoint, restore_checkpoint
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import subsample_evenly
from clf_train.evaluation.metrics import find_unknown_images
from clf_train.models.custom_model import is_custom_class
from clf_train.models.state_dict import read_torch_file
from clf_train.training.features import compute_logits, extract_features_with_reader

logger = logging.getLogger("edgeclf")

_MAX_IMAGE_COUNT = 2000


def load_replaced_checkpoint(path: Path, arch: str) -> Checkpoint | None:
    """A custom class is imported only if it equals `arch`, which the user passed for this run."""
    try:
        if path.is_file() and is_checkpoint(contents := read_torch_file(path)):
            is_trusted = is_custom_class(arch) and contents.get("blueprint", {}).get("arch") == arch
            return restore_checkpoint(contents, path, arch if is_trusted else None)
    except ClfError as error:
        logger.warning("cannot evaluate the previous model: %s", error)
    return None


def compare_models(
    old_checkpoint: Checkpoint, dataset: Dataset, outcome_by_sample: Mapping[int, int]
) -> ModelComparison:
    """Compare on held-out images that neither model was trained on, of classes that both have.

    `outcome_by_sample` holds the new model's results.
    """
    old_model, old_spec, image_cache = (
        old_checkpoint.model,
        old_checkpoint.spec,
        dataset.image_cache,
    )
    old_class_indices = list(
        map(build_name_lookup(old_spec.folders, old_spec.labels), dataset.class_names)
    )

    def get_old_targets(sample_index: int) -> set[int | None]:
        return {old_class_indices[label] for label in dataset.label_indices[sample_index]}

    def read_batch(variants: Sequence[Variant]) -> Pixels:
        if old_spec.input == image_cache.input_spec:
            return read_variants(image_cache, variants)
        paths = (image_cache.paths[variant.sample_index] for variant in variants)
        images = (load_image(path, old_spec.input) for path in paths)
        return np.stack([resize_to_input(image, old_spec.input) for image in images])

    candidates = _list_unseen_samples(old_checkpoint.dataset_record, dataset)
    candidates = [index for index in candidates if None not in get_old_targets(index)]
    sample_indices = subsample_evenly(candidates, _MAX_IMAGE_COUNT)
    if old_spec.task != dataset.encoding.task or not sample_indices:
        return compare_outcomes(np.empty(0, np.intp), np.empty(0, np.intp))

    variants = create_unaugmented_variants(sample_indices)
    features = extract_features_with_reader(old_model, read_batch, variants)
    probabilities = old_model.compute_probabilities(compute_logits(old_model, features)).numpy()
    predictions = zip(
        compute_predicted_labels(probabilities, old_spec.thresholds), sample_indices, strict=True
    )
    was_correct = np.array(
        [set(np.flatnonzero(row).tolist()) == get_old_targets(index) for row, index in predictions]
    )
    images = (read_batch([variant])[0] for variant in variants)
    was_unknown = find_unknown_images(old_checkpoint, features, images)
    outcomes = np.array([outcome_by_sample[index] for index in sample_indices])
    return compare_outcomes(outcomes, classify_outcomes(was_correct, was_unknown))


def _list_unseen_samples(record: DatasetRecord, dataset: Dataset) -> list[int]:
    if record.trained_on is None:  # Format version 1 lists only its validation images completely.
        val_paths = {path for path, _ in record.val_samples}
        val_indices = [
            index
            for index in dataset.val_indices.tolist()
            if dataset.get_relative_path(index) in val_paths
        ]
        return [*val_indices, *dataset.test_indices.tolist()]
    sample_indices = np.r_[dataset.val_indices, dataset.test_indices]
    file_hashes = dataset.image_cache.file_hashes[sample_indices].view(np.int64)
    return list(map(int, sample_indices[~np.isin(file_hashes, record.trained_on.numpy())]))
