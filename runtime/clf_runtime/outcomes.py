"""Whether each prediction is correct, unknown or wrong, and the paired comparison of two models."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

CORRECT, UNKNOWN, WRONG = range(3)
OUTCOME_NAMES = ("correct", "unknown", "wrong")

Outcomes = NDArray[np.intp]
# The values are stored in the metrics file.
Verdict = Literal["better", "worse", "mixed", "too close to tell"]

SIGNIFICANCE_LEVEL = 0.05


class OutcomeCounts(NamedTuple):
    correct: int
    unknown: int
    wrong: int

    @property
    def coverage(self) -> float:
        """The fraction of predictions that are not unknown."""
        return (self.correct + self.wrong) / max(1, sum(self))

    @property
    def precision(self) -> float | None:
        """The accuracy of the predictions that are not unknown, if there are any."""
        accepted_count = self.correct + self.wrong
        return self.correct / accepted_count if accepted_count else None

    def format_counts(self) -> str:
        return f"{self.correct} correct, {self.unknown} unknown, {self.wrong} wrong"

    def format_summary(self) -> str:
        precision = "" if self.precision is None else f", precision {self.precision:.2%}"
        return f"{self.format_counts()}: coverage {self.coverage:.2%}{precision}"

    def to_record(self) -> dict[str, Any]:
        counts = dict(zip(OUTCOME_NAMES, self, strict=True))
        return counts | {"coverage": self.coverage, "precision": self.precision}


def classify_outcomes(is_correct: ArrayLike, is_unknown: ArrayLike) -> Outcomes:
    """An unknown prediction is neither correct nor wrong, whatever its label."""
    return np.where(is_unknown, UNKNOWN, np.where(is_correct, CORRECT, WRONG))


def count_outcomes(outcomes: Outcomes) -> OutcomeCounts:
    return OutcomeCounts(*np.bincount(outcomes, minlength=len(OUTCOME_NAMES)).tolist())


@dataclass(frozen=True)
class ModelComparison:
    new: OutcomeCounts
    old: OutcomeCounts
    verdict: Verdict

    @property
    def has_regression(self) -> bool:
        """Whether the new model has significantly fewer correct or more wrong predictions."""
        return self.verdict in ("worse", "mixed")

    def format_summary(self, old_name: str = "the previous model") -> str:
        if not sum(self.new):
            return f"not comparable with {old_name}: no held-out image is valid for both"
        relation = f"{self.verdict} than"
        if self.verdict == "too close to tell":
            relation = "not significantly different from"
        elif self.verdict == "mixed":
            quantifier = "more" if self.new.wrong > self.old.wrong else "fewer"
            relation = f"{quantifier} correct and {quantifier} wrong predictions than"
        return (
            f"{relation} {old_name} on {sum(self.new)} images: {self.new.format_summary()}; "
            f"against {self.old.format_summary()}"
        )

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"pictures": sum(self.new), "verdict": self.verdict}
        for prefix, counts in (("new", self.new), ("old", self.old)):
            values = counts.to_record()
            values["right"] = values.pop("correct")
            record |= {f"{prefix}_{key}": value for key, value in values.items()}
        return record


def compare_outcomes(new: Outcomes, old: Outcomes) -> ModelComparison:
    """Test the correct and the wrong predictions separately, since `unknown` trades them off."""
    verdicts = {
        run_mcnemar_test(int((is_new & ~is_old).sum()), int((is_old & ~is_new).sum()))
        for is_new, is_old in ((new == CORRECT, old == CORRECT), (new != WRONG, old != WRONG))
    }
    if len(verdicts) > 1:
        verdicts.discard("too close to tell")
    verdict = verdicts.pop() if len(verdicts) == 1 else "mixed"
    return ModelComparison(count_outcomes(new), count_outcomes(old), verdict)


def run_mcnemar_test(fixed_count: int, regressed_count: int) -> Verdict:
    """The exact two-sided test, on the counts of images where only the new or old model passes."""
    total = fixed_count + regressed_count
    log_scale = math.lgamma(total + 1) - total * math.log(2)
    tail_probability = sum(
        math.exp(log_scale - math.lgamma(count + 1) - math.lgamma(total - count + 1))
        for count in range(min(fixed_count, regressed_count) + 1)
    )
    if 2 * tail_probability > SIGNIFICANCE_LEVEL:
        return "too close to tell"
    return "better" if fixed_count > regressed_count else "worse"
