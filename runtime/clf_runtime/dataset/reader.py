"""The dataset reader, for a directory, a zip archive or an annotation file."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from clf_runtime.dataset import issues
from clf_runtime.dataset.directory_layout import UNLABELED_DIRECTORY
from clf_runtime.dataset.formats.reader import (
    ANNOTATION_SUFFIXES,
    is_annotation_file,
    read_annotations,
)
from clf_runtime.dataset.frame_extraction import extract_frames
from clf_runtime.dataset.groups import (
    assign_recording_groups,
    collect_unused_columns,
    read_column_groups,
)
from clf_runtime.dataset.issues import DatasetIssue, IssueType, collect_issues
from clf_runtime.dataset.label_assignment import (
    LabeledFile,
    PathFormatter,
    resolve_table_labels,
    separate_unlabeled_files,
)
from clf_runtime.dataset.label_source import read_annotation_files, resolve_labels
from clf_runtime.dataset.manifest import DatasetManifest, Sample
from clf_runtime.dataset.masks import find_masks
from clf_runtime.dataset.tables.path_resolver import ImagePathResolver
from clf_runtime.dataset.tables.reader import TABLE_SUFFIXES
from clf_runtime.dataset.zip_archive import extract_zip, is_zip
from clf_runtime.errors import DataError
from clf_runtime.file_io import PathLike
from clf_runtime.images.discovery import ANY_SUFFIX, VIDEO_SUFFIXES, is_image, walk_files
from clf_runtime.parallel import count_usable_cpus, map_chunks

DISPLAY_NAMES_FILE = "cat_to_name.json"


@dataclass
class _PathsByType:
    media: list[Path] = field(default_factory=list)
    unlabeled: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)
    documents: list[Path] = field(default_factory=list)
    """Files with one of `ANNOTATION_SUFFIXES`."""
    display_names: list[Path] = field(default_factory=list)
    unsupported: list[Path] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)


def read_dataset(source: PathLike, group_column: str | None = None) -> DatasetManifest:
    """Account for every file as a sample or an issue. Raises `DataError` on any ambiguity.

    `group_column` names the column of an annotation file that fills `Sample.group`.
    """
    input_path = Path(source)
    is_table = input_path.is_file() and input_path.suffix.lower() in ANNOTATION_SUFFIXES
    if not (is_table or is_zip(input_path) or input_path.is_dir()):
        raise DataError(_describe_source_error(input_path))
    source_path = input_path.parent if is_table else input_path
    root = extract_zip(source_path) if is_zip(source_path) else source_path

    def format_path(path: Path) -> str:
        if root is source_path:
            return str(path)
        return str(source_path.joinpath(*path.parts[len(root.parts) :]))

    paths = _collect_paths(root)
    resolver = ImagePathResolver(root, paths.media)
    if is_table:
        tables = [read_annotations(input_path, str(input_path), resolver, group_column)]
        if tables[0].label_error:
            raise DataError(f"{input_path}: {tables[0].label_error}")
        assignment = resolve_table_labels(tables, paths.media, format_path)
    else:
        table_paths = _select_annotation_files(paths.documents, resolver)
        files = read_annotation_files(table_paths, resolver, format_path, group_column)
        assignment = resolve_labels(resolver, paths.masks, files, format_path, is_zip(source_path))
        tables = files.tables
        if assignment.has_class_directories:
            tables = [
                replace(table, extra_columns={**table.extra_columns, **table.guessed_columns})
                for table in tables
            ]
        used_paths = {*table_paths, *(table.class_names_path for table in tables)}
        paths.unsupported += [path for path in paths.documents if path not in used_paths]
    assignment, unlabeled_paths = separate_unlabeled_files(assignment)

    if group_column:
        groups = read_column_groups(tables, group_column, str(input_path))
        names = [format_path(file.path) for file in assignment.files if file.path not in groups]
        group_issues = collect_issues({issues.IMAGES_WITHOUT_GROUP: names})
    else:
        groups, group_issues = {}, collect_unused_columns(tables, format_path)
    samples, video_issues = _build_samples(assignment.files, groups, format_path)
    samples += [
        Sample(path, format_path(path), None, "unlabelled", group=groups.get(path))
        for path in paths.unlabeled + unlabeled_paths
        if is_image(path.name)
    ]
    return DatasetManifest(
        source_path,
        assignment.description,
        assign_recording_groups(samples),
        assignment.issues + group_issues + video_issues + _collect_file_issues(paths, format_path),
        min(paths.display_names, key=lambda path: len(path.parts), default=None),
        assignment.has_class_directories,
        input_path if is_table else None,
        group_column,
    )


def resolve_sample_path(source: Path, relative_name: str) -> Path | None:
    """Return the file to decode for a `Sample.name` that is relative to `source`."""
    path = (extract_zip(source) if is_zip(source) else source) / relative_name
    if path.is_file():
        return path
    video_name, _, frame_number = path.name.rpartition("#")
    if not video_name.lower().endswith(VIDEO_SUFFIXES):
        return None
    frame_paths, _ = extract_frames(path.with_name(video_name))
    return next((frame for frame in frame_paths if frame.stem == frame_number), None)


def _describe_source_error(path: Path) -> str:
    if path.is_file() and path.suffix.lower() in (".xls", ".xlsx", ".ods", ".numbers"):
        return f"{path} is a spreadsheet; save it as CSV"
    reason = (
        "is not a directory, zip archive or annotation file" if path.exists() else "does not exist"
    )
    return f"{path} {reason}; pass a directory with one subdirectory per class"


def _collect_paths(root: Path) -> _PathsByType:
    paths, root_depth = _PathsByType(), len(root.parts)
    for path in walk_files(root, ANY_SUFFIX, on_hidden=paths.hidden.append):
        name = path.name.lower()
        if is_image(name) and UNLABELED_DIRECTORY in path.parts[root_depth:]:
            paths.unlabeled.append(path)
        elif is_image(name) or name.endswith(VIDEO_SUFFIXES):
            paths.media.append(path)
        elif name == DISPLAY_NAMES_FILE:
            paths.display_names.append(path)
        elif name.endswith(ANNOTATION_SUFFIXES) and path.is_file():
            paths.documents.append(path)
        else:
            paths.unsupported.append(path)
    paths.masks = find_masks(root, paths.media)
    if masks := set(paths.masks):
        paths.media = [path for path in paths.media if path not in masks]
    return paths


def _select_annotation_files(paths: list[Path], resolver: ImagePathResolver) -> list[Path]:
    """Sidecar files, which describe the one image that they are named for, are not opened."""
    sidecars = {
        path
        for path in paths
        if path.suffix.lower() not in TABLE_SUFFIXES and resolver.has_image(path.stem)
    }
    return [
        path
        for path in paths
        if not (len(sidecars) > 1 and path in sidecars) and is_annotation_file(path, resolver)
    ]


def _build_samples(
    files: list[LabeledFile], groups: dict[Path, str], format_path: PathFormatter
) -> tuple[list[Sample], list[DatasetIssue]]:
    """Create one sample per image and one per extracted video frame."""
    videos = [file.path for file in files if file.path.name.lower().endswith(VIDEO_SUFFIXES)]
    # Building and hashing paths is slow on large datasets, so it is skipped if there is no video.
    stems = {file.path.with_suffix("") for file in files if videos and is_image(file.path.name)}
    live_photo_videos = {
        path for path in videos if path.suffix.lower() == ".mov" and path.with_suffix("") in stems
    }
    videos = [path for path in videos if path not in live_photo_videos]
    results = map_chunks(
        lambda chunk: list(map(extract_frames, chunk)), videos, count_usable_cpus(), 1
    )
    extractions = dict(zip(videos, results, strict=True))

    samples, frame_counts, video_errors = [], [], []
    for path, label, split, labels in files:
        name, group = format_path(path), groups.get(path) if groups else None
        if extractions and path in extractions:
            frame_paths, error_message = extractions[path]
            for frame in frame_paths:
                frame_name = f"{name}#{frame.stem}"
                samples.append(Sample(frame, frame_name, label, split, name, labels, group or name))
            if frame_paths:
                frame_counts.append(f"{name}: {len(frame_paths)}")
            if error_message:
                video_errors.append(f"{name}: {error_message}")
        elif not (live_photo_videos and path in live_photo_videos):
            samples.append(Sample(path, name, label, split, None, labels, group))
    cases = {
        issues.SAMPLED_VIDEOS: frame_counts,
        issues.DAMAGED_VIDEOS: video_errors,
        issues.LIVE_PHOTO_VIDEOS: [format_path(path) for path in sorted(live_photo_videos)],
    }
    return samples, collect_issues(cases)


def _collect_file_issues(paths: _PathsByType, format_path: PathFormatter) -> list[DatasetIssue]:
    cases: dict[IssueType, list[str]] = {
        issues.BROKEN_LINKS: [],
        issues.UNREADABLE_DIRECTORIES: [],
        issues.EXTENSIONLESS_FILES: [],
        issues.UNSUPPORTED_FILES: [],
        issues.MASKS: [format_path(path) for path in paths.masks],
        issues.HIDDEN_FILES: [format_path(path) for path in paths.hidden],
    }
    for path in paths.unsupported:
        if not os.path.exists(path):  # noqa: PTH110
            issue_type = issues.BROKEN_LINKS
        elif path.is_dir():
            issue_type = issues.UNREADABLE_DIRECTORIES
        elif path.suffix[1:2].isalpha():
            issue_type = issues.UNSUPPORTED_FILES
        else:  # A file named `scan.001` or `frame` may be an image.
            issue_type = issues.EXTENSIONLESS_FILES
        cases[issue_type].append(format_path(path))
    return collect_issues(cases)
