"""Sampling and an update in bfloat16, for each kind of model."""

import numpy as np
import pytest
import torch

from etude.core.decoding import Decoding
from etude.inference.local import local_sampler
from etude.learner.learner import Learner
from etude.learner.optimizer import OptimizerSettings
from etude.objectives.named.autoregressive import Grpo
from etude.objectives.named.diffusion import D1
from tests import tiny

PROMPT = tuple(range(10, 29))
SCRATCH = {"width": 64, "layers": 2, "heads": 2}


def update(policy, objective):
    """Rewards every other rollout. The same terms must have a lower loss afterwards."""
    generations = tiny.sample(local_sampler(policy, 8), [PROMPT] * 6, max_tokens=8)
    rollouts = [
        tiny.rollout(number % 2, each.tokens, PROMPT, logprobs=each.logprobs, extras=each.extras)
        for number, each in enumerate(generations)
    ]
    decoding = Decoding(max_tokens=8)
    groups = objective.credit([tiny.group(rollouts)], decoding)
    [terms, *_] = objective.updates(groups, decoding, np.random.default_rng(0))
    views = list({view: None for term in terms for view in term.views})
    with torch.no_grad():
        old = dict(zip(views, policy.score(views), strict=True))
    metrics = Learner(policy, OptimizerSettings(), None, policy.copy_weights()).learn([terms], 1e-3)
    with torch.no_grad():
        current = [view for view in views if view.parameters is view.parameters.CURRENT]
        new = old | dict(zip(current, policy.score(current), strict=True))
    before, after = (sum(float(term.loss(scores).total) for term in terms) for scores in (old, new))
    assert after < before
    return metrics


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_moe", "qwen3_5_moe_text"])
def test_an_autoregressive_model_scores_what_it_sampled_and_learns(load, kind, lora):
    policy = load(kind, dtype="bfloat16", lora=lora, replay_routing="moe" in kind, activation_checkpointing=True)
    assert policy.network.shares_prompts == (kind in tiny.SHARING)
    assert update(policy, Grpo())["sampler_gap"] < 0.1


@pytest.mark.parametrize("blocks", [{}, {"block_size": 4}], ids=["bidirectional", "block-causal"])
def test_a_diffusion_model_samples_and_learns(device, blocks):
    update(tiny.policy("", scratch=SCRATCH | blocks, device=str(device), dtype="bfloat16"), D1())
