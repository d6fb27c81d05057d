"""The marker file with which the web UI keeps an edited dataset's layout unambiguous."""

import os
from pathlib import Path

LAYOUT_MARKER = ".classes"


def has_layout_marker(directory: Path) -> bool:
    """Whether the subdirectories of `directory` are classes, whatever their names and contents."""
    return os.path.lexists(directory / LAYOUT_MARKER)
