"""Detection of the file, split and label columns, by cell contents first and headers second."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from clf_runtime.dataset.directory_layout import parse_split
from clf_runtime.dataset.tables.label_lists import parse_label_cells
from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import is_image
from clf_runtime.name_matching import build_name_lookup
from clf_runtime.text import format_truncated_list

# Headers are compared after `normalize_header`.
FILE_HEADERS = {
    *("file", "filename", "filepath", "path", "imagepath", "image", "imagename", "imagefile"),
    *("img", "picture", "photo", "fname", "imageid", "imgid", "idcode", "name", "source"),
}
LABEL_HEADERS = {
    *("label", "labels", "labelname", "labelid", "class", "classes", "classname", "classid"),
    *("category", "species", "breed", "target", "diagnosis", "tag", "tags", "y"),
}
_SPLIT_HEADERS = {"split", "set", "subset", "dataset", "partition", "phase", "usage"}
_PLURAL_HEADERS = {"labels", "tags", "classes"}
_PRIMARY_LABEL_HEADERS = {"label", "labels", "class", "classname"}

_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?", "-"}
_TRUE_VALUES, _FALSE_VALUES = {"1", "true", "yes", "x"}, {"0", "false", "no"}
_BOOLEAN_VALUES = _TRUE_VALUES | _FALSE_VALUES
_SIGNED_FLAGS = {"1": "1", "+1": "1", "-1": "0", "\N{MINUS SIGN}1": "0"}
_NEGATIVE_FLAGS = {cell for cell, flag in _SIGNED_FLAGS.items() if flag == "0"}
_FLAG_VALUES = {*_SIGNED_FLAGS, "0"}
_INTEGER = re.compile(r"(-?\d+)(?:[.,]0+)?(?:[eE]\+0+)?")
# A table is still one-hot if this fraction of its rows has no label or multiple labels.
MAX_MALFORMED_ROW_FRACTION = 0.1
# Below 1, so that one mistyped cell does not hide an indicator column.
_MIN_BOOLEAN_FRACTION = 0.75


class NoLabelsError(DataError):
    """The table does not list images, or lists them without labels."""


@dataclass(frozen=True)
class Column:
    header: str
    cells: list[str]

    @property
    def key(self) -> str:
        return normalize_header(self.header)

    @cached_property
    def values(self) -> list[str | None]:
        parsed_cells = {cell: _parse_cell(cell) for cell in set(self.cells)}
        return [parsed_cells[cell] for cell in self.cells]

    @cached_property
    def unique_values(self) -> set[str]:
        return {value.lower() for value in self.values if value}


class DetectedLabels(NamedTuple):
    row_labels: Sequence[tuple[str, ...] | None]
    description: str
    is_explicit: bool
    """Whether the header or the table's structure identifies the labels."""
    headers: Sequence[str] = ()
    """Those of the columns that hold the labels."""
    has_indicator_columns: bool = False


def normalize_header(header: str) -> str:
    return re.sub(r"[^a-z]", "", header.lower())


def find_header(headers: Iterable[str], name: str | None) -> str | None:
    """Return the header that the user's `name` refers to, ignoring case if that is unambiguous."""
    candidates = list(headers)
    index = build_name_lookup(candidates)(name) if name else None
    return None if index is None else candidates[index]


def find_file_column_indices(columns: Sequence[Column], resolver: ImagePathResolver) -> list[int]:
    """Columns of file names with an image extension take precedence over columns of bare IDs."""
    name_counts = [len(set(filter(is_image, column.cells))) for column in columns]
    match_counts = [len(set(filter(resolver.has_image, column.cells))) for column in columns]
    indices = [
        index for index, count in enumerate(name_counts) if count and 2 * count >= max(match_counts)
    ]
    indices = indices or [index for index, count in enumerate(match_counts) if count]
    max_match_count = max((match_counts[index] for index in indices), default=0)
    return [index for index in indices if 2 * match_counts[index] >= max_match_count]


def select_file_column(candidates: list[Column]) -> Column:
    candidates = [column for column in candidates if column.key in FILE_HEADERS] or candidates
    stem_sequences = {
        tuple(re.sub(r".*[/\\]|\.\w+$", "", cell) for cell in column.cells) for column in candidates
    }
    exact_matches = [column for column in candidates if column.key == "file"]
    if len(stem_sequences) > 1 and len(exact_matches) != 1:
        headers = _format_headers(candidates)
        raise DataError(f"the file column is ambiguous ({headers}); rename one to `file`")
    return max(exact_matches or candidates, key=lambda column: len(column.cells[0]))


def find_split_column(columns: list[Column]) -> Column | None:
    """Return the column named `split`, or else one whose values are mostly split names."""
    for column in sorted(columns, key=lambda column: column.key not in _SPLIT_HEADERS):
        values = [value for value in column.values if value]
        splits = {value: parse_split(value) for value in set(values)}
        fraction = sum(bool(splits[value]) for value in values) / max(1, len(values))
        if column.key == "split" or (column.key in _SPLIT_HEADERS and fraction > 0.5):
            return column
        if (
            fraction == 1
            and "train" in splits.values()
            and column.key not in _PRIMARY_LABEL_HEADERS
        ):
            return column
    return None


