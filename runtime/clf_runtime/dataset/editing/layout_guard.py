"""Keeps an edit from changing how the dataset reader interprets the rest of the dataset."""

from pathlib import Path

from clf_runtime.dataset.directory_layout import (
    DirectoryLayout,
    infer_layout,
    is_generic_name,
    parse_split,
)
from clf_runtime.dataset.editing.undo_history import has_link
from clf_runtime.dataset.layout_marker import LAYOUT_MARKER, has_layout_marker
from clf_runtime.dataset.masks import is_mask_name
from clf_runtime.errors import DataError


def preserve_layout(root: Path, old_layout: DirectoryLayout, has_unused_tables: bool) -> None:
    """Call this after an edit. It writes layout markers if the reader needs them.

    Raises `DataError`, and leaves no new marker, if the reader still finds another layout.
    """
    parents = _list_class_parents(old_layout)
    # With such names, the layout depends on the images. An unused table may conflict with an edit.
    names = [path.name for parent in parents for path in parent.iterdir() if path.is_dir()]
    is_fragile = has_unused_tables or any(
        is_mask_name(name) or (is_generic_name(name) and not parse_split(name)) for name in names
    )
    is_consistent = _is_consistent(root, old_layout, parents)
    if is_consistent and not is_fragile:
        return
    new_markers = [path / LAYOUT_MARKER for path in parents if not has_layout_marker(path)]
    for path in new_markers:
        path.touch(exist_ok=False)
    if not _is_consistent(root, old_layout, parents):
        for path in new_markers:
            path.unlink()
        if not is_consistent:
            raise DataError(
                f"this edit would change which directories of {root} are read as classes, so it "
                "was reverted; choose another class name"
            )


def _list_class_parents(layout: DirectoryLayout) -> set[Path]:
    """Return the existing directories whose subdirectories are classes, with any new split."""
    parents = {layout.training_root}
    if not layout.has_splits_inside_classes and layout.root.is_dir():
        directories = layout.class_directories
        parents |= {directory.parent for directory in directories}
        known_paths = {*directories, *(path for parent in parents for path in parent.parents)}
        parents |= {path for path in layout.root.iterdir() if parse_split(path.name)} - known_paths
    return {path for path in parents if path.is_dir() and not has_link(path)}


def _is_consistent(root: Path, old_layout: DirectoryLayout, parents: set[Path]) -> bool:
    try:
        layout = infer_layout(root)
    except DataError:
        return False
    old_classes, classes = old_layout.class_directories, layout.class_directories
    # On a case-insensitive file system, a directory that was renamed still seems to exist.
    old_parents = filter(Path.is_dir, {path.parent for path in old_classes})
    kept_paths = old_classes.keys() & {path for parent in old_parents for path in parent.iterdir()}
    depth = int(layout.has_splits_inside_classes)
    return (
        layout.root == old_layout.root
        and all(classes.get(path) == old_classes[path] for path in kept_paths)
        and all(
            path.parents[depth] in parents and path not in parents
            for path in classes.keys() - old_classes.keys()
        )
    )
