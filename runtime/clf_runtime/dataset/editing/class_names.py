"""Class names as portable directory names that cannot escape the dataset root."""

import re

from clf_runtime.dataset.directory_layout import is_unlabeled_name, parse_split
from clf_runtime.dataset.formats.anomalib import is_normal_test_name
from clf_runtime.errors import DataError
from clf_runtime.images.discovery import is_visible

MAX_NAME_BYTES = 100

# A forbidden character, a trailing dot, or the first character of a Windows device name.
_NON_PORTABLE_CHARACTER = re.compile(
    r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|\.$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.I
)


def check_class_name(class_name: str) -> str:
    """Return `class_name` without surrounding whitespace, or raise `DataError`."""
    name = class_name.strip()
    if not name or _NON_PORTABLE_CHARACTER.search(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise DataError(
            f"class name {name!r} must be a valid directory name: 1 to {MAX_NAME_BYTES} bytes, "
            'with none of / \\ : * ? " < > | and no trailing dot'
        )
    if _is_reserved(name):
        raise DataError(f"class name {name!r} would be ignored by training; choose another name")
    if parse_split(name) or is_normal_test_name(name):
        raise DataError(f"class name {name!r} is also the name of a split; add a word to it")
    return name


def escape_file_name(name: str) -> str:
    """Percent-encode the characters that would make `name` non-portable or reserved."""
    name = _NON_PORTABLE_CHARACTER.sub(lambda match: _encode_character(match[0]), name)
    if _is_reserved(name):
        name = _encode_character(name[0]) + name[1:]
    return name.encode()[: 2 * MAX_NAME_BYTES].decode(errors="ignore")


def _is_reserved(name: str) -> bool:
    return not is_visible(name) or is_unlabeled_name(name)


def _encode_character(character: str) -> str:
    return f"%{ord(character):02X}"
