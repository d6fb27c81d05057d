"""The `info.labels` of an Edge Impulse export."""

from clf_runtime.dataset.formats.source import (
    AnnotationSource,
    build_columns,
    create_detection_error,
    format_scalar,
    parse_labels,
)
from clf_runtime.dataset.tables.table import Row, Table, parse_split_cell
from clf_runtime.errors import DataError

INFO_FILE = "info.labels"


def read_info_labels(source: AnnotationSource) -> Table | None:
    if source.path.name.lower() != INFO_FILE:
        return None
    match source.json_value:
        case {"version": 1, "files": list(entries)}:
            rows = [_parse_entry(entry, number) for number, entry in enumerate(entries, 1)]
        case _:
            raise DataError("expected Edge Impulse's `version` 1 and a list of `files`")
    metadata = [entry.get("metadata") for entry in entries]
    columns = build_columns([value if isinstance(value, dict) else {} for value in metadata])
    return Table(source.path, rows, "Edge Impulse format", columns, "entry")


def _parse_entry(entry: object, number: int) -> Row:
    location = f"entry {number}"
    match entry:
        case {"boundingBoxes": [_, *_]}:
            raise create_detection_error("bounding boxes")
        case {"path": str(path), "label": {"type": "label" | "unlabeled", **label}, **others}:
            # The category `split` leaves the choice to the importer.
            category = format_scalar(others.get("category"))
            split = None if category.lower() == "split" else parse_split_cell(category, location)
            return Row(number, path, parse_labels(label.get("label"), location), split)
    raise DataError(f"{location} needs a `path`, and a `label` of type label or unlabeled")
