"""The validation split of the classes that have none.

An image's split depends on its file hash, so it is stable when other images are added or removed.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from clf_train.data.sampling import Indices

_MAX_VALIDATION_FRACTION = 0.2
# Above this count the fraction decays with the square root of the image count. With a faster decay,
# adding images would move many validation images into the training split.
_DECAY_START_IMAGE_COUNT = 900
# The fraction of a class that may be held out to keep the groups of `--group-column` intact.
_MAX_HELD_OUT_FRACTION = 0.6

Keys = NDArray[np.float64]
Mask = NDArray[np.bool_]


def compute_validation_fraction(image_count: int) -> float:
    return _MAX_VALIDATION_FRACTION * min(1, math.sqrt(_DECAY_START_IMAGE_COUNT / image_count))


def compute_split_keys(file_hashes: NDArray[np.uint64], seed: int) -> Keys:
    """Map each file hash to a pseudorandom number in [0, 1], by multiplicative hashing."""
    odd_factor = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    return np.asarray(file_hashes * odd_factor / 2**64, np.float64)


def compute_group_ids(group_names: Sequence[str | None], default_ids: Indices) -> Indices:
    """Return one ID per name, above all `default_ids`. A sample with no name keeps its default."""
    offset, ids_by_name = int(default_ids.max()) + 1, dict[str, int]()
    group_ids = default_ids.copy()
    for row, name in enumerate(group_names):
        if name is not None:
            group_ids[row] = offset + ids_by_name.setdefault(name, len(ids_by_name))
    return group_ids


def select_validation_indices(
    group_ids: Indices,
    recordings: Sequence[str | None],
    split_keys: Keys,
    is_eligible: Mask,
    fraction: float,
) -> tuple[Indices, bool]:
    """Select the validation images of one class, whose images are in file name order.

    Returns indices into `group_ids`, and whether most are from groups divided between the splits.
    """
    image_count = len(group_ids)
    target_count = min(max(1, round(fraction * image_count)), image_count - 1)
    if not target_count:
        return np.array([], np.intp), False
    max_size = min(2 * target_count, max(1, image_count // 2))
    # All frames of a fixed camera form one group of near-duplicates. Its recordings are separable.
    is_oversized = np.bincount(group_ids)[group_ids] > max_size
    group_ids = np.where(is_oversized, compute_group_ids(recordings, group_ids), group_ids)
    unique_ids, first_indices, sizes = np.unique(group_ids, return_index=True, return_counts=True)
    # The earliest recordings are held out, because later ones often correct a model's errors.
    is_recorded = np.array([recording is not None for recording in recordings])
    group_keys = np.where(is_recorded, np.arange(image_count) / image_count, split_keys)
    candidates = np.flatnonzero((sizes <= max_size) & ~np.isin(unique_ids, group_ids[~is_eligible]))
    candidates = candidates[np.argsort(group_keys[first_indices[candidates]], kind="stable")]

    # A group that is still oversized is divided, unless other recordings can be held out whole.
    # A contiguous block minimizes leakage.
    is_divided = sizes > max_size
    if sizes[candidates][is_recorded[first_indices[candidates]]].sum() >= target_count / 2:
        is_divided[:] = False
    blocks = [
        np.flatnonzero((group_ids == group_id) & is_eligible)[: max(1, round(fraction * size))]
        for group_id, size in zip(unique_ids[is_divided], sizes[is_divided], strict=True)
    ]
    divided_count = sum(map(len, blocks))
    cumulative_counts = divided_count + np.r_[0, np.cumsum(sizes[candidates])]
    min_groups = (cumulative_counts[:-1] < target_count / 2).sum()
    group_count = max(abs(cumulative_counts - target_count).argmin(), min_groups)
    intact_indices = np.flatnonzero(np.isin(group_ids, unique_ids[candidates[:group_count]]))
    return np.sort(np.concatenate([*blocks, intact_indices])), divided_count > len(intact_indices)


def select_validation_groups(
    group_ids: Indices, class_indices: Indices, split_keys: Keys, is_eligible: Mask, fraction: float
) -> Indices:
    """Select whole groups, which may span classes. Returns indices into `group_ids`.

    A group is added if it brings the class counts closer to `fraction` of each class, or if it has
    the first validation images of a class.
    """
    class_sizes = np.bincount(class_indices)
    held_out_counts, is_selected = np.zeros_like(class_sizes), np.zeros(len(group_ids), bool)
    order = np.argsort(group_ids, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(group_ids[order])) + 1)
    for rows in sorted(groups, key=lambda rows: split_keys[rows[0]]):
        classes, counts = np.unique(class_indices[rows], return_counts=True)
        sizes, previous_counts = class_sizes[classes], held_out_counts[classes]
        errors = [abs(previous_counts + added - fraction * sizes).sum() for added in (counts, 0)]
        is_useful = errors[0] < errors[1] or not previous_counts.all()
        is_allowed = (previous_counts + counts <= _MAX_HELD_OUT_FRACTION * sizes).all()
        if is_useful and is_allowed and is_eligible[rows].all():
            held_out_counts[classes] += counts
            is_selected[rows] = True
    return np.flatnonzero(is_selected)
