"""Label Studio's exports of a Choices control: JSON, JSON-MIN, CSV and TSV."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from clf_runtime.dataset.formats.source import (
    AnnotationSource,
    build_columns,
    create_detection_error,
    format_scalar,
    parse_labels,
)
from clf_runtime.dataset.tables.column_detection import LABEL_HEADERS, normalize_header
from clf_runtime.dataset.tables.table import Row, Table, parse_split_cell
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import is_image, is_video
from clf_runtime.text import format_truncated_list

_SIGNATURE_KEYS = {"annotation_id", "annotator"}
_BOOKKEEPING_KEYS = {
    *_SIGNATURE_KEYS,
    *("id", "created_at", "updated_at", "lead_time", "agreement", "history"),
}
_KEYS_BY_HEADER = {normalize_header(key): key for key in (*_BOOKKEEPING_KEYS, "split")}
_CHOICE_KEYS = {"choice", "choices", *LABEL_HEADERS}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")

Record = dict[str, Any]


@dataclass
class _Task:
    number: int
    data: Record
    annotations: list[Record] = field(default_factory=list)
    """One per annotator. Each maps the name of a control to its choices."""


def read_csv(source: AnnotationSource) -> Table | None:
    lines = source.csv_lines
    for index, (_, cells) in enumerate(lines[:10]):
        header = [_KEYS_BY_HEADER.get(normalize_header(cell), cell) for cell in cells]
        if _SIGNATURE_KEYS.issubset(header):
            records = {
                number: dict(zip(header, map(_decode_cell, row), strict=False))
                for number, row in lines[index + 1 :]
                if row != cells
            }
            return _read_flat_records(source, records, "line")
    return None


def read_json(source: AnnotationSource) -> Table | None:
    if not source.text.lstrip().startswith("["):
        return None
    entries = source.json_value
    records = {number: entry for number, entry in enumerate(entries, 1) if isinstance(entry, dict)}
    if any(record.keys() >= _SIGNATURE_KEYS for record in records.values()):
        return _read_flat_records(source, records, "task")
    if not any(record.keys() >= {"data", "annotations"} for record in records.values()):
        return None
    tasks = [_parse_task(entry, number) for number, entry in enumerate(entries, 1)]
    controls = [name for task in tasks for annotation in task.annotations for name in annotation]
    if not controls and '"original_width"' in source.text:
        raise create_detection_error("regions and no choices")
    return _build_table(source, tasks, _select_control(controls), "task")


def _parse_task(entry: object, number: int) -> _Task:
    match entry:
        case {"data": dict(data), "annotations": list(annotations)}:
            task = _Task(number, data)
        case {"data": dict(data)}:
            return _Task(number, data)
        case _:
            raise DataError(f"task {number} has no `data` object")
    for annotation in annotations:
        match annotation:
            case {"was_cancelled": True}:
                continue
            case {"result": list(results)}:
                task.annotations.append(dict(filter(None, map(_parse_result, results))))
            case _:
                raise DataError(f"task {number} has an annotation with no `result` list")
    return task


def _parse_result(result: object) -> tuple[str, object] | None:
    match result:
        case {"original_width": _}:  # The choices of one region.
            return None
        case {"from_name": str(control), "value": {"choices": choices}}:
            return control, choices
    return None


def _decode_cell(cell: str) -> object:
    """Several choices, and regions, are JSON inside the cell."""
    if cell.startswith(("{", "[{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def _read_flat_records(source: AnnotationSource, records: dict[int, Record], noun: str) -> Table:
    """A record is one annotation, with the task's data and the controls as sibling keys."""
    for record in records.values():
        for key, value in record.items():
            if isinstance(value, dict) and "choices" in value:
                record[key] = parse_labels(value["choices"], key)
    cells = [(key, value) for record in records.values() for key, value in record.items() if value]
    region_keys = {key for key, value in cells if isinstance(value, list | dict)}
    excluded_keys = {*_BOOKKEEPING_KEYS, *region_keys, "split", source.group_column}
    excluded_keys.add(_find_image_key(records.values()))
    controls = [key for key, _ in cells if key not in excluded_keys]
    if region_keys - _BOOKKEEPING_KEYS and not _CHOICE_KEYS & set(map(normalize_header, controls)):
        raise create_detection_error("regions or a taxonomy, and no choices")
    control = _select_control(controls)

    tasks: dict[str, _Task] = {}
    for number, record in records.items():
        task_id = format_scalar(record.get("id")) or f"#{number}"
        task = tasks.setdefault(task_id, _Task(number, record))
        choices = record.pop(control, None)
        if choices or format_scalar(record.get("annotation_id")):
            task.annotations.append({control: list(choices) if type(choices) is tuple else choices})
    return _build_table(source, list(tasks.values()), control, noun)


def _select_control(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    candidates = [name for name in names if normalize_header(name) in _CHOICE_KEYS] or names
    if not candidates:
        raise DataError("no task has choices; annotate with a Choices control, and export again")
    if len(candidates) > 1 and "label" not in candidates:
        raise DataError(
            f"the labels could be in {format_truncated_list(candidates)}; rename one to `label`"
        )
    return candidates[0] if len(candidates) == 1 else "label"


def _find_image_key(records: Iterable[Record]) -> str:
    counts = Counter(
        key
        for record in records
        for key, value in record.items()
        if isinstance(value, str) and (is_image(path := _parse_url(value)) or is_video(path))
    )
    if not counts:
        raise DataError("no task has the path of an image")
    return "image" if "image" in counts else counts.most_common(1)[0][0]


def _parse_url(url: str) -> str:
    """Return the path of a local-files URL, an upload or a storage URL."""
    path, _, query = url.partition("?")
    if query.startswith("d="):
        return unquote(query.removeprefix("d="))
    return unquote(path).split("://")[-1] if path.startswith("/") or "://" in path else url


def _build_table(source: AnnotationSource, tasks: list[_Task], control: str, noun: str) -> Table:
    image_key = _find_image_key(task.data for task in tasks)
    local_names = {_sanitize_name(path.name): path.name for path in source.resolver.image_paths}
    rows, disputed_files = [], []
    for task in tasks:
        location, path = f"{noun} {task.number}", _parse_url(str(task.data.get(image_key, "")))
        name = path.rpartition("/")[2]
        if "/upload/" in path and not source.resolver.has_image(name):
            name = _UPLOAD_PREFIX.sub("", name)
            name = name if source.resolver.has_image(name) else local_names.get(name, name)
        votes = Counter(
            tuple(sorted(parse_labels(annotation.get(control), location) or ()))
            for annotation in task.annotations
        )
        labels = next((labels for labels in votes if 2 * votes[labels] > votes.total()), None)
        if votes and labels is None:
            disputed_files.append(path)
        split = parse_split_cell(format_scalar(task.data.get("split")), location)
        rows.append(Row(task.number, path, labels, split, name))
    columns = build_columns([task.data for task in tasks], {*_BOOKKEEPING_KEYS, image_key, "split"})
    description = f"the Label Studio choices named {control}"
    return Table(source.path, rows, description, columns, noun, disputed_files=disputed_files)


def _sanitize_name(name: str) -> str:
    """Return the name under which Label Studio stores an uploaded file, without its prefix."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))
