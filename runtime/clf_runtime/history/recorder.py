"""Queues events and stores them on a thread, so that no disk can delay a prediction."""

import sqlite3
import threading
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from clf_runtime.errors import get_first_line
from clf_runtime.failure_log import FailureLog
from clf_runtime.history.database import DATABASE_NAME, floor_to_hour, open_for_writing
from clf_runtime.history.retention import RetentionPolicy
from clf_runtime.history.writer import CountKey, Event, HistoryWriter, Instant
from clf_runtime.images.decode import Pixels
from clf_runtime.images.encode import encode_jpeg
from clf_runtime.images.resize import create_thumbnail
from clf_runtime.live.view import View
from clf_runtime.video.frames import Frame

FLUSH_INTERVAL_SECONDS = 30
"""How often durations and counts are stored. Events are stored at once."""
MAX_UNWRITTEN_EVENTS = 10_000

_BATCH_INTERVAL_SECONDS, _RETRY_INTERVAL_SECONDS, _CLOSE_TIMEOUT_SECONDS = 0.2, 1, 2
_MAX_QUEUED_FRAME_BYTES, _MAX_UNWRITTEN_SNAPSHOT_BYTES = 64 << 20, 16 << 20
# A snapshot may become a training image.
_MIN_SNAPSHOT_SIZE, _JPEG_QUALITY = 640, 90


@dataclass
class _Batch:
    events: deque[tuple[Event, View, Frame | None]] = field(
        default_factory=lambda: deque(maxlen=MAX_UNWRITTEN_EVENTS)
    )
    frame_sizes: dict[int, int] = field(default_factory=dict)
    """In bytes, by the `id` of the frame, which several views may share."""
    counts: Counter[CountKey] = field(default_factory=Counter)
    flush_waiters: list[threading.Event] = field(default_factory=list)


