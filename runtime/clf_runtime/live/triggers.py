"""Requests for the prediction of a frame that arrives after the request."""

import secrets
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import replace

from clf_runtime.errors import OptionError
from clf_runtime.live.view import FrameResult, View
from clf_runtime.prediction import Prediction
from clf_runtime.video.camera_reader import CameraReader

MAX_REQUEST_ID_LENGTH = 200
MAX_PENDING_TRIGGERS = 1000


class Trigger:
    def __init__(self, view: View, source: str, request_id: str) -> None:
        self.view, self._source, self._request_id = view, source, request_id
        self.monotonic_time = time.monotonic()
        self.future: Future[Prediction] = Future()
        self.future.set_running_or_notify_cancel()  # A caller that leaves cannot cancel it.

    def resolve(self, result: FrameResult) -> FrameResult:
        """Complete `future`, and return `result` with the request id, for the sinks."""
        prediction = replace(result.prediction, request_id=self._request_id)
        self.future.set_result(prediction)
        return replace(result, prediction=prediction, trigger_time=self.monotonic_time)

    def reject(self, error_message: str) -> FrameResult:
        prediction = Prediction(self._source, error=error_message, view=self.view.name)
        return self.resolve(FrameResult(self.view, prediction))


class TriggerQueue:
    """The pending triggers of one camera, oldest first. Thread-safe.

    `condition` is the one that guards `reader`.
    """

    def __init__(self, reader: CameraReader, condition: threading.Condition) -> None:
        self._reader, self._condition = reader, condition
        self._triggers: deque[Trigger] = deque()

    def add_trigger(self, view: View, request_id: str | None) -> Future[Prediction]:
        """An empty `request_id` is replaced by a random one."""
        if request_id and len(request_id) > MAX_REQUEST_ID_LENGTH:
            raise OptionError(
                f"request_id must have at most {MAX_REQUEST_ID_LENGTH} characters, "
                f"got {len(request_id)}"
            )
        with self._condition:
            trigger = Trigger(view, self._reader.name, request_id or secrets.token_hex(8))
            if len(self._triggers) < MAX_PENDING_TRIGGERS:
                self._triggers.append(trigger)
                self._reader.is_frame_requested = True
                self._reader.schedule.can_skip_packets = False
                self._condition.notify_all()
            else:
                trigger.reject(f"{MAX_PENDING_TRIGGERS} triggers are pending already")
        return trigger.future

    def pop_triggers(self, deadline: float) -> list[Trigger]:
        """Remove and return the triggers that were added before the monotonic time `deadline`."""
        triggers = []
        with self._condition:
            while self._triggers and self._triggers[0].monotonic_time < deadline:
                triggers.append(self._triggers.popleft())
            self._reader.is_frame_requested = bool(self._triggers)
        return triggers
