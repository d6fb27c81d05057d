"""Bounds the history by age and by size. It deletes rows, and never a file."""

import math
import shutil
import sqlite3
from pathlib import Path

from clf_runtime.file_io import MIN_FREE_BYTES
from clf_runtime.history.database import SECONDS_PER_HOUR, read_value
from clf_runtime.history.writer import MAX_CLOCK_DRIFT_SECONDS, Instant

MAX_DATABASE_BYTES = 1_000_000_000
SECONDS_PER_DAY = 24 * SECONDS_PER_HOUR

# Up to this many events, only snapshots are deleted to make room.
_MIN_KEPT_EVENTS = 1_000_000
_MIN_LOW_DISK_BYTES = 10_000_000
_EVENTS_PER_DELETION, _SNAPSHOTS_PER_DELETION = 500, 20


class RetentionPolicy:
    def __init__(
        self, directory: Path, retention_days: float, max_bytes: int = MAX_DATABASE_BYTES
    ) -> None:
        self._directory, self._max_bytes = directory, max_bytes
        self._retention_seconds = retention_days * SECONDS_PER_DAY
        self._low_disk_max_bytes: float | None = None
        self._trusted_instant: Instant | None = None

    def delete_expired_rows(self, connection: sqlite3.Connection, now: Instant) -> None:
        """Call it once before the first write, while the newest row is that of an earlier run."""
        cutoff = self._get_trusted_time(connection, now) - self._retention_seconds
        while _delete_oldest_events(connection, cutoff):
            connection.executescript("PRAGMA incremental_vacuum")
        with connection:
            for table in ("hourly_states", "hourly_predictions"):
                connection.execute(
                    f"DELETE FROM {table} WHERE hour < ?", [cutoff - SECONDS_PER_HOUR]
                )

    def enforce_size_limit(self, connection: sqlite3.Connection) -> None:
        """The freed pages stay in the file, for the next rows."""
        if shutil.disk_usage(self._directory).free >= MIN_FREE_BYTES:
            self._low_disk_max_bytes = None
        elif self._low_disk_max_bytes is None:  # From here on, new rows replace old ones.
            self._low_disk_max_bytes = max(_read_used_bytes(connection), _MIN_LOW_DISK_BYTES)
        max_bytes = min(self._max_bytes, self._low_disk_max_bytes or self._max_bytes)
        while _read_used_bytes(connection) > max_bytes:
            has_few_events = (
                read_value(connection, "SELECT count(*) FROM events") <= _MIN_KEPT_EVENTS
            )
            if has_few_events and _delete_oldest_snapshots(connection):
                continue
            if not _delete_oldest_events(connection, math.inf):
                return

    def _get_trusted_time(self, connection: sqlite3.Connection, now: Instant) -> float:
        """A clock that jumps ahead is ignored for a day, so that a wrong date deletes nothing."""
        if self._trusted_instant is None:
            last_time = read_value(connection, "SELECT max(end_time) FROM events")
            self._trusted_instant = Instant(last_time or now.unix, now.monotonic)
        elapsed_seconds = now.monotonic - self._trusted_instant.monotonic
        expected_time = self._trusted_instant.unix + elapsed_seconds
        if now.unix > expected_time + MAX_CLOCK_DRIFT_SECONDS and elapsed_seconds < SECONDS_PER_DAY:
            return expected_time
        self._trusted_instant = now
        return now.unix


def _read_used_bytes(connection: sqlite3.Connection) -> float:
    page_count, free_count, page_size = (
        read_value(connection, f"PRAGMA {name}")
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (page_count - free_count) * page_size


def _delete_oldest_events(connection: sqlite3.Connection, cutoff: float) -> int:
    with connection:
        return connection.execute(
            "DELETE FROM events WHERE id IN "
            "(SELECT id FROM events WHERE end_time < ? ORDER BY end_time LIMIT ?)",
            (cutoff, _EVENTS_PER_DELETION),
        ).rowcount


def _delete_oldest_snapshots(connection: sqlite3.Connection) -> int:
    with connection:
        return connection.execute(
            "DELETE FROM snapshots WHERE event_id IN "
            "(SELECT event_id FROM snapshots ORDER BY event_id LIMIT ?)",
            [_SNAPSHOTS_PER_DELETION],
        ).rowcount
