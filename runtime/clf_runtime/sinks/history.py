"""A sink that turns results into history events."""

from collections.abc import Sequence
from typing import Any

from clf_runtime.classifier import Classifier
from clf_runtime.history.recorder import HistoryRecorder
from clf_runtime.history.writer import Event, EventType
from clf_runtime.live.view import FrameResult, View
from clf_runtime.model_store import to_model_id


class HistorySink:
    def __init__(self, recorder: HistoryRecorder, views: Sequence[View]) -> None:
        self._recorder = recorder
        self._classifiers: dict[str | None, Classifier | None] = {}
        self.set_views(views)

    def set_views(self, views: Sequence[View]) -> None:
        self._classifiers = {view.name: self._classifiers.get(view.name) for view in views}
        self._recorder.set_active_views(set(self._classifiers))

    def __call__(self, result: FrameResult) -> None:
        prediction, name, classifier = result.prediction, result.view.name, result.view.classifier
        classifiers = self._classifiers  # Another thread may replace it.
        if name not in classifiers:
            return
        if classifier and classifier is not classifiers[name]:
            classifiers[name] = classifier
            self._add_event("model", result, {"file": classifier.model.path.name})
        if prediction.label is not None:
            self._recorder.count_prediction(name, prediction.unknown)
        if prediction.request_id is not None:
            self._add_event("trigger", result, prediction.to_record())
        elif result.is_change and prediction.state:
            self._add_event(
                "camera" if prediction.event else "state", result, prediction.to_record()
            )

    def _add_event(
        self, event_type: EventType, result: FrameResult, record: dict[str, Any]
    ) -> None:
        view, prediction = result.view, result.prediction
        if view.classifier and (model_id := to_model_id(view.classifier.spec.checkpoint_sha256)):
            record.setdefault("model_id", model_id)
        # The events of one frame share its time, so that they are listed in the order they occur.
        if result.frame and result.frame.timestamp is not None:
            record["time"] = round(result.frame.timestamp, 3)
        if event_type == "model":
            event = Event(event_type, view.name, record)
        else:
            state = None if prediction.event == "back" else prediction.state
            event = Event(event_type, view.name, record, result.is_change, state)
        self._recorder.add_event(event, view, result.frame)
