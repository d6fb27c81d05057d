"""Seeded simulations with known distributions, in which the true metric has a closed form."""

import numpy as np
import pytest
from scipy.stats import binom, binomtest, norm

from clf_export.targets.threshold_search import (
    compute_lower_bounds,
    compute_min_count,
    estimate_required_count,
    fit_precision_threshold,
    fit_recall_threshold,
)

TRIAL_COUNT = 1000
# A true rate of 5% exceeds this count in under 1% of simulations.
MAX_VIOLATION_COUNT = binom.ppf(0.99, TRIAL_COUNT, 0.05)

# The probability of an error in each of equally likely confidence bins, in ascending order.
BIN_COUNT = 1000
BIN_CENTERS = (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT
ERROR_RATES = {
    "calibrated": 0.6 * (1 - BIN_CENTERS) ** 3,
    "just below the target": np.full(BIN_COUNT, 0.101),
    "confident errors": np.where(BIN_CENTERS > 0.95, 0.3, 0.6 * (1 - BIN_CENTERS) ** 3),
}


def simulate_precision(name, count, has_ties, fit_threshold):
    """Return the true precision of each trial that finds a threshold for a target of 90%."""
    rng, error_rates, precisions = np.random.default_rng(0), ERROR_RATES[name], []
    bin_confidences = BIN_CENTERS.round(1) if has_ties else BIN_CENTERS
    for _ in range(TRIAL_COUNT):
        bins = rng.integers(BIN_COUNT, size=count)
        is_correct = rng.random(count) >= error_rates[bins]
        if fit := fit_threshold(bin_confidences[bins], is_correct, 0.9):
            precisions.append(1 - error_rates[bin_confidences >= fit[0]].mean())
    return np.array(precisions)


@pytest.mark.parametrize(
    ("name", "count", "has_ties", "min_fit_count"),
    [
        ("calibrated", 200, False, 900),
        ("calibrated", 200, True, 900),
        ("calibrated", 400, False, 990),
        ("confident errors", 400, False, 800),
        ("just below the target", 200, False, 0),
        ("just below the target", 400, False, 0),
    ],
)
def test_precision_target_is_violated_in_at_most_5_percent(name, count, has_ties, min_fit_count):
    precisions = simulate_precision(name, count, has_ties, fit_precision_threshold)
    assert (precisions < 0.9).sum() <= MAX_VIOLATION_COUNT
    assert len(precisions) >= min_fit_count


def test_simulation_detects_an_uncorrected_search():
    def fit_lowest_passing_threshold(confidences, is_correct, target):
        order = np.argsort(-confidences)
        bounds = compute_lower_bounds(np.cumsum(is_correct[order]), np.arange(len(order)) + 1)
        return confidences[order][bounds >= target][-1:].tolist()

    precisions = simulate_precision(
        "just below the target", 200, False, fit_lowest_passing_threshold
    )
    assert (precisions < 0.9).sum() > MAX_VIOLATION_COUNT


@pytest.mark.parametrize("count", [29, 200])
def test_recall_target_is_violated_in_at_most_5_percent(count):
    scores = np.random.default_rng(0).normal(size=(TRIAL_COUNT, count))
    recalls = norm.sf([fit_recall_threshold(row, 0.9).threshold for row in scores])
    assert 10 <= (recalls < 0.9).sum() <= MAX_VIOLATION_COUNT


def test_large_sample_finds_a_threshold_below_half_coverage():
    confidences = np.linspace(0, 1, 2000)
    fit = fit_precision_threshold(confidences, confidences > 0.75, 0.9)
    assert 500 <= fit.image_count < 555 and fit.bound >= 0.9
    assert (confidences >= fit.threshold).sum() == fit.image_count


def test_bounds_are_clopper_pearson():
    for success_count in (0, 1, 95, 100):
        expected = binomtest(success_count, 100, alternative="greater").proportion_ci().low
        assert compute_lower_bounds(success_count, 100) == pytest.approx(expected)


def test_min_count_is_the_smallest_sample_that_fits():
    assert compute_min_count(0.99) == estimate_required_count(0.99, 1) == 299
    assert estimate_required_count(0.99, 0.98) is None
    for count in (0, 298, 299):
        scores = np.ones(count)
        assert bool(fit_recall_threshold(scores, 0.99)) == (count == 299)
        assert bool(fit_precision_threshold(scores, scores > 0, 0.99)) == (count == 299)
