"""Groups of samples that must stay in one split: rows with one value, and recordings."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from clf_runtime.console import format_command
from clf_runtime.dataset.issues import UNUSED_COLUMNS, DatasetIssue, IssueType, collect_issues
from clf_runtime.dataset.label_assignment import PathFormatter
from clf_runtime.dataset.manifest import Sample
from clf_runtime.dataset.tables.column_detection import find_header
from clf_runtime.dataset.tables.table import Table
from clf_runtime.errors import DataError
from clf_runtime.text import format_truncated_list

FRAME_TIME_FORMAT = "%Y%m%d-%H%M%S-%f"
RECORDING_ID_LENGTH = 8

# A saved frame is named by its time, and then its recording's id or else four random digits.
_FRAME_NAME = re.compile(
    rf"(?P<time>\d{{8}}-\d{{6}}-\d{{6}})-"
    rf"(?:(?P<recording>[0-9a-f]{{{RECORDING_ID_LENGTH}}})|[0-9a-f]{{4}})\.jpg"
)
_MAX_FRAME_INTERVAL = timedelta(seconds=2)
_MAX_LISTED_COLUMNS = 20
_GROUP_HEADER = re.compile(r"group|site|cam|patient|subject|session|location|device|lot", re.I)


def read_column_groups(tables: list[Table], group_column: str, source_name: str) -> dict[Path, str]:
    """Return the value of `group_column` for each image that has one."""
    if not tables:
        raise DataError(
            f"--group-column {group_column} needs an annotation table, and {source_name} has "
            f"none; add a CSV with the columns file and {group_column}"
        )
    headers = [find_header(table.extra_columns, group_column) for table in tables]
    if not any(headers):
        names = list(dict.fromkeys(name for table in tables for name in table.extra_columns))
        raise DataError(
            f"--group-column {group_column} is not a column with values in {source_name}; besides "
            "file, label and split, its columns are: "
            f"{format_truncated_list(names, _MAX_LISTED_COLUMNS) or 'none'}"
        )
    groups: dict[Path, str] = {}
    for table, header in zip(tables, headers, strict=True):
        for row, value in zip(
            table.rows, table.extra_columns[header] if header else (), strict=False
        ):
            if row.path and value and groups.setdefault(row.path, value) != value:
                raise DataError(
                    f"{row.file_cell} has two values of {header}, {groups[row.path]!r} and "
                    f"{value!r}; keep one"
                )
    return groups


def collect_unused_columns(tables: list[Table], format_path: PathFormatter) -> list[DatasetIssue]:
    """An unused column with repeated values is a problem, since it may reveal data leakage."""
    cases = []
    unique_headers: dict[str, None] = {}
    for table in tables:
        columns = table.extra_columns
        repeating = [name for name, cells in columns.items() if _has_several_groups(cells)]
        if not repeating:
            unique_headers |= dict.fromkeys(columns)
            continue
        suggestion = next(filter(_GROUP_HEADER.search, repeating), repeating[0])
        cases.append(
            f"{format_path(table.path)}: {format_truncated_list([*columns], _MAX_LISTED_COLUMNS)}; "
            "to keep the images of one site, camera or patient in one split, pass "
            f"{format_command(['--group-column', suggestion])}"
        )
    title = f"Unused columns ({format_truncated_list([*unique_headers], _MAX_LISTED_COLUMNS)})"
    notice = IssueType(UNUSED_COLUMNS.key, title, is_problem=False)
    return collect_issues({UNUSED_COLUMNS: cases} if cases else {notice: unique_headers})


def _has_several_groups(cells: Sequence[str]) -> bool:
    values = list(filter(None, cells))
    return 1 < len(set(values)) < len(values)


def assign_recording_groups(samples: list[Sample]) -> list[Sample]:
    """Group the frames that the web UI recorded, unless they already have a group.

    Frames whose names have no recording id are grouped by the intervals between their times.
    """
    groups: dict[int, str] = {}
    timed_frames = defaultdict(list)
    for index, sample in enumerate(samples):
        if sample.group or not (match := _FRAME_NAME.fullmatch(sample.path.name)):
            continue
        if match["recording"]:
            groups[index] = f"recording {match['recording']}"
            continue
        with suppress(ValueError):
            time = datetime.strptime(match["time"], FRAME_TIME_FORMAT)
            timed_frames[sample.label].append((time, index))
    for frames in map(sorted, timed_frames.values()):
        for (previous_time, previous_index), (time, index) in pairwise(frames):
            if time - previous_time <= _MAX_FRAME_INTERVAL:
                name = f"recording {samples[previous_index].path.stem}"
                groups[index] = groups.setdefault(previous_index, name)
    return [
        sample._replace(group=groups[index]) if index in groups else sample
        for index, sample in enumerate(samples)
    ]
