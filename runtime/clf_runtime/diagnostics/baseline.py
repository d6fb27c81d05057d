"""The comparison of two models' evaluations, for `--baseline-model`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from clf_runtime.diagnostics.evaluation import Evaluation
from clf_runtime.errors import DataError
from clf_runtime.outcomes import OUTCOME_NAMES, ModelComparison, compare_outcomes
from clf_runtime.tasks.definition import classify_results


class Difference(NamedTuple):
    """An image on which the models differ. The field names are the keys of its record."""

    file: str
    label: str
    new_state: str | None
    new_outcome: str
    old_state: str | None
    old_outcome: str

    def format_line(self) -> str:
        return (
            f"{self.file}: {self.label}, {self.old_outcome} -> {self.new_outcome} "
            f"(baseline {self.old_state}, model {self.new_state})"
        )


@dataclass(frozen=True)
class BaselineComparison:
    comparison: ModelComparison
    differences: list[Difference]

    def to_record(self) -> dict[str, Any]:
        return {
            "comparison": self.comparison.to_record(),
            "differences": [difference._asdict() for difference in self.differences],
        }


def compare_evaluations(new: Evaluation, old: Evaluation) -> BaselineComparison:
    """Pair the images that both models scored. Regressions are listed first."""
    if not (samples := [sample for sample in new.results if sample in old.results]):
        raise DataError(
            "--baseline-model has no image in common with the model: each needs an image of one "
            "of its classes that it was not trained on"
        )
    new_outcomes, old_outcomes = (
        classify_results([evaluation.results[sample] for sample in samples])
        for evaluation in (new, old)
    )
    differences = []
    for row in (old_outcomes - new_outcomes).argsort(kind="stable"):
        sample = samples[row]
        new_name, old_name = OUTCOME_NAMES[new_outcomes[row]], OUTCOME_NAMES[old_outcomes[row]]
        new_state, old_state = (item.results[sample].prediction.state for item in (new, old))
        # Correct predictions agree even if the models spell the label differently.
        if new_name != old_name or (new_name == "wrong" and new_state != old_state):
            label = ",".join(sample.class_names) or "none"
            differences.append(
                Difference(sample.name, label, new_state, new_name, old_state, old_name)
            )
    return BaselineComparison(compare_outcomes(new_outcomes, old_outcomes), differences)
