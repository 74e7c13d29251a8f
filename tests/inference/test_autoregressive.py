import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from etude.core.decoding import Decoding
from etude.core.errors import DivergedError
from etude.core.protocols import Request
from etude.core.records import Finish
from etude.inference.local import local_sampler
from etude.inference.sampling import sample_tokens
from etude.models import fused
from tests import tiny

PREAMBLE = tuple(range(10, 20))
PROMPTS = [
    (*PREAMBLE, *own) for own, count in [((5, 6), 5), ((7,) * 40, 3), ((), 1), ((8, 9, 4), 4)] for _ in range(count)
]


@pytest.mark.parametrize("kind", [*tiny.SHARING, *tiny.SEPARATE])
def test_logprobs_equal_plain_ones_while_rows_come_and_go(model, kind):
    plain = tiny.plain_model(model(kind))
    sampler = local_sampler(tiny.policy(model(kind)), batch_size=4)
    generations = tiny.sample(sampler, PROMPTS, max_tokens=40, temperature=1.3)

    assert len({len(generation.tokens) for generation in generations}) > 2
    for prompt, generation in zip(PROMPTS, generations, strict=True):
        expected = tiny.plain_logprobs(plain, prompt, generation.tokens, 1.3)
        torch.testing.assert_close(torch.tensor(generation.logprobs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_moe_text"])
def test_greedy_tokens_equal_transformers(model, kind):
    plain, policy = tiny.plain_model(model(kind)), tiny.policy(model(kind))
    prompts, stops = [*dict.fromkeys(PROMPTS), (9,)], list(policy.renderer.stop_tokens)
    generations = tiny.sample(local_sampler(policy, 4), prompts, max_tokens=12, temperature=0)
    for prompt, generation in zip(prompts, generations, strict=True):
        inputs = torch.tensor([prompt])
        [expected] = plain.generate(inputs, do_sample=False, max_new_tokens=12, eos_token_id=stops)
        assert prompt + generation.tokens == tuple(expected.tolist())


def test_a_rollout_depends_on_its_seed_and_not_on_its_batch(model):
    policy = tiny.policy(model())
    state = torch.random.get_rng_state()
    batched, alone = (tiny.sample(local_sampler(policy, size), PROMPTS, max_tokens=20) for size in (64, 1))
    assert [each.tokens for each in batched] == [each.tokens for each in alone]
    assert len({each.tokens for each in batched}) == len(PROMPTS)
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe_text", "lfm2"])
def test_no_token_is_computed_twice_and_no_place_idles(model, kind):
    policy = tiny.policy(model(kind))
    shapes = []
    embedding = policy.network.module.get_input_embeddings()
    embedding.register_forward_hook(lambda module, inputs, output: shapes.append(inputs[0].shape))
    sampler = local_sampler(policy, batch_size=3)
    shapes.clear()
    generations = tiny.sample(sampler, [(4,) * 30] * 6 + [(5,) * 20] * 6, max_tokens=40)

    decoded = [rows for rows, length in shapes if length == 1]
    assert [length for _, length in shapes if length > 1] == [29, 19]  # each row's first pass feeds the last token
    assert sum(decoded) == sum(len(each.tokens) for each in generations)
    in_waves = sum(max(len(each.tokens) for each in generations[first : first + 3]) for first in (0, 3, 6, 9))
    assert len(decoded) < in_waves


def test_the_checkpoints_own_defaults_do_not_shape_sampling(tmp_path):
    defaults = Path(tiny.save_model(tmp_path), "generation_config.json")
    defaults.write_text(json.dumps({"do_sample": True, "top_k": 1, "temperature": 0.01, "max_new_tokens": 1}))
    generations = tiny.sample(local_sampler(tiny.policy(str(tmp_path)), 8), [PREAMBLE] * 8, max_tokens=6)
    assert len({each.tokens for each in generations}) == 8


@pytest.mark.parametrize("lora", [False, True, {"rank": 3, "targets": ["q_proj", "v_proj", "up_proj"]}])
@pytest.mark.parametrize("smallest_packed", [0, 2**17])
def test_the_sampler_holds_a_snapshot_until_it_is_refreshed(model, lora, smallest_packed, monkeypatch):
    monkeypatch.setattr(fused, "SMALLEST_PACKED_WEIGHT", smallest_packed)
    policy = tiny.policy(model(), lora=lora)
    sampler = local_sampler(policy, 8)
    [before] = tiny.sample(sampler, [PREAMBLE], max_tokens=8)
    tiny.nudge(policy, 0.3)
    assert tiny.sample(sampler, [PREAMBLE], max_tokens=8) == [before]

    for version in (7, 8):
        asyncio.run(sampler.refresh(version))
        [after] = tiny.sample(sampler, [PREAMBLE], max_tokens=8)
        assert after.logprobs[0] != before.logprobs[0]
        assert set(after.versions) == {version}
        [expected] = policy.score([tiny.view(PREAMBLE, after.tokens)])
        torch.testing.assert_close(torch.tensor(after.logprobs), expected.logprobs, atol=1e-4, rtol=1e-4)
        asyncio.run(sampler.release())
        tiny.nudge(policy, 0.1)


def test_any_declared_stop_ends_a_row_even_at_the_limit(tmp_path):
    name = tiny.save_model(tmp_path)
    [free] = tiny.sample(local_sampler(tiny.policy(name), 1), [PREAMBLE], max_tokens=3)
    assert free.finish is Finish.MAX_TOKENS
    assert len(set(free.tokens)) == 3

    Path(name, "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, free.tokens[-1]]}))
    for limit in (3, 10):
        [stopped] = tiny.sample(local_sampler(tiny.policy(name), 1), [PREAMBLE], max_tokens=limit)
        assert (stopped.tokens, stopped.finish) == (free.tokens, Finish.STOP)


def test_a_full_context_ends_a_row_by_name(model):
    [generation] = tiny.sample(local_sampler(tiny.policy(model(), context=13), 1), [PREAMBLE])
    assert (len(generation.tokens), generation.finish) == (3, Finish.CONTEXT_FULL)


def test_requests_with_other_settings_share_a_batch(model):
    sampler = local_sampler(tiny.policy(model()), 8)
    requests = [Request(PREAMBLE, Decoding(max_tokens=5, temperature=heat), 0) for heat in (0, 2, 0.5)]

    async def both_ways():
        return await asyncio.gather(*map(sampler.sample, requests)), [await sampler.sample(each) for each in requests]

    together, apart = asyncio.run(both_ways())
    assert [each.tokens for each in together] == [each.tokens for each in apart]


def test_weights_that_are_not_finite_are_an_error(model):
    with pytest.raises(DivergedError, match="not finite"):
        tiny.sample(local_sampler(tiny.nudge(tiny.policy(model()), float("nan")), 4), PROMPTS)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 0.1, 0.6, 0.3, 0]),
        ({"temperature": 0.5}, np.array([0, 0.01, 0.36, 0.09, 0]) / 0.46),
        ({"top_p": 0.7}, [0, 0, 2 / 3, 1 / 3, 0]),
        ({"top_k": 2}, [0, 0, 2 / 3, 1 / 3, 0]),
        ({"top_k": 1}, [0, 0, 1, 0, 0]),
        ({"min_p": 0.4}, [0, 0, 2 / 3, 1 / 3, 0]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 0, 1, 0, 0]),
        ({"min_p": 0.4, "top_p": 0.65}, [0, 0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution_that_they_report(settings, expected):
    uniforms = torch.linspace(0, 1, 2000)
    logits = torch.tensor([0, 0.1, 0.6, 0.3, 0]).log().expand(len(uniforms), -1)
    tokens, logprobs, kept = sample_tokens(logits, uniforms, Decoding(**settings))
    assert kept is None or kept[0].tolist() == [share > 0 for share in expected]
    np.testing.assert_allclose(tokens.bincount(minlength=5) / len(uniforms), expected, atol=1e-3)
    np.testing.assert_allclose(logprobs.exp(), np.array(expected)[tokens], rtol=1e-5)
    assert logprobs.isfinite().all()