def infer_labels(columns: list[Column]) -> DetectedLabels:
    """`columns` must exclude the file column and the split column."""
    columns = _convert_signed_flags([column for column in columns if column.unique_values])
    indicators = [
        column for column in columns if column.header and _is_indicator(column, _BOOLEAN_VALUES)
    ]
    named_columns = [column for column in columns if column.key in LABEL_HEADERS]
    if len(indicators) > 1 and all(column in indicators for column in named_columns):
        row_labels = _decode_indicators(indicators)
        malformed_count = sum(len(labels or ()) != 1 for labels in row_labels)
        if malformed_count <= MAX_MALFORMED_ROW_FRACTION * len(row_labels) or not named_columns:
            for column in indicators:
                if invalid := column.unique_values - _BOOLEAN_VALUES:
                    raise DataError(f"column {column.header} must be 0 or 1, got {min(invalid)!r}")
            headers = [column.header for column in indicators]
            return DetectedLabels(
                row_labels, f"{len(headers)} indicator columns", True, headers, True
            )
        if not any(column.key in _PRIMARY_LABEL_HEADERS for column in named_columns):
            raise DataError(
                f"the labels could be in {_format_headers(named_columns)} (then rename it to "
                f"`label`), or in the indicator columns {_format_headers(indicators)}"
            )
    # A column with no repeated value contains identifiers or measurements, not classes.
    categorical = [column for column in columns if len(column.unique_values) < len(column.cells)]
    candidates = [column for column in named_columns if column in categorical]
    candidates = candidates or named_columns or categorical
    if not candidates and len(columns) != 1:
        raise NoLabelsError("it needs a `label` column")
    column = _select_label_column(candidates or columns, bool(named_columns))
    cells = _join_overflow_cells(column, columns)
    parsed_labels, remark = parse_label_cells(cells, column.key in _PLURAL_HEADERS)
    description = f"the column {column.header}" if column.header else "its second column"
    is_explicit = bool(named_columns) or not column.header
    return DetectedLabels(parsed_labels, description + remark, is_explicit, [column.header])


def _convert_signed_flags(columns: list[Column]) -> list[Column]:
    """Convert columns of 1 and -1, as in CelebA, to 1 and 0. Next to 0, -1 means uncertain."""
    flags = [column for column in columns if column.header and _is_indicator(column, _FLAG_VALUES)]
    signed = [column for column in flags if column.unique_values & _NEGATIVE_FLAGS]
    has_label_column = any(column.key in LABEL_HEADERS for column in columns if column not in flags)
    if len(flags) < 2 or not signed or has_label_column:
        return columns
    if any("0" in column.unique_values for column in flags):
        if any(column.key in _PRIMARY_LABEL_HEADERS for column in flags):
            return columns
        raise DataError(
            f"column {signed[0].header} has -1 in a table that also has 0, so -1 may mean "
            "uncertain and not absent; replace each -1 by 0 or 1"
        )
    return [
        Column(
            column.header,
            [_SIGNED_FLAGS.get(value, value) if value else "" for value in column.values],
        )
        if column in flags and column.key not in _PRIMARY_LABEL_HEADERS
        else column
        for column in columns
    ]


def _select_label_column(candidates: list[Column], has_label_headers: bool) -> Column:
    """Columns that partition the rows identically are equivalent; text is preferred to numbers."""
    ranked = sorted(
        candidates,
        key=lambda column: (column.key != "label", all(map(str.isdecimal, column.unique_values))),
    )
    group_count = len(set(zip(*(column.values for column in ranked), strict=True)))
    if all(len(set(column.values)) == group_count for column in ranked):
        return ranked[0]
    primary_columns = [column for column in ranked if column.key in _PRIMARY_LABEL_HEADERS]
    if len(primary_columns) == 1 or ranked[0].key == "label":
        return primary_columns[0]
    message = f"the label column is ambiguous ({_format_headers(ranked)}); rename one to `label`"
    raise DataError(message) if has_label_headers else NoLabelsError(message)


def _join_overflow_cells(label_column: Column, columns: list[Column]) -> list[str | None]:
    """An unquoted comma-separated list overflows into trailing columns that have no header."""
    trailing = columns[columns.index(label_column) + 1 :]
    is_overflow = all(
        not column.header and column.unique_values & label_column.unique_values
        for column in trailing
    )
    if not (trailing and label_column.header and is_overflow):
        return label_column.values
    rows = zip(*(column.values for column in (label_column, *trailing)), strict=True)
    return ["|".join(filter(None, row)) for row in rows]


def _is_indicator(column: Column, valid_values: set[str]) -> bool:
    values = [value.lower() for value in column.values if value]
    boolean_count = sum(value in valid_values for value in values)
    return boolean_count >= _MIN_BOOLEAN_FRACTION * len(values)


def _decode_indicators(columns: list[Column]) -> list[tuple[str, ...] | None]:
    """If the table has explicit false values, an empty row is unlabeled (None), not negative."""
    has_false_values = any(column.unique_values & _FALSE_VALUES for column in columns)
    headers = [column.header for column in columns]
    row_labels: list[tuple[str, ...] | None] = []
    for row in zip(*(column.values for column in columns), strict=True):
        is_positive = (value and value.lower() in _TRUE_VALUES for value in row)
        labels = tuple(compress(headers, is_positive))
        row_labels.append(None if has_false_values and not any(row) else labels)
    return row_labels


def _parse_cell(cell: str) -> str | None:
    """Return None for a missing value, and `1` for `1.0`, since pandas writes either."""
    if cell.lower() in _MISSING_VALUES:
        return None
    return match[1] if (match := _INTEGER.fullmatch(cell)) else cell


def _format_headers(columns: list[Column]) -> str:
    return format_truncated_list([column.header or "(unnamed)" for column in columns])
