"""From model outputs to a prediction: its labels, and whether and why it is unknown."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clf_runtime.errors import OptionError
from clf_runtime.images.decode import Pixels
from clf_runtime.images.heatmap import Heatmap
from clf_runtime.images.quality import detect_quality_issue, is_monochrome
from clf_runtime.model_store import to_model_id
from clf_runtime.prediction import FrameMetadata, LabelScore, Prediction, Reason
from clf_runtime.spec import NO_COLOR, ModelSpec
from clf_runtime.tasks import TASKS

if TYPE_CHECKING:  # Training imports this module, and does not need ONNX Runtime.
    from clf_runtime.engine.onnx_model import ModelOutputs

logger = logging.getLogger("edgeclf")


@dataclass(frozen=True, slots=True)
class PreprocessedImage:
    metadata: FrameMetadata
    pixels: Pixels | None = None
    """The model's input, or None for an error or event."""
    image: Pixels | None = None
    """The decoded image, if the prediction is to keep its images and heatmap."""


@dataclass(frozen=True)
class PostprocessOptions:
    top_k: int
    threshold: float
    novelty_limit: float

    def __post_init__(self) -> None:
        if self.top_k < 1:
            raise OptionError(f"top_k must be at least 1, got {self.top_k}")
        if not 0 <= self.threshold <= 1:
            raise OptionError(f"threshold must be in [0, 1], got {self.threshold}")
        if not self.novelty_limit > 0:
            raise OptionError(f"novelty_limit must be > 0, got {self.novelty_limit}")

    def restrict_to_model(self, spec: ModelSpec) -> PostprocessOptions:
        """Options can make a model with a target stricter, but not more lenient."""
        if not spec.targets or self.novelty_limit <= 1:
            return self
        logger.warning(
            f"using novelty_limit 1, since {self.novelty_limit:g} would void the model's target of "
            f"{spec.targets[0].format_name()}"
        )
        return replace(self, novelty_limit=1.0)


def build_prediction(
    sample: PreprocessedImage,
    outputs: ModelOutputs,
    row: int,
    spec: ModelSpec,
    options: PostprocessOptions,
) -> Prediction:
    """`row` is the index of `sample` in `outputs`."""
    assert sample.pixels is not None
    novelty = None
    if outputs.novelty is not None and spec.novelty_threshold:
        novelty = float(outputs.novelty[row]) / spec.novelty_threshold
    novelty_ratio = (novelty or 0) / options.novelty_limit
    decision = TASKS[spec.task].decide_labels(outputs.probabilities[row], novelty_ratio, spec)
    top_indices = np.argsort(-decision.probabilities, kind="stable")[: options.top_k]
    top_labels = (spec.labels[index] for index in top_indices.tolist())
    top = tuple(map(LabelScore, top_labels, decision.probabilities[top_indices].tolist()))
    reason = None
    if options.novelty_limit < math.inf:
        reason = find_unknown_reason(sample.pixels, decision.is_unfamiliar, spec)
    threshold = max(options.threshold, spec.confidence_threshold)
    if reason is None and (decision.confidence < threshold or decision.needs_review):
        reason = "low confidence"
    pixels = heatmap = None
    if sample.image is not None:
        pixels = sample.pixels
        if outputs.heatmap is not None:
            heatmap = normalize_heatmap(outputs.heatmap[row], spec)
    return sample.metadata.to_prediction(
        label=top[0].label,
        confidence=top[0].confidence,
        top=top,
        labels=decision.labels,
        unknown=reason is not None,
        reason=reason,
        novelty=novelty,
        model_id=to_model_id(spec.checkpoint_sha256) or None,
        picture=sample.image,
        pixels=pixels,
        coarse_heatmap=heatmap,
    )


def find_unknown_reason(pixels: Pixels, is_unfamiliar: bool, spec: ModelSpec) -> Reason | None:
    quality_issue = detect_quality_issue(pixels) if is_unfamiliar or spec.unusable else None
    if quality_issue and (is_unfamiliar or quality_issue in spec.unusable):
        return quality_issue
    if NO_COLOR in spec.unusable and is_monochrome(pixels):
        return NO_COLOR
    return "unfamiliar" if is_unfamiliar else None


def compute_predicted_labels(
    probabilities: NDArray[Any], thresholds: tuple[float, ...]
) -> NDArray[np.bool_]:
    """Return a multi-hot array: by `thresholds` if there are any, and otherwise by argmax."""
    if thresholds:
        return np.asarray(probabilities >= thresholds)
    class_indices = np.arange(probabilities.shape[1])
    return np.asarray(class_indices == probabilities.argmax(axis=1, keepdims=True))


def normalize_heatmap(heatmap: Heatmap, spec: ModelSpec) -> Heatmap:
    return TASKS[spec.task].normalize_heatmap(heatmap, spec)
