"""Selecting the image quality issues that make a model's prediction unknown."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

import numpy as np

from clf_runtime.images.decode import Pixels
from clf_runtime.images.quality import detect_quality_issue, is_monochrome
from clf_runtime.spec import NO_COLOR, QualityIssue
from clf_train.augmentation.variants import Variant, create_unaugmented_variants, read_variants
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import subsample_evenly

_IMAGES_PER_CLASS = 60
# With many classes, a smaller sample of each is screened first.
_SCREENED_IMAGE_COUNT, _MIN_SCREENED_PER_CLASS = 6000, 10
_MAX_VALIDATION_RATE, _MAX_CLASS_RATE = 0.01, 0.05


def select_unusable_issues(
    dataset: Dataset, val_variants: list[Variant], depends_on_color: bool = False
) -> tuple[QualityIssue, ...]:
    """Return the quality issues that are rare both in `val_variants` and in every class."""

    def read_images(variants: list[Variant]) -> Iterator[Pixels]:
        return (read_variants(dataset.image_cache, [variant])[0] for variant in variants)

    counts = Counter(map(detect_quality_issue, read_images(val_variants)))
    max_count = _MAX_VALIDATION_RATE * len(val_variants)
    issues = {issue for issue in get_args(QualityIssue) if counts[issue] <= max_count}
    if not depends_on_color:
        issues.remove(NO_COLOR)

    def find_common_issues(sample_indices: list[int]) -> set[QualityIssue]:
        images = list(read_images(create_unaugmented_variants(sample_indices)))
        counts = Counter(map(detect_quality_issue, images))
        if NO_COLOR in issues:
            counts[NO_COLOR] = sum(map(is_monochrome, images))
        return {issue for issue in issues if counts[issue] > _MAX_CLASS_RATE * len(images)}

    train_classes = dataset.class_indices[dataset.train_indices]
    screening_count = max(_MIN_SCREENED_PER_CLASS, _SCREENED_IMAGE_COUNT // dataset.stratum_count)
    for class_index in np.unique(train_classes):
        members = dataset.train_indices[train_classes == class_index].tolist()
        sample_indices = subsample_evenly(members, _IMAGES_PER_CLASS)
        common_issues = find_common_issues(subsample_evenly(sample_indices, screening_count))
        if common_issues and len(sample_indices) > screening_count:
            common_issues = find_common_issues(sample_indices)
        issues -= common_issues
    return tuple(issue for issue in get_args(QualityIssue) if issue in issues)
