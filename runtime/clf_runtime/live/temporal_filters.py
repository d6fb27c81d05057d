"""Smoothing of model outputs and debouncing of states."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from clf_runtime.defaults import DEFAULT_UNKNOWN_POLICY, MAX_KEEP_STATE_SECONDS, UnknownPolicy
from clf_runtime.engine.onnx_model import ModelOutputs
from clf_runtime.errors import OptionError
from clf_runtime.prediction import Prediction


def check_smooth(seconds: float) -> float:
    if not seconds >= 0:
        raise OptionError(f"smooth must be >= 0 seconds, got {seconds}")
    return seconds


def check_hold(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise OptionError(f"hold must be finite and >= 0 seconds, got {seconds}")
    return seconds


def check_unknown_policy(policy: UnknownPolicy) -> UnknownPolicy:
    if policy not in get_args(UnknownPolicy):
        raise OptionError(f"unknown_policy must be report or keep-state, got {policy!r}")
    return policy


class OutputSmoother:
    """An exponential moving average weighted by elapsed time, so independent of the frame rate."""

    def __init__(self, time_constant_seconds: float) -> None:
        self._time_constant = check_smooth(time_constant_seconds)
        self._average: ModelOutputs | None = None
        self._timestamp = 0.0

    def reset(self) -> None:
        self._average = None

    def smooth_outputs(self, outputs: ModelOutputs, timestamp: float) -> ModelOutputs:
        if self._time_constant and self._average is not None:
            decay = math.exp(-abs(timestamp - self._timestamp) / self._time_constant)
            pairs: Iterable[tuple[Any, Any]] = zip(self._average, outputs, strict=True)
            outputs = ModelOutputs._make(
                value if average is None else value + decay * (average - value)
                for average, value in pairs
            )
        self._average, self._timestamp = outputs, timestamp
        return outputs


class StateDebouncer:
    """A state becomes current after `hold_seconds`. All unknown predictions are one state.

    With `keep-state`, `unknown` also waits until no prediction has confirmed the current state for
    `MAX_KEEP_STATE_SECONDS`.
    """

    def __init__(
        self, hold_seconds: float, unknown_policy: UnknownPolicy = DEFAULT_UNKNOWN_POLICY
    ) -> None:
        self._keeps_state = check_unknown_policy(unknown_policy) == "keep-state"
        self._hold_seconds = check_hold(hold_seconds)
        self._current_state: tuple[str, str | None] | None = None
        self._pending_state: tuple[str, str | None] | None = None
        self._pending_since = self._confirmation_time = 0.0
        self._held_state: str | None = None

    def update_state(self, prediction: Prediction, monotonic_time: float | None = None) -> bool:
        """Return True if `prediction` changes the current state, or is an event or an error.

        Without `monotonic_time`, `prediction.time` must be a position in a video, or None.
        """
        if prediction.label is None:
            if prediction.event:
                self._current_state = self._pending_state = self._held_state = None
            return True
        state = prediction.source, prediction.state
        timestamp = prediction.time if monotonic_time is None else monotonic_time
        if state != self._pending_state:
            self._pending_state, self._pending_since = state, timestamp or 0.0
        is_change = state != self._current_state
        if is_change and timestamp is not None:
            if abs(timestamp - self._pending_since) < self._hold_seconds:
                return False
            if prediction.unknown and (held_state := self._find_held_state(prediction, timestamp)):
                self._held_state = held_state
                return False
        self._current_state, self._held_state = state, None
        self._confirmation_time = timestamp or 0.0
        return is_change

    def add_held_state(self, prediction: Prediction) -> Prediction:
        return replace(prediction, held_state=self._held_state) if self._held_state else prediction

    def _find_held_state(self, prediction: Prediction, timestamp: float) -> str | None:
        source, state = self._current_state or (None, None)
        is_recent = abs(timestamp - self._confirmation_time) < MAX_KEEP_STATE_SECONDS
        return state if self._keeps_state and is_recent and source == prediction.source else None
