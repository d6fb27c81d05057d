"""Detection of class directories and split directories from the directory tree."""

import filecmp
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

from clf_runtime.dataset.layout_marker import has_layout_marker
from clf_runtime.dataset.manifest import Split
from clf_runtime.dataset.masks import is_mask_directory
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import is_visible, walk_files
from clf_runtime.name_matching import (
    casefold_name,
    get_natural_sort_key,
    is_normal_class,
)
from clf_runtime.text import format_truncated_list

UNLABELED_DIRECTORY = "_unlabelled"

# The group names are the values of `Split`.
_SPLIT_NAME = re.compile(
    r"(?:(?:seg|data|images?)[-_ ]|(?:public|private)[-_ ]?)?"
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation|ate)?)?|dev|eval)|(?P<test>test(?:ing)?))"
    r"(?:[-_ ]?(?:set|data|images|public|private))?"
)
_PARTIAL_SPLIT_NAME = re.compile(r"public|private", re.IGNORECASE)
_UNLABELED_NAME = re.compile(r"_?(no[-_ ]?label|un[-_ ]?labell?ed)")
_INVALID_CLASS_NAME = re.compile(r"(in|non|not)[-_ ]?valid")
_IMAGES_NAME = re.compile(r"(jpeg)?images?|imgs?|photos|pictures|data|files")
_ANNOTATIONS_NAME = re.compile(r"masks?|labels|annotations")
_SESSION_NAME = re.compile(r"(mon|tues|wednes|thurs|fri|satur|sun)?day|night|morning|evening")


class ClassSplit(NamedTuple):
    label: str
    split: Split


@dataclass(frozen=True)
class DirectoryLayout:
    class_directories: dict[Path, ClassSplit]
    training_root: Path
    """The parent directory of a new training class."""
    root: Path
    """The dataset root, inside any wrapper directories."""
    nested_copies: tuple[Path, ...] = ()

    @property
    def has_splits_inside_classes(self) -> bool:
        """True for `cat/train`, and False for `train/cat`."""
        directories = self.class_directories.items()
        return any(label != _decode_name(path) for path, (label, _) in directories)

    def find_class(self, path: Path) -> ClassSplit | None:
        """Return the class and split of the class directory that is or contains `path`."""
        return next(filter(None, map(self.class_directories.get, (path, *path.parents))), None)

    def get_training_directories(self) -> dict[str, Path]:
        directories = self.class_directories.items()
        return {label: path for path, (label, split) in directories if split == "train"}

    def format_description(self) -> str:
        split_names = []
        for directory in self.class_directories:
            if len(components := directory.relative_to(self.root).parts) > 1:
                split_names.append(next(filter(parse_split, components), components[0]))
        if not split_names:
            return "class directories"
        names = format_truncated_list(list(dict.fromkeys(split_names)))
        return f"class directories, with the split directories {names}"


def parse_split(name: str) -> Split | None:
    match = _SPLIT_NAME.fullmatch(casefold_name(name))
    return cast(Split, match.lastgroup) if match else None


def is_unlabeled_name(name: str) -> bool:
    """Whether annotation tools use `name` for images that have no label."""
    return bool(_UNLABELED_NAME.fullmatch(casefold_name(name)))


def is_generic_name(name: str) -> bool:
    return bool(parse_split(name) or _IMAGES_NAME.fullmatch(casefold_name(name)))


def are_container_names(names: Iterable[str]) -> bool:
    """Whether `names` are generic, numbered or dated, such as `part_0`, and so are not classes."""
    templates = {
        re.sub(r"\d+", "0", key)
        for key in map(casefold_name, names)
        if not (is_generic_name(key) or _SESSION_NAME.fullmatch(key))
    }
    return len(templates) <= 1 and all("0" in template for template in templates)


def infer_layout(dataset_directory: Path) -> DirectoryLayout:
    """Raises `DataError` if the layout is ambiguous."""
    root = _skip_wrappers(dataset_directory)
    directories = _list_subdirectories(root)
    copies = _find_nested_copies(directories)
    layout = _infer_classes(root, [path for path in directories if path not in copies])
    return replace(layout, nested_copies=copies)


