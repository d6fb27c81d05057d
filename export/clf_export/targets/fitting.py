"""Fitting an exported file's thresholds to its targets, through the public `Classifier`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clf_export.targets.held_out import HeldOutSet
from clf_export.targets.threshold_search import (
    compute_min_count,
    estimate_required_count,
    fit_precision_threshold,
    fit_recall_threshold,
)
from clf_runtime.classifier import Classifier
from clf_runtime.errors import CheckError, OptionError
from clf_runtime.name_matching import build_name_lookup, casefold_name
from clf_runtime.outcomes import OutcomeCounts, count_outcomes
from clf_runtime.prediction import Prediction
from clf_runtime.spec import ANOMALY, ModelSpec, Target
from clf_runtime.tasks import TASKS
from clf_runtime.tasks.definition import LabeledPrediction, classify_results
from clf_runtime.text import format_truncated_list

# Keeps the image that sets a recall threshold above it in spite of rounding.
_RECALL_MARGIN = 1e-4
_COUNTING_RULE = "a clip, a recording or a set of near-duplicates counts as one"


@dataclass(frozen=True)
class TargetResult:
    """A fitted target, and what its file predicts for all held-out images."""

    file: str
    target: Target
    outcomes: OutcomeCounts
    false_positive_rate: float | None
    """For recall: the fraction of the other images that get the label or are unknown."""

    @property
    def review_fraction(self) -> float:
        return 1 - self.outcomes.coverage

    def format_summary(self) -> str:
        target = self.target
        text = (
            f"{self.file}: {target.format_name()} at threshold {target.threshold:.4g}, with a 95% "
            f"lower bound of {target.bound:.2%} from {target.count} independent images; "
            f"{self.review_fraction:.1%} of {sum(self.outcomes)} held-out images are unknown and "
            "go to review"
        )
        if self.false_positive_rate is None:
            return text
        return f"{text}; {self.false_positive_rate:.1%} of those without {target.label} are flagged"

    def to_record(self) -> dict[str, object]:
        """An entry of `targets` in export.json."""
        return {
            "file": self.file,
            **self.target.to_record(),
            "review_fraction": self.review_fraction,
            "false_positive_rate": self.false_positive_rate,
        }


@dataclass(frozen=True)
class TargetFitter:
    targets: tuple[Target, ...]
    held_out: HeldOutSet

    @classmethod
    def from_request(
        cls, targets: tuple[Target, ...], held_out: HeldOutSet, spec: ModelSpec
    ) -> "TargetFitter":
        """Resolve the class names, and refuse too small a set before any model runs."""
        fitter = cls(tuple(_resolve_class(target, held_out, spec) for target in targets), held_out)
        if len({target.label for target in fitter.targets}) < len(targets):
            raise OptionError("--target-recall names one class twice; keep one value")
        for target in fitter.targets:
            count = len(fitter._select_rows(target, spec))
            if count < (min_count := compute_min_count(target.value)):
                raise CheckError(
                    f"{target.format_name()} takes at least {min_count} independent held-out "
                    f"images{' of that class' if target.label else ''}, and there are {count} "
                    f"({_COUNTING_RULE}); pass more with --data, or lower the target"
                )
        return fitter

    def fit_spec(self, path: Path) -> ModelSpec:
        """Return the spec of the file `path`, with thresholds that meet the targets."""
        classifier = Classifier(path, "cpu").copy_with_all_labels()
        spec = classifier.spec
        for target in self.targets:
            fit_target = self._fit_recall if target.label else self._fit_precision
            spec, fitted_target = fit_target(classifier, spec, target)
            spec = replace(spec, targets=(*spec.targets, fitted_target))
        return spec

    def verify_file(self, path: Path) -> list[TargetResult]:
        """Require each target on all held-out images too, since the fit counts a group once."""
        classifier, rows = Classifier(path, "cpu", top_k=1), list(range(len(self.held_out.samples)))
        results = list(self._predict_rows(classifier, rows))
        outcomes, target_results = count_outcomes(classify_results(results)), []
        for target in classifier.spec.targets:
            value, false_positive_rate = outcomes.precision or 0.0, None
            if label := _get_label(target, classifier.spec):
                is_positive = np.array([label in result.targets for result in results])
                is_flagged = np.array(
                    [item.prediction.unknown or label in item.predicted_labels for item in results]
                )
                value = float(is_flagged[is_positive].mean())
                if not is_positive.all():
                    false_positive_rate = float(is_flagged[~is_positive].mean())
            if value < target.value:
                raise CheckError(
                    f"{target.format_name()} holds on the independent images, but it is "
                    f"{value:.1%} on all held-out images; pass more varied ones with --data"
                )
            target_results.append(TargetResult(path.name, target, outcomes, false_positive_rate))
        return target_results

    def _fit_recall(
        self, classifier: Classifier, spec: ModelSpec, target: Target
    ) -> tuple[ModelSpec, Target]:
        task, label = TASKS[spec.task], _get_label(target, spec)
        results = self._predict_rows(classifier, self._select_rows(target, spec))
        scores = np.array([task.get_recall_score(result.prediction, label) for result in results])
        fit = fit_recall_threshold(scores, target.value)
        assert fit, "from_request checked the count"
        score = fit.threshold * (1 - _RECALL_MARGIN)
        spec, threshold = task.lower_threshold(spec, spec.labels.index(label), score)
        return spec, replace(target, threshold=threshold, bound=fit.bound, count=fit.image_count)

    def _fit_precision(
        self, classifier: Classifier, spec: ModelSpec, target: Target
    ) -> tuple[ModelSpec, Target]:
        rows = [
            (_compute_confidence(result.prediction, spec), result.is_correct)
            for result in self._predict_rows(classifier, self._select_rows(target, spec))
            if not result.prediction.unknown
        ]
        confidences = np.array([row[0] for row in rows])
        is_correct = np.array([row[1] for row in rows], bool)
        if not (fit := fit_precision_threshold(confidences, is_correct, target.value)):
            raise CheckError(
                _describe_precision_failure(target, is_correct[np.argsort(-confidences)])
            )
        target = replace(target, threshold=fit.threshold, bound=fit.bound, count=fit.image_count)
        return replace(spec, confidence_threshold=fit.threshold), target

    def _select_rows(self, target: Target, spec: ModelSpec) -> list[int]:
        label = _get_label(target, spec)
        is_candidate = [not label or label in labels for labels in self.held_out.labels]
        return list(self.held_out.select_independent_rows(np.array(is_candidate, bool)))

    def _predict_rows(self, classifier: Classifier, rows: list[int]) -> Iterator[LabeledPrediction]:
        predictions = classifier.predict_many(self.held_out.samples[row].path for row in rows)
        for row, prediction in zip(rows, predictions, strict=True):
            if prediction.error:
                raise CheckError(f"{prediction.source} became unreadable: {prediction.error}")
            yield LabeledPrediction(self.held_out.labels[row], prediction)


def _resolve_class(target: Target, held_out: HeldOutSet, spec: ModelSpec) -> Target:
    """A target stores the dataset's class name, which outlasts a change of display names."""
    if not target.label:
        return target
    index = build_name_lookup(spec.folders, spec.labels)(target.label)
    valid_names = list(spec.class_names)
    if TASKS[spec.task].is_anomaly:
        # The dataset's name for the defects is accepted too, unless it names only some of them.
        pairs = zip(held_out.samples, held_out.labels, strict=True)
        names = {casefold_name(sample.label or "") for sample, labels in pairs if ANOMALY in labels}
        index = 1 if index == 1 or names == {casefold_name(target.label)} else None
        valid_names = valid_names[1:]
    if index is None:
        raise OptionError(
            f"--target-recall must name one of this model's classes "
            f"({format_truncated_list(valid_names)}), got {target.label}"
        )
    return replace(target, label=spec.class_names[index])


