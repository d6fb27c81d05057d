"""Selection of a dataset's label source: annotation files, directory names or file names."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from clf_runtime.dataset.directory_layout import (
    are_container_names,
    infer_layout,
    is_generic_name,
)
from clf_runtime.dataset.formats.anomalib import apply_folder_layout
from clf_runtime.dataset.formats.file_names import read_prefix_labels
from clf_runtime.dataset.formats.reader import UnsupportedFormatError, read_annotations
from clf_runtime.dataset.formats.unsupported import has_label_values, is_annotation_text
from clf_runtime.dataset.issues import UNUSED_TABLES, collect_issues
from clf_runtime.dataset.label_assignment import (
    LabelAssignment,
    PathFormatter,
    resolve_directory_labels,
    resolve_table_labels,
)
from clf_runtime.dataset.layout_marker import LAYOUT_MARKER, has_layout_marker
from clf_runtime.dataset.manifest import count_labels
from clf_runtime.dataset.tables.column_detection import NoLabelsError
from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.dataset.tables.reader import read_table_text, read_text_sample
from clf_runtime.dataset.tables.table import Table
from clf_runtime.errors import DataError
from clf_runtime.name_matching import casefold_name, is_normal_class
from clf_runtime.text import format_truncated_list


@dataclass
class AnnotationFiles:
    tables: list[Table] = field(default_factory=list)
    """Those that list images, with or without labels."""
    unused_reasons: list[str] = field(default_factory=list)
    unsupported: dict[Path, UnsupportedFormatError] = field(default_factory=dict)


def read_annotation_files(
    paths: list[Path],
    resolver: ImagePathResolver,
    format_path: PathFormatter,
    group_column: str | None,
) -> AnnotationFiles:
    files = AnnotationFiles()
    known_rows: set[object] = set()
    for path in sorted(paths, key=lambda path: len(path.parts)):
        name = format_path(path)
        if "submission" in path.stem.lower():
            files.unused_reasons.append(f"{name}: it is a sample submission")
            continue
        try:
            table = read_annotations(path, name, resolver, group_column)
        except NoLabelsError as error:
            files.unused_reasons.append(str(error))
            continue
        except UnsupportedFormatError as error:
            files.unsupported[path] = error
            continue
        # Edge Impulse repeats its rows in each split, and Label Studio exports several formats.
        rows = {(row.path, row.labels, row.split) for row in table.rows if table.is_known_format}
        if table.has_predictions:
            files.unused_reasons.append(f"{name}: it contains a model's predictions")
        elif rows and rows <= known_rows:
            files.unused_reasons.append(f"{name}: it repeats the rows of another file")
        else:
            files.tables.append(table)
            known_rows |= rows
    return files


def resolve_labels(
    resolver: ImagePathResolver,
    mask_paths: list[Path],
    annotation_files: AnnotationFiles,
    format_path: PathFormatter,
    is_archive: bool,
) -> LabelAssignment:
    root, media_paths = resolver.root, resolver.image_paths
    tables = [table for table in annotation_files.tables if not table.label_error]
    try:
        layout = infer_layout(root)
        assignment = resolve_directory_labels(layout, media_paths, format_path)
        assignment = apply_folder_layout(assignment, layout, mask_paths)
        if has_layout_marker(layout.training_root):
            marker_name = format_path(layout.training_root / LAYOUT_MARKER)
            return _skip_annotation_files(assignment, annotation_files, marker_name, format_path)
    except DataError:
        if not tables:
            _check_unsupported_files(annotation_files, resolver, [])
            raise
        assignment = LabelAssignment("", [], [], has_class_directories=True)
    class_names = list(count_labels(file.label for file in assignment.files))

    # A table with no explicit label column may contain anything, so it is the last resort.
    has_classes = len(class_names) > 1 and not are_container_names(class_names)
    has_explicit_table = any(table.is_explicit for table in tables)
    if has_classes or has_explicit_table:
        tables = [table for table in tables if table.is_explicit]
    if not has_explicit_table:
        _check_unsupported_files(annotation_files, resolver, class_names)
    unused_reasons = [
        *annotation_files.unused_reasons,
        *map(str, annotation_files.unsupported.values()),
        *(
            f"{format_path(table.path)}: {table.label_error or 'it has no `label` column'}"
            for table in annotation_files.tables
            if table.label_error or (not table.is_explicit and (has_classes or has_explicit_table))
        ),
    ]
    if tables:
        table_assignment = resolve_table_labels(tables, media_paths, format_path)
        is_known_format = all(table.is_known_format for table in tables)
        if _should_use_table(
            table_assignment, assignment, class_names, format_path(root), is_known_format
        ):
            assignment = table_assignment
        else:
            reason = "it agrees with the class directories"
            unused_reasons += [f"{format_path(table.path)}: {reason}" for table in tables]
    elif not class_names or (len(class_names) == 1 and _is_wrapper(class_names[0], is_archive)):
        assignment = read_prefix_labels(media_paths, resolver, format_path) or assignment
    # Unless the labels are in another table, the user may have meant one that is not used.
    is_problem = not tables and (len(class_names) < 2 or bool(annotation_files.tables))
    issue_type = UNUSED_TABLES._replace(is_problem=is_problem)
    unused_issues = collect_issues({issue_type: unused_reasons})
    return assignment._replace(issues=assignment.issues + unused_issues)


def _skip_annotation_files(
    assignment: LabelAssignment,
    files: AnnotationFiles,
    marker_name: str,
    format_path: PathFormatter,
) -> LabelAssignment:
    reasons = [
        f"{format_path(path)}: the class directories were edited in the web UI; to read this "
        f"file, delete {marker_name}"
        for path in [*(table.path for table in files.tables), *files.unsupported]
    ]
    unused_issues = collect_issues({UNUSED_TABLES: reasons + files.unused_reasons})
    return assignment._replace(issues=assignment.issues + unused_issues)


def _is_wrapper(name: str, is_archive: bool) -> bool:
    """Whether the sole directory `name` is no class. In an archive, only a normal class is one."""
    return is_generic_name(name) or (is_archive and not is_normal_class(name))


def _check_unsupported_files(
    files: AnnotationFiles, resolver: ImagePathResolver, class_names: list[str]
) -> None:
    """Directory names replace unreadable annotations only if those use the same class names."""
    for path, error in files.unsupported.items():
        if is_annotation_text(path, read_text_sample(path), resolver) and not (
            class_names and has_label_values(read_table_text(path, resolver), class_names)
        ):
            raise DataError(f"{error}, or remove it to use class directories") from error


def _should_use_table(
    table: LabelAssignment,
    directories: LabelAssignment,
    class_names: list[str],
    root_name: str,
    is_known_format: bool,
) -> bool:
    """`class_names` are those of `directories`. Raises `DataError` if the two sources conflict."""
    if len(class_names) < 2 or table.files[0].labels is not None:  # Multi-label needs a table.
        return True
    class_by_path = {file.path: file.label for file in directories.files}
    pair_counts = Counter(
        (class_by_path[file.path], file.label) for file in table.files if file.path in class_by_path
    )
    label_counts = Counter(class_name for class_name, _ in pair_counts)
    labels = list(count_labels(file.label for file in table.files))
    are_containers = are_container_names(class_names)

    # Directories and labels correspond one to one.
    if len(pair_counts) == len(label_counts) == len({label for _, label in pair_counts}):
        adds_files = len(table.files) > pair_counts.total()
        covers_all_files = pair_counts.total() == len(class_by_path)
        adds_splits = _count_splits(table) > _count_splits(directories)
        has_numeric_names = all(map(str.isdecimal, labels)) or all(map(str.isdecimal, class_names))
        is_renamed = any(casefold_name(name) != casefold_name(label) for name, label in pair_counts)
        adds_names = (are_containers or (is_known_format and is_renamed)) and not has_numeric_names
        return adds_files or (covers_all_files and adds_splits) or adds_names
    shared_names = set(map(casefold_name, class_names)) & set(map(casefold_name, labels))
    # If most directories contain every label, they group the images by another attribute.
    mixed_count = sum(count == len(labels) for count in label_counts.values())
    if not shared_names and (
        is_known_format or are_containers or 2 * mixed_count > len(label_counts)
    ):
        return True
    raise DataError(
        f"{root_name} is ambiguous: its directories ({format_truncated_list(class_names)}) "
        f"conflict with {table.description} ({format_truncated_list(labels)}); remove the table "
        "to use the directories, or pass the table's path"
    )


def _count_splits(assignment: LabelAssignment) -> int:
    return len({file.split for file in assignment.files})
