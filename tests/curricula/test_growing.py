"""What growing a group does to the expected gradient, by enumerating every group of a policy with three answers."""

import asyncio
import itertools
from dataclasses import replace

import numpy as np
import pytest

from etude.core.advantages import Advantage
from etude.core.errors import EtudeError
from etude.core.records import Draw, Finish, Group, Rollout, Verdict
from etude.curricula.coordinator import Grow
from etude.curricula.named.posterior import Posterior
from etude.training.recipe import Recipe
from etude.training.trainer import describe
from tests.curricula.pools import group, start

ANSWERS = [Rollout([], Finish.STOP, str(answer), Verdict.of(answer == 0)) for answer in range(3)]
MOST = 5
UNBIASED = Advantage(baseline="leave_one_out", scale="none")


async def grown(rollouts):
    async def play(samples):
        return rollouts[samples]

    return await Grow().group(play, len(rollouts))


def expected_gradients(advantage, answers, policies):
    """Of a grown group's summed loss, by the logits, for each policy."""
    sequences = list(itertools.product(range(3), repeat=MOST))

    async def grow_all():
        return [Group(Draw(0, 0), None, await grown([answers[each] for each in own])) for own in sequences]

    groups = advantage.assign(asyncio.run(grow_all()))
    for policy in policies:
        scores = np.eye(3) - policy  # of each answer's log-probability
        yield sum(
            policy[list(own)].prod() * (group.advantages @ scores[list(own[: len(group.rollouts)])])
            for own, group in zip(sequences, groups, strict=True)
        )


@pytest.mark.parametrize("advantage", [Advantage(), UNBIASED])
def test_growing_keeps_the_direction_of_each_problems_gradient_and_gives_hard_ones_more_weight(advantage):
    policies = [np.array([right, 0.75 * (1 - right), 0.25 * (1 - right)]) for right in (0.05, 0.3, 0.6, 0.9)]
    weights = []
    for policy, gradient in zip(policies, expected_gradients(advantage, ANSWERS, policies), strict=True):
        of_pass_rate = policy[0] * (np.eye(3)[0] - policy)
        weights.append(gradient[0] / of_pass_rate[0])
        assert gradient == pytest.approx(weights[-1] * of_pass_rate)
    assert weights == sorted(weights, reverse=True)
    assert weights[-1] > 0


def test_growing_can_turn_the_gradient_of_a_reward_with_partial_credit():
    rewards, policy = np.array([1, 0.5, 0]), np.array([0.3, 0.35, 0.35])
    answers = [
        replace(answer, verdict=Verdict(answer.verdict.correct, reward))
        for answer, reward in zip(ANSWERS, rewards, strict=True)
    ]
    [gradient], of_reward = expected_gradients(UNBIASED, answers, [policy]), policy * (rewards - policy @ rewards)
    assert gradient[1] < 0 < of_reward[1]
    assert gradient[2] < gradient[1] < gradient[0]


@pytest.mark.parametrize(
    "unjudged",
    [replace(ANSWERS[1], verdict=Verdict.broken("down")), replace(ANSWERS[1], finish=Finish.PROMPT_TOO_LONG)],
)
def test_a_group_that_cannot_be_judged_does_not_grow(unjudged):
    assert len(asyncio.run(grown([unjudged] * 8))) == 2


def test_the_posterior_expects_the_groups_that_growing_gives():
    right, outcomes = 0.2, list(itertools.product(range(2), repeat=MOST))
    chances = [np.prod([1 - right if wrong else right for wrong in own]) for own in outcomes]
    groups = [Group(Draw(0, 0), None, asyncio.run(grown([ANSWERS[each] for each in own]))) for own in outcomes]
    expected = np.array(chances) @ [(each.has_mixed_outcomes, len(each.rollouts)) for each in groups]
    posterior = Posterior.parse({"grow": True, "sharpness": 1, "headroom": 0})
    prospects = posterior.prospects(np.array(right), MOST)
    assert prospects[:2] == pytest.approx(expected)
    assert posterior.weights(prospects) == pytest.approx(expected[0] / expected[1])


def test_a_step_draws_as_many_prompts_as_its_rollouts_pay_for():
    coordinator = start({"name": "shuffle", "grow": True})
    assert coordinator.prompts(6) == 6
    for step, (size, prompts) in enumerate([(2, 24), *[(8, None)] * 20, (8, 6)]):
        coordinator.observe(step, [group(draw, [0] * size) for draw in coordinator.draw(6, step)])
        assert prompts in (None, coordinator.prompts(6))


def test_refill_has_as_many_rollouts_to_spend_when_groups_are_small():
    coordinator = start({"name": "shuffle", "grow": True, "refill": {"cap": 2}})
    coordinator.observe(0, [group(draw, [1, 0]) for draw in coordinator.draw(6, 0)])
    groups = [group(draw, [1, 1]) for draw in coordinator.draw(coordinator.prompts(6), 1)]
    while count := coordinator.shortfall(6, groups):
        groups += [group(draw, [1, 1]) for draw in coordinator.draw(count, 1)]
    assert sum(len(each.rollouts) for each in groups) == 2 * 6 * 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 2}, "less than group_size"),
        ({"blocks": "r1"}, "plans whole groups"),
        ({"objective": "opsd"}, "already stops"),
        ({"curriculum": {"grow": True, "retire": True}}, "too soon for curriculum.retire"),
        ({"mllog": True}, "one size for every group"),
        ({"objective": "sft"}, "no rewards for curriculum.grow"),
    ],
)
def test_a_recipe_in_which_groups_cannot_grow_is_refused(settings, message):
    with pytest.raises(EtudeError, match=message):
        Recipe.resolve({"model": "unused", "task": "arithmetic", "curriculum": {"grow": True}, **settings})


def test_a_run_says_that_its_groups_grow():
    settings = {"model": "unused", "task": "arithmetic", "prompts_per_step": 3, "group_size": 8}
    recipe = Recipe.resolve({**settings, "curriculum": {"grow": True}})
    assert "steps of about 24 completions, in groups of 2 to 8." in describe(recipe)