def _find_nested_copies(directories: list[Path]) -> tuple[Path, ...]:
    """Find directories that repeat their siblings, as `a/a/{x,y}` does next to `a/{x,y}`."""

    def is_copy(child: Path) -> bool:
        original = child.parent.with_name(child.name)
        pairs = ((path, original / path.relative_to(child)) for path in walk_files(child))
        with suppress(OSError):
            return any(other.is_file() and filecmp.cmp(path, other) for path, other in pairs)
        return False

    names, copies = {directory.name for directory in directories}, []
    for directory in directories:
        children = _list_subdirectories(directory)
        has_sibling_names = len(children) > 1 and all(
            child.name in names and child.name != directory.name for child in children
        )
        # Copies in a split are data leakage, and numbered subdirectories may be shards of a class.
        is_candidate = has_sibling_names and not _parse_split_prefix(directory.name)
        if is_candidate and not _has_images(directory, False) and all(map(is_copy, children)):
            copies.append(directory)
    return tuple(copies)


def _infer_classes(root: Path, directories: list[Path]) -> DirectoryLayout:
    splits = _find_split_directories(directories)
    if not splits:
        return DirectoryLayout(_find_top_level_classes(root, directories), root, root)

    split_roots: dict[Split, Path] = {}
    classes: dict[Path, ClassSplit] = {}
    for directory, split in splits.items():
        split_roots[split] = _skip_wrappers(directory)
        classes |= _map_directories_to_classes(_list_subdirectories(split_roots[split]), split)
    class_keys = {casefold_name(label) for label, _ in classes.values()}
    siblings = [directory for directory in directories if directory not in splits]
    sibling_keys = _get_name_keys(siblings)
    # An anomaly dataset trains on one class, and its other splits may hold only defects.
    is_anomaly_layout = (
        bool(class_keys) and len(siblings) == 1 and all(map(is_normal_class, sibling_keys))
    )
    has_shared_classes = 2 * len(class_keys & sibling_keys) >= max(1, len(class_keys))
    has_top_level_classes = has_layout_marker(root) or has_shared_classes or is_anomaly_layout
    if "train" not in split_roots and has_top_level_classes:
        # The training classes are at the top level, next to `val/` or `test/`.
        return DirectoryLayout(_map_directories_to_classes(siblings, "train") | classes, root, root)
    # In `train/day1`, `valid/day1` and `cat/day1`, all three parents may be classes.
    has_shared_containers = (
        are_container_names(class_keys)
        and not all(map(str.isdigit, class_keys))
        and any(class_keys & _get_name_keys(_list_subdirectories(path)) for path in siblings)
    )
    might_be_classes = len(splits) == 1 or "train" not in split_roots or has_shared_containers
    if might_be_classes and any(map(_has_images, siblings)):
        split_names = _format_names(splits)
        raise DataError(
            f"{root} is ambiguous: either the classes are {_format_names(directories)} (then "
            f"rename {split_names}), or {split_names} is a split of the classes "
            f"{format_truncated_list(sorted(class_keys))} (then keep only the splits there)"
        )
    return DirectoryLayout(classes, split_roots.get("train", root), root)


def _parse_split_prefix(name: str) -> Split | None:
    """Return the split that a name such as `test_v2` or `val2017` starts with."""
    return parse_split(name) or parse_split(re.split(r"[-_ .0-9]", name)[0])


def _find_qualified_splits(siblings: list[Path], splits: dict[Path, Split]) -> dict[Path, Split]:
    """A name such as `test_v2` is a split if there is no other, and it holds the classes."""
    train_roots = [_skip_wrappers(path) for path, split in splits.items() if split == "train"]
    class_keys = _get_name_keys(_list_subdirectories(train_roots[0]) if train_roots else siblings)
    return {
        directory: split
        for directory in siblings
        if (split := _parse_split_prefix(directory.name))
        and split not in ("train", *splits.values())
        and class_keys & _get_name_keys(_list_subdirectories(directory))
    }


