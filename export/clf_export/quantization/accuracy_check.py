"""The criteria for accepting an INT8 file."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clf_export.parity import SampleOutputs
from clf_train.data.dataset import NO_LABEL

MAX_ACCURACY_LOSS = 0.005
MAX_SCORE_ERROR = 0.2


class CheckResult(NamedTuple):
    is_accepted: bool
    evidence: str
    """The measurement that decided."""


class PairedOutputs(NamedTuple):
    int8: SampleOutputs
    fp32: SampleOutputs
    class_indices: NDArray[np.intp]


def check_anomaly_scores(outputs: SampleOutputs, expected: SampleOutputs) -> CheckResult:
    """Normal images alone have no accuracy to lose, so the scores are compared instead."""
    assert outputs.novelty is not None and expected.novelty is not None
    error = float(np.sqrt(np.mean((outputs.novelty - expected.novelty) ** 2)))
    return CheckResult(
        error <= MAX_SCORE_ERROR,
        f"its RMS score error is {error:.0%} of the threshold on {len(outputs.novelty)} validation "
        f"images; the maximum is {MAX_SCORE_ERROR:.0%}",
    )


def check_accuracy(validation: PairedOutputs, augmented: Iterable[PairedOutputs]) -> CheckResult:
    """Consume `augmented` until the loss is two standard errors from the maximum, or it ends.

    The validation images alone can reject a file, so that augmented ones do not dilute their loss.
    The check ends early if both the measured and the expected loss pass. The standard error of the
    expected loss after one batch is smaller than that of the measured loss after all of them.
    """
    is_labeled = bool((validation.class_indices != NO_LABEL).any())
    compute_losses = _measure_losses if is_labeled else _estimate_losses
    losses, expected_losses = compute_losses(validation), _estimate_losses(validation)
    validation_count = len(losses)
    if not (_is_decisive(losses) and losses.mean() > MAX_ACCURACY_LOSS):
        for batch in augmented:
            losses = np.r_[losses, compute_losses(batch)]
            expected_losses = np.r_[expected_losses, _estimate_losses(batch)]
            do_both_pass = max(losses.mean(), expected_losses.mean()) <= MAX_ACCURACY_LOSS
            if _is_decisive(losses) or do_both_pass:
                break
    loss = float(losses.mean())
    basis = "by FP32's probabilities, as there are no class labels"
    if is_labeled:
        basis = f"{(losses > 0).sum()} became wrong and {(losses < 0).sum()} correct"
    return CheckResult(
        loss <= MAX_ACCURACY_LOSS,
        f"it {'loses' if loss >= 0 else 'gains'} {100 * abs(loss):.2f} points of accuracy on "
        f"{validation_count} validation and {len(losses) - validation_count} augmented images "
        f"({basis}; standard error {100 * _compute_standard_error(losses):.2f}); "
        f"the maximum loss is {100 * MAX_ACCURACY_LOSS:g}",
    )


def _is_decisive(losses: NDArray[np.float64]) -> bool:
    return bool(abs(losses.mean() - MAX_ACCURACY_LOSS) > 2 * _compute_standard_error(losses))


def _compute_standard_error(losses: NDArray[np.float64]) -> float:
    # The added unit keeps a small sample with no change from looking certain.
    return math.sqrt(np.square(losses).sum() + 1) / len(losses)


def _measure_losses(outputs: PairedOutputs) -> NDArray[np.float64]:
    """For each labeled image: 1 if it became wrong, -1 if it became correct, and otherwise 0."""
    is_correct, was_correct = (
        item.probabilities.argmax(axis=1) == outputs.class_indices
        for item in (outputs.int8, outputs.fp32)
    )
    return np.asarray(was_correct.astype(float) - is_correct)[outputs.class_indices != NO_LABEL]


def _estimate_losses(outputs: PairedOutputs) -> NDArray[np.float64]:
    """For each image, the loss per label that is expected under FP32's probabilities."""
    expected_labels = outputs.fp32.predicted_labels
    dropped_labels = expected_labels.astype(float) - outputs.int8.predicted_labels
    costs = (dropped_labels * (outputs.fp32.probabilities - 0.5)).sum(axis=1)
    return np.asarray(costs / max(1, expected_labels.sum(axis=1).mean()))
