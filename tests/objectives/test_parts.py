import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from etude.blocks.named.fixed import Fixed
from etude.core.decoding import Decoding
from etude.core.environment import Environment, Observation
from etude.core.errors import EtudeError
from etude.core.outcomes import Outcomes
from etude.core.records import Finish, Verdict
from etude.core.views import Parameters
from etude.inference.local import local_sampler
from etude.models.readout import Scores
from etude.objectives.objective import Objective
from etude.objectives.surrogates import Divergence, SurrogateRow
from etude.report.measures import step_measures
from etude.rollout.loading import make_builder
from etude.tasks.task import Task
from tests import tiny
from tests.objectives import toy

DECODING = Decoding(max_tokens=10, temperature=0.6)


def terms_of(objective, rollouts):
    [group] = objective.credit([tiny.group(rollouts)], DECODING)
    return objective.terms(group, DECODING, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["grpo", "gspo", "cispo", "mlperf"])
@pytest.mark.parametrize("form", ["k2", "k3"])
def test_huge_log_ratios_give_finite_gradients(name, form):
    objective = Objective.parse({"name": name, "kl": {"form": form, "sampled_from": "sampler"}, "correction": True})
    current = torch.tensor([-200.0, 0.0, -200.0], requires_grad=True)
    far = torch.tensor([0.0, -200.0, -400.0])
    rollouts = [tiny.rollout(reward, (5, 6, 7), logprobs=[0.0, -200.0, -np.inf]) for reward in (0, 1)]
    for term in terms_of(objective, rollouts):
        loss = term.loss(
            {view: Scores(current if view.parameters is Parameters.CURRENT else far) for view in term.views}
        )
        assert loss.total.isfinite()
        assert torch.autograd.grad(loss.total, current)[0].isfinite().all()


@pytest.mark.parametrize("name", ["espo", "gdsd"])
def test_a_long_canvas_that_strays_from_the_reference_is_pulled_back_in_proportion(name):
    [term] = terms_of(Objective.parse({"name": name, "estimator": {"draws": 1}}), [toy.rollout("1" * 259)])

    def pull(nats_a_token):
        drift = torch.tensor(nats_a_token, requires_grad=True)
        levels = {Parameters.CURRENT: drift, Parameters.OLD: drift.detach(), Parameters.REFERENCE: torch.tensor(0.0)}
        loss = term.loss({view: Scores(levels[view.parameters].expand(len(view.positions))) for view in term.views})
        return torch.autograd.grad(loss.total, drift)[0].item()

    assert pull(0.5) == pytest.approx(50 * pull(0.01))
    assert pull(0.5) > 0


def test_every_view_is_read_at_the_sampling_temperature():
    views = terms_of(Objective.parse({"name": "grpo", "kl": True}), [0, 1])[0].views
    kinds = Parameters.CURRENT, Parameters.OLD, Parameters.REFERENCE
    assert {(view.parameters, view.temperature) for view in views} == {(kind, 0.6) for kind in kinds}


def test_a_length_penalty_is_not_success_and_the_outcome_filter_ignores_it():
    def all_wrong(**advantage):
        objective = Objective.parse({"name": "grpo", "length_penalty": {"weight": 0.1}, "advantage": advantage})
        return objective.credit([tiny.group([tiny.rollout(0, (5,) * size) for size in (2, 4, 6)])], DECODING)

    assert all_wrong()[0].advantages[0] > 0
    assert not all_wrong(outcome_filter=True)[0].has_signal
    measures = step_measures(all_wrong(outcome_filter=True), supervised=False, outcomes=Outcomes())
    assert (measures["pass_rate"], measures["reward"], measures["no_signal"]) == (0, pytest.approx(-0.04), 1)


def test_dapos_penalty_starts_near_the_limit():
    objective = Objective.parse({"name": "dapo", "length_penalty": {"truncated": 0.25}})
    rollouts = [tiny.rollout(1, (5,) * size) for size in (8, 9, 10)] + [
        tiny.rollout(1, (5,) * 10, finish=Finish.MAX_TOKENS)
    ]
    objective.credit([tiny.group(rollouts)], DECODING)
    assert [rollout.reward for rollout in rollouts] == pytest.approx([1, 0.5, 0, -0.25])


class Chatter(Environment):
    def __init__(self, row):
        pass

    async def respond(self, text):
        return Observation("go on")

    async def grade(self, text, tokens):
        return Verdict.of(False)


