"""An episode's cache, kept between its requests."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

from etude.core.decoding import Decoding
from etude.core.protocols import Request
from etude.inference.local import local_sampler
from tests import tiny

PROMPT = tuple(range(10, 22))


async def converse(sampler, episode, prompt=PROMPT):
    """Three turns of uneven lengths, the first perhaps of one token. Each request, with its answer."""
    turns = []
    for turn in range(3):
        decoding = Decoding(max_tokens=1 + (episode + 3 * turn) % 7)
        generation = await sampler.sample(Request(prompt, decoding, 10 * episode + turn, episode=episode))
        turns.append((prompt, generation))
        prompt += generation.tokens + (20 + episode,) * (9 * episode % 35)
        for _ in range(episode * turn):
            await asyncio.sleep(0)
    sampler.forget(episode)
    return turns


def count_tokens(policy):
    counts = []
    embedding = policy.network.module.get_input_embeddings()
    embedding.register_forward_hook(lambda module, inputs, output: counts.append(inputs[0].numel()))
    return counts


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_5_moe_text", "lfm2", "mamba"])
def test_later_turns_equal_plain_ones_while_episodes_come_and_go(model, kind):
    plain, sampler = AutoModelForCausalLM.from_pretrained(model(kind)), local_sampler(tiny.policy(model(kind)), 4)

    async def together():
        return await asyncio.gather(*(converse(sampler, own, PROMPT[own % 2 * 5 :]) for own in range(6)))

    for turns in asyncio.run(together()):
        for prompt, generation in turns:
            expected = tiny.plain_logprobs(plain, prompt, generation.tokens)
            torch.testing.assert_close(torch.tensor(generation.logprobs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe_text"])
def test_no_token_of_an_episode_is_computed_twice(model, kind):
    policy = tiny.policy(model(kind))
    counts = count_tokens(policy)
    sampler = local_sampler(policy, 4)
    counts.clear()
    prompt, last = asyncio.run(converse(sampler, 1))[-1]
    assert sum(counts) == len(prompt) + len(last.tokens) - 1


@pytest.mark.parametrize("change", ["weights", "history"])
def test_a_cache_that_no_longer_fits_is_not_used(model, change):
    policy = tiny.policy(model(), lora=False)
    sampler = local_sampler(policy, 4)

    async def two_turns():
        first = await sampler.sample(Request(PROMPT, Decoding(max_tokens=4), 0, episode=0))
        if change == "weights":
            tiny.nudge(policy, 0.3)
            await sampler.refresh(1)
        prompt = (PROMPT[::-1] if change == "history" else PROMPT) + first.tokens + (5, 6)
        return prompt, await sampler.sample(Request(prompt, Decoding(max_tokens=4), 1, episode=0))

    prompt, second = asyncio.run(two_turns())
    [expected] = policy.score([tiny.view(prompt, second.tokens)])
    torch.testing.assert_close(torch.tensor(second.logprobs), expected.logprobs, atol=1e-4, rtol=1e-4)


def test_a_request_that_is_given_up_frees_its_place(model):
    policy = tiny.policy(model())
    counts = count_tokens(policy)
    sampler = local_sampler(policy, 1)

    async def give_up_one():
        long, short = (Request(PROMPT, Decoding(max_tokens=size, temperature=0), 0) for size in (100, 2))
        abandoned, waiting = (asyncio.ensure_future(sampler.sample(request)) for request in (long, short))
        while len(counts) < 2:
            await asyncio.sleep(0)
        assert abandoned.cancel()
        await waiting

    asyncio.run(give_up_one())
    assert len(counts) < 8
