"""anomalib's Folder layout: normal images, anomalous images, and masks or normal test images."""

import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from clf_runtime.dataset.directory_layout import DirectoryLayout
from clf_runtime.dataset.label_assignment import LabelAssignment
from clf_runtime.dataset.manifest import Split
from clf_runtime.name_matching import NORMAL_CLASS_NAMES, casefold_name, is_normal_class

_NORMAL_NAME = "|".join(NORMAL_CLASS_NAMES)
_NORMAL_TEST_NAME = re.compile(rf"({_NORMAL_NAME})[-_ ]test|test[-_ ]({_NORMAL_NAME})")
_NORMAL_TEST_INTERVAL = 5
_MIN_NORMAL_COUNT_FOR_TEST = 20


def is_normal_test_name(name: str) -> bool:
    return bool(_NORMAL_TEST_NAME.fullmatch(casefold_name(name)))


def apply_folder_layout(
    assignment: LabelAssignment, layout: DirectoryLayout, mask_paths: Sequence[Path]
) -> LabelAssignment:
    """Return `assignment` unchanged unless `layout` is anomalib's."""
    names = layout.get_training_directories()
    normal_names = [name for name in names if is_normal_class(name)]
    test_names = set(filter(is_normal_test_name, names))
    if len(normal_names) != 1 or len(names) != len(layout.class_directories):
        return assignment
    (normal_name,) = normal_names
    # Where normal images have masks too, the masks outline an object and not a defect.
    has_defect_masks = bool(mask_paths) and not any(
        normal_name in path.parts[len(layout.root.parts) :]
        or path.parent in layout.class_directories
        for path in mask_paths
    )
    if not (test_names or has_defect_masks):
        return assignment
    is_normal = [file.label == normal_name for file in assignment.files]
    splits = assign_one_class_splits(is_normal, has_normal_test_images=bool(test_names))
    files = [
        file._replace(label=normal_name if file.label in test_names else file.label, split=split)
        for file, split in zip(assignment.files, splits, strict=True)
    ]
    description = f"anomalib's folder layout, with all but {normal_name} as test images"
    return assignment._replace(description=description, files=files)


def assign_one_class_splits(
    is_normal: Sequence[bool], has_normal_test_images: bool = False
) -> list[Split]:
    """Only normal images are trained on. Some are held out, since AUROC needs both kinds."""
    holds_out = not has_normal_test_images and sum(is_normal) >= _MIN_NORMAL_COUNT_FOR_TEST
    normal_numbers = count(1)
    return [
        "train"
        if is_normal_image and (next(normal_numbers) % _NORMAL_TEST_INTERVAL or not holds_out)
        else "test"
        for is_normal_image in is_normal
    ]
