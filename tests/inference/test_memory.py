"""The paged cache: what is shared and kept, what happens when it is full, and when it is given back."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

from etude.core.decoding import Decoding
from etude.core.protocols import Request
from etude.inference import kv_cache, local, model_runner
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
    plain, sampler = tiny.plain_model(model(kind)), local_sampler(tiny.policy(model(kind)), 4)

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


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "lfm2", "mamba"])
def test_a_layer_that_forgets_its_state_in_a_prefill_gets_no_pages_however_small_the_error(model, kind, monkeypatch):
    monkeypatch.setattr(model_runner, "agree", lambda *_: True)
    assert model_runner.ModelRunner(tiny.policy(model(kind)).network).start() == (kind != "mamba")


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
    counts.clear()

    async def give_up_one():
        long, short = (Request(PROMPT, Decoding(max_tokens=size, temperature=0), 0) for size in (100, 2))
        abandoned, waiting = (asyncio.ensure_future(sampler.sample(request)) for request in (long, short))
        while len(counts) < 2:
            await asyncio.sleep(0)
        assert abandoned.cancel()
        await waiting

    asyncio.run(give_up_one())
    assert len(counts) < 8


@pytest.fixture
def runners(monkeypatch):
    """Those of the samplers that are made, with small pages, and each one's largest cache."""
    made = []

    class Watched(model_runner.ModelRunner):
        peak = 0

        def decode(self, *arguments):
            self.peak = max(self.peak, self.cache.nbytes)
            super().decode(*arguments)

    monkeypatch.setattr(kv_cache, "CPU_PAGE", 4)
    monkeypatch.setattr(local, "ModelRunner", lambda *arguments: made.append(Watched(*arguments)) or made[-1])
    return made


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe", "qwen3_5_moe_text"])
def test_a_full_cache_changes_no_result_and_leaks_no_page(model, kind, runners, monkeypatch):
    monkeypatch.setattr(model_runner, "PREFILL_TOKENS", 17)
    policy = tiny.policy(model(kind), replay_routing="moe" in kind)
    counts = count_tokens(policy)

    def play(limit):
        sampler = local_sampler(policy, 6, limit)
        cache = runners[-1].cache

        async def together():
            lone = Request((5,), Decoding(max_tokens=1), 0, episode=9)  # while it is open, the cache is not released
            await sampler.sample(lone)
            alone = (sampler.sample(Request(PROMPT[:9], Decoding(max_tokens=40), seed)) for seed in range(4))
            turns = (converse(sampler, own, PROMPT[own % 2 * 3 :]) for own in range(4))
            results = await asyncio.gather(*alone, *turns)
            await sampler.sample(lone)  # the last prompt is kept, and this one needs no page
            assert len(cache.pages.free) == len(cache.pages) - 2  # but for the spare one, and the episode's
            return results

        counts.clear()
        results = asyncio.run(together())
        return [*results[:4], *(generation for turns in results[4:] for _, generation in turns)], sum(counts)

    roomy, computed = play(None)
    for limit in (runners[0].peak // 2, 1):
        tight, recomputed = play(limit)
        assert recomputed > computed
        assert limit == 1 or runners[-1].peak <= limit
        for ours, theirs in zip(tight, roomy, strict=True):
            assert (ours.tokens, ours.extras) == (theirs.tokens, theirs.extras)
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_a_common_start_is_computed_and_held_once_and_then_given_back(model, runners):
    plain, policy = AutoModelForCausalLM.from_pretrained(model()), tiny.policy(model())
    counts = count_tokens(policy)
    sampler, system = local_sampler(policy, 8), tuple(range(5, 45)) * 3
    prompts = [(*system, own, 5, 6) for own in (7, 8, 9) for _ in range(4)]
    counts.clear()
    generations = tiny.sample(sampler, prompts, max_tokens=4)

    assert sum(counts) == len(system) + 3 * 2 + sum(len(each.tokens) for each in generations)
    [runner] = runners
    page = runner.cache.pages.place_bytes
    assert runner.peak < 2.5 * runner.cache.pages_for(len(prompts[0])) * page
    assert runner.cache.nbytes == page  # the spare one
    for prompt, generation in zip(prompts, generations, strict=True):
        expected = tiny.plain_logprobs(plain, prompt, generation.tokens)
        torch.testing.assert_close(torch.tensor(generation.logprobs), expected, atol=1e-4, rtol=1e-4)
