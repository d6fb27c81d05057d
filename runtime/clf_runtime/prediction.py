"""The result for one input, and the metadata that identifies the input."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from clf_runtime.spec import QualityIssue

if TYPE_CHECKING:
    from clf_runtime.images.decode import Pixels
    from clf_runtime.images.heatmap import Heatmap

Reason = QualityIssue | Literal["unfamiliar", "low confidence"]

MIN_CERTAIN_CONFIDENCE = 0.7

_RESERVED_STATES = ("unknown", "none", "lost", "back")


class LabelScore(NamedTuple):
    label: str
    confidence: float


@dataclass(frozen=True, slots=True)
class Prediction:
    """A classification, a failed input (`error`) or a live source's `event`.

    Only a classification has a `label`.
    """

    source: str
    label: str | None = None
    confidence: float = 0.0
    unknown: bool = False
    top: tuple[LabelScore, ...] = ()
    novelty: float | None = None
    """The out-of-distribution score, normalized so that its trained threshold is 1."""
    reason: Reason | None = None
    """Why the prediction is unknown."""
    frame: int | None = None
    time: float | None = None
    """Seconds into a video file, or Unix time for a live source."""
    error: str | None = None
    event: str | None = None
    view: str | None = None
    labels: tuple[str, ...] | None = None
    """From a multi-label model: those that apply, perhaps none. `label` is the likeliest."""
    picture: Pixels | None = field(default=None, repr=False, compare=False)
    """The image in RGB, with `keep_pictures=True`."""
    pixels: Pixels | None = field(default=None, repr=False, compare=False)
    """The model's exact input, with `keep_pictures=True`."""
    coarse_heatmap: Heatmap | None = field(default=None, repr=False, compare=False)
    """A heatmap over `pixels`, from about 0 to 1, if the model has one."""
    heat: Heatmap | None = field(default=None, repr=False, compare=False)
    """That heatmap projected onto the original image, with `heat=True`."""
    model_id: str | None = None
    """The start of the checkpoint's SHA-256. An external model has none."""
    request_id: str | None = None
    """The identifier of the trigger that requested this prediction."""
    held_state: str | None = None
    """The state that `unknown_policy="keep-state"` keeps in spite of unknown predictions."""

    def drop_images(self) -> Prediction:
        return replace(self, picture=None, pixels=None, coarse_heatmap=None, heat=None)

    @property
    def is_uncertain(self) -> bool:
        """Whether this prediction needs manual review before it is used as a label."""
        if self.labels is not None:
            confidences = (max(score.confidence, 1 - score.confidence) for score in self.top)
            return self.unknown or any(value < MIN_CERTAIN_CONFIDENCE for value in confidences)
        return self.label is not None and (self.unknown or self.confidence < MIN_CERTAIN_CONFIDENCE)

    @property
    def state(self) -> str | None:
        """The labels, `none`, `unknown` or the event. A class so named is in quotes."""
        if self.label is None:
            return self.event
        if self.unknown:
            return "unknown"
        if self.labels is None:
            return _format_state_label(self.label, is_list_item=False)
        return (
            ",".join(_format_state_label(label, is_list_item=True) for label in self.labels)
            or "none"
        )

    def to_record(self) -> dict[str, Any]:
        """Return the JSONL record."""
        record: dict[str, Any] = {"source": self.source}
        if self.view is not None:
            record["view"] = self.view
        if self.request_id is not None:
            record["request_id"] = self.request_id
        if self.frame is not None:
            record |= {"frame": self.frame, "time": round(self.time or 0.0, 3)}
        if self.error is not None:
            return record | {"error": self.error}
        if self.event is not None:
            return record | {"event": self.event}
        record |= {
            "label": self.label,
            "confidence": round(self.confidence, 6),
            "unknown": self.unknown,
        }
        if self.labels is not None:
            record["labels"] = list(self.labels)
        if self.reason is not None:
            record["reason"] = self.reason
        if self.novelty is not None:
            record["novelty"] = round(self.novelty, 4)
        if self.held_state is not None:
            record["held_state"] = self.held_state
        if self.model_id is not None:
            record["model_id"] = self.model_id
        top = [{"label": label, "confidence": round(value, 6)} for label, value in self.top]
        return record | {"top": top}


@dataclass(frozen=True, slots=True)
class FrameMetadata:
    """The fields of a `Prediction` that are known before inference."""

    source: str
    frame: int | None = None
    time: float | None = None
    error: str | None = None
    event: str | None = None
    view: str | None = None

    def to_prediction(self, **results: Any) -> Prediction:
        return Prediction(
            self.source,
            frame=self.frame,
            time=self.time,
            error=self.error,
            event=self.event,
            view=self.view,
            **results,
        )


def _format_state_label(label: str, is_list_item: bool) -> str:
    is_ambiguous = label.strip('"') in _RESERVED_STATES or (is_list_item and "," in label)
    return f'"{label}"' if is_ambiguous else label
