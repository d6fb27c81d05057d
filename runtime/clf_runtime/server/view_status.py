"""A sink that stores each view's latest result and recent state changes for the server."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from clf_runtime.live.view import FrameResult, View
from clf_runtime.prediction import Prediction
from clf_runtime.sinks.threaded_sink import CoalescingQueue
from clf_runtime.video.frames import STALL_TIMEOUT_SECONDS, FpsMeter

_MAX_STATE_CHANGES = 8
_MAX_RESULT_AGE_SECONDS = STALL_TIMEOUT_SECONDS + 1


@dataclass
class ViewStatus:
    result: FrameResult | None = None
    fps: float = 0.0
    current_state: str | None = None
    """None before the first state, and after a camera event."""
    state_changes: deque[tuple[float, str]] = field(
        default_factory=lambda: deque(maxlen=_MAX_STATE_CHANGES)
    )
    """Unix times and states, oldest first."""
    fps_meter: FpsMeter = field(default_factory=FpsMeter)
    last_update_time: float = field(default_factory=time.monotonic)

    @property
    def camera_state(self) -> Literal["starting", "live", "lost", "stalled"]:
        if self.result is None:
            return "starting"
        if self.result.prediction.event == "lost":
            return "lost"
        period = 1 / fps if (fps := self.result.view.scheduled_fps) else 0
        age = time.monotonic() - self.last_update_time
        return "live" if age < _MAX_RESULT_AGE_SECONDS + 2 * period else "stalled"


class ViewStatusStore:
    """Only replaces references, so no client can block the pipeline."""

    def __init__(self) -> None:
        self.statuses: dict[str | None, ViewStatus] = {}
        self._queues: set[CoalescingQueue[Prediction]] = set()

    def set_views(self, views: Sequence[View]) -> None:
        """A new name at the index of a name that is gone is a rename, which keeps the status."""
        old_statuses, names = dict(self.statuses), [view.name for view in views]
        for old_name, name in zip(self.statuses, names, strict=False):
            if old_name not in names:
                old_statuses.setdefault(name, old_statuses[old_name])
        self.statuses = {name: old_statuses.get(name) or ViewStatus() for name in names}

    def __call__(self, result: FrameResult) -> None:
        if (status := self.statuses.get(result.view.name)) is None:
            return
        if result.trigger_time is None:  # A trigger's result is not the camera's state.
            status.result, status.last_update_time = result, time.monotonic()
            if result.frame:
                status.fps = status.fps_meter.record_frame()
        if result.is_change and (state := result.prediction.state):
            status.current_state = None if result.prediction.event else state
            is_repeat = status.state_changes and status.state_changes[-1][1] == state
            if result.prediction.event != "back" and not is_repeat:
                status.state_changes.append((time.time(), state))
        for queue in list(self._queues):
            _put_prediction(queue, result)

    @contextmanager
    def open_subscription(self) -> Iterator[CoalescingQueue[Prediction]]:
        """Yield a queue of every view's current prediction, and then each new one."""
        queue: CoalescingQueue[Prediction] = CoalescingQueue()
        with queue.condition:
            self._queues.add(queue)
            for status in self.statuses.values():
                if status.result:
                    _put_prediction(queue, status.result)
        try:
            yield queue
        finally:
            self._queues.discard(queue)


def _put_prediction(queue: CoalescingQueue[Prediction], result: FrameResult) -> None:
    prediction = result.prediction.drop_images()
    if prediction.state or prediction.error:
        is_replaceable = not (prediction.request_id or (result.is_change and prediction.state))
        queue.put_item(prediction, prediction.view, is_replaceable)
