"""How each task encodes the class names of samples as targets."""

from collections.abc import Iterable

import numpy as np

from clf_runtime.dataset.manifest import DatasetManifest, Sample, count_labels
from clf_runtime.name_matching import (
    build_name_lookup,
    is_normal_class,
)
from clf_runtime.spec import ANOMALY
from clf_train.data.dataset import NO_LABEL, TargetEncoding, Targets


def _encode_single_label(samples: list[Sample], class_names: tuple[str, ...]) -> Targets:
    matches = map(build_name_lookup(class_names), (sample.label or "" for sample in samples))
    indices = [NO_LABEL if index is None else index for index in matches]
    return Targets([(index,) for index in indices], np.array(indices, np.intp), len(class_names))


def _encode_multi_label(samples: list[Sample], class_names: tuple[str, ...]) -> Targets:
    find_index = build_name_lookup(class_names)
    multi_hot = np.zeros((len(samples), len(class_names)), bool)
    for row, sample in zip(multi_hot, samples, strict=True):
        row[[index for index in map(find_index, sample.class_names) if index is not None]] = True
    rarest_labels = np.where(multi_hot, multi_hot.sum(axis=0), len(samples) + 1).argmin(axis=1)
    class_indices = np.where(multi_hot.any(axis=1), rarest_labels, len(class_names))
    label_indices = [tuple(np.flatnonzero(row).tolist()) for row in multi_hot]
    return Targets(label_indices, class_indices, len(class_names) + 1)


def _encode_anomaly(samples: list[Sample], class_names: tuple[str, ...]) -> Targets:
    indices = [0 if is_normal_class(sample.label or "") else 1 for sample in samples]
    return Targets([(index,) for index in indices], np.array(indices, np.intp), len(class_names))


SINGLE_LABEL_ENCODING = TargetEncoding(
    "single", _encode_single_label, min_class_count=2, has_exclusive_classes=True
)
MULTI_LABEL_ENCODING = TargetEncoding("multi", _encode_multi_label)
ANOMALY_ENCODING = TargetEncoding("anomaly", _encode_anomaly, held_out_classes=(ANOMALY,))


def select_target_encoding(manifest: DatasetManifest) -> TargetEncoding:
    class_names = list_training_classes(manifest.samples)
    if manifest.is_multi_label and class_names:
        return MULTI_LABEL_ENCODING
    if len(class_names) == 1 and is_normal_class(class_names[0]):
        return ANOMALY_ENCODING
    return SINGLE_LABEL_ENCODING


def list_training_classes(samples: Iterable[Sample]) -> list[str]:
    training_samples = (sample for sample in samples if sample.split == "train")
    return list(count_labels(name for sample in training_samples for name in sample.class_names))