def _find_split_directories(directories: list[Path]) -> dict[Path, Split]:
    # Next to `invalid`, `valid` is a class.
    is_valid_a_class = any(map(_INVALID_CLASS_NAME.fullmatch, _get_name_keys(directories)))
    splits: dict[Path, Split] = {}
    whole_splits: dict[Split, Path] = {}
    for directory in directories:
        split = parse_split(directory.name)
        if split and (split != "val" or not is_valid_a_class or has_layout_marker(directory)):
            splits[directory] = split
            if _PARTIAL_SPLIT_NAME.search(directory.name):
                continue
            if (other := whole_splits.setdefault(split, directory)) != directory:
                raise DataError(f"two {split} splits: {other} and {directory}; keep one")
    splits |= _find_qualified_splits([path for path in directories if path not in splits], splits)
    siblings = [directory for directory in directories if directory not in splits]
    if not siblings or any(
        has_layout_marker(path) or _list_subdirectories(path) for path in splits
    ):
        return splits
    # Without subdirectories, `train` is a class next to `bus`, and `test` next to `control`.
    for directory, split in splits.items():
        if split != "train" and len(siblings) > 1 and _has_images(directory):
            raise DataError(
                f"{directory} is ambiguous: either it is a class next to {_format_names(siblings)} "
                "(then rename it), or it contains unlabeled held-out images (then sort them into "
                f"class subdirectories, or rename it to {UNLABELED_DIRECTORY})"
            )
    return {}


def _find_top_level_classes(root: Path, directories: list[Path]) -> dict[Path, ClassSplit]:
    keys, is_marked = _get_name_keys(directories), has_layout_marker(root)
    annotations = [
        path for path in directories if _ANNOTATIONS_NAME.fullmatch(casefold_name(path.name))
    ]
    if keys and all(map(_IMAGES_NAME.fullmatch, keys)):
        annotations = list(filter(is_mask_directory, filter(Path.is_dir, root.iterdir())))
    if annotations and any(map(_IMAGES_NAME.fullmatch, keys)) and not is_marked:
        names = _format_names(dict.fromkeys(directories + annotations))
        raise DataError(
            f"{root} contains {names}, which suggests a detection or "
            "segmentation dataset; pass one subdirectory per class, or a table of file and label"
        )
    children = {directory: _list_subdirectories(directory) for directory in directories}
    is_two_level = len(directories) >= (1 if is_marked else 2) and all(children.values())
    if is_two_level and not any(_has_images(path, recursive=False) for path in directories):
        splits = {path: parse_split(path.name) for paths in children.values() for path in paths}
        if all(splits.values()) and (is_marked or "train" in splits.values()):
            return {
                path: ClassSplit(_decode_name(path.parent), split)
                for path, split in splits.items()
                if split
            }
        child_keys, *other_child_keys = map(_get_name_keys, children.values())
        is_repeated = len(child_keys) > 1 and all(keys == child_keys for keys in other_child_keys)
        if is_repeated and not (is_marked or are_container_names(child_keys)):
            raise DataError(
                f"{root} is ambiguous: either the classes are {_format_names(directories)} (then "
                f"rename {children[directories[0]][0]}), or they are the subdirectories "
                f"{format_truncated_list(sorted(child_keys))} (then merge their parents, or pass "
                f"one, such as {directories[0]})"
            )
    return _map_directories_to_classes(directories, "train")


def _skip_wrappers(directory: Path) -> Path:
    """Descend through the single-child directories that extracting an archive leaves."""
    while len(children := _list_subdirectories(directory)) == 1:
        child, resolved = children[0], directory.resolve()
        is_split = parse_split(child.name) and not parse_split(directory.name)
        is_link_cycle = resolved.is_relative_to(child.resolve())
        has_classes = has_layout_marker(child) or _list_subdirectories(child)
        if has_layout_marker(directory) or is_split or is_link_cycle or not has_classes:
            break
        directory = child
    return directory


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible subdirectories in natural sort order, except `_unlabelled` and masks."""
    try:
        with os.scandir(directory) as entries:
            names = [entry.name for entry in entries if is_visible(entry.name) and entry.is_dir()]
    except OSError:  # The reader's file scan reports an unreadable directory.
        return []
    names.sort(key=get_natural_sort_key)
    paths = (directory / name for name in names if name != UNLABELED_DIRECTORY)
    return [path for path in paths if not is_mask_directory(path)]


def _map_directories_to_classes(directories: list[Path], split: Split) -> dict[Path, ClassSplit]:
    return {directory: ClassSplit(_decode_name(directory), split) for directory in directories}


def _decode_name(directory: Path) -> str:
    """Escape bytes that are not UTF-8, so that the class name can always be serialized."""
    return os.fsencode(directory.name).decode(errors="backslashreplace")


def _get_name_keys(directories: list[Path]) -> set[str]:
    return {casefold_name(directory.name) for directory in directories}


def _format_names(directories: Iterable[Path]) -> str:
    return format_truncated_list([directory.name for directory in directories])


def _has_images(directory: Path, recursive: bool = True) -> bool:
    return next(walk_files(directory, recursive=recursive), None) is not None
