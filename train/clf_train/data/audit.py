"""A read-only audit of a dataset: unreadable files, label conflicts, leakage and class sizes."""

from collections import defaultdict

import numpy as np

from clf_runtime.dataset.issues import DatasetIssue, IssueCase, IssueType, collect_issues
from clf_runtime.dataset.manifest import count_labels
from clf_runtime.errors import DataError
from clf_runtime.name_matching import is_normal_class
from clf_train.data.dataset import NO_LABEL, Dataset
from clf_train.data.display_names import match_display_names
from clf_train.data.near_duplicates import normalize_thumbnails
from clf_train.data.sampling import Indices

_MIN_CLASS_SIZE = 10
_MIN_DEFECT_COUNT, _MIN_IMBALANCE_RATIO = 20, 10
_MIN_FATAL_CONFLICT_COUNT, _FATAL_CONFLICT_FRACTION = 5, 1 / 3
_MIN_LEAK_CORRELATION = 0.995
_MAX_LEAK_COMPARISONS = 1000

# The first argument is the key that is stored in the metrics file; the second is displayed.
UNREADABLE_FILES = IssueType("Unreadable files, skipped", "Unreadable files, skipped")
LABEL_CONFLICTS = IssueType(
    "One picture under two labels", "Duplicate images with conflicting labels"
)
DATA_LEAKS = IssueType(
    "Held-out pictures with a duplicate or near-duplicate in training",
    "Held-out images with a duplicate or near-duplicate in training (data leakage)",
)
_FEW_DEFECTS = IssueType(
    "Too few faulty pictures to learn from", "Too few defect images for classification"
)
_DIVIDED_CLASSES = IssueType(
    "Classes whose pictures are all alike, split in name order; validation is optimistic",
    "Classes of near-duplicates, split in file name order; validation is optimistic",
)
_UNNAMED_CLASSES = IssueType(
    "Classes that the names file leaves out", "Classes missing from the names file"
)
_SMALL_CLASSES = IssueType(
    "Classes with fewer than 10 pictures", f"Classes with fewer than {_MIN_CLASS_SIZE} images"
)
_MISSING_FROM_VAL = IssueType("Classes missing from validation", "Classes missing from validation")
_MISSING_FROM_TEST = IssueType("Classes missing from test", "Classes missing from test")


def audit_dataset(dataset: Dataset, display_names: dict[str, str]) -> list[DatasetIssue]:
    errors = dataset.image_cache.errors
    unreadable_files = [f"{dataset.get_file_name(index)}: {errors[index]}" for index in errors]
    named_classes = match_display_names(dataset.class_names, display_names)
    unnamed_classes = [name for name in dataset.class_names if name not in named_classes]
    anomaly_hint = format_anomaly_detection_hint(dataset)
    cases_by_type: dict[IssueType, list[str] | list[IssueCase]] = {
        **_audit_class_sizes(dataset),
        _FEW_DEFECTS: [anomaly_hint] if anomaly_hint else [],
        LABEL_CONFLICTS: _find_label_conflicts(dataset),
        DATA_LEAKS: _find_data_leaks(dataset),
        _DIVIDED_CLASSES: dataset.divided_classes,
        _UNNAMED_CLASSES: unnamed_classes if display_names else [],
    }
    read_issues = collect_issues({UNREADABLE_FILES: unreadable_files}) + dataset.manifest.issues
    return read_issues + collect_issues(cases_by_type)


def format_anomaly_detection_hint(dataset: Dataset) -> str | None:
    """Return a hint if one class dominates: a classifier cannot learn defects from a few images."""
    counts = dataset.count_per_class(np.r_[dataset.train_indices, dataset.val_indices])
    majority_count, majority_class = max(zip(counts, dataset.class_names, strict=True))
    minority_count = sum(counts) - majority_count
    is_imbalanced = (
        minority_count < _MIN_DEFECT_COUNT
        and majority_count >= _MIN_IMBALANCE_RATIO * minority_count
    )
    if not (dataset.encoding.has_exclusive_classes and is_imbalanced):
        return None
    rename_hint = "" if is_normal_class(majority_class) else ", renamed to good,"
    return (
        f"To detect unseen defects, train on {majority_class} alone{rename_hint} and move the "
        f"other {minority_count} images to the validation and test splits (val/bad and test/bad). "
        "That trains an anomaly model."
    )


