import asyncio
from pathlib import Path

import pytest

from etude.blocks.named.fixed import Fixed
from etude.blocks.named.r1 import R1
from etude.blocks.planner import Choice
from etude.core.blocks import Denoising
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.needs import Predictions, StepRewards, TeacherPrompt
from etude.inference.local import local_sampler
from etude.objectives.objective import Objective
from etude.rollout.compatibility import idle_warnings
from etude.rollout.loading import make_builder
from etude.tasks.task import Task
from tests import tiny


@pytest.fixture(scope="module")
def policy():
    return tiny.policy(str(Path(__file__).parents[1] / "fixtures/checkpoints/llada"))


def attempt(policy, objective, verifier, temperature=1.0):
    rows = [{"prompt": "one", "solution": "uno"}]
    task = Task.parse({"name": "custom", "train": rows, "verifier": verifier, "holdout": 0})
    decoding = Decoding(max_tokens=8, steps=8, temperature=temperature)
    builder = make_builder(policy, local_sampler(policy, 8), decoding, Fixed(size=4), seed=0)
    return asyncio.run(
        builder.attempt(task, task.problems("train")[0], decoding, range(4), 0, Objective.parse(objective).needs)
    )


def test_each_distinct_prediction_of_a_group_is_verified_once(policy):
    calls = []
    rollouts = attempt(policy, "mdpo", lambda completion, row: calls.append(completion) or len(set(completion)), 0.0)
    filled = rollouts[0].extra(Predictions).filled
    assert all(rollout.extra(Predictions).filled == filled for rollout in rollouts)
    assert policy.renderer.stop_tokens.isdisjoint(sum(filled, ()))
    assert 1 < len(set(filled)) < len(filled)
    assert len(calls) == len(rollouts) + len(set(filled)) - 1
    assert rollouts[0].extra(StepRewards).scores == tuple(len(set(policy.renderer.decode(each))) for each in filled)


def test_a_verifier_that_breaks_on_a_prediction_is_not_taken_for_a_failure(policy):
    finals = {rollout.text for rollout in attempt(policy, "mdpo", lambda completion, row: 0)}
    rollouts = attempt(policy, "mdpo", lambda completion, row: 1 / (completion in finals))
    assert all("unfinished prediction" in rollout.verdict.error for rollout in rollouts)


@pytest.mark.parametrize(("verdicts", "tries"), [([True], 1), ([False, False, True], 3), ([False] * 4, 4)])
def test_opsd_samples_until_a_rollout_is_correct(policy, verdicts, tries):
    remaining = iter(verdicts)
    rollouts = attempt(policy, "opsd", lambda completion, row: next(remaining))
    assert [rollout.verdict.correct for rollout in rollouts] == verdicts
    assert len({rollout.tokens for rollout in rollouts}) == tries


def test_no_block_size_always_gets_opsds_first_try(policy):
    rows = [{"prompt": "one"}]
    task = Task.parse({"name": "custom", "train": rows, "verifier": lambda completion, row: True, "holdout": 0})
    decoding, needs = Decoding(max_tokens=4, steps=1), Objective.parse("opsd").needs
    builder = make_builder(policy, local_sampler(policy, 8), decoding, R1(sizes=(2, 4)), seed=0)
    [problem] = task.problems("train")
    groups = [asyncio.run(builder.attempt(task, problem, decoding, [draw, 99], draw, needs)) for draw in range(8)]
    sizes = [(only.extra(Denoising).block_size, only.extra(Choice).plan.size) for [only] in groups]
    assert set(sizes) == {(2, 2), (4, 4)}


@pytest.mark.parametrize(("size", "prompt", "is_idle"), [(8, False, True), (4, False, False), (8, "{solution}", False)])
def test_opsd_warns_when_no_block_is_left_to_show_its_teacher(policy, size, prompt, is_idle):
    objective = Objective.parse({"name": "opsd", "estimator": {"teacher_prompt": prompt}})
    assert ("will learn nothing" in "".join(idle_warnings(Fixed(size=size), objective, policy, [], 8))) == is_idle


def test_the_teacher_can_be_given_the_worked_solution(policy):
    def taught(template):
        objective = Objective.parse({"name": "opsd", "estimator": {"teacher_prompt": template, "shown": 0}})
        return objective, *attempt(policy, objective, lambda completion, row: True)

    objective, rollout = taught("{question} {solution}")
    assert rollout.extra(TeacherPrompt).tokens == policy.renderer.encode_prompt("one uno")
    lessons = objective.estimator.estimate(rollout, 1.0, None)
    assert [lesson.teacher.prompt for lesson in lessons] == [rollout.extra(TeacherPrompt).tokens] * rollout.passes
    with pytest.raises(EtudeError, match="it has no hint"):
        taught("{question} {hint}")
    with pytest.raises(EtudeError, match="no room for the canvas"):
        taught("{solution} " * policy.renderer.context)
