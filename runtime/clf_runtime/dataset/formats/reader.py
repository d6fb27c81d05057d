"""Reading of one annotation file, by the first format reader that recognizes it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from clf_runtime.dataset.formats import (
    cvat,
    edge_impulse,
    hugging_face,
    label_studio,
    vertex_ai,
    visa,
)
from clf_runtime.dataset.formats.source import AnnotationSource
from clf_runtime.dataset.formats.unsupported import is_annotation_text
from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.dataset.tables.reader import TABLE_SUFFIXES, parse_table, read_text_sample
from clf_runtime.dataset.tables.table import Table, resolve_rows
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES


class UnsupportedFormatError(DataError):
    """No reader recognizes the file."""


def _read_generic_table(source: AnnotationSource) -> Table:
    return parse_table(source.path, source.csv_lines, source.resolver, source.group_column)


_CSV_READERS = (label_studio.read_csv, vertex_ai.read_csv, visa.read_csv, _read_generic_table)
# A reader returns None for a file of another format, and raises for a faulty one of its own.
_READERS: dict[str, tuple[Callable[[AnnotationSource], Table | None], ...]] = {
    **dict.fromkeys(TABLE_SUFFIXES, _CSV_READERS),
    ".json": (label_studio.read_json,),
    ".jsonl": (hugging_face.read_metadata, vertex_ai.read_json_lines),
    ".labels": (edge_impulse.read_info_labels,),
    ".txt": (cvat.read_imagenet_list,),
    ".xml": (cvat.read_xml,),
}
ANNOTATION_SUFFIXES = tuple(_READERS)

_RESERVED_NAMES = (hugging_face.METADATA_FILE, edge_impulse.INFO_FILE)
_SIGNATURES = ('"annotation_id"', '"annotations"', '"imagegcsuri"', "<annotations>")


def is_annotation_file(path: Path, resolver: ImagePathResolver) -> bool:
    """Decide from the start of a file, so that unrelated JSON, XML and text is never parsed."""
    if path.suffix.lower() in TABLE_SUFFIXES or path.name.lower() in _RESERVED_NAMES:
        return True
    try:
        sample = read_text_sample(path)
    except OSError:  # The dataset reader reports it with the other skipped files.
        return False
    lowercase_sample = sample.lower()
    if not any(suffix in lowercase_sample for suffix in IMAGE_SUFFIXES + VIDEO_SUFFIXES):
        return False
    return (
        any(signature in lowercase_sample for signature in _SIGNATURES)
        or (path.suffix.lower() == ".txt" and path.with_name(cvat.CLASS_NAMES_FILE).is_file())
        or is_annotation_text(path, sample, resolver)
    )


def read_annotations(
    path: Path, display_name: str, resolver: ImagePathResolver, group_column: str | None
) -> Table:
    """Raises `NoLabelsError` if a CSV file lists no images. Errors start with `display_name`."""
    source = AnnotationSource(path, resolver, group_column)
    try:
        for read_format in _READERS[path.suffix.lower()]:
            if table := read_format(source):
                return replace(table, rows=list(resolve_rows(table, resolver)))
        raise UnsupportedFormatError(
            "it is not in a supported annotation format; convert it to a CSV with the columns "
            "file and label"
        )
    except DataError as error:
        if str(error).startswith(str(path)):
            raise
        raise type(error)(f"{display_name}: {error}") from error
    except OSError as error:
        raise DataError(f"cannot read {display_name}: {error.strerror}") from error