def _audit_class_sizes(dataset: Dataset) -> dict[IssueType, list[str]]:
    def count_training_classes(sample_indices: Indices) -> list[tuple[str, int]]:
        counts = list(
            zip(dataset.class_names, dataset.count_per_class(sample_indices), strict=True)
        )
        return counts[: len(counts) - len(dataset.encoding.held_out_classes)]

    unmatched_indices = np.flatnonzero(dataset.class_indices == NO_LABEL)
    untrained_counts = count_labels(
        dataset.manifest.samples[index].label for index in unmatched_indices
    )
    class_count = len(dataset.class_names)
    coverage = f"the model learns {class_count} of {class_count + len(untrained_counts)} classes"
    untrained_classes = IssueType(
        f"Classes with no training picture: {coverage}, and is not scored on the rest",
        f"Classes with no training image: {coverage}, and is evaluated only on those",
    )
    class_sizes = count_training_classes(np.r_[dataset.train_indices, dataset.val_indices])
    val_sizes = count_training_classes(dataset.val_indices)
    test_sizes = count_training_classes(dataset.test_indices) if len(dataset.test_indices) else []
    return {
        untrained_classes: [f"{name} ({size})" for name, size in untrained_counts.items()],
        _SMALL_CLASSES: [
            f"{name} ({size})" for name, size in class_sizes if size < _MIN_CLASS_SIZE
        ],
        _MISSING_FROM_VAL: [name for name, size in val_sizes if not size],
        _MISSING_FROM_TEST: [name for name, size in test_sizes if not size],
    }


def _find_label_conflicts(dataset: Dataset) -> list[IssueCase]:
    """Raises `DataError` if there are so many that a directory must have been copied."""
    pixel_hashes = dataset.image_cache.pixel_hashes.tolist()
    copies_by_hash: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    for index in np.r_[dataset.train_indices, dataset.val_indices, dataset.test_indices].tolist():
        copies_by_hash[pixel_hashes[index]][dataset.label_indices[index]] = index
    conflicts = (copies for copies in copies_by_hash.values() if len(copies) > 1)
    cases = [_create_issue_case(dataset, *copies.values()) for copies in conflicts]
    if len(cases) >= max(_MIN_FATAL_CONFLICT_COUNT, _FATAL_CONFLICT_FRACTION * len(copies_by_hash)):
        raise DataError(
            f"{len(cases)} of {len(copies_by_hash)} distinct images have conflicting labels, such "
            f"as {cases[0].text}; remove the copies, or use a table for multi-label classification"
        )
    return cases


def _find_data_leaks(dataset: Dataset) -> list[IssueCase]:
    """Find near-duplicates of training images in the user's own validation and test splits.

    A group can link dissimilar images transitively, so each pair is compared directly.
    """
    thumbnails, group_ids, samples = (
        dataset.image_cache.thumbnails,
        dataset.group_ids,
        dataset.manifest.samples,
    )
    held_out_indices = np.r_[dataset.val_indices, dataset.test_indices]
    held_out_indices = held_out_indices[
        [samples[index].split != "train" for index in held_out_indices]
    ]
    leaks = []
    for group_id in np.intersect1d(group_ids[held_out_indices], group_ids[dataset.train_indices]):
        query_indices = held_out_indices[group_ids[held_out_indices] == group_id]
        train_indices = dataset.train_indices[group_ids[dataset.train_indices] == group_id]
        train_indices = train_indices[:: 1 + len(train_indices) // _MAX_LEAK_COMPARISONS]
        train_vectors = normalize_thumbnails(thumbnails[train_indices])
        query_vectors = normalize_thumbnails(thumbnails[query_indices])
        for index, vector in zip(query_indices, query_vectors, strict=True):
            if (correlations := train_vectors @ vector).max() >= _MIN_LEAK_CORRELATION:
                leaks.append(
                    _create_issue_case(dataset, index, train_indices[correlations.argmax()])
                )
    return leaks


def _create_issue_case(dataset: Dataset, *sample_indices: int) -> IssueCase:
    file_names = tuple(map(dataset.get_file_name, sample_indices))
    return IssueCase(" and ".join(file_names), file_names)
