"""Writes events, the duration of each state, and prediction counts."""

import json
import sqlite3
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from clf_runtime.history.database import SECONDS_PER_HOUR, floor_to_hour, to_stored_text

EventType = Literal["state", "camera", "trigger", "model", "clock"]

CountKey = tuple[int, str | None, bool]
"""The hour, the view, and whether the predictions are unknown."""

MAX_CLOCK_DRIFT_SECONDS = 2


class Instant(NamedTuple):
    """One reading of both clocks. Durations use `monotonic`, which the system never adjusts."""

    unix: float
    monotonic: float

    @classmethod
    def read_clocks(cls) -> "Instant":
        return cls(time.time(), time.monotonic())


@dataclass(frozen=True)
class Event:
    type: EventType
    view: str | None
    record: dict[str, Any]
    """Its `time`, which is a frame's arrival, takes precedence over `instant`."""
    is_change: bool = False
    """Whether it ends the view's state. `state`, if any, is the next one."""
    state: str | None = None
    snapshot: bytes | None = None
    instant: Instant = field(default_factory=Instant.read_clocks)


class _Span(NamedTuple):
    """A view's current state, which is stored up to `end`."""

    event_id: int
    state: str
    end: Instant


class HistoryWriter:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        self._spans: dict[str | None, _Span] = {}

    def write_batch(
        self,
        events: Iterable[Event],
        counts: Mapping[CountKey, int],
        now: Instant | None = None,
        active_views: Collection[str | None] = (),
    ) -> None:
        """Store everything or nothing, so that a failed call can be repeated.

        With `now`, every current state is stored up to that
        instant, and that of a view which is not in `active_views` ends there.
        """
        previous_spans = dict(self._spans)
        try:
            with self.connection:
                for event in events:
                    self._insert_event(event)
                self._add_counts(counts)
                if now:
                    self._extend_all_spans(now, active_views)
        except BaseException:
            self._spans = previous_spans
            raise

    def _insert_event(self, event: Event) -> None:
        if event.is_change and (span := self._spans.pop(event.view, None)):
            self._extend_span(event.view, span, event.instant)
        state = to_stored_text(event.state) if event.is_change and event.state else None
        record = event.record | ({"state": event.state} if event.state else {})
        timestamp = record.pop("time", round(event.instant.unix, 3))
        cursor = self.connection.execute(
            "INSERT INTO events (view, type, time, end_time, state, record) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            (
                to_stored_text(event.view),
                event.type,
                timestamp,
                timestamp,
                state,
                json.dumps(record, separators=(",", ":")),
            ),
        )
        event_id = cursor.lastrowid or 0
        if event.snapshot:
            self.connection.execute(
                "INSERT INTO snapshots VALUES (?, ?)", (event_id, event.snapshot)
            )
        if state:
            self._spans[event.view] = _Span(event_id, state, event.instant)

    def _extend_all_spans(self, now: Instant, active_views: Collection[str | None]) -> None:
        for view, old_span in list(self._spans.items()):
            span = self._spans[view] = self._extend_span(view, old_span, now)
            if view not in active_views:
                del self._spans[view]
            elif abs(jump_seconds := now.unix - span.end.unix) > MAX_CLOCK_DRIFT_SECONDS:
                record = {"jump_seconds": round(jump_seconds, 3)}
                self._insert_event(Event("clock", view, record, True, span.state, instant=now))

    def _extend_span(self, view: str | None, span: _Span, until: Instant) -> _Span:
        """A span stays on the clock of its start, so that a jump adds no time to it."""
        start_time = span.end.unix
        end_time = start_time + until.monotonic - span.end.monotonic
        self.connection.execute(
            "UPDATE events SET end_time = ? WHERE id = ?", (end_time, span.event_id)
        )
        for hour in range(floor_to_hour(start_time), floor_to_hour(end_time) + 1, SECONDS_PER_HOUR):
            seconds = min(end_time, hour + SECONDS_PER_HOUR) - max(start_time, hour)
            if seconds > 0:
                self.connection.execute(
                    "INSERT INTO hourly_states VALUES (?, ?, ?, ?) ON CONFLICT (hour, view, state) "
                    "DO UPDATE SET seconds = seconds + excluded.seconds",
                    (hour, to_stored_text(view), span.state, seconds),
                )
        return span._replace(end=Instant(end_time, until.monotonic))

    def _add_counts(self, counts: Mapping[CountKey, int]) -> None:
        self.connection.executemany(
            "INSERT INTO hourly_predictions VALUES (?, ?, ?, ?) ON CONFLICT (hour, view) DO UPDATE "
            "SET prediction_count = prediction_count + excluded.prediction_count, "
            "unknown_count = unknown_count + excluded.unknown_count",
            [
                (hour, to_stored_text(view), count, count if is_unknown else 0)
                for (hour, view, is_unknown), count in counts.items()
            ],
        )
