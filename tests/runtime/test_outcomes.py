import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clf_runtime.outcomes import CORRECT, UNKNOWN, WRONG, compare_outcomes, run_mcnemar_test


@given(st.integers(0, 200), st.integers(0, 200))
def test_mcnemar_test_matches_exact_arithmetic(fixed_count, regressed_count):
    total = fixed_count + regressed_count
    tail = sum(math.comb(total, count) for count in range(min(fixed_count, regressed_count) + 1))
    expected = "better" if fixed_count > regressed_count else "worse"
    if 40 * tail > 2**total:
        expected = "too close to tell"
    assert run_mcnemar_test(fixed_count, regressed_count) == expected


@pytest.mark.parametrize(
    ("transitions", "verdict"),
    [
        ({(UNKNOWN, CORRECT): 143, (UNKNOWN, UNKNOWN): 30}, "better"),
        ({(CORRECT, UNKNOWN): 6}, "worse"),
        ({(UNKNOWN, WRONG): 6}, "worse"),
        ({(CORRECT, WRONG): 5}, "too close to tell"),
        ({(UNKNOWN, CORRECT): 50, (UNKNOWN, WRONG): 20}, "mixed"),
        ({(CORRECT, UNKNOWN): 50, (WRONG, UNKNOWN): 20}, "mixed"),
    ],
)
def test_comparison_counts_unknown_predictions(transitions, verdict):
    old, new = np.repeat(list(transitions), list(transitions.values()), axis=0).T
    comparison = compare_outcomes(new, old)
    assert comparison.verdict == verdict
    assert comparison.has_regression == (verdict in ("worse", "mixed"))
