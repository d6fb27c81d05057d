"""Out-of-distribution detection: the novelty scorer and its threshold."""

import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from clf_train.augmentation.outliers import generate_outliers
from clf_train.models.introspection import is_transformer
from clf_train.models.novelty import MahalanobisScorer
from clf_train.training.candidates import SplitFeatures
from clf_train.training.context import StageContext
from clf_train.training.features import compute_logits, extract_array_features

logger = logging.getLogger("edgeclf")

FALSE_POSITIVE_RATE = 0.02
_MIN_THRESHOLD_IMAGE_COUNT = 4
# Frozen features vary within a class as much as an unknown object does, and whitening would hide
# that. Fine-tuning separates the two.
_FROZEN_WHITENING_EXPONENT = 0.2
# A frozen backbone has not learned to ignore a change of camera, which validation cannot show.
_FROZEN_CNN_SCALE, _FROZEN_TRANSFORMER_SCALE = 1.2, 1.1
# A transformer scores the strongest augmentations as high as unknown objects, so more are flagged.
_TRANSFORMER_AUGMENTED_RATE = 0.1
# Relative to the median score of synthetic outliers. Near-duplicates of training images score far
# lower than any new recording, and this floor keeps the threshold's scale stable between runs.
_MIN_THRESHOLD_FRACTION = 0.32
_OUTLIER_COUNT = 32


def fit_novelty_scorer(
    context: StageContext, features: SplitFeatures, is_fine_tuned: bool
) -> tuple[MahalanobisScorer, float] | tuple[None, None]:
    """Return the scorer and its threshold, unless there are too few validation images."""
    model, validation = context.model, context.validation
    # A misclassified image may be out of distribution, so it must not raise the threshold.
    logits = compute_logits(model, features.validation)
    is_correct = validation.objective.is_correct(logits, validation.targets)
    correct_count = int(is_correct[: validation.image_count].sum())
    if correct_count < _MIN_THRESHOLD_IMAGE_COUNT:
        logger.warning(
            f"out-of-distribution detection is disabled: it requires {_MIN_THRESHOLD_IMAGE_COUNT} "
            f"correctly classified validation images, got {correct_count}"
        )
        return None, None
    sample_indices = [variant.sample_index for variant in context.train_variants]
    class_indices = torch.from_numpy(context.dataset.class_indices[sample_indices])
    scorer = MahalanobisScorer.from_features(
        model.select_novelty_input(features.train),
        class_indices,
        1.0 if is_fine_tuned else _FROZEN_WHITENING_EXPONENT,
    )
    outliers = generate_outliers(_OUTLIER_COUNT, context.recipe.size, seed=2)
    outlier_features = extract_array_features(model, outliers, context.recipe.size)
    scores, outlier_scores = (
        scorer(model.select_novelty_input(rows)).numpy()
        for rows in (features.validation[is_correct], outlier_features)
    )
    rate, frozen_scale = FALSE_POSITIVE_RATE, _FROZEN_CNN_SCALE
    if is_transformer(model.backbone):
        rate, frozen_scale = _TRANSFORMER_AUGMENTED_RATE, _FROZEN_TRANSFORMER_SCALE
    threshold = compute_quantile_threshold(scores, correct_count, augmented_rate=rate)
    if not is_fine_tuned:
        threshold *= frozen_scale
    min_threshold = _MIN_THRESHOLD_FRACTION * float(np.median(outlier_scores))
    return scorer.to(model.device), max(threshold, min_threshold)


def compute_quantile_threshold(
    scores: NDArray[np.floating[Any]],
    image_count: int,
    margin: float = 6,
    ddof: int = 0,
    augmented_rate: float = FALSE_POSITIVE_RATE,
) -> float:
    """Return the score that about `FALSE_POSITIVE_RATE` of new in-distribution images exceed.

    The first `image_count` scores are of held-out images, and any others of augmented variants.
    At most `augmented_rate` of all `scores` exceed the threshold.
    A small sample underestimates the tail, so the log threshold is raised by `margin / image_count`
    standard deviations, which are computed with `ddof`.
    """
    log_scores = np.log(scores)
    quantile = max(
        np.quantile(log_scores[:image_count], 1 - FALSE_POSITIVE_RATE),
        np.quantile(log_scores, 1 - augmented_rate),
    )
    # The last factor keeps rounding errors from flagging scores that equal the quantile.
    return float(np.exp(quantile + log_scores.std(ddof=ddof) * margin / image_count)) * 1.001
