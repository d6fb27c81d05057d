"""Prints records to stdout, and detects backpressure from its reader."""

import io
import json
import os
import select
import stat
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from clf_runtime.config.options import OutputFormat
from clf_runtime.live.view import FrameResult, View
from clf_runtime.sinks import formatters
from clf_runtime.tasks import TASKS

_MIN_POLL_MS, _MAX_POLL_MS = 1, 20


class RecordPrinter:
    def __init__(
        self, output_format: OutputFormat, views: Sequence[View], changes_only: bool, is_live: bool
    ) -> None:
        self._format, self._changes_only = output_format, changes_only
        self._is_live, self._is_terminal = is_live, sys.stdout.isatty()
        self._csv_columns = _select_csv_columns(views)
        if output_format == "csv":
            sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
            print(formatters.BYTE_ORDER_MARK + ",".join(self._csv_columns), flush=True)
        self._stream = _open_unbuffered_stdout() if is_live or changes_only else sys.stdout

    def __call__(self, result: FrameResult) -> None:
        if self._format == "jsonl":
            line = json.dumps(result.prediction.to_record())
        elif self._format == "csv":
            line = formatters.format_csv_line(result.prediction, self._csv_columns)
        elif self._changes_only:
            line = formatters.format_state_line(result.prediction)
            if self._is_terminal:
                line = f"{formatters.format_timestamp(result.prediction, self._is_live)}  {line}"
        else:
            line = formatters.format_text_line(result.prediction, self._is_live)
        self._stream.write(f"{line}\n")


def _open_unbuffered_stdout() -> io.TextIOWrapper:
    """A thread that blocks in `sys.stdout` holds its lock, and the process could not exit."""
    raw_stream = open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
    return io.TextIOWrapper(raw_stream, sys.stdout.encoding, sys.stdout.errors, write_through=True)


def _select_csv_columns(views: Sequence[View]) -> list[str]:
    classifiers = [view.classifier for view in views if view.classifier]
    score_counts = [
        min(classifier.postprocess_options.top_k, len(classifier.labels))
        for classifier in classifiers
    ]
    columns = formatters.list_csv_columns(max(score_counts, default=1))
    if any(TASKS[classifier.spec.task].is_multi_label for classifier in classifiers):
        columns.append("labels")
    if views[0].name:
        columns.append("view")
    return columns


class PipeBackpressure:
    """Delays each line until the previous one has been read, for at most `timeout_seconds`.

    A pipe buffers hundreds of lines, which would be stale by the time a slow reader gets them.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds, self._wait_start_time = timeout_seconds, 0.0

    def is_ready(self) -> bool:
        """May block briefly. Also True if the reader has closed the pipe, so that a write fails."""
        if sys.platform == "win32" or not _count_unread_bytes():
            self._wait_start_time = 0.0
            return True
        self._wait_start_time = self._wait_start_time or time.monotonic()
        elapsed_seconds = time.monotonic() - self._wait_start_time
        if elapsed_seconds > self._timeout_seconds:
            return True
        poller = select.poll()
        poller.register(sys.stdout, select.POLLERR)
        return bool(poller.poll(min(max(1000 * elapsed_seconds, _MIN_POLL_MS), _MAX_POLL_MS)))


def _count_unread_bytes() -> int:
    import fcntl  # Unavailable on Windows.
    import termios

    with suppress(OSError):
        mode = os.fstat(sys.stdout.fileno()).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            request = termios.FIONREAD if stat.S_ISFIFO(mode) else termios.TIOCOUTQ
            return int.from_bytes(fcntl.ioctl(sys.stdout, request, bytes(4)), sys.byteorder)
    return 0
