"""Training under `top_p`, `top_k` and `min_p`, against the plain computation."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.core.decoding import Decoding
from etude.core.environment import Environment, Limits, Observation
from etude.core.errors import EtudeError
from etude.core.needs import Needs
from etude.core.protocols import Request
from etude.core.records import Verdict
from etude.core.replay import Supports, compress, expand, support_of
from etude.inference import autoregressive
from etude.inference.local import local_sampler
from etude.inference.run_settings import model_table
from etude.inference.sampling import as_bitmaps
from etude.learner.learner import Learner
from etude.learner.optimizer import OptimizerSettings
from etude.models import readout
from etude.objectives.objective import Objective
from etude.rollout.conversation import EpisodeFormat
from etude.rollout.runner import EpisodeRunner
from etude.training.recipe import Recipe
from tests import tiny
from tests.learner.test_learner import gradient
from tests.rollout import scripted

DECODING = Decoding(max_tokens=9, temperature=0.7, top_p=0.8, top_k=12, min_p=0.08)
NEEDS = Needs(supports=True)
PROMPT = (0, 5, 9)


def generate(policy, requests):
    async def together(sampler):
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(together(local_sampler(policy, 3)))


def tempered(policy, tokens):
    return policy.network.module(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1] / DECODING.temperature


def kept_by_transformers(logits, decoding):
    logits = transformers.MinPLogitsWarper(decoding.min_p)(None, logits.detach())
    logits = transformers.TopKLogitsWarper(decoding.top_k or tiny.VOCABULARY)(None, logits)
    return transformers.TopPLogitsWarper(decoding.top_p)(None, logits).isfinite()


def flags(supports, vocabulary=tiny.VOCABULARY):
    return np.unpackbits(expand(supports, vocabulary), axis=1, count=vocabulary, bitorder="little").astype(bool)


def learn(policy, objective, rollouts, reference=None):
    objective = Objective.parse(objective)
    learner = Learner(policy, OptimizerSettings(max_grad_norm=None), None, reference)
    groups = objective.credit([tiny.group(rollouts)], DECODING)
    return learner.learn(objective.updates(groups, DECODING, np.random.default_rng(0)), 1e-3), learner


@given(st.sampled_from([1, 31, 32, 33, 151_669]), st.data())
def test_supports_come_back_as_they_were(vocabulary, data):
    sets = data.draw(st.lists(st.sets(st.integers(0, vocabulary - 1), min_size=1), min_size=1, max_size=4))
    kept = torch.zeros(len(sets), vocabulary, dtype=torch.bool)
    for row, tokens in enumerate(sets):
        kept[row, list(tokens)] = True
    supports = compress(as_bitmaps(kept).numpy())
    assert supports == [support_of(list(tokens)) for tokens in sets]
    assert all(len(support) <= 6 * len(tokens) for support, tokens in zip(supports, sets, strict=True))
    whole, *back = flags([b"", *supports], vocabulary)
    assert whole.all()
    assert np.array_equal(back, kept)


def test_a_support_of_the_whole_vocabulary_stays_small():
    assert len(support_of(range(150_000))) < 28_200


@pytest.mark.parametrize("stride", [1, 4])
def test_each_request_of_a_mixed_batch_records_its_own_supports(model, monkeypatch, stride):
    monkeypatch.setattr(autoregressive, "CPU_STRIDE", stride)
    policy, untruncated = tiny.policy(model(), share_prompts=False), Decoding(max_tokens=6, temperature=0.7)
    changes = ({"top_p": 0.6, "max_tokens": 3}, {"top_k": 4}, {"min_p": 0.3, "max_tokens": 11})
    decodings = [untruncated, *(untruncated.model_copy(update=each) for each in changes), DECODING]
    requests = [Request(PROMPT, decoding, seed, needs=NEEDS) for seed, decoding in enumerate(decodings)]
    unasked, plain, *generations = generate(policy, [Request(PROMPT, DECODING, 9), *requests])
    assert unasked.extras == plain.extras == {}
    for made, decoding in zip(generations, decodings[1:], strict=True):
        expected = kept_by_transformers(tempered(policy, made.tokens), decoding)
        assert np.array_equal(flags(made.extras[Supports].each), expected)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize(("beta", "bonus"), [(0, 0), (0.5, 0), (0.5, 0.1)])
def test_the_loss_keeps_the_samplers_support_and_its_regularisers_see_every_token(
    model, monkeypatch, lora, beta, bonus
):
    monkeypatch.setattr(readout, "CPU_CHUNK", 5 * tiny.VOCABULARY)
    policy, start = tiny.policy(model(), lora=lora), tiny.policy(model(), share_prompts=False)
    generations = generate(policy, [Request(PROMPT, DECODING, seed, needs=NEEDS) for seed in range(4)])
    reference, rewards = policy.copy_weights(), torch.tensor([1, 0, 0.3, 0.2])
    plain = tiny.nudge(tiny.policy(model(), lora=lora, share_prompts=False))

    total, would_be_lost = 0, 0
    for made, advantage in zip(generations, rewards - rewards.mean(), strict=True):
        before, now = tempered(start, made.tokens).detach(), tempered(plain, made.tokens)
        at = (range(len(made.tokens)), list(made.tokens))
        truncated = now.masked_fill(~kept_by_transformers(before, DECODING), -torch.inf).log_softmax(-1)[at]
        gap = now.log_softmax(-1)[at] - before.log_softmax(-1)[at]
        entropy = torch.distributions.Categorical(logits=now).entropy()
        total += (-advantage * truncated + beta * ((-gap).exp() + gap - 1) - bonus * entropy).sum()
        would_be_lost += (~kept_by_transformers(now, DECODING)[at]).sum()
    assert would_be_lost
    loss = total / sum(len(made.tokens) for made in generations)
    loss.backward()

    rollouts = [
        tiny.rollout(reward, made.tokens, PROMPT, logprobs=made.logprobs, extras=made.extras)
        for made, reward in zip(generations, rewards.tolist(), strict=True)
    ]
    objective = {"name": "grpo", "surrogate": "reinforce", "reduction": "token", "advantage": {"scale": "none"}}
    objective |= {"kl": {"beta": beta} if beta else False, "entropy_bonus": bonus}
    metrics, learner = learn(tiny.nudge(policy), objective, rollouts, reference)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-5)
    expected = torch.cat([weight.grad.flatten() for weight in plain.trained.values()])
    torch.testing.assert_close(gradient(learner), expected, atol=2e-5 * expected.abs().max().item(), rtol=1e-4)


class Chatter(Environment):
    limits = Limits(turns=3, stop_loops=False)

    async def respond(self, text):
        return Observation("go on")

    async def grade(self, text, tokens):
        return Verdict.of(False)


def test_over_several_turns_the_first_ratio_is_one_and_the_kl_zero(model):
    policy = tiny.nudge(tiny.policy(model()))
    episode_format, sampler = EpisodeFormat(policy.renderer, Chatter()), local_sampler(policy, 4)

    async def play():
        firsts = (Request(episode_format.opening("hi"), DECODING, seed, needs=NEEDS) for seed in range(2))
        return await asyncio.gather(
            *(EpisodeRunner().play(Chatter(), scripted.token_conversation(episode_format, sampler, f)) for f in firsts)
        )

    rollouts = [replace(each, verdict=Verdict.of(bool(place))) for place, each in enumerate(asyncio.run(play()))]
    assert not any(all(each.sampled) for each in rollouts)
    metrics, _ = learn(policy, {"name": "grpo", "kl": True}, rollouts, policy.copy_weights())
    assert metrics["sampler_gap"] < 1e-5
    assert (metrics["clip_fraction"], metrics["kl"]) == (0, 0)


def test_a_run_learns_under_truncation_and_is_evaluated_without(recipe, tmp_path):
    truncation = {"top_p": 0.9, "top_k": 30, "min_p": 0.02}
    run = etude.train(recipe, out=tmp_path / "run", sampling=truncation, objective={"epochs": 2}, eval=False)
    assert 0 < max(step.get("sampler_gap", 0) for step in run.metrics) < 1e-4
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"]
    assert not truncation.keys() & model_table(tmp_path / "run")["sampling"].keys()
    table = {"task": "arithmetic", "model": "any", "sampling": truncation, "eval": {"temperature": 0.6, "top_k": 5}}
    resolved = Recipe.resolve(table)
    assert resolved.eval.decoding(resolved.sampling) == Decoding(temperature=0.6, top_k=5)


def test_an_objective_that_cannot_score_the_truncated_policy_is_refused():
    table = {"task": "arithmetic", "model": "any", "sampling": {"min_p": 0.1}}
    with pytest.raises(EtudeError, match=r"sampling\.min_p: the one_step estimator of d1"):
        Recipe.resolve(table).suited_to(denoises=True)
    with pytest.raises(EtudeError, match=r"sft samples nothing, so sampling\.min_p"):
        Recipe.resolve(table | {"objective": "sft"})
    staged = Recipe.resolve(table | {"stages": {"warm": {"steps": 1, "objective": "sft"}}}).suited_to(denoises=False)
    assert not staged.stages["warm"].sampling.truncates
