"""What the validation metrics rest on: independent images, a few groups, or near-duplicates."""

from clf_runtime.metrics import Estimate, estimate_proportion
from clf_runtime.text import format_truncated_list
from clf_train.data.dataset import Dataset

# With at least this many groups per image, the images are treated as independent.
_MIN_GROUP_RATIO = 0.8
# With fewer classes of near-duplicates, the audit names them and the overall metric stands.
_MIN_DIVIDED_FRACTION = 0.25


def count_correlated_groups(dataset: Dataset) -> int | None:
    """Return the number of validation groups, or None if the images are about independent."""
    group_count = dataset.count_groups(dataset.val_indices)
    return group_count if group_count < _MIN_GROUP_RATIO * len(dataset.val_indices) else None


def describe_validation_limit(dataset: Dataset) -> str | None:
    """Return the sentence that replaces the headline, if validation images resemble training."""
    if len(dataset.divided_classes) < _MIN_DIVIDED_FRACTION * len(dataset.class_names):
        return None
    return (
        "Accuracy on a new recording is not measured: the held-out images of "
        f"{format_truncated_list(dataset.divided_classes)} are near-duplicates of training images."
    )


def estimate_validation_accuracy(dataset: Dataset, accuracy: float) -> Estimate:
    """The images of one group are correlated, so the interval counts each group once."""
    return estimate_proportion(
        accuracy, count_correlated_groups(dataset) or len(dataset.val_indices)
    )


def format_validation_size(dataset: Dataset) -> str:
    group_count, text = (
        count_correlated_groups(dataset),
        f"{len(dataset.val_indices)} held-out images",
    )
    if group_count is None:
        return text
    return f"{text} from {group_count} {'group' if group_count == 1 else 'groups'}"
