"""The history's file and its versioned schema."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from clf_runtime.errors import DataError

DATABASE_NAME = "history.sqlite"
SCHEMA_VERSION = 1
SECONDS_PER_HOUR = 3600

_APPLICATION_ID = int.from_bytes(b"eclf", "big")
_MAX_WAL_BYTES = 4 << 20

# Times are Unix seconds, and an unnamed view is ''. An event that starts a state has `state`, and
# its `end_time` advances for as long as the view is observed in that state.
_SCHEMA = f"""
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    view TEXT NOT NULL,
    type TEXT NOT NULL,
    time REAL NOT NULL,
    end_time REAL NOT NULL,
    state TEXT,
    record TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_time ON events (time);
CREATE INDEX IF NOT EXISTS events_by_view ON events (view, time);
CREATE INDEX IF NOT EXISTS events_by_end_time ON events (end_time);
CREATE INDEX IF NOT EXISTS spans_by_view ON events (view, end_time) WHERE state IS NOT NULL;
CREATE TABLE IF NOT EXISTS snapshots (
    event_id INTEGER PRIMARY KEY REFERENCES events ON DELETE CASCADE,
    jpeg BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS hourly_states (
    hour INTEGER NOT NULL,
    view TEXT NOT NULL,
    state TEXT NOT NULL,
    seconds REAL NOT NULL,
    PRIMARY KEY (hour, view, state)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS hourly_predictions (
    hour INTEGER NOT NULL,
    view TEXT NOT NULL,
    prediction_count INTEGER NOT NULL,
    unknown_count INTEGER NOT NULL,
    PRIMARY KEY (hour, view)
) WITHOUT ROWID;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


def open_for_writing(directory: Path) -> sqlite3.Connection:
    """Create the database if needed. Raises `DataError` for one that this version cannot write."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / DATABASE_NAME
    with ExitStack() as on_failure:
        connection = sqlite3.connect(path, check_same_thread=False)
        on_failure.callback(connection.close)
        if not read_value(connection, "SELECT count(*) FROM sqlite_master"):
            connection.executescript(_SCHEMA)
        if read_value(connection, "PRAGMA application_id") != _APPLICATION_ID:
            raise DataError(f"{path} is another program's database; change --history-directory")
        if (version := read_value(connection, "PRAGMA user_version")) != SCHEMA_VERSION:
            raise DataError(
                f"{path} has schema version {version}, expected {SCHEMA_VERSION}; "
                "upgrade edgeclf, or change --history-directory"
            )
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON; "
            f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES};"
        )
        on_failure.pop_all()
    return connection


@contextmanager
def open_for_reading(directory: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{(directory / DATABASE_NAME).absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        yield connection


def read_value(connection: sqlite3.Connection, query: str) -> float:
    """Return the only value of a numeric `query`, or 0 for NULL."""
    value: float | None = connection.execute(query).fetchone()[0]
    return value or 0


def floor_to_hour(timestamp: float) -> int:
    return int(timestamp // SECONDS_PER_HOUR) * SECONDS_PER_HOUR


def to_stored_text(text: str | None) -> str:
    """SQLite rejects the surrogates of a class name that is not valid UTF-8."""
    return (text or "").encode(errors="backslashreplace").decode()
