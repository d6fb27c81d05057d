"""Dataset issues: skipped files and other conditions that are reported to the user."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

logger = logging.getLogger("edgeclf")

_MAX_LOGGED_CASES = 5


class IssueType(NamedTuple):
    key: str
    """Stored under `audit` in the metrics file. It must not change when `title` is reworded."""
    title: str
    is_problem: bool = True


class IssueCase(NamedTuple):
    text: str
    files: tuple[str, ...] = ()
    """The `Sample.name` of each image involved."""


class DatasetIssue(NamedTuple):
    """The fields of an `IssueType`, with all of its occurrences."""

    key: str
    title: str
    is_problem: bool
    cases: list[IssueCase]


BROKEN_LINKS = IssueType("Links to nothing, left out", "Broken symbolic links, skipped")
CASE_VARIANT_CLASSES = IssueType(
    "Classes that differ only in letter case, kept apart",
    "Classes that differ only in letter case, not merged",
)
CONFLICTING_ROWS = IssueType(
    "Pictures that the table gives two labels, left out", "Images with conflicting rows, skipped"
)
DAMAGED_VIDEOS = IssueType("Clips that could not be read in full", "Videos with decoding errors")
DISPUTED_IMAGES = IssueType("disputed_images", "Images whose annotators disagree, skipped")
DUPLICATE_ROWS = IssueType("Rows that repeat another, left out", "Duplicate rows, skipped")
EMPTY_CLASSES = IssueType("Empty class folders, left out", "Empty class directories, skipped")
EXTENSIONLESS_FILES = IssueType(
    "Files with no extension, left out; add one to any picture",
    "Files with no extension, skipped; add one if the file is an image",
)
IMAGES_OUTSIDE_CLASSES = IssueType(
    "Pictures outside any class folder, left out", "Images outside any class directory, skipped"
)
IMAGES_WITHOUT_ROW = IssueType("Pictures with no row, left out", "Images with no row, skipped")
IMAGES_WITHOUT_GROUP = IssueType("images_without_group", "Images with no value in the group column")
IMAGES_WITHOUT_PREFIX = IssueType(
    "images_without_prefix", "Images with no class name as a prefix, skipped"
)
MERGED_LABELS = IssueType(
    "Labels that differ only in letter case or spacing, merged",
    "Labels that differ only in letter case or whitespace, merged",
)
MISSING_IMAGES = IssueType(
    "Rows whose picture is missing, left out", "Rows whose image is missing, skipped"
)
NESTED_COPIES = IssueType("nested_copies", "Nested copies of the dataset, skipped")
UNLABELED_CLASSES = IssueType("unlabeled_classes", "Read as unlabeled; rename it if it is a class")
UNLABELED_ROWS = IssueType("Rows with no label, left out", "Rows with no label, skipped")
UNREADABLE_DIRECTORIES = IssueType(
    "Folders that cannot be opened, left out", "Unreadable directories, skipped"
)
UNSUPPORTED_FILES = IssueType("Files of other kinds, left out", "Unsupported file types, skipped")
UNUSED_COLUMNS = IssueType("unused_columns", "Unused columns")
UNUSED_TABLES = IssueType("Tables, not used", "Unused tables")

# Only problems are stored, so the keys of these notices appear in no file.
HIDDEN_FILES = IssueType("hidden_files", "Hidden and system files, skipped", False)
LIVE_PHOTO_VIDEOS = IssueType("live_photo_videos", "Videos of Live Photos, skipped", False)
MASKS = IssueType("masks", "Segmentation masks, skipped", False)
NEGATIVE_IMAGES = IssueType("negative_images", "Images with no positive label", False)
SAMPLED_VIDEOS = IssueType("sampled_videos", "Videos sampled into frames", False)


def collect_issues(
    cases_by_type: Mapping[IssueType, Iterable[str | IssueCase]],
) -> list[DatasetIssue]:
    """Return an issue for each type that has at least one case, in the mapping's order."""
    issues = []
    for issue_type, raw_cases in cases_by_type.items():
        if cases := [IssueCase(case) if isinstance(case, str) else case for case in raw_cases]:
            issues.append(DatasetIssue(*issue_type, cases))
    return issues


def log_issues(issues: list[DatasetIssue]) -> None:
    for issue in issues:
        if not issue.is_problem:
            logger.info("%s: %d", issue.title, len(issue.cases))
            continue
        logger.warning("%s: %d", issue.title, len(issue.cases))
        for case in issue.cases[:_MAX_LOGGED_CASES]:
            logger.warning("    %s", case.text)
        if len(issue.cases) > _MAX_LOGGED_CASES:
            logger.warning("    and %d more", len(issue.cases) - _MAX_LOGGED_CASES)
