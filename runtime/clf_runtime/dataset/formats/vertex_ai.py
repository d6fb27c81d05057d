"""Vertex AI and AutoML Vision: the import CSV, and the JSON Lines that an export writes."""

import re
from itertools import dropwhile

from clf_runtime.dataset.directory_layout import parse_split
from clf_runtime.dataset.formats.source import (
    AnnotationSource,
    create_detection_error,
    format_scalar,
    parse_labels,
)
from clf_runtime.dataset.tables.reader import Line
from clf_runtime.dataset.tables.table import Row, Table, parse_split_cell
from clf_runtime.errors import DataError

_DESCRIPTION = "Vertex AI format"
_ML_USE_KEY = "aiplatform.googleapis.com/ml_use"
_COORDINATE = re.compile(r"[01]?\.\d+|[01]")


def read_csv(source: AnnotationSource) -> Table | None:
    """Each line is `[ML_USE,]gs://PATH[,LABEL...]`, and there is no header."""
    lines = list(dropwhile(_is_title, source.csv_lines))
    # Vertex AI has no trailing split column, so a file with one is an ordinary table.
    if not lines or _find_uri(lines[0]) is None or all(parse_split(c[-1]) for _, c in lines):
        return None
    rows = []
    for line in lines:
        if (index := _find_uri(line)) is None:
            raise DataError(f"line {line.number} has no gs:// path in its first two cells")
        labels = list(filter(None, line.cells[index + 1 :]))
        if len(labels) > 4 and all(map(_COORDINATE.fullmatch, labels[1:])):
            raise create_detection_error("bounding boxes")
        ml_use = line.cells[0] if index else ""
        rows.append(_create_row(line.number, line.cells[index], labels, ml_use))
    return Table(source.path, rows, _DESCRIPTION)


def read_json_lines(source: AnnotationSource) -> Table | None:
    if '"imageGcsUri"' not in source.text:
        return None
    rows = []
    for number, record in source.iterate_json_lines():
        match record:
            case {"boundingBoxAnnotations": [_, *_]}:
                raise create_detection_error("bounding boxes")
            case {"imageGcsUri": str(uri), "classificationAnnotations": list(annotations)}:
                labels = [_get_value(annotation, "displayName") for annotation in annotations]
            case {"imageGcsUri": str(uri)}:
                labels = [_get_value(record.get("classificationAnnotation"), "displayName")]
            case _:
                raise DataError(f"line {number} has no `imageGcsUri` string")
        ml_use = _get_value(record.get("dataItemResourceLabels"), _ML_USE_KEY)
        rows.append(_create_row(number, uri, labels, ml_use))
    return Table(source.path, rows, _DESCRIPTION)


def _create_row(number: int, uri: str, labels: list[str], ml_use: str) -> Row:
    location = f"line {number}"
    split = None if ml_use.lower() == "unassigned" else parse_split_cell(ml_use, location)
    return Row(number, uri, parse_labels(labels, location) or None, split, uri.rpartition("/")[2])


def _find_uri(line: Line) -> int | None:
    """Return the index of the cell with the image's URI."""
    for index, cell in enumerate(line.cells[:2]):
        if cell.lower().startswith("gs://"):
            return index
        if cell and cell.lower() != "unassigned" and not parse_split(cell):
            break
    return None


def _is_title(line: Line) -> bool:
    return len(line.cells) == 1 and _find_uri(line) is None


def _get_value(record: object, key: str) -> str:
    return format_scalar(record.get(key)) if isinstance(record, dict) else ""
