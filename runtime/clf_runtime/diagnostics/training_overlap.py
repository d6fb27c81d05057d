"""Which images of a dataset a model was trained on."""

import os
from contextlib import suppress

from clf_runtime.classifier import Classifier
from clf_runtime.dataset.manifest import Sample
from clf_runtime.file_io import compute_file_hash
from clf_runtime.model_store import ModelStore


def find_training_samples(classifier: Classifier, samples: list[Sample]) -> set[Sample] | None:
    """Return None if it cannot be told: an ONNX file records no images, only its sidecars do."""
    store, checkpoint_sha256 = ModelStore(classifier.model.path), classifier.spec.checkpoint_sha256
    if (training_hashes := store.read_training_hashes(checkpoint_sha256)) is not None:
        training_samples = set()
        for sample in samples:
            with suppress(OSError):  # The evaluation reports an unreadable file.
                if compute_file_hash(sample.path) in training_hashes:
                    training_samples.add(sample)
        return training_samples
    # An older export has no hashes, but its metrics file identifies the dataset by path.
    training_store = store.find_training_files(checkpoint_sha256)
    val_files = training_store.read_metrics().get("val_files", ()) if training_store else ()
    val_paths = set(map(os.path.abspath, val_files))
    candidates = {sample for sample in samples if sample.split == "train"}
    held_out = {sample for sample in candidates if os.path.abspath(sample.name) in val_paths}  # noqa: PTH100
    return candidates - held_out if held_out else None
