"""The `image_anno.csv` of one object of VisA, the Visual Anomaly dataset."""

import re

from clf_runtime.dataset.formats.anomalib import assign_one_class_splits
from clf_runtime.dataset.formats.source import AnnotationSource
from clf_runtime.dataset.tables.table import Row, Table
from clf_runtime.errors import DataError
from clf_runtime.spec import ANOMALY

_HEADER = {"image", "label", "mask"}
_SPLIT_TABLE_HEADER = {*_HEADER, "object", "split"}
_IMAGE_PATH = re.compile(r"data[/\\]images[/\\](normal|anomaly)[/\\]", re.IGNORECASE)


def read_csv(source: AnnotationSource) -> Table | None:
    """Every defect type is an anomaly, since a type has too few images to be a class."""
    lines = [line for line in source.csv_lines if len(line.cells) > 1]
    header = [cell.lower() for cell in lines[0].cells] if lines else []
    if len(lines) < 2 or not any(map(_IMAGE_PATH.search, lines[1].cells)):
        return None
    if set(header) == _SPLIT_TABLE_HEADER and source.path.parent.name == "split_csv":
        raise DataError("it lists every object of VisA; pass the directory of one object")
    if set(header) != _HEADER:
        return None
    rows = []
    for number, cells in lines[1:]:
        record = dict(zip(header, cells, strict=False))
        label = record.get("label", "").lower()
        labels = ("normal" if label == "normal" else ANOMALY,) if label else None
        rows.append(Row(number, record.get("image", ""), labels))
    splits = assign_one_class_splits([row.labels == ("normal",) for row in rows])
    rows = [row._replace(split=split) for row, split in zip(rows, splits, strict=True)]
    return Table(source.path, rows, "VisA format, with the anomalies as test images")