def _get_label(target: Target, spec: ModelSpec) -> str:
    """Return the display name of a recall target's class, or "" for precision."""
    return spec.labels[spec.class_names.index(target.label)] if target.label else ""


def _compute_confidence(prediction: Prediction, spec: ModelSpec) -> float:
    """Return the value that the runtime compares with the confidence threshold."""
    probabilities = np.array(list(map(dict(prediction.top).get, spec.labels)), np.float32)
    return TASKS[spec.task].decide_labels(probabilities, prediction.novelty or 0, spec).confidence


def _describe_precision_failure(target: Target, is_correct: np.typing.NDArray[np.bool_]) -> str:
    """`is_correct` is in descending order of confidence."""
    count, prefix = len(is_correct), f"no threshold supports {target.format_name()}"
    top_half = is_correct[: (count + 1) // 2]
    rate = float(top_half.mean()) if count else 1.0
    evidence = (
        f"{count} independent held-out images are not unknown, and the more confident half has "
        f"{int((~top_half).sum())} wrong"
    )
    if not (required_count := estimate_required_count(target.value, rate)):
        return (
            f"{prefix}: {evidence} ({rate:.1%} precision), which no number of images would change; "
            "correct the labels, improve the model, or lower the target"
        )
    required_count *= 2
    if full_count := estimate_required_count(
        target.value, float(is_correct.mean()) if count else 1
    ):
        required_count = min(required_count, full_count)
    return (
        f"{prefix}: {evidence}. At that rate it takes about {max(required_count, count + 1)} "
        "images; pass more with --data, or lower the target"
    )
