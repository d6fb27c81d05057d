"""The filters of one live view, which persist from frame to frame."""

from clf_runtime.classifier import Classifier
from clf_runtime.engine.onnx_model import ModelOutputs
from clf_runtime.live.temporal_filters import OutputSmoother, StateDebouncer
from clf_runtime.live.view import FrameResult, View
from clf_runtime.postprocessing import PreprocessedImage
from clf_runtime.prediction import Prediction
from clf_runtime.video.frames import Frame, RateLimiter


class ViewState:
    def __init__(
        self, view: View, camera_fps: float | None, previous: "ViewState | None" = None
    ) -> None:
        """`previous` is this view before an edit of its region, which is no change of state."""
        self.view, fps = view, view.scheduled_fps
        self.rate_limiter = RateLimiter(None if fps == camera_fps else fps)
        self._smoother = OutputSmoother(view.smooth)
        self._debouncer: StateDebouncer = (
            previous._debouncer if previous else self._create_debouncer()
        )
        self._classifier: Classifier | None = previous._classifier if previous else view.classifier

    def get_scheduled_classifier(self) -> Classifier | None:
        """Return the classifier for frames that no trigger has requested."""
        return None if self.view.trigger_only else self.view.classifier

    def emit_interruption(self, frame: Frame) -> FrameResult:
        """`frame` holds an event or an error."""
        self._smoother.reset()
        prediction = frame.to_metadata(self.view.name).to_prediction()
        return FrameResult(self.view, prediction, None, self._debouncer.update_state(prediction))

    def emit_prediction(
        self, classifier: Classifier, frame: Frame, image: PreprocessedImage, outputs: ModelOutputs
    ) -> FrameResult:
        self._set_classifier(classifier)
        outputs = self._smoother.smooth_outputs(outputs, frame.monotonic_time)
        (prediction,) = classifier.postprocess_outputs([image], outputs)
        is_change = self._debouncer.update_state(prediction, frame.monotonic_time)
        return FrameResult(self.view, self._debouncer.add_held_state(prediction), frame, is_change)

    def emit_triggered(
        self, classifier: Classifier, frame: Frame, prediction: Prediction
    ) -> FrameResult:
        """`prediction` is not smoothed, and sets the state only of a trigger-only view."""
        is_change = False
        if self.view.trigger_only:
            self._set_classifier(classifier)
            is_change = self._debouncer.update_state(prediction, frame.monotonic_time)
        return FrameResult(self.view, self._debouncer.add_held_state(prediction), frame, is_change)

    def _set_classifier(self, classifier: Classifier) -> None:
        if classifier is not self._classifier:
            if self._classifier and self._classifier.labels != classifier.labels:
                # Forces a state change, on which MQTT announces the sensors of the new labels.
                self._debouncer = self._create_debouncer()
            self._classifier = classifier
            self._smoother.reset()

    def _create_debouncer(self) -> StateDebouncer:
        hold_seconds = 0 if self.view.trigger_only else self.view.hold
        return StateDebouncer(hold_seconds, self.view.unknown_policy)
