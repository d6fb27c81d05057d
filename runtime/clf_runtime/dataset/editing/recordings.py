"""A class's recordings and clips, which are the units that belong in one split."""

from collections import defaultdict
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from clf_runtime.dataset.editing.directory_index import DatasetIndex
from clf_runtime.dataset.groups import FRAME_TIME_FORMAT, assign_recording_groups
from clf_runtime.dataset.manifest import Sample, Split
from clf_runtime.images.discovery import is_video


class Recording(NamedTuple):
    split: Split
    paths: list[Path]
    """The frames in chronological order, or one clip."""


def list_recordings(index: DatasetIndex, class_name: str) -> list[Recording]:
    """Newest first. A recording whose frames are in several splits is listed once for each."""
    samples, layout = [], index.get_layout()
    for contents in index.list_contents(class_name):
        split = index.find_split(contents.directory, layout)
        for name in reversed(contents.newest_first):
            path = contents.directory / name
            group = str(path) if is_video(name) else None
            samples.append(Sample(path, name, class_name, split, group=group))
    groups = defaultdict(list)
    for sample in assign_recording_groups(samples):
        if sample.group:
            groups[sample.group, sample.split].append(sample.path)
    recordings = [Recording(split, paths) for (_, split), paths in groups.items()]
    return sorted(recordings, key=lambda recording: recording.paths[0].name, reverse=True)


def parse_capture_time(name: str) -> float | None:
    """Return the Unix time in the name of a saved frame or of a trash subdirectory, if any."""
    with suppress(ValueError):
        capture_time = datetime.strptime(name.rpartition("-")[0], FRAME_TIME_FORMAT)
        return capture_time.replace(tzinfo=timezone.utc).timestamp()
    return None
