"""Turns the frames of one camera into results for its views and triggers."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice

from clf_runtime.classifier import Classifier
from clf_runtime.errors import ImageDecodeError
from clf_runtime.images.decode import Pixels, Size, decode_image
from clf_runtime.images.resize import compute_min_frame_size
from clf_runtime.live.triggers import TriggerQueue
from clf_runtime.live.view import FrameResult, View
from clf_runtime.live.view_state import ViewState
from clf_runtime.postprocessing import PreprocessedImage
from clf_runtime.prediction import Prediction
from clf_runtime.spec import InputSpec
from clf_runtime.video.camera_reader import CameraReader
from clf_runtime.video.frames import STALL_TIMEOUT_SECONDS, Frame
from clf_runtime.video.modes import ModeRequest

logger = logging.getLogger("edgeclf")

# Cameras open in a mode that covers at least this input size, so that inference uses the same
# mode as data collection did.
_MIN_INPUT_SPEC = InputSpec(224, 224)
_TRIGGER_TIMEOUT_SECONDS = 5


class CameraState:
    """One camera reader, and the views that share its frames."""

    def __init__(
        self,
        views: list[View],
        camera_mode: Size | None,
        condition: threading.Condition,
        keep_images: bool,
    ):
        fps_limits = [view.scheduled_fps for view in views if view.scheduled_fps]
        fps = max(fps_limits) if len(fps_limits) == len(views) else None
        request = ModeRequest(_compute_frame_size(views), camera_mode)
        self.reader = CameraReader(views[0].camera, request, fps, condition)
        self.triggers = TriggerQueue(self.reader, condition)
        self._keep_images = keep_images
        self._states: dict[View, ViewState] = {}
        self._is_lost = False
        self._undecodable_since: float | None = None

    def set_views(self, views: list[View]) -> None:
        old_states = {view.name: state for view, state in self._states.items()}
        self._states = {
            view: self._states.get(view)
            or ViewState(view, self.reader.fps, old_states.get(view.name))
            for view in views
        }
        self.reader.request_frame_size(_compute_frame_size(views))
        if any(view.trigger_only for view in views):
            self.reader.schedule.can_skip_packets = False

    def process_latest_frame(self, is_final: bool) -> Iterator[FrameResult]:
        has_ended, frame = self.reader.has_ended, self.reader.pop_latest_frame()
        if frame is None or frame.image is None:
            if not self._is_lost and not is_final and (has_ended or self.reader.is_lost):
                if not self.reader.frame_count:
                    logger.warning("%s; retrying", self.reader.error_message)
                yield from self._emit_event("lost")
            return
        try:
            pixels = self._decode_frame(frame)
        except ImageDecodeError as error:
            yield from self._emit_error(replace(frame, image=None, error=str(error)))
            return
        self._undecodable_since = None
        if self._is_lost:
            yield from (replace(result, frame=frame) for result in self._emit_event("back"))
        yield from self._resolve_triggers(frame, pixels)
        if frame.is_scheduled:
            yield from self._classify_frame(frame, pixels)

    def reject_triggers(self) -> Iterator[FrameResult]:
        """Fail the triggers that have timed out, or all of them if the camera is lost."""
        if self._is_lost:
            deadline, message = math.inf, "the camera is lost"
        else:
            deadline = time.monotonic() - _TRIGGER_TIMEOUT_SECONDS
            message = f"the camera sent no frame within {_TRIGGER_TIMEOUT_SECONDS} s"
        return (trigger.reject(message) for trigger in self.triggers.pop_triggers(deadline))

    def _resolve_triggers(self, frame: Frame, pixels: Pixels) -> Iterator[FrameResult]:
        predictions: dict[View, Prediction] = {}
        for trigger in self.triggers.pop_triggers(frame.monotonic_time):
            view, classifier = trigger.view, trigger.view.classifier
            if (state := self._states.get(view)) is None:
                yield trigger.reject("the view was edited; trigger it again")
            elif classifier is None:
                yield trigger.reject("there is no model yet")
            else:
                if view not in predictions:
                    image = self._preprocess_frame(classifier, view, frame, pixels)
                    (predictions[view],) = classifier.predict_batch([image], threaded=True)
                yield trigger.resolve(state.emit_triggered(classifier, frame, predictions[view]))

    def _classify_frame(self, frame: Frame, pixels: Pixels) -> Iterator[FrameResult]:
        now = frame.monotonic_time
        states = [state for state in self._states.values() if state.rate_limiter.try_acquire(now)]
        for classifier, group in groupby(states, ViewState.get_scheduled_classifier):
            if classifier is None:
                for view in (state.view for state in group):
                    yield FrameResult(view, frame.to_metadata(view.name).to_prediction(), frame)
                continue
            # Views of one model run in batches, so that its weights are fetched from memory less.
            while batch := list(islice(group, classifier.batch_size)):
                yield from self._classify_batch(classifier, batch, frame, pixels)
                yield from self._resolve_triggers_early()

    def _classify_batch(
        self, classifier: Classifier, states: list[ViewState], frame: Frame, pixels: Pixels
    ) -> Iterator[FrameResult]:
        images = [self._preprocess_frame(classifier, state.view, frame, pixels) for state in states]
        # More threads reduce latency only slightly, and cost far more CPU time.
        rows = classifier.run_inference(images, threaded=frame.is_lagging).split_rows()
        for state, image, outputs in zip(states, images, rows, strict=True):
            yield state.emit_prediction(classifier, frame, image, outputs)

    def _resolve_triggers_early(self) -> Iterator[FrameResult]:
        """Use the pending frame, so that a trigger does not wait for all the remaining views."""
        if self.reader.is_frame_requested and (frame := self.reader.latest_frame):
            with suppress(ImageDecodeError):  # It is reported when the frame is processed.
                yield from self._resolve_triggers(frame, self._decode_frame(frame))

    def _decode_frame(self, frame: Frame) -> Pixels:
        assert frame.image is not None
        if isinstance(frame.image, bytes):
            return decode_image(frame.image, _compute_frame_size(self._states))
        return frame.image

    def _preprocess_frame(
        self, classifier: Classifier, view: View, frame: Frame, pixels: Pixels
    ) -> PreprocessedImage:
        is_bgr, metadata = not isinstance(frame.image, bytes), frame.to_metadata(view.name)
        return classifier.preprocess_image(pixels, is_bgr, self._keep_images, metadata, view.region)

    def _emit_error(self, frame: Frame) -> Iterator[FrameResult]:
        """A camera that sends only undecodable frames is reported as lost after the timeout."""
        self._undecodable_since = self._undecodable_since or time.monotonic()
        if self._is_lost:
            return
        if time.monotonic() - self._undecodable_since >= STALL_TIMEOUT_SECONDS:
            yield from self._emit_event("lost")
        else:
            yield from (state.emit_interruption(frame) for state in self._states.values())

    def _emit_event(self, event: str) -> Iterator[FrameResult]:
        self._is_lost = event == "lost"
        frame = Frame(self.reader.name, event=event)
        return (state.emit_interruption(frame) for state in self._states.values())


def _compute_frame_size(views: Iterable[View]) -> Size:
    """Return the smallest frame size with enough pixels for every view's region of interest."""
    sizes = [
        compute_min_frame_size(spec, view.region)
        for view in views
        for spec in (_MIN_INPUT_SPEC, view.classifier and view.classifier.spec.input)
        if spec
    ]
    return max(width for width, _ in sizes), max(height for _, height in sizes)
