"""Where the files of a class and split belong, in each layout of class directories."""

from pathlib import Path

from clf_runtime.dataset.directory_layout import UNLABELED_DIRECTORY, DirectoryLayout, parse_split
from clf_runtime.dataset.editing.undo_history import EditAction
from clf_runtime.dataset.manifest import Split
from clf_runtime.name_matching import is_normal_class
from clf_runtime.spec import ANOMALY


def get_class_directory(layout: DirectoryLayout, class_name: str, split: Split) -> Path:
    """The directory may not exist. `class_name` may also be `UNLABELED_DIRECTORY`."""
    if class_name == UNLABELED_DIRECTORY:
        return layout.root / class_name / ("" if split == "train" else split)
    classes = layout.class_directories
    siblings = [path for path in classes if classes[path].split == split]
    if matches := [path for path in siblings if classes[path].label == class_name]:
        return matches[0]
    if layout.has_splits_inside_classes:
        return layout.root / class_name / (siblings[0].name if siblings else split)
    if siblings:
        return siblings[0].with_name(class_name)
    if split == "train":
        return layout.training_root / class_name
    paths = (path for path in layout.root.iterdir() if path not in classes)
    split_roots = (path for path in paths if parse_split(path.name) == split)
    return next(filter(Path.is_dir, split_roots), layout.root / split) / class_name


def select_split(layout: DirectoryLayout, class_name: str, split: Split) -> Split:
    """An anomaly dataset's defects get no training image, since that would train a classifier."""
    if split != "train" or class_name in layout.get_training_directories():
        return split
    splits = {other for label, other in layout.class_directories.values() if label == class_name}
    if (splits or class_name == ANOMALY) and _is_defect_class(layout, class_name):
        return "val" if splits == {"val"} else "test"
    return split


def remove_emptied_directories(
    action: EditAction, layout: DirectoryLayout, destinations: dict[Path, tuple[str, Split]]
) -> None:
    """Training would report them as empty classes. `destinations` maps each moved file's old path.

    A class keeps its training directory, unless its defect images have all moved to other splits.
    """
    training_classes = layout.get_training_directories()
    for directory, destination in {path.parent: key for path, key in destinations.items()}.items():
        if layout.class_directories.get(directory, destination) == destination:
            continue
        (label, split), class_name = layout.class_directories[directory], destination[0]
        if split == "train":
            is_obsolete = label == class_name and _is_defect_class(layout, label)
        else:
            is_obsolete = label == class_name or label in training_classes
        if is_obsolete:
            action.remove_empty_directory(directory)


def _is_defect_class(layout: DirectoryLayout, class_name: str) -> bool:
    other_names = layout.get_training_directories().keys() - {class_name}
    return [is_normal_class(name) for name in other_names] == [True]
