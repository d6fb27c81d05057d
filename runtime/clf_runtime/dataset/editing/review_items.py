"""The label issues and dataset issues of a metrics file that are still unresolved."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from clf_runtime.dataset import issues
from clf_runtime.dataset.editing.directory_index import (
    MEDIA_SUFFIXES,
    DatasetIndex,
    compute_digest,
)
from clf_runtime.dataset.editing.rename_journal import to_revision

_ISSUE_TITLES = {
    issue.key: issue.title for issue in vars(issues).values() if isinstance(issue, issues.IssueType)
}
# Each line of these issues is a path.
_PATH_ISSUE_KEYS = {
    issues.BROKEN_LINKS.key,
    issues.EMPTY_CLASSES.key,
    issues.EXTENSIONLESS_FILES.key,
    issues.IMAGES_OUTSIDE_CLASSES.key,
    issues.NESTED_COPIES.key,
    issues.UNREADABLE_DIRECTORIES.key,
    issues.UNSUPPORTED_FILES.key,
}
_FILE_ERROR_LINE = re.compile(
    rf"(?P<name>.+?(?:{'|'.join(map(re.escape, MEDIA_SUFFIXES))})): (?P<error>.+)", re.IGNORECASE
)


class SuspectLabel(NamedTuple):
    path: Path
    suggested_label: str


class FileGroup(NamedTuple):
    paths: list[Path]
    error_message: str = ""


class ReviewItem(NamedTuple):
    """A dataset issue, with groups of files to resolve and lines of text."""

    title: str
    file_groups: list[FileGroup]
    lines: list[str]


def get_training_revision(metrics: dict[str, Any]) -> int:
    """Return the revision at which training read the dataset, or 0 if that is not known."""
    return to_revision(metrics.get("start_time", 0))


class ReviewList:
    """Follows the classes that were renamed or merged since `metrics` was written."""

    def __init__(self, index: DatasetIndex, metrics: dict[str, Any]) -> None:
        self._index, self._metrics = index, metrics
        self._revision = get_training_revision(metrics)
        self._accepted_digests = set(self._read_accepted_digests())

    def list_label_issues(self) -> list[SuspectLabel]:
        suspects = []
        records = self._metrics.get("suspects", [])
        suggestions = self._index.resolve_model_classes(
            {record["suggested"] for record in records}, self._revision
        )
        layout = self._index.get_layout()
        for record in records:
            for path in self._find_unresolved_paths([record["file"]]):
                class_split, suggestion = layout.find_class(path), suggestions[record["suggested"]]
                if class_split and class_split.label != suggestion:
                    suspects.append(SuspectLabel(path, suggestion))
        return suspects

    def list_audit_issues(self) -> list[ReviewItem]:
        items = []
        for key, lines in self._metrics.get("audit", {}).items():
            name_groups = self._metrics.get("audit_files", {}).get(key, [])
            groups = [FileGroup(self._find_unresolved_paths(names)) for names in name_groups]
            text_lines = []
            for line in [] if name_groups else lines:
                if key in _PATH_ISSUE_KEYS:
                    if self._is_path_issue_open(key, line):
                        text_lines.append(line)
                elif match := _FILE_ERROR_LINE.fullmatch(line):
                    paths = self._find_unresolved_paths([match["name"]])
                    groups.append(FileGroup(paths, match["error"]))
                else:
                    text_lines.append(line)
            groups = [group for group in groups if group.paths]
            if groups or text_lines:
                items.append(ReviewItem(_ISSUE_TITLES.get(key, key), groups, text_lines))
        return items

    def _is_path_issue_open(self, key: str, name: str) -> bool:
        paths = (self._index.root / path for _, path in self._list_candidates(name, 1))
        if (path := next(filter(os.path.lexists, paths), None)) is None:
            return False
        return key != issues.EMPTY_CLASSES.key or not any(
            contents.file_names for contents in self._index.list_tree(path)
        )

    def _find_unresolved_paths(self, sample_names: list[str]) -> list[Path]:
        """Return no paths if a sample has been moved, or a reviewer has accepted the group."""
        matches = [match for name in sample_names if (match := self._find_sample(name))]
        paths = [path for _, path in matches]
        digests = {
            compute_digest(sorted(original_name for original_name, _ in matches)),
            compute_digest(sorted(map(self._index.get_relative_name, paths))),
        }
        is_resolved = len(paths) < len(sample_names) or digests & self._accepted_digests
        return [] if is_resolved else paths

    def _find_sample(self, sample_name: str) -> tuple[str, Path] | None:
        """Return the sample's relative name at training time, and its current path."""
        for original_name, name in self._list_candidates(sample_name, 2):
            with suppress(FileNotFoundError):
                return original_name, self._index.resolve_media_path(name)
        return None

    def _list_candidates(self, sample_name: str, min_depth: int) -> Iterator[tuple[str, str]]:
        """Match the end of the path, since training may have read a zip archive of the dataset."""
        path = PurePosixPath(sample_name.replace("\\", "/"))
        if Path(path).is_relative_to(self._index.root):
            names = [self._index.get_relative_name(Path(path))]
        else:
            starts = range(int(path.is_absolute()), len(path.parts) - min_depth + 1)
            names = ["/".join(path.parts[start:]) for start in starts]
        for name in names:
            for revision in (self._revision, 0):  # As in `resolve_model_classes`.
                yield name, self._index.journal.resolve_path(name, revision)

    def _read_accepted_digests(self) -> Iterable[str]:
        """A marker is named by the digest of its paths, and may list them with their revision."""
        for marker_path in self._index.accepted_directory.glob("*"):
            yield marker_path.name
            with suppress(OSError, ValueError, TypeError, KeyError):
                record = json.loads(marker_path.read_bytes())
                resolve_path, revision = self._index.journal.resolve_path, record["revision"]
                yield compute_digest(sorted(resolve_path(n, revision) for n in record["paths"]))
