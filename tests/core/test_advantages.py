import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.advantages import Advantage
from etude.core.records import Finish, Verdict
from tests import tiny

EVERY_KIND = [
    Advantage(baseline=baseline, scale=scale, epsilon=1e-6)
    for baseline, scale in itertools.product(["mean", "leave_one_out"], ["group", "batch", "none"])
]


@pytest.mark.parametrize("advantage", EVERY_KIND)
@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.7], [0.1 + 0.2, 0.3, 0.3], [1e9 + 1e-6, 1e9]])
def test_equal_rewards_give_exactly_zero(advantage, rewards):
    flat, _ = advantage.assign([tiny.group(rewards), tiny.group([0, 1])])
    assert flat.advantages == [0.0] * len(rewards)
    assert not flat.has_signal


@pytest.mark.parametrize("jitter", [0, 1e-9, 1e-5, 1e-3])
def test_a_lone_success_is_not_divided_by_the_others_jitter(jitter):
    [group] = Advantage(baseline="leave_one_out").assign([tiny.group([1, *(-jitter * place for place in range(7))])])
    assert group.advantages[0] == pytest.approx(1, abs=0.01)


def test_graded_rewards_are_divided_by_the_others_spread():
    [group] = Advantage(baseline="leave_one_out", epsilon=1e-6).assign([tiny.group([1, 0, 0, 0.2])])
    assert group.advantages[0] == pytest.approx(8.083, abs=1e-3)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=16), st.sampled_from(EVERY_KIND))
def test_advantages_are_bounded_and_favour_the_best(rewards, advantage):
    [group] = advantage.assign([tiny.group(rewards)])
    assert max(map(abs, group.advantages)) <= 20
    assert group.advantages[rewards.index(max(rewards))] >= 0 >= group.advantages[rewards.index(min(rewards))]


def test_two_draws_of_one_problem_are_two_groups_of_any_size():
    first, second = Advantage(scale="none").assign([tiny.group([1, 0, 0, 0], draw=5), tiny.group([0, 1, 1], draw=2)])
    assert (first.draw.id, first.advantages) == (5, pytest.approx([0.75, -0.25, -0.25, -0.25]))
    assert (second.draw.id, second.advantages) == (2, pytest.approx([-2 / 3, 1 / 3, 1 / 3]))


@pytest.mark.parametrize("fault", [{"verdict": Verdict.broken("crashed")}, {"finish": Finish.PROMPT_TOO_LONG}])
def test_a_rollout_that_was_not_judged_leaves_the_rest_a_smaller_group(fault):
    rewards = [1, 0, 0, 1, 1, 0, 1]
    [broken], [whole] = (Advantage().assign([tiny.group(own)]) for own in ([tiny.rollout(**fault), *rewards], rewards))
    assert broken.advantages == [0, *whole.advantages]
