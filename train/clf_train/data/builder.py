"""Reading a dataset's manifest, and building the `Dataset` from it."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clf_runtime.dataset.issues import IssueType, collect_issues
from clf_runtime.dataset.manifest import DatasetManifest, Sample
from clf_runtime.dataset.reader import read_dataset
from clf_runtime.errors import DataError
from clf_runtime.file_io import PathLike
from clf_runtime.images.discovery import walk_files
from clf_runtime.name_matching import normalize_name
from clf_runtime.text import format_truncated_list
from clf_train.data.dataset import NO_LABEL, NO_LABEL_STRATUM_NAME, Dataset
from clf_train.data.image_cache import ImageCache
from clf_train.data.near_duplicates import find_near_duplicate_groups
from clf_train.data.sampling import Indices
from clf_train.data.split import (
    Keys,
    Mask,
    compute_group_ids,
    compute_split_keys,
    compute_validation_fraction,
    select_validation_groups,
    select_validation_indices,
)
from clf_train.data.target_encoding import list_training_classes, select_target_encoding
from clf_train.data.torchvision_datasets import prepare_torchvision_dataset
from clf_train.options import Options, Progress

_EXCLUDED = ""
_UNUSED_UNLABELED_IMAGES = IssueType(
    "Unlabelled pictures, used only with --teacher",
    "Unlabeled images, used only with --teacher",
    is_problem=False,
)


def read_training_manifest(
    source: PathLike, progress: Progress, group_column: str | None = None
) -> DatasetManifest:
    """Raise `DataError` if `source` has too few training classes for any task."""
    if str(source).startswith("torchvision:"):
        directory = prepare_torchvision_dataset(str(source).partition(":")[2], progress)
        manifest = read_dataset(directory, group_column)
    else:
        manifest = read_dataset(source, group_column)
    class_names = list_training_classes(manifest.samples)
    if len(class_names) < select_target_encoding(manifest).min_class_count:
        raise DataError(f"{source} {_describe_missing_classes(manifest, class_names)}")
    return manifest


def _describe_missing_classes(manifest: DatasetManifest, class_names: list[str]) -> str:
    if manifest.has_class_directories:
        example = f"{manifest.source / 'cat'} and {manifest.source / 'dog'}"
        requirement = f"needs at least two class directories to train on, such as {example}; it has"
    else:
        requirement = (
            f"needs at least two classes to train on, and {manifest.layout_description} give"
        )
    hints, actual_classes = [], "none"
    if class_names:
        actual_classes = f"only {class_names[0]}"
        hints.append("For anomaly detection, name the class good")
    elif any(sample.split in ("val", "test") for sample in manifest.samples):
        actual_classes = "only held-out images"
    hints += [
        f"{issue.title}: {format_truncated_list([case.text for case in issue.cases], 1)}"
        for issue in manifest.issues
        if issue.is_problem
    ]
    return ". ".join([f"{requirement} {actual_classes}", *hints[:3]])


def select_unlabeled_samples(
    manifest: DatasetManifest, include_existing: bool, extra_directory: PathLike | None
) -> DatasetManifest:
    """If `include_existing`, add the images of `extra_directory`; else drop unlabeled samples."""
    if extra_directory and not Path(extra_directory).is_dir():
        raise DataError(f"--unlabelled {extra_directory} is not a directory")
    if include_existing:
        extra_paths = walk_files(Path(extra_directory)) if extra_directory else []
        extra_samples = [Sample(path, str(path), None, "unlabelled") for path in extra_paths]
        return replace(manifest, samples=list(dict.fromkeys(manifest.samples + extra_samples)))
    unused_names = [sample.name for sample in manifest.samples if sample.split == "unlabelled"]
    issues = manifest.issues + collect_issues({_UNUSED_UNLABELED_IMAGES: unused_names})
    labeled_samples = [sample for sample in manifest.samples if sample.split != "unlabelled"]
    return replace(manifest, samples=labeled_samples, issues=issues)


def build_dataset(
    manifest: DatasetManifest,
    image_cache: ImageCache,
    options: Options,
    was_trained_on: Mask | None = None,
) -> Dataset:
    """`was_trained_on` marks the samples that a warm start has seen. They are never held out."""
    samples, errors, encoding = (
        manifest.samples,
        image_cache.errors,
        select_target_encoding(manifest),
    )
    spellings = list_training_classes(
        sample for index, sample in enumerate(samples) if index not in errors
    )
    training_classes = tuple({normalize_name(name): name for name in spellings}.values())
    if len(training_classes) < encoding.min_class_count:
        example = next((f" ({samples[index].name}: {errors[index]})" for index in errors), "")
        raise DataError(
            f"too few classes have a readable training image: {len(training_classes)}, "
            f"expected at least {encoding.min_class_count}{example}"
        )
    class_names = training_classes + encoding.held_out_classes
    label_indices, class_indices, stratum_count = encoding.encode_targets(samples, class_names)

    splits = np.array([sample.split for sample in samples])
    splits[list(errors)] = _EXCLUDED
    splits[(class_indices == NO_LABEL) & (splits != "unlabelled")] = _EXCLUDED

    is_eligible = np.ones(len(samples), bool) if was_trained_on is None else ~was_trained_on
    splits[~is_eligible & (splits == "val")] = "train"

    group_ids, strata = np.arange(len(samples)), {}
    for class_index, class_name in enumerate([*class_names, NO_LABEL_STRATUM_NAME]):
        members = np.flatnonzero((class_indices == class_index) & (splits != _EXCLUDED))
        if len(candidates := members[splits[members] == "train"]):
            strata[class_name] = candidates
        if len(members):
            group_names = [samples[index].group for index in members]
            group_ids[members] = members[
                find_near_duplicate_groups(image_cache.thumbnails[members], group_names)
            ]
    is_held_out_class = np.isin(class_indices, range(len(training_classes), len(class_names)))
    validated_classes = set(class_indices[(splits == "val") & ~is_held_out_class].tolist())
    divided_classes: list[str] = []
    # A label or a group that spans strata cannot be held out in only some of them.
    if not validated_classes or (encoding.has_exclusive_classes and not options.group_column):
        split_keys = compute_split_keys(image_cache.file_hashes, options.seed)
        inputs = _SplitInputs(samples, class_indices, group_ids, split_keys, is_eligible)
        val_indices, divided_classes = _select_validation(
            inputs, strata, validated_classes, options.group_column
        )
        splits[val_indices] = "val"

    # An unlabeled copy of a held-out image would leak into training through distillation.
    labeled_hashes = image_cache.pixel_hashes[np.isin(splits, ["train", "val", "test"])]
    is_labeled_copy = np.isin(image_cache.pixel_hashes, labeled_hashes)
    return Dataset(
        manifest=manifest,
        image_cache=image_cache,
        encoding=encoding,
        class_names=class_names,
        label_indices=label_indices,
        class_indices=class_indices,
        stratum_count=stratum_count,
        group_ids=group_ids,
        train_indices=np.flatnonzero(splits == "train"),
        val_indices=np.flatnonzero(splits == "val"),
        test_indices=np.flatnonzero(splits == "test"),
        unlabeled_indices=np.flatnonzero((splits == "unlabelled") & ~is_labeled_copy),
        divided_classes=divided_classes,
    )


class _SplitInputs(NamedTuple):
    """One row per sample."""

    samples: list[Sample]
    class_indices: Indices
    group_ids: Indices
    split_keys: Keys
    is_eligible: Mask


def _select_validation(
    inputs: _SplitInputs,
    strata: dict[str, Indices],
    validated_classes: set[int],
    group_column: str | None,
) -> tuple[Indices, list[str]]:
    """Return the samples of `strata` to hold out, and the classes whose groups were divided.

    `validated_classes` already have validation images, so none of theirs are held out.
    """
    samples, class_indices, group_ids, split_keys, is_eligible = inputs
    candidates = np.sort(np.concatenate(list(strata.values())))
    fraction, divided_classes = compute_validation_fraction(len(candidates)), []
    val_indices: list[int] = []
    if group_column:
        group_ids = compute_group_ids([sample.group for sample in samples], group_ids)
        rows = select_validation_groups(
            group_ids[candidates],
            class_indices[candidates],
            split_keys[candidates],
            is_eligible[candidates],
            fraction,
        )
        val_indices += candidates[rows].tolist()
    else:
        for class_name, members in strata.items():
            if class_indices[members[0]] in validated_classes:
                continue
            recordings = [samples[index].group for index in members]
            rows, is_divided = select_validation_indices(
                group_ids[members], recordings, split_keys[members], is_eligible[members], fraction
            )
            val_indices += members[rows].tolist()
            if is_divided:
                divided_classes.append(class_name)
    if val_indices or validated_classes:
        return np.array(val_indices, np.intp), divided_classes
    if not is_eligible.all():
        raise DataError("--weights was trained on every image that could be held out; add images")
    if group_column:
        raise DataError(
            f"every value of --group-column {group_column} has most images of some class, so none "
            "can be held out for validation; add groups, or choose a column with more values"
        )
    raise DataError("every class has one image, which leaves none for validation; add images")
