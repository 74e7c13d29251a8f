from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from etude.core.errors import EtudeError
from etude.core.records import Verdict
from etude.curricula.named.posterior import Posterior, mixed_chance
from tests.curricula.pools import group, indices, play, problems_of, start


def mixed_share(groups):
    return fmean(each.has_mixed_outcomes for each in groups)


def selector(size, **options):
    return Posterior.parse(options).build(problems_of([{}] * size), seed=0)


def mean_of(own, index):
    a, b = own.belief(index)
    return a / (a + b)


@given(st.floats(0.01, 50), st.floats(0.01, 50), st.integers(2, 64))
def test_the_chance_of_a_mixed_group_is_the_beta_binomials(a, b, size):
    assert mixed_chance(a, b, size) == pytest.approx(1 - stats.betabinom.pmf([0, size], size, a, b).sum(), abs=1e-9)


def test_it_learns_which_problems_give_mixed_groups_from_dropped_groups_too():
    rates, coordinator = np.tile([0, 0, 1, 0.4], 16), start({"name": "posterior", "refill": True}, [{}] * 64)
    play(coordinator, rates, range(10))
    assert mixed_share(play(coordinator, rates, range(10, 25))) > 0.75
    assert coordinator.metrics()["curriculum/expected_mixed"] > 0.6


@pytest.mark.parametrize(("column", "options"), [("domain", {}), ("level", {"share_by": "level"})])
def test_a_shared_prior_helps_before_any_problem_is_seen_twice(column, options):
    rows, rates = [{column: str(place % 4)} for place in range(8000)], np.tile([0, 0, 1, 0.4], 2000)
    groups = play(start({"name": "posterior", **options}, rows), rates, range(25))
    assert len(set(indices(groups))) == len(groups)
    assert mixed_share(groups[80:]) > 0.7


def test_a_map_steers_the_first_draws():
    rows = [{"num_samples": 32, "difficulty": {"posterior_mean": mean}} for mean in [0.005, 0.005, 0.99, 0.4] * 50]
    assert fmean(draw.index % 4 == 3 for draw in start("posterior", rows).draw(200, 0)) > 0.8


def test_no_problem_is_shut_out_and_one_that_comes_within_reach_is_taken_up():
    rates, coordinator = np.array([0, 1, 0.4, 0.4]), start({"name": "posterior", "sharpness": 16}, [{}] * 4)
    play(coordinator, rates, range(10))
    assert {0, 1} < {draw.index for draw in coordinator.draw(800, 10)}
    rates[0] = 0.4
    assert indices(play(coordinator, rates, range(10, 70)))[-160:].count(0) > 20


def test_evidence_gives_way_to_newer_groups_and_fades_with_the_steps():
    own = selector(50, half_life=10)
    own.observe(0, [group(0, [0] * 8)] * 20)
    assert mean_of(own, 0) < 0.1
    own.observe(1, [group(0, [1] * 8)])
    assert mean_of(own, 0) > 0.7
    own.observe(200, [])
    assert own.belief(0) == pytest.approx(own.belief(1), abs=1e-3)


def test_the_prior_is_fitted_to_the_pool_however_often_some_problems_are_drawn():
    random, own = np.random.default_rng(0), selector(1501)
    own.observe(0, [group(at, 1.0 * (random.random(8) < random.beta(0.438, 2.1)), ()) for at in range(1500)])
    own.observe(0, [group(0, [1, 0] * 4, ())] * 1000)
    assert own.belief(1500) == pytest.approx((0.438, 2.1), rel=0.15)


def test_a_broken_verifier_is_no_evidence():
    own = selector(2)
    own.observe(0, [group(0, [Verdict.broken("down")] * 8)])
    assert own.belief(0) == own.belief(1)


def test_a_column_that_no_row_has_is_refused():
    with pytest.raises(EtudeError, match="no row has 'levl'"):
        start({"name": "posterior", "share_by": "levl"}, [{"level": 1}])