@pytest.mark.parametrize(("turns", "context", "limit"), [(3, 256, 30), (30, 100, 78)])
def test_an_episode_is_measured_against_what_its_turns_and_context_allow(model, tmp_path, turns, context, limit):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "say"}')
    table = {"train": tmp_path / "rows.jsonl", "world": Chatter, "limits": {"turns": turns, "stop_loops": False}}
    task, policy = Task.parse({"name": "agent", **table}), tiny.policy(model(), context=context)
    builder = make_builder(policy, local_sampler(policy, 2), DECODING, Fixed(), 0)
    rollouts = asyncio.run(builder.attempt(task, task.problems("train")[0], DECODING, [0, 1], 0))
    lengths = [sum(rollout.sampled) for rollout in rollouts]
    assert (len(rollouts[0].prompt), min(lengths) > DECODING.max_tokens) == (22, True)

    objective = Objective.parse({"name": "dr_grpo", "length_penalty": True})
    objective.credit([tiny.group(rollouts)], DECODING)
    assert [rollout.reward for rollout in rollouts] == pytest.approx([-length / limit for length in lengths])
    flat = replace(tiny.group(rollouts), advantages=[0, 0])
    assert [term.loss({}).count for term in objective.terms(flat, DECODING, np.random.default_rng(0))] == [limit] * 2


def test_rloo_weights_the_whole_completion_by_its_lead_over_the_others():
    current = torch.tensor([-1.0, -2.0], requires_grad=True)
    terms = terms_of(Objective.parse("rloo"), [1, 0, 0.5])
    loss = terms[0].loss(dict.fromkeys(terms[0].views, Scores(current)))
    assert (loss.total.item(), loss.count) == (0.75 * 3, 1)


@pytest.mark.parametrize(("cap", "learnt"), [(None, 0.99), (0.05, 0.99 / np.e)])
def test_opsds_cap_leads_a_student_away_from_a_teacher_that_knows_much_more(cap, learnt):
    logits, teacher = torch.zeros(2, requires_grad=True), torch.tensor([[0.99, 0.01]]).log()
    for _ in range(300):
        losses, _ = Divergence(cap=cap).losses(SurrogateRow(logits, logits, advantage=1, tokens=1, teacher=teacher))
        logits.data -= torch.autograd.grad(losses.sum(), logits)[0]
    assert logits.softmax(0)[0].item() == pytest.approx(learnt, abs=0.005)


def test_each_epoch_covers_every_group_once():
    objective = Objective.parse({"name": "grpo", "epochs": 2, "minibatches": 2})
    groups = [tiny.group([tiny.rollout(reward, prompt=(draw,)) for reward in (0, 1)], draw) for draw in range(5)]
    updates = objective.updates(objective.credit(groups, DECODING), DECODING, np.random.default_rng(0))
    prompts = [[term.views[0].prompt[0] for term in update] for update in updates]
    assert list(map(len, prompts)) == [6, 4, 6, 4]
    assert sorted(prompts[0] + prompts[1]) == sorted(prompts[2] + prompts[3]) == sorted([*range(5)] * 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "mlperf", "epochs": 2}, "on_policy holds for one update"),
        ({"name": "sft", "correction": True}, "correction would do nothing"),
        ({"name": "grpo", "correction": {"low": 1.5}}, "low <= 1 <= high"),
        ({"name": "rloo", "surrogate": {"high": 0.3}}, "Unknown setting 'surrogate.high'"),
        ({"name": "grpo", "surrogate": "clipp"}, "Did you mean 'clip'"),
        ({"name": "gdpo", "kl": {"beta": 0.01}}, "Set kl.form=k2"),
        ({"name": "wd1", "reference_sync": True}, "reference_sync would do nothing"),
        ({"name": "opsd", "surrogate": "clip"}, "work only together"),
        ({"name": "opsd", "estimator": {"shown": 0}}, "no more than its student"),
        ({"name": "opsd", "kl": True}, "the teacher is the reference"),
        ({"name": "grpo", "advantage": {"best": True}}, "needs baseline and scale none"),
        ({"name": "spg", "surrogate": {"cap": 2}}, "cap does nothing"),
        ({"name": "sft", "estimator": "step_merge"}, "no passes to score"),
    ],
)
def test_clashing_parts_are_refused(settings, message):
    with pytest.raises(EtudeError, match=message):
        Objective.parse(settings)
