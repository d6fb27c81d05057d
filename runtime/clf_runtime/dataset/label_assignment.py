"""Assignment of labels to files, from class directories or from annotation tables."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from clf_runtime.dataset import issues
from clf_runtime.dataset.directory_layout import DirectoryLayout, is_unlabeled_name
from clf_runtime.dataset.issues import DatasetIssue, collect_issues
from clf_runtime.dataset.manifest import Split, count_labels
from clf_runtime.dataset.tables.table import Table
from clf_runtime.errors import DataError
from clf_runtime.name_matching import casefold_name, normalize_name

PathFormatter = Callable[[Path], str]
"""Returns the path to show to the user, which differs from the real one inside a zip archive."""

# If a larger fraction of the images has two labels, or none, the dataset is multi-label.
_MAX_CONFLICT_FRACTION = 0.1


class LabeledFile(NamedTuple):
    path: Path
    label: str
    split: Split
    labels: tuple[str, ...] | None = None


class LabelAssignment(NamedTuple):
    description: str
    files: list[LabeledFile]
    issues: list[DatasetIssue]
    has_class_directories: bool


def resolve_directory_labels(
    layout: DirectoryLayout, paths: list[Path], format_path: PathFormatter
) -> LabelAssignment:
    classes = layout.class_directories

    @cache
    def find_class_directory(directory: Path) -> Path | None:
        return next((path for path in (directory, *directory.parents) if path in classes), None)

    files, unassigned_names, used_directories = [], [], set()
    for path in paths:
        if directory := find_class_directory(path.parent):
            files.append(LabeledFile(path, *classes[directory]))
            used_directories.add(directory)
        elif not any(map(path.is_relative_to, layout.nested_copies)):
            unassigned_names.append(format_path(path))
    spellings = defaultdict(set)
    for label in layout.get_training_directories():
        spellings[casefold_name(label)].add(normalize_name(label))
    variants = [" and ".join(sorted(group)) for group in spellings.values() if len(group) > 1]
    empty_names = [format_path(path) for path in classes if path not in used_directories]
    cases = {
        issues.NESTED_COPIES: list(map(format_path, layout.nested_copies)),
        issues.EMPTY_CLASSES: empty_names,
        issues.IMAGES_OUTSIDE_CLASSES: unassigned_names,
        issues.CASE_VARIANT_CLASSES: variants,
    }
    return LabelAssignment(layout.format_description(), files, collect_issues(cases), True)


def resolve_table_labels(
    tables: list[Table], paths: list[Path], format_path: PathFormatter
) -> LabelAssignment:
    spelling_groups = _find_spelling_groups(tables)
    canonical_labels = {label: group[0] for group in spelling_groups for label in group}
    missing_rows, unlabeled_rows, duplicate_rows, disputed_rows = [], [], [], []
    first_tables: dict[Path, Table] = {}
    label_splits: dict[Path, dict[str, Split]] = defaultdict(dict)
    negatives: dict[Path, LabeledFile] = {}
    for table in tables:
        prefix, disputed_files = (
            f"{format_path(table.path)} {table.row_noun}",
            {*table.disputed_files},
        )
        for number, file_cell, labels, split, _, path in table.rows:
            location = f"{prefix} {number}: {file_cell}"
            if path is None:
                missing_rows.append(location)
                continue
            first_table = first_tables.setdefault(path, table)
            if file_cell in disputed_files:
                disputed_rows.append(location)
            elif not labels:
                unlabeled_rows.append(location)
            if labels == ():
                negatives[path] = LabeledFile(path, "", split or "train", ())
            for label in (canonical_labels[label] for label in labels or ()):
                if label in label_splits[path]:
                    duplicate_rows.append(location)
                elif first_table is not table and label_splits[path]:
                    raise DataError(
                        f"{format_path(first_table.path)} and {format_path(table.path)} have "
                        f"different labels for {format_path(path)}; pass the path of one table"
                    )
                else:
                    label_splits[path][label] = split or "train"

    table_names = " and ".join(format_path(table.path) for table in tables)
    if not label_splits:
        skipped_rows = missing_rows + unlabeled_rows + disputed_rows
        example = f" ({skipped_rows[0]})" if skipped_rows else ""
        raise DataError(f"no row of {table_names} has a label and an existing image{example}")
    description = f"the labels of {table_names}, in {tables[0].description}"
    conflicts = [
        f"{format_path(path)}: {' and '.join(splits)}"
        for path, splits in label_splits.items()
        if len(splits) > 1
    ]
    # With one indicator column per label, a row of zeros means that no label applies.
    max_negative_count = max(1, _MAX_CONFLICT_FRACTION * len(first_tables))
    has_negatives = tables[0].has_indicator_columns and len(negatives) > max_negative_count
    if has_negatives or len(conflicts) > max(1, _MAX_CONFLICT_FRACTION * len(label_splits)):
        description, conflicts = f"{description} (multi-label)", []
        files_by_path = negatives | {
            path: LabeledFile(path, "", next(iter(splits.values())), tuple(splits))
            for path, splits in label_splits.items()
        }
        files = [files_by_path[path] for path in first_tables if path in files_by_path]
        unlabeled_rows = [format_path(path) for path in first_tables if path not in files_by_path]
    else:
        files = [
            LabeledFile(path, *next(iter(splits.items())))
            for path, splits in label_splits.items()
            if len(splits) == 1
        ]
        if not files:
            raise DataError(
                f"the only labeled image in {table_names} has conflicting rows ({conflicts[0]}); "
                "correct the rows, or remove the table"
            )
    unlisted_names = [format_path(path) for path in paths if path not in first_tables]
    cases = {
        issues.MISSING_IMAGES: missing_rows,
        issues.UNLABELED_ROWS: unlabeled_rows,
        issues.DISPUTED_IMAGES: disputed_rows,
        issues.DUPLICATE_ROWS: duplicate_rows,
        issues.CONFLICTING_ROWS: conflicts,
        issues.NEGATIVE_IMAGES: [format_path(file.path) for file in files if file.labels == ()],
        issues.IMAGES_WITHOUT_ROW: unlisted_names,
        issues.MERGED_LABELS: [" and ".join(group) for group in spelling_groups if len(group) > 1],
    }
    return LabelAssignment(description, files, collect_issues(cases), False)


def separate_unlabeled_files(assignment: LabelAssignment) -> tuple[LabelAssignment, list[Path]]:
    """Remove classes such as `no_label`, and return the files that have no other class."""
    counts = count_labels(
        name for file in assignment.files for name in file.labels or (file.label,)
    )
    names = set(filter(is_unlabeled_name, counts))
    # Next to `labeled` or `torn_label`, such a class describes a product.
    if not names or any("label" in name.casefold() for name in counts.keys() - names):
        return assignment, []
    files, unlabeled_paths = [], []
    for file in assignment.files:
        if names.issuperset(file.labels or (file.label,)):
            unlabeled_paths.append(file.path)
        else:
            labels = file.labels and tuple(name for name in file.labels if name not in names)
            files.append(file._replace(labels=labels))
    cases = [f"{name} ({count})" for name, count in counts.items() if name in names]
    all_issues = assignment.issues + collect_issues({issues.UNLABELED_CLASSES: cases})
    return assignment._replace(files=files, issues=all_issues), unlabeled_paths


def _find_spelling_groups(tables: list[Table]) -> list[list[str]]:
    """Group each label's spellings, most frequent first. Single letters stay case-sensitive."""
    counts = Counter(label for table in tables for row in table.rows for label in row.labels or ())
    groups = defaultdict(list)
    for label, _ in counts.most_common():
        groups[casefold_name(label) if len(label) > 1 else label].append(label)
    return list(groups.values())
