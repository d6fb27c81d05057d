"""The report of an anomaly detection model."""

from dataclasses import dataclass

import numpy as np

from clf_runtime.dataset.issues import DatasetIssue
from clf_runtime.outcomes import count_outcomes
from clf_runtime.spec import ModelSpec
from clf_train.anomaly.evaluation import AnomalyEvaluation, estimate_positive_rate
from clf_train.data.dataset import Dataset
from clf_train.models.anomaly import PATCH_SIZE
from clf_train.report.interface import TrainingReport
from clf_train.report.metrics_file import Record, build_overview_record
from clf_train.report.plots import draw_roc_curves, draw_score_histograms
from clf_train.report.rendering import (
    MAX_GALLERY_CARDS,
    SPLIT_TITLES,
    ImageCard,
    create_card,
    render_report,
)

_RECOMMENDED_IMAGE_COUNT = 100
_TABULATED_NOVELTY_LIMITS = np.array([0.7, 0.8, 0.9, 1.0, 1.1, 1.2])


@dataclass(frozen=True)
class AnomalyResults:
    spec: ModelSpec
    dataset: Dataset
    train: AnomalyEvaluation
    """Cross-validated."""
    splits: dict[str, AnomalyEvaluation]
    """`val`, and `test` if it has images."""

    def create_cards(
        self, evaluation: AnomalyEvaluation, rows: list[int]
    ) -> list[tuple[ImageCard, float]]:
        distances, cards = evaluation.distances, []
        for row in rows[:MAX_GALLERY_CARDS]:
            heatmap = distances.patch_distances[row].view(self.spec.input.height // PATCH_SIZE, -1)
            card = create_card(distances.sample_indices[row], self.dataset, self.spec, heatmap)
            cards.append((card, float(evaluation.scores[row])))
        return cards


def build_anomaly_report(results: AnomalyResults, issues: list[DatasetIssue]) -> TrainingReport:
    dataset, train, splits = results.dataset, results.train, results.splits
    normal_scores = np.r_[train.scores, splits["val"].normal_scores]
    false_positive_rate = float(np.mean(normal_scores > 1))
    headline = (
        f"{false_positive_rate:.1%} false positive rate on {len(normal_scores)} normal images, "
        "cross-validated"
    )
    if len(defect_scores := splits["val"].anomalous_scores):
        headline += (
            f"; it detects {np.sum(defect_scores > 1)} of the {len(defect_scores)} validation "
            "defects that it was fitted on"
        )
    summary = {"threshold": [headline]}
    record: Record = {"false_alarms": false_positive_rate, "val_pictures": len(dataset.val_indices)}
    for split, evaluation in splits.items():
        summary[SPLIT_TITLES[split]] = _format_metrics(evaluation)
        record |= {f"{split}_{key}": value for key, value in _build_record(evaluation).items()}

    recommendations = _list_recommendations(splits, len(normal_scores))
    roc_splits = {
        SPLIT_TITLES[split]: evaluation
        for split, evaluation in splits.items()
        if evaluation.auroc is not None
    }
    roc_curves = {
        title: (
            evaluation.compute_roc_curve(np.r_[0, np.sort(evaluation.scores)]),
            evaluation.compute_roc_curve(np.ones(1)),
        )
        for title, evaluation in roc_splits.items()
    }
    scores_by_group = {
        "normal, training": train.scores,
        "normal, held out": np.concatenate([split.normal_scores for split in splits.values()]),
        "anomalous": np.concatenate([split.anomalous_scores for split in splits.values()]),
    }
    html = render_report(
        "anomaly.html",
        dataset,
        results.spec,
        issues,
        summary_lines=summary,
        comparison=None,
        recommendations=recommendations,
        splits=splits,
        novelty_limits=_TABULATED_NOVELTY_LIMITS,
        operating_points={
            title: evaluation.compute_roc_curve(_TABULATED_NOVELTY_LIMITS)
            for title, evaluation in roc_splits.items()
        },
        roc_url=draw_roc_curves(roc_curves) if roc_curves else None,
        histogram_url=draw_score_histograms(scores_by_group),
        outliers=results.create_cards(train, np.argsort(-train.scores).tolist()),
        misclassifications={
            split: results.create_cards(evaluation, _rank_errors(evaluation))
            for split, evaluation in splits.items()
        },
    )
    overview = build_overview_record(dataset, issues, f"{headline}.", recommendations)
    lines = [
        ("" if index else heading, text)
        for heading, texts in summary.items()
        for index, text in enumerate(texts)
    ]
    return TrainingReport(overview | record, html, lines, record["val_accuracy"])


def _format_metrics(evaluation: AnomalyEvaluation) -> list[str]:
    lines = [count_outcomes(evaluation.outcomes).format_summary()]
    for name, scores, group in (
        ("false positive rate", evaluation.normal_scores, "normal"),
        ("recall", evaluation.anomalous_scores, "anomalous"),
    ):
        if rate := estimate_positive_rate(scores):
            lines.append(
                f"{name} {rate.value:.1%} on {len(scores)} {group} images "
                f"({rate.format_interval()})"
            )
    if (auroc := evaluation.auroc) is not None:
        lines.append(f"AUROC {auroc:.2%}, independent of the threshold")
    return lines


def _build_record(evaluation: AnomalyEvaluation) -> Record:
    """A metric is omitted if the split lacks the images that it needs."""
    record: Record = {"accuracy": float(evaluation.is_correct.mean())}
    rate_inputs = {"false_alarms": evaluation.normal_scores, "caught": evaluation.anomalous_scores}
    for key, scores in rate_inputs.items():
        if rate := estimate_positive_rate(scores):
            record[key] = rate.value
    if (auroc := evaluation.auroc) is not None:
        record["auroc"] = auroc
    return record | count_outcomes(evaluation.outcomes).to_record()


def _list_recommendations(splits: dict[str, AnomalyEvaluation], normal_count: int) -> list[str]:
    recommendations = ["Remove any defects among the highest-scoring images in the report."]
    if normal_count < _RECOMMENDED_IMAGE_COUNT:
        recommendations.append(
            "Add normal images that cover all expected lighting and positions: a reliable "
            f"threshold needs at least {_RECOMMENDED_IMAGE_COUNT}."
        )
    if not splits["val"].is_anomalous.any():
        recommendations.append("Put images with defects in val/bad, to fit the threshold on them.")
    if not ("test" in splits and splits["test"].is_anomalous.any()):
        recommendations.append("Put other images with defects in test/bad, to measure recall.")
    return recommendations


def _rank_errors(evaluation: AnomalyEvaluation) -> list[int]:
    """Return the misclassified rows, in descending distance from the threshold."""
    rows = np.argsort(-np.abs(np.log(evaluation.scores)))
    return list(rows[~evaluation.is_correct[rows]].tolist())
