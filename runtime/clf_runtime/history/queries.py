"""Reads events, snapshots and timelines. Each query's cost is independent of the history's size."""

import json
import math
import sqlite3
from collections import defaultdict
from typing import Any, NamedTuple

from clf_runtime.history.database import to_stored_text

TIMELINE_RESOLUTION = 300
"""A timeline has at most about this many spans for each view."""

Record = dict[str, Any]

_SELECT_EVENTS = (
    "SELECT id, type, time, view, record, EXISTS (SELECT 1 FROM snapshots WHERE event_id = id) "
    "FROM events"
)


class EventFilter(NamedTuple):
    """`since` is inclusive and `until` exclusive. A `view` of None selects every view."""

    view: str | None = None
    since: float = -math.inf
    until: float = math.inf


def list_events(
    connection: sqlite3.Connection,
    event_filter: EventFilter,
    limit: int,
    before_id: int | None = None,
) -> list[Record]:
    """Return events newest first, starting after the event `before_id`."""
    view, since, until = event_filter
    position = until, 0
    if before_id is not None:
        if (event := find_event(connection, before_id)) is None:
            return []  # It has expired, as has everything older.
        position = min(position, (event["time"], before_id))
    view_condition = "" if view is None else "view = :view AND"
    rows = connection.execute(
        f"{_SELECT_EVENTS} WHERE {view_condition} time BETWEEN :since AND :time "
        "AND (time < :time OR id < :id) ORDER BY time DESC, id DESC LIMIT :limit",
        {
            "view": to_stored_text(view),
            "since": since,
            "time": position[0],
            "id": position[1],
            "limit": limit,
        },
    )
    return [_to_record(*row) for row in rows]


def find_event(connection: sqlite3.Connection, event_id: int) -> Record | None:
    row = connection.execute(f"{_SELECT_EVENTS} WHERE id = ?", [event_id]).fetchone()
    return _to_record(*row) if row else None


def find_snapshot(connection: sqlite3.Connection, event_id: int) -> bytes | None:
    row = connection.execute("SELECT jpeg FROM snapshots WHERE event_id = ?", [event_id]).fetchone()
    return row[0] if row else None


def read_timelines(connection: sqlite3.Connection, since: int, until: int) -> list[Record]:
    """Return each recorded view's spans and totals. `since` and `until` are whole hours."""
    durations: dict[str, dict[str, float]] = defaultdict(dict)
    for view, state, seconds in connection.execute(
        "SELECT view, state, sum(seconds) FROM hourly_states WHERE hour >= ? AND hour < ? "
        "GROUP BY view, state ORDER BY 3 DESC",
        (since, until),
    ):
        durations[view][state] = round(seconds, 3)
    counts = {
        view: view_counts
        for view, *view_counts in connection.execute(
            "SELECT view, sum(prediction_count), sum(unknown_count) FROM hourly_predictions "
            "WHERE hour >= ? AND hour < ? GROUP BY view",
            (since, until),
        )
    }
    timelines = []
    for view in sorted(durations.keys() | counts.keys()):
        prediction_count, unknown_count = counts.get(view, (0, 0))
        timelines.append(
            {
                "view": view,
                "spans": _sample_spans(connection, view, since, until),
                "state_seconds": list(durations[view].items()),
                "prediction_count": prediction_count,
                "unknown_count": unknown_count,
            }
        )
    return timelines


def _sample_spans(
    connection: sqlite3.Connection, view: str, since: float, until: float
) -> list[tuple[float, float, str]]:
    """Return start, end and state. Of the spans within one step, only the first is returned."""
    spans, position, step = [], since, (until - since) / TIMELINE_RESOLUTION
    while position < until:
        row = connection.execute(
            "SELECT time, end_time, state FROM events "
            "WHERE view = ? AND state IS NOT NULL AND end_time > ? ORDER BY end_time LIMIT 1",
            (view, position),
        ).fetchone()
        if row is None or row[0] >= until:
            break
        start_time, end_time, state = row
        start_time = max(start_time, position)
        spans.append((round(start_time, 3), round(min(end_time, until), 3), state))
        position = max(end_time, start_time + step)
    return spans


def _to_record(
    event_id: int, event_type: str, timestamp: float, view: str, text: str, has_snapshot: int
) -> Record:
    record = {"id": event_id, "type": event_type, "time": timestamp} | (
        {"view": view} if view else {}
    )
    return {**record, **json.loads(text), "has_snapshot": bool(has_snapshot)}
