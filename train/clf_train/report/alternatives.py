"""How a new classifier compares with the model that it replaces, and with the accurate preset."""

import numpy as np

from clf_runtime.outcomes import ModelComparison, run_mcnemar_test
from clf_train.evaluation.metrics import Evaluation, HeldOutEvaluations
from clf_train.evaluation.model_comparison import compare_models
from clf_train.options import LARGE_ARCH
from clf_train.report.interface import ReportInputs


def compare_alternatives(
    inputs: ReportInputs, evaluations: HeldOutEvaluations[Evaluation]
) -> tuple[ModelComparison | None, list[tuple[str, str]]]:
    """Return the comparison with the replaced model, and the summary lines of both comparisons."""
    comparison, lines = None, []
    if old_checkpoint := inputs.replaced_checkpoint:
        comparison = compare_models(old_checkpoint, inputs.dataset, evaluations.outcome_by_sample)
        lines.append(("comparison", comparison.format_summary()))
    if suggestion := suggest_preset(inputs, evaluations.is_correct_by_sample):
        lines.append(("alternative", suggestion))
    return comparison, lines


def suggest_preset(inputs: ReportInputs, is_correct_by_sample: dict[int, bool]) -> str | None:
    """The default teacher is about the accurate preset. Suggest it if significantly better."""
    result = inputs.result
    if inputs.recipe.teacher != LARGE_ARCH or not (result.teacher_scores and result.teacher_cost):
        return None
    is_correct = np.array([is_correct_by_sample[index] for index in inputs.dataset.val_indices])
    accuracy, is_teacher_correct = result.teacher_scores
    counts = (is_teacher_correct & ~is_correct).sum(), (is_correct & ~is_teacher_correct).sum()
    if run_mcnemar_test(*map(int, counts)) != "better":
        return None
    megabytes = result.teacher_cost.parameter_count / 1e6  # INT8 takes one byte per parameter.
    return (
        f"--preset accurate: about {accuracy:.1%} on validation, in a {megabytes:.0f} MB file that "
        f"is over {result.teacher_cost.slowdown:.0f} times slower"
    )
