"""Label noise detection: labels that disagree with an out-of-sample prediction."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clf_runtime.metrics import MIN_CLASS_SAMPLES
from clf_train.data.dataset import Dataset
from clf_train.data.sampling import Indices, subsample_evenly
from clf_train.evaluation.metrics import Evaluation
from clf_train.training.leave_one_out import compute_leave_one_out_scores

_RIDGE_PENALTY = 1.0
_INVERSE_TEMPERATURES = torch.logspace(0, 2, 21)
_MIN_CONFIDENT_MARGIN = 0.8
# Bounds the memory of the [images, classes] temporaries.
_BLOCK_SIZE = 8192


class LabelIssue(NamedTuple):
    sample_index: int
    suggested_class: int
    margin: float
    """The probability of `suggested_class` minus that of the label."""

    @property
    def is_confident(self) -> bool:
        return self.margin >= _MIN_CONFIDENT_MARGIN


def find_label_issues(
    dataset: Dataset, features: Tensor, test_evaluation: Evaluation | None
) -> list[LabelIssue]:
    """Return the issues by descending margin.

    `features` has the training and then the validation images, from a model that was not trained on
    their labels. Test images use the final model's predictions.
    """
    sample_indices = np.r_[dataset.train_indices, dataset.val_indices]
    targets = torch.from_numpy(dataset.class_indices[sample_indices])
    scores = compute_leave_one_out_scores(
        features, targets, len(dataset.class_names), _RIDGE_PENALTY
    )
    inverse_temperature = _fit_inverse_temperature(scores, targets)
    issues = []
    for start in range(0, len(scores), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        probabilities = (inverse_temperature * scores[rows]).softmax(dim=1)
        issues += _list_disagreements(dataset, sample_indices[rows], probabilities)
    if test_evaluation:
        issues += _list_disagreements(dataset, dataset.test_indices, test_evaluation.probabilities)
    # In a very small class, every leave-one-out prediction disagrees with the label.
    is_large_class = np.array(dataset.count_per_class(sample_indices)) >= MIN_CLASS_SAMPLES
    issues = [item for item in issues if is_large_class[dataset.class_indices[item.sample_index]]]
    return sorted(issues, key=lambda issue: -issue.margin)


def count_confident_issues(issues: list[LabelIssue]) -> int:
    return sum(issue.is_confident for issue in issues)


def _fit_inverse_temperature(scores: Tensor, targets: Tensor) -> Tensor:
    rows = subsample_evenly(list(range(len(scores))), _BLOCK_SIZE)
    scores, targets = scores[rows], targets[rows]
    losses = [functional.cross_entropy(scale * scores, targets) for scale in _INVERSE_TEMPERATURES]
    return _INVERSE_TEMPERATURES[torch.stack(losses).argmin()]


def _list_disagreements(
    dataset: Dataset, sample_indices: Indices, probabilities: Tensor
) -> list[LabelIssue]:
    targets = torch.from_numpy(dataset.class_indices[sample_indices])
    confidences, predictions = probabilities.max(dim=1)
    margins = confidences - probabilities.gather(1, targets[:, None])[:, 0]
    issues = map(LabelIssue, sample_indices.tolist(), predictions.tolist(), margins.tolist())
    return [issue for issue in issues if issue.margin > 0]
