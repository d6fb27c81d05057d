"""The rows of an annotation file of any format, and their resolution to image paths."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clf_runtime.dataset.directory_layout import parse_split
from clf_runtime.dataset.manifest import Split
from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.errors import DataError


class Row(NamedTuple):
    number: int
    file_cell: str
    labels: tuple[str, ...] | None
    """None if the row is unlabeled, and empty if no label applies."""
    split: Split | None = None
    fallback_name: str = ""
    """A file name to look up if `file_cell`, a path on a server, matches no image."""
    path: Path | None = None
    """Set by `resolve_rows`, unless the image is missing."""


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Row]
    description: str
    """Where the labels are, such as `the column breed`."""
    extra_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The cells, one per row, of each column that gives neither file, label nor split."""
    row_noun: str = "line"
    """What `Row.number` counts."""
    is_explicit: bool = True
    """Whether a header or the file's structure identifies the labels."""
    guessed_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The label column of a table that is not explicit."""
    is_known_format: bool = True
    has_indicator_columns: bool = False
    has_predictions: bool = False
    label_error: str | None = None
    """If the file lists images without labels, the reason."""
    class_names_path: Path | None = None
    """The file that names the classes, if this one has only their indices."""
    disputed_files: Sequence[str] = ()
    """The file cells of rows that are unlabeled because their annotators disagree."""


def resolve_rows(table: Table, resolver: ImagePathResolver) -> Iterator[Row]:
    """Add each row's path, and the split that the table's name or the image's directory gives."""
    name_tokens = re.split(r"[-_. ]", table.path.stem)
    table_split = next(filter(None, map(parse_split, name_tokens)), None)
    # If two server paths have the same file name, a local file of that name could be either.
    fallback_names = {row.file_cell: row.fallback_name for row in table.rows if row.fallback_name}
    fallback_counts = Counter(fallback_names.values())
    for row in table.rows:
        split = row.split or table_split
        matches = resolver.find_paths(row.file_cell, table.path.parent, split)
        if not matches and fallback_counts[row.fallback_name] == 1:
            matches = resolver.find_paths(row.fallback_name, table.path.parent, split)
        if len(matches) > 1:
            raise DataError(
                f"{table.row_noun} {row.number}: {row.file_cell!r} matches both {matches[0]} and "
                f"{matches[1]}; write its relative path"
            )
        path = matches[0] if matches else None
        if path and not split:
            split = resolver.infer_split(path)
        yield row._replace(path=path, split=split)


def parse_split_cell(cell: str, location: str) -> Split | None:
    split = parse_split(cell)
    if cell and not split:
        raise DataError(f"{location}: split {cell!r} is not train, val or test")
    return split
