"""Defaults shared by the Python API and `clf-run`, whose `--help` must not import NumPy."""

from typing import Literal

UnknownPolicy = Literal["report", "keep-state"]

DEFAULT_TOP_K = 5
DEFAULT_THRESHOLD = 0.0
DEFAULT_NOVELTY_LIMIT = 1.0
DEFAULT_HOLD_SECONDS = 0.5
DEFAULT_UNKNOWN_POLICY: UnknownPolicy = "report"
DEFAULT_RETENTION_DAYS = 14.0
MAX_KEEP_STATE_SECONDS = 60
