"""The input of a format reader, and the conversions that the readers share."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.dataset.tables.reader import Line, parse_csv, read_table_text, split_lines
from clf_runtime.errors import DataError, get_first_line


@dataclass(frozen=True)
class AnnotationSource:
    """A file that is read and parsed once, however many readers inspect it."""

    path: Path
    resolver: ImagePathResolver
    group_column: str | None

    @cached_property
    def text(self) -> str:
        return read_table_text(self.path, self.resolver)

    @cached_property
    def csv_lines(self) -> list[Line]:
        return parse_csv(self.text, self.resolver)

    @cached_property
    def json_value(self) -> Any:
        return _parse_json(self.text, "it")

    def iterate_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the stripped text of each line that is not blank."""
        lines = enumerate(map(str.strip, split_lines(self.text)), 1)
        return ((number, line) for number, line in lines if line)

    def iterate_json_lines(self) -> Iterator[tuple[int, Any]]:
        for number, line in self.iterate_lines():
            yield number, _parse_json(line, f"line {number}")


def _parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{location} is not valid JSON ({get_first_line(error)})") from error


def format_scalar(value: object) -> str:
    """Return a JSON value as a table cell, which is empty for null, NaN, a list or an object."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, str | int | float) or value != value:
        return ""
    return str(value).strip().encode(errors="backslashreplace").decode()


def parse_labels(value: object, location: str) -> tuple[str, ...] | None:
    """Convert one label or a list of labels. Null and the empty string are unlabeled."""
    values = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in values):
        raise DataError(f"{location}: expected a label or a list of labels, got {value!r:.60}")
    labels = tuple(dict.fromkeys(filter(None, map(format_scalar, values))))
    return labels if labels or isinstance(value, list) else None


def build_columns(
    records: Sequence[Mapping[str, object]], excluded_keys: Collection[str] = ()
) -> dict[str, list[str]]:
    """Return the cells of each key that has a scalar value in some record."""
    keys = dict.fromkeys(key for record in records for key in record if key not in excluded_keys)
    # Sparse records are padded, which must not make memory use quadratic.
    if len(keys) * len(records) > max(1_000_000, 20 * sum(map(len, records))):
        raise DataError(f"its records have {len(keys):,} different keys; remove the unused ones")
    columns = {key: [format_scalar(record.get(key)) for record in records] for key in keys}
    return {key: cells for key, cells in columns.items() if any(cells)}


def create_detection_error(annotation_type: str) -> DataError:
    return DataError(
        f"it has {annotation_type}, which are for detection or segmentation; export one label "
        "or a list of labels per image, or remove the file to use class directories"
    )
