"""A sink that counts results, and the Prometheus collector that exposes them."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from clf_runtime.console import escape_control_characters
from clf_runtime.live.view import FrameResult, View
from clf_runtime.model_store import to_model_id
from clf_runtime.server.state import ServerState

_BUCKET_BOUNDS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0)
_OUTCOMES = ("known", "unknown", "error")


class _Histogram:
    """Unlike the client library's, it takes no lock, since only the pipeline's thread writes."""

    def __init__(self) -> None:
        self._counts, self._total_seconds = [0] * (len(_BUCKET_BOUNDS_SECONDS) + 1), 0.0

    def record_duration(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKET_BOUNDS_SECONDS, seconds)] += 1
        self._total_seconds += seconds

    def add_to_family(self, family: HistogramMetricFamily, labels: list[str]) -> None:
        bounds = [*map(str, _BUCKET_BOUNDS_SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._counts), strict=True))
        family.add_metric(labels, buckets, self._total_seconds)


@dataclass
class _ViewCounters:
    outcome_counts: Counter[str] = field(default_factory=Counter)
    prediction_latency: _Histogram = field(default_factory=_Histogram)
    trigger_latency: _Histogram = field(default_factory=_Histogram)


class MetricsCollector(Collector):
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._counters: dict[str | None, _ViewCounters] = {}
        self._set_views(state.registry.views)
        state.registry.subscribe(self._set_views)

    def __call__(self, result: FrameResult) -> None:
        prediction = result.prediction
        if (counters := self._counters.get(result.view.name)) is None:
            return
        if prediction.error is not None:
            counters.outcome_counts["error"] += 1
        elif prediction.label is not None and result.frame:
            now = time.monotonic()
            counters.outcome_counts["unknown" if prediction.unknown else "known"] += 1
            counters.prediction_latency.record_duration(now - result.frame.monotonic_time)
            if result.trigger_time is not None:
                counters.trigger_latency.record_duration(now - result.trigger_time)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_counters()
        yield from self._collect_view_gauges()
        yield from self._collect_model_gauges()
        if history := self._state.history:
            is_up = history.error_message is None
            yield GaugeMetricFamily("edgeclf_history_up", "0 while history writes fail.", is_up)

    def _set_views(self, views: Sequence[View]) -> None:
        self._counters = {
            view.name: self._counters.get(view.name, _ViewCounters()) for view in views
        }

    def _collect_counters(self) -> list[Metric]:
        predictions = CounterMetricFamily(
            "edgeclf_predictions", "Live predictions, by outcome.", labels=["view", "outcome"]
        )
        prediction_latency = HistogramMetricFamily(
            "edgeclf_prediction_latency_seconds", "From a frame to its prediction.", labels=["view"]
        )
        trigger_latency = HistogramMetricFamily(
            "edgeclf_trigger_latency_seconds", "From a trigger to its prediction.", labels=["view"]
        )
        for name, counters in self._counters.items():
            for outcome in _OUTCOMES:
                predictions.add_metric(_to_labels(name, outcome), counters.outcome_counts[outcome])
            counters.prediction_latency.add_to_family(prediction_latency, _to_labels(name))
            counters.trigger_latency.add_to_family(trigger_latency, _to_labels(name))
        return [predictions, prediction_latency, trigger_latency]

    def _collect_view_gauges(self) -> list[Metric]:
        camera_up = GaugeMetricFamily(
            "edgeclf_camera_up", "1 while the view's camera delivers frames.", labels=["view"]
        )
        frame_age = GaugeMetricFamily(
            "edgeclf_frame_age_seconds", "Time since the camera's last frame.", labels=["view"]
        )
        view_state = GaugeMetricFamily(
            "edgeclf_view_state", "1 for the view's current state.", labels=["view", "state"]
        )
        for view in self._state.registry.views:
            status, labels = self._state.get_status(view.name), _to_labels(view.name)
            is_live = status.camera_state == "live"
            camera_up.add_metric(labels, is_live)
            frame_age.add_metric(labels, self._state.get_camera_reader(view.name).frame_age_seconds)
            if is_live and (state := status.current_state):
                view_state.add_metric(_to_labels(view.name, state), 1)
        return [camera_up, frame_age, view_state]

    def _collect_model_gauges(self) -> list[Metric]:
        model_info = GaugeMetricFamily(
            "edgeclf_model_info",
            "The view's active model.",
            labels=["view", "model_id", "file", "precision", "provider"],
        )
        is_rejected = GaugeMetricFamily(
            "edgeclf_model_rejected", "1 if the newest model file was rejected.", labels=["view"]
        )
        registry = self._state.registry
        for name in [view.name for view in registry.views] or [None]:
            reloader = registry.get_model(name)
            is_rejected.add_metric(_to_labels(name), reloader.error_message is not None)
            if classifier := reloader.classifier:
                model, model_id = classifier.model, to_model_id(classifier.spec.checkpoint_sha256)
                values = model_id, model.path.name, model.spec.precision, model.provider.name
                model_info.add_metric(_to_labels(name, *values), 1)
        return [model_info, is_rejected]


def _to_labels(*values: str | None) -> list[str]:
    """A name that is not valid UTF-8 could not be encoded in the response."""
    return [escape_control_characters(value or "") for value in values]
