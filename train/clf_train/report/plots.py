"""Plots for the HTML report, as SVG data URLs."""

import base64
import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from clf_runtime.spec import ModelSpec
from clf_runtime.tasks import TASKS
from clf_train.evaluation.metrics import Evaluation
from clf_train.training.stages import TrainingResult
from clf_train.training.validation import LINEAR_PROBE

RocPoints = tuple[NDArray[np.float64], NDArray[np.float64]]
"""False positive rates, and the recalls at the same thresholds."""

_FIGURE_SIZE = (4.6, 3.3)
# All colors are legible on both light and dark backgrounds.
_AXIS_COLOR = "#7d8793"
_CURVE_COLORS = {"training": "#98a2ae", "validation": "#22a065", "augmented": "#4585e6"}
_HISTOGRAM_COLORS = ("#98a2ae", "#22a065", "#d9534f")
_MARKED_THRESHOLDS = {0.0: "o", 0.7: "s", 0.9: "^"}


def draw_learning_curves(
    result: TrainingResult, metric_name: str, has_training_metric: bool = True
) -> dict[str, str]:
    """Return separate plots of the metric and the loss, so that a narrow screen can stack them.

    If fine-tuning ran, the linear probe's selected epoch is drawn as a horizontal baseline.
    """
    probe_epoch_count = sum(epoch.stage == LINEAR_PROBE for epoch in result.epochs)
    start = probe_epoch_count if probe_epoch_count < len(result.epochs) else 0
    epochs, baseline = result.epochs[start:], result.probe_metrics if start else None

    def draw_curves(
        title: str, curves: dict[str, list[float | None]], baseline_value: float | None
    ) -> str:
        figure = Figure(figsize=_FIGURE_SIZE, layout="constrained")
        axes = figure.subplots()
        for name, values in curves.items():
            points = [item for item in enumerate(values, 1) if item[1] is not None]
            axes.plot(*zip(*points, strict=True), ".-", color=_CURVE_COLORS[name], label=name)
        if baseline_value is not None:
            axes.axhline(baseline_value, color="#c98a10", linestyle=":", label="linear probe")
        if result.best_epoch >= start:
            axes.axvline(
                result.best_epoch - start + 1,
                color=_AXIS_COLOR,
                linestyle="--",
                lw=1,
                label="best epoch",
            )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if title == metric_name:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _render_svg(figure, axes, f"{title} by epoch")

    metric_curves: dict[str, list[float | None]] = {
        "training": [epoch.train_accuracy for epoch in epochs],
        "validation": [epoch.metrics.val_accuracy for epoch in epochs],
        "augmented": [epoch.metrics.augmented_accuracy for epoch in epochs],
    }
    if not has_training_metric:
        del metric_curves["training"]
    loss_curves: dict[str, list[float | None]] = {
        "training": [epoch.train_loss for epoch in epochs],
        "validation": [epoch.metrics.val_loss for epoch in epochs],
        "augmented": [epoch.metrics.augmented_loss for epoch in epochs],
    }
    return {
        metric_name: draw_curves(
            metric_name, metric_curves, baseline.val_accuracy if baseline else None
        ),
        "Loss": draw_curves("Loss", loss_curves, baseline.val_loss if baseline else None),
    }


def draw_precision_by_coverage(evaluation: Evaluation, spec: ModelSpec) -> str:
    """Each point is a confidence threshold. Unknown images are never covered."""
    is_accepted, task = ~evaluation.is_unknown, TASKS[spec.task]
    rows = evaluation.probabilities.numpy()[is_accepted]
    confidences = np.array([task.decide_labels(row, 0, spec).confidence for row in rows])
    order = np.argsort(-confidences)
    counts = np.arange(1, len(order) + 1)
    precisions = np.cumsum(evaluation.is_correct[is_accepted][order]) / counts
    coverages = counts / len(is_accepted)
    is_threshold = np.diff(confidences[order], append=-1) != 0  # Ties are accepted together.
    marker_counts = {value: int((confidences >= value).sum()) for value in _MARKED_THRESHOLDS}
    # The precision of a few images is noise, and would set the scale of the axis.
    is_threshold &= counts >= min(len(order) // 10, *marker_counts.values())
    figure = Figure(figsize=_FIGURE_SIZE, layout="constrained")
    axes, color = figure.subplots(), _CURVE_COLORS["validation"]
    axes.plot(coverages[is_threshold], precisions[is_threshold], color=color, label="validation")
    for threshold, marker in _MARKED_THRESHOLDS.items():
        if count := marker_counts[threshold]:
            label = f"threshold {threshold:g}" if threshold else "default"
            point = coverages[count - 1], precisions[count - 1]
            axes.plot(*point, marker, color=_CURVE_COLORS["augmented"], label=label, clip_on=False)
    lowest_precision = precisions[is_threshold].min(initial=0.99)
    axes.set(xlim=(0, 1), ylim=(max(0, 1 - 1.1 * (1 - lowest_precision)), 1))
    axes.lines[0].set_clip_on(False)
    axes.set_xlabel("coverage", color=_AXIS_COLOR)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return _render_svg(figure, axes, "Precision by coverage")


def draw_score_histograms(scores: dict[str, NDArray[np.float32]]) -> str:
    """`scores` are anomaly scores relative to the threshold."""
    figure = Figure(figsize=_FIGURE_SIZE, layout="constrained")
    axes, all_scores = figure.subplots(), np.concatenate([*scores.values(), [1]])
    bin_edges = np.linspace(0.95 * all_scores.min(), 1.05 * all_scores.max(), 40).tolist()
    for (name, values), color in zip(scores.items(), _HISTOGRAM_COLORS, strict=True):
        if len(values):
            axes.hist(values, bin_edges, color=color, alpha=0.6, label=name)
    axes.axvline(1, color=_AXIS_COLOR, linestyle="--", lw=1, label="threshold")
    return _render_svg(figure, axes, "Images by anomaly score")


def draw_roc_curves(curves: dict[str, tuple[RocPoints, RocPoints]]) -> str:
    """Each split has its whole curve, and the single point of the model's threshold."""
    figure = Figure(figsize=_FIGURE_SIZE, layout="constrained")
    axes, colors = figure.subplots(), {"validation": "#22a065", "test": "#4585e6"}
    for name, (curve, operating_point) in curves.items():
        axes.plot(*curve, color=colors[name], label=name, clip_on=False)
        axes.plot(*operating_point, "o", color=colors[name], clip_on=False)
    axes.plot([], [], "o", color=_AXIS_COLOR, label="threshold")
    # A square root axis expands the low false positive rates, where the threshold is.
    axes.set_xscale("function", functions=(lambda rate: np.sqrt(np.maximum(rate, 0)), np.square))
    axes.set(xlim=(0, 1), ylim=(0, 1.04), xticks=(0, 0.02, 0.1, 0.25, 0.5, 1))
    axes.set_xlabel("false positive rate", color=_AXIS_COLOR)
    axes.grid(color=_AXIS_COLOR, alpha=0.2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _render_svg(figure, axes, "Recall by false positive rate")


def _render_svg(figure: Figure, axes: Axes, title: str) -> str:
    axes.set_title(title, color=_AXIS_COLOR)
    axes.tick_params(colors=_AXIS_COLOR, labelsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_AXIS_COLOR)
    figure.legend(
        frameon=False, loc="outside lower center", ncols=3, labelcolor=_AXIS_COLOR, columnspacing=1
    )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
