from statistics import fmean

import numpy as np
import pytest

from etude.core.errors import EtudeError
from etude.core.records import Verdict
from etude.curricula.named.posterior import Posterior
from etude.curricula.predictor import RATES
from tests.curricula.pools import group, indices, play, problems_of, start

RELEASED_MAP = "01c88af0015f7556"  # the fingerprint of six problems without a map


def mixed_share(groups):
    return fmean(each.has_mixed_outcomes for each in groups)


def selector(size, **options):
    return Posterior.parse(options).build(problems_of([{}] * size), seed=0)


def mean_of(own, index):
    return own.beliefs([index])[0] @ RATES


def test_it_learns_which_problems_give_mixed_groups_from_dropped_groups_too():
    rates, coordinator = np.tile([0, 0, 1, 0.4], 16), start({"name": "posterior", "refill": True}, [{}] * 64)
    play(coordinator, rates, range(10))
    assert mixed_share(play(coordinator, rates, range(10, 25))) > 0.75
    assert coordinator.metrics()["curriculum/expected_mixed"] > 0.6


@pytest.mark.parametrize(("column", "options"), [("prompt", {}), ("domain", {}), ("level", {"share_by": "level"})])
def test_a_shared_prior_helps_before_any_problem_is_seen_twice(column, options):
    rows, rates = [{column: str(place % 4)} for place in range(8000)], np.tile([0, 0, 1, 0.4], 2000)
    groups = play(start({"name": "posterior", **options}, rows), rates, range(25))
    assert len(set(indices(groups))) == len(groups)
    assert mixed_share(groups[80:]) > 0.7


def test_a_map_steers_the_first_draws():
    rows = [{"num_samples": 32, "difficulty": {"posterior_mean": mean}} for mean in [0.005, 0.005, 0.99, 0.4] * 50]
    assert fmean(draw.index % 4 == 3 for draw in start("posterior", rows).draw(200, 0)) > 0.8


def test_no_problem_is_shut_out_and_one_that_comes_within_reach_is_taken_up():
    rates, coordinator = (
        np.array([0, 1, 0.4, 0.4]),
        start({"name": "posterior", "sharpness": 16, "candidates": 4}, [{}] * 4),
    )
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
    assert mean_of(own, 0) == pytest.approx(mean_of(own, 1), abs=1e-3)


def test_a_checkpoint_from_before_the_predictor_resumes_and_teaches_it():
    rows = [{"prompt": word} for word in ["hard", "easy"] * 3]
    evidence = [[0, 0.0, 8.0, 1, 0.0, 0.0], [1, 8.0, 8.0, 1, 1.0, 1.0]]
    saved = {"map": RELEASED_MAP, "order": {"drawn": 32}, "drawn": 2, "step": 1, "evidence": evidence}
    own = Posterior().build(problems_of(rows), seed=0)
    own.load_state_dict(saved | {"families": [[2.0, 1.0, 1.0, 1]] * 2})
    assert mean_of(own, 0) < mean_of(own, 2) < 0.4 < 0.6 < mean_of(own, 3) < mean_of(own, 1)
    assert own.metrics()["seen"] == 2 / 6


def test_a_kind_that_is_never_solved_is_soon_left_although_groups_grow():
    rows = [{"prompt": f"{['Reverse', 'Repeat'][place % 2]} the word w{place}."} for place in range(2000)]
    coordinator = start({"name": "posterior", "grow": True}, rows)
    for step in range(4):
        draws = coordinator.draw(8, step)
        outcomes = [[[0, 1], [1, 1], [0] * 8][draw.id % 3] if draw.index % 2 else [0] * 8 for draw in draws]
        coordinator.observe(step, list(map(group, draws, outcomes)))
    assert fmean(draw.index % 2 == 0 for draw in coordinator.draw(200, 4)) < 0.1


def test_a_broken_verifier_is_no_evidence():
    own = selector(2)
    own.observe(0, [group(0, [Verdict.broken("down")] * 8)])
    assert mean_of(own, 0) == mean_of(own, 1)


def test_a_column_that_no_row_has_is_refused():
    with pytest.raises(EtudeError, match="no row has 'levl'"):
        start({"name": "posterior", "share_by": "levl"}, [{"level": 1}])
