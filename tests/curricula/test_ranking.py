import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from etude.curricula.maps import Columns
from etude.curricula.ranking import PassCounts, Prior, Ranking, exact_quantiles, grid_quantiles
from tests.curricula.pools import VECTORS


def counts(row):
    try:
        return list(Columns().counts(row))
    except ValueError:
        return None


def test_counts_are_read_as_open_instruct_reads_them():
    cases = VECTORS["attempt_parsing"]
    assert [counts(case["row"]) for case in cases] == [case["expected"] for case in cases]


def test_a_rate_with_a_decimal_comma_is_checked_like_any_other():
    rows = [{"pass_count": "3", "num_samples": "8", "pass_rate": rate} for rate in ("0,375", "0,5")]
    assert list(map(counts, rows)) == [[3, 8], None]


def test_a_list_of_attempts_is_counted():
    lists = [[1, 0.0, 0.5, None, 10], [True, False], "[True, False, 1]", [], ["yes"], [[1]], "[1,", 3]
    assert [counts({"attempt_scores": own}) for own in lists] == [[2, 4], [1, 2], [2, 3], *[None] * 5]


def pool(a, b, attempts):
    passes = np.arange(attempts + 1.0)
    return PassCounts(passes, attempts - passes, 1e4 * stats.betabinom.pmf(passes, attempts, a, b)), Prior(a, b, "")


@given(st.floats(0.02, 30), st.floats(0.02, 30), st.integers(1, 12))
def test_exact_quantiles_average_a_half_and_fall_as_passes_rise(a, b, attempts):
    outcomes, prior = pool(a, b, attempts)
    quantiles = exact_quantiles(outcomes, prior)
    assert np.average(quantiles, weights=outcomes.problems) == pytest.approx(0.5, abs=1e-9)
    assert np.all(np.diff(quantiles) < 0)


@pytest.mark.parametrize(("a", "b", "attempts"), [(0.438, 2.1, 128), (0.2, 1.5, 32)])
def test_never_solved_problems_rank_hardest_where_the_grid_ranks_them_too_easy(a, b, attempts):
    # The posteriors average to the prior, so the quantile is the chance that a rate from the prior is higher.
    expected, _ = integrate.quad(lambda u: stats.beta.sf(stats.beta.ppf(u, a, b + attempts), a, b), 0, 1, epsabs=1e-6)
    exact, grid = exact_quantiles(*pool(a, b, attempts)), grid_quantiles(*pool(a, b, attempts))
    assert exact[0] == pytest.approx(expected, abs=1e-4)
    assert grid[0] < grid[1] < exact[0]


def test_the_fit_recovers_the_prior_from_uneven_counts():
    random = np.random.default_rng(0)
    attempts = random.integers(4, 20, 20_000)
    passes = random.binomial(attempts, random.beta(0.438, 2.1, len(attempts)))
    assert Ranking().apply(passes, attempts, [""] * len(passes)).prior[:2] == pytest.approx((0.438, 2.1), rel=0.05)
