"""The `metadata.jsonl` of a Hugging Face image folder. Its `metadata.csv` is an ordinary table."""

from clf_runtime.dataset.formats.source import (
    AnnotationSource,
    build_columns,
    create_detection_error,
    format_scalar,
    parse_labels,
)
from clf_runtime.dataset.tables.column_detection import LABEL_HEADERS, Column, normalize_header
from clf_runtime.dataset.tables.reader import build_table
from clf_runtime.dataset.tables.table import Row, Table, parse_split_cell
from clf_runtime.errors import DataError

METADATA_FILE = "metadata.jsonl"


def read_metadata(source: AnnotationSource) -> Table | None:
    if source.path.name.lower() != METADATA_FILE:
        return None
    records, rows = [], []
    for number, record in source.iterate_json_lines():
        match record:
            case {"objects": {"bbox": _}}:
                raise create_detection_error("bounding boxes")
            case {"file_name": str(file_name)} | {"image_file_name": str(file_name)}:
                records.append(record)
                rows.append(Row(number, file_name, None))
            case _:
                raise DataError(f"line {number} has no `file_name` string")
    keys = {key for record in records for key in record} - {source.group_column}
    label_keys = [key for key in keys if normalize_header(key) in LABEL_HEADERS]
    label_key = "label" if "label" in keys else label_keys[0] if len(label_keys) == 1 else None
    columns = build_columns(records, ("file_name", "image_file_name"))
    if label_key is None:
        candidates = [Column(header, cells) for header, cells in columns.items()]
        return build_table(source.path, rows, [True] * len(rows), candidates, source.group_column)

    for index, (row, record) in enumerate(zip(rows, records, strict=True)):
        location = f"line {row.number}"
        rows[index] = row._replace(
            labels=parse_labels(record.get(label_key), location),
            split=parse_split_cell(format_scalar(record.get("split")), location),
        )
    extra_columns = {key: columns[key] for key in columns if key not in (label_key, "split")}
    return Table(source.path, rows, f"the Hugging Face column {label_key}", extra_columns)
