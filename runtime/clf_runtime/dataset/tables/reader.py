"""Reading of a CSV annotation table with any common delimiter, encoding and column order."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import compress, count, islice
from pathlib import Path
from typing import NamedTuple

from clf_runtime.dataset.tables.column_detection import (
    FILE_HEADERS,
    LABEL_HEADERS,
    Column,
    DetectedLabels,
    NoLabelsError,
    find_file_column_indices,
    find_header,
    find_split_column,
    infer_labels,
    normalize_header,
    select_file_column,
)
from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.dataset.tables.table import Row, Table, parse_split_cell
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import is_image
from clf_runtime.text_files import read_text

TABLE_SUFFIXES = (".csv", ".tsv")
MAX_TABLE_BYTES = 256 << 20
MAX_TABLE_ROWS = 5_000_000

_DELIMITERS = ",;\t|"
_SAMPLED_ROW_COUNT = 1000
_SAMPLED_BYTE_COUNT = 1 << 20
_SHARED_STRING_COUNT = 1 << 16
_MIN_CELL_LIMIT = 2_000_000
_TEXT_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_HEADER_GROUPS = (FILE_HEADERS | {"id"}, LABEL_HEADERS)
# Only `clf-run --format csv` writes both, and its labels are predictions.
_PREDICTION_HEADERS = {"confidence", "unknown"}


class Line(NamedTuple):
    number: int
    cells: tuple[str, ...]
    """Without trailing empty cells."""


def read_table_text(path: Path, resolver: ImagePathResolver) -> str:
    try:
        return read_text(path, MAX_TABLE_BYTES)
    except (
        DataError
    ) as error:  # The size and encoding of a CSV that lists no images are irrelevant.
        is_csv = path.suffix.lower() in TABLE_SUFFIXES
        if is_csv and not _infer_delimiter(read_text_sample(path), resolver):
            raise NoLabelsError(str(error)) from error
        raise


def read_text_sample(path: Path) -> str:
    """Return the start of a file of any encoding, in which at least the ASCII is right."""
    with path.open("rb") as file:
        return file.read(_SAMPLED_BYTE_COUNT).replace(b"\0", b"").decode(errors="replace")


def parse_csv(text: str, resolver: ImagePathResolver) -> list[Line]:
    """Raises `NoLabelsError` if `text` lists no images."""
    if not re.search(rf'[^\s"{_DELIMITERS}]', text):
        raise NoLabelsError("it is empty")
    if not (delimiter := _infer_delimiter(text, resolver)):
        raise NoLabelsError("it needs a column of image file names and a `label` column")
    lines = _parse_lines(text, delimiter)
    _require_closed_quotes(lines, delimiter, resolver)
    return lines


def parse_table(
    path: Path, lines: list[Line], resolver: ImagePathResolver, group_column: str | None
) -> Table:
    header, lines = _split_header(lines, resolver)
    columns = list(_build_columns(header, lines).values())
    group_header = find_header(header, group_column)
    candidates = [column for column in columns if column.header != group_header] or columns
    file_indices = find_file_column_indices(candidates, resolver)
    if not (file_columns := [candidates[index] for index in file_indices]):
        raise DataError(f"--group-column {group_column} is the column of file names")
    file_column = select_file_column(file_columns)
    other_columns = [column for column in columns if column not in file_columns]
    # A column with a label header stays a candidate, even if its numbers are also image names.
    for column in file_columns:
        if column is not file_column and column.key in LABEL_HEADERS:
            other_columns.append(column)
    rows = [
        Row(line.number, cell, None) for line, cell in zip(lines, file_column.cells, strict=True)
    ]
    is_image_row = [_is_image_cell(cell, resolver) for cell in file_column.cells]
    table = build_table(path, rows, is_image_row, other_columns, group_column)
    return replace(table, has_predictions=set(map(normalize_header, header)) >= _PREDICTION_HEADERS)


def build_table(
    path: Path,
    rows: list[Row],
    is_image_row: list[bool],
    columns: list[Column],
    group_column: str | None,
) -> Table:
    """Detect the splits and labels of `rows` in `columns`, which exclude the file column."""
    group_header = find_header((column.header for column in columns), group_column)
    candidates = [column for column in columns if column.header != group_header]
    split_column = find_split_column(candidates)
    # Rows without an image, such as a row of totals, are excluded from label detection.
    label_columns = [
        Column(column.header, list(compress(column.cells, is_image_row)))
        for column in candidates
        if column is not split_column
    ]
    try:
        labels, label_error = infer_labels(label_columns), None
    except NoLabelsError as error:
        labels, label_error = DetectedLabels([None] * len(rows), "", False), str(error)
    label_iterator, labeled_rows = iter(labels.row_labels), list(rows)
    for index in compress(count(), is_image_row):
        number, file_cell = rows[index][:2]
        split = parse_split_cell(
            split_column.cells[index] if split_column else "", f"line {number}"
        )
        labeled_rows[index] = Row(number, file_cell, next(label_iterator), split)
    cells = {
        column.header: [value or "" for value in column.values]
        for column in columns
        if column.header
        and column is not split_column
        and not (labels.is_explicit and column.header in labels.headers)
    }
    return Table(
        path,
        labeled_rows,
        labels.description,
        {header: cells[header] for header in cells if header not in labels.headers},
        is_explicit=labels.is_explicit,
        guessed_columns={header: cells[header] for header in cells if header in labels.headers},
        is_known_format=False,
        has_indicator_columns=labels.has_indicator_columns,
        label_error=label_error,
    )


def _infer_delimiter(text: str, resolver: ImagePathResolver) -> str | None:
    """Choose the delimiter that most often separates an image name from other cells."""
    scores = dict.fromkeys(_DELIMITERS, 0)
    for line in islice(split_lines(text), _SAMPLED_ROW_COUNT):
        for delimiter in _DELIMITERS:
            if delimiter in line:
                cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
                scores[delimiter] += any(map(resolver.has_image, cells))
                scores[delimiter] += any(map(is_image, cells))
    return max(scores, key=lambda delimiter: scores[delimiter]) if any(scores.values()) else None


def split_lines(text: str) -> Iterator[str]:
    """Like `io.StringIO(text, newline=None)`, which takes four bytes per character."""
    return (match[0].rstrip("\r\n") + "\n" for match in _TEXT_LINE.finditer(text))


def _parse_lines(text: str, delimiter: str) -> list[Line]:
    reader = csv.reader(split_lines(text), delimiter=delimiter, skipinitialspace=True)
    lines: list[Line] = []
    number = 1
    share_string = lru_cache(_SHARED_STRING_COUNT)(str.strip)  # Equal cells share one object.
    try:
        for row in reader:
            while row and not row[-1].strip():
                row.pop()
            if row:
                lines.append(Line(number, tuple(map(share_string, row))))
            if len(lines) > MAX_TABLE_ROWS:
                raise DataError(f"it has over {MAX_TABLE_ROWS:,} rows; use class directories")
            number = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"line {number} is not valid CSV ({error}); check its quotes") from error
    _check_padding(lines, len(text))
    return lines


def _check_padding(lines: list[Line], character_count: int) -> None:
    """Short rows are padded to the longest one, which must not make memory use quadratic."""
    max_column_count = max(_MIN_CELL_LIMIT, character_count) // max(1, len(lines))
    used_indices: set[int] = set()
    for number, cells in lines:
        used_indices.update(compress(count(), cells))
        if len(used_indices) > max_column_count:
            raise DataError(
                f"line {number} has {len(cells):,} cells, far more than most rows; remove the "
                "extra cells, or join its labels with |"
            )


def _split_header(
    lines: list[Line], resolver: ImagePathResolver
) -> tuple[tuple[str, ...], list[Line]]:
    """The header precedes the first image row. It may follow title lines, or be absent."""
    columns = _build_columns((), lines[:_SAMPLED_ROW_COUNT])
    cell_indices = list(columns)
    file_indices = find_file_column_indices(list(columns.values()), resolver)
    indices = [cell_indices[index] for index in file_indices]
    if not indices:
        raise NoLabelsError("it needs a column of image file names")

    def has_image(cells: tuple[str, ...]) -> bool:
        return any(
            _is_image_cell(cells[index], resolver) for index in indices if index < len(cells)
        )

    def score_header(index: int) -> tuple[int, int]:
        keys = set(map(normalize_header, lines[index].cells))
        return sum(bool(keys & headers) for headers in _HEADER_GROUPS), index

    body_start = next(index for index, line in enumerate(lines) if has_image(line.cells))
    candidates = [index for index in range(body_start) if sum(map(bool, lines[index].cells)) > 1]
    if not candidates:
        return (), lines[body_start:]
    header_index = max(candidates, key=score_header)
    header = lines[header_index].cells
    body = [line for line in lines[header_index + 1 :] if line.cells != header]
    if not score_header(header_index)[0] and all(
        len(cells) == len(header) + 1 and {"0", "1", "-1"}.issuperset(cells[1:])
        for _, cells in body
    ):
        raise DataError(
            f"its header has {len(header)} names for {len(header) + 1} columns, so each flag may "
            "belong to another label; name every column, starting with file"
        )
    return header, body


def _build_columns(header: tuple[str, ...], lines: list[Line]) -> dict[int, Column]:
    """Return the columns that have a value, by cell index."""
    indices = {index for line in lines for index in compress(count(), line.cells)}
    return {
        index: Column(
            header[index] if index < len(header) else "",
            [cells[index] if index < len(cells) else "" for _, cells in lines],
        )
        for index in sorted(indices)
    }


def _is_image_cell(cell: str, resolver: ImagePathResolver) -> bool:
    return is_image(cell) or resolver.has_image(cell)


def _require_closed_quotes(lines: list[Line], delimiter: str, resolver: ImagePathResolver) -> None:
    """An unclosed quote is valid CSV, but makes the following rows part of one cell."""
    for number, cells in lines:
        for row in (row for cell in cells if "\n" in cell for row in cell.split("\n")[1:]):
            if delimiter in row and any(map(resolver.has_image, row.split(delimiter))):
                raise DataError(f'line {number} has an unclosed quote (")')