class HistoryRecorder:
    """Thread-safe. After a failed write, the newest events stay in memory and are written later."""

    def __init__(self, directory: Path, retention: RetentionPolicy) -> None:
        self.directory, self._retention = directory, retention
        self.error_message: str | None = None
        """Why the most recent write failed."""
        self._failure_log = FailureLog(f"writing {directory / DATABASE_NAME}")
        self._condition, self._batch = threading.Condition(), _Batch()
        self._active_views: Collection[str | None] = ()
        self._is_closing = False
        self._unwritten_events: deque[Event] = deque(maxlen=MAX_UNWRITTEN_EVENTS)
        self._unwritten_counts: Counter[CountKey] = Counter()
        self._writer: HistoryWriter | None = None
        with suppress(OSError, sqlite3.Error):  # The thread reports these, and tries again.
            self._writer = HistoryWriter(open_for_writing(directory))
        self._thread = threading.Thread(target=self._run_thread, daemon=True)
        self._thread.start()

    def set_active_views(self, view_names: Collection[str | None]) -> None:
        """End the state of every other view."""
        self._active_views = view_names
        self.flush(timeout_seconds=0)

    def add_event(self, event: Event, view: View, frame: Frame | None) -> None:
        """The snapshot is `view`'s region of `frame`, unless too many frames are queued."""
        with self._condition:
            frame_sizes = self._batch.frame_sizes
            if frame and sum(frame_sizes.values()) < _MAX_QUEUED_FRAME_BYTES:
                frame_sizes[id(frame)] = frame.size_bytes
            queued_frame = frame if id(frame) in frame_sizes else None
            # Read under the lock, so that no event precedes the instant of an earlier batch.
            self._batch.events.append(
                (replace(event, instant=Instant.read_clocks()), view, queued_frame)
            )
            if len(self._batch.events) == 1:
                self._condition.notify()

    def count_prediction(self, view_name: str | None, is_unknown: bool) -> None:
        with self._condition:
            self._batch.counts[floor_to_hour(time.time()), view_name, is_unknown] += 1

    def flush(self, timeout_seconds: float) -> None:
        """Store everything up to now, and wait for at most `timeout_seconds`."""
        waiter = threading.Event()
        with self._condition:
            self._batch.flush_waiters.append(waiter)
            self._condition.notify()
        waiter.wait(timeout_seconds)

    def close(self) -> None:
        self._is_closing = True
        self.flush(timeout_seconds=0)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _run_thread(self) -> None:
        flush_deadline, is_closing = 0.0, False
        while not is_closing:
            with self._condition:
                self._wait_for_batch(flush_deadline)
                batch, self._batch = self._batch, _Batch()
                now, is_closing = Instant.read_clocks(), self._is_closing
            is_flush = bool(is_closing or batch.flush_waiters or now.monotonic >= flush_deadline)
            if is_flush:
                flush_deadline = now.monotonic + FLUSH_INTERVAL_SECONDS
            try:
                self._write_batch(batch, now, is_flush)
                self.error_message = None
            except Exception as error:
                self.error_message = get_first_line(error)
                self._failure_log.log_failure(error)
                self._drop_excess_snapshots()
                flush_deadline = time.monotonic() + _RETRY_INTERVAL_SECONDS
            for waiter in batch.flush_waiters:
                waiter.set()
        if self._writer:
            self._writer.connection.close()

    def _wait_for_batch(self, flush_deadline: float) -> None:
        """Events that follow each other closely share a transaction, which reduces SD card wear."""
        batch, timeout_seconds = self._batch, flush_deadline - time.monotonic()
        self._condition.wait_for(lambda: batch.events or batch.flush_waiters, timeout_seconds)
        self._condition.wait_for(lambda: batch.flush_waiters, _BATCH_INTERVAL_SECONDS)

    def _write_batch(self, batch: _Batch, now: Instant, is_flush: bool) -> None:
        self._unwritten_counts += batch.counts
        self._unwritten_events += _attach_snapshots(batch.events)
        batch.events.clear()  # Releases the frames.
        writer = self._ensure_writer()
        if is_flush:
            self._retention.delete_expired_rows(writer.connection, now)
        counts = self._unwritten_counts if is_flush else Counter()
        writer.write_batch(
            self._unwritten_events, counts, now if is_flush else None, self._active_views
        )
        self._unwritten_events.clear()
        counts.clear()
        self._retention.enforce_size_limit(writer.connection)

    def _ensure_writer(self) -> HistoryWriter:
        if self._writer and not (self.directory / DATABASE_NAME).exists():  # The user removed it.
            self._writer.connection.close()
            self._writer = None
        self._writer = self._writer or HistoryWriter(open_for_writing(self.directory))
        return self._writer

    def _drop_excess_snapshots(self) -> None:
        events, total_bytes = list(self._unwritten_events), 0
        self._unwritten_events.clear()
        for event in reversed(events):
            total_bytes += len(event.snapshot or b"")
            is_excess = event.snapshot and total_bytes > _MAX_UNWRITTEN_SNAPSHOT_BYTES
            self._unwritten_events.appendleft(replace(event, snapshot=None) if is_excess else event)


def _attach_snapshots(items: Iterable[tuple[Event, View, Frame | None]]) -> Iterator[Event]:
    decoded_frame: Frame | None = None
    bgr: Pixels | None = None
    for event, view, frame in items:
        if frame is not decoded_frame:  # Consecutive events often share a frame.
            decoded_frame, bgr = frame, frame.decode_bgr() if frame else None
        yield event if bgr is None else replace(event, snapshot=_encode_snapshot(bgr, view))


def _encode_snapshot(bgr: Pixels, view: View) -> bytes:
    size = _MIN_SNAPSHOT_SIZE
    if classifier := view.classifier:
        size = max(size, classifier.spec.input.width, classifier.spec.input.height)
    return encode_jpeg(
        create_thumbnail(view.region.crop_image(bgr), size)[..., ::-1], _JPEG_QUALITY
    )
