"""Decoding as an accelerator does it, with several passes between two looks at the tokens."""

import asyncio

import pytest
import torch

from etude.core.decoding import Decoding
from etude.core.errors import DivergedError
from etude.core.protocols import Request
from etude.core.records import Finish
from etude.core.replay import Routes
from etude.inference import autoregressive, kv_cache, model_runner
from etude.inference.local import local_sampler
from etude.inference.paged_attention import PagedAttention, page_numbers
from etude.inference.sampling import sample_tokens, to_device
from etude.models.causal.attention import Kernel
from etude.models.experts import reads_ends_on_device
from tests import tiny
from tests.gpu.passes import captures, synchronisations

STRIDE = autoregressive.ACCELERATOR_STRIDE


@pytest.fixture
def set_stride(monkeypatch):
    def set_stride(passes):
        for name in ("CPU_STRIDE", "ACCELERATOR_STRIDE"):
            monkeypatch.setattr(autoregressive, name, passes)

    return set_stride


def converse(policy):
    """Two turns of several episodes, which differ in their settings and outnumber the places."""
    sampler = local_sampler(policy, 4)

    async def episode(number):
        prompt, turns = (4 + number % 2,) * (3 + 7 * number), []
        decoding = Decoding(max_tokens=3 + 9 * number, temperature=1 + number % 2)
        while len(turns) < 2 and len(prompt) < policy.renderer.context:
            turns.append(await sampler.sample(Request(prompt, decoding, 2 * number + len(turns), episode=number)))
            prompt += (*turns[-1].tokens, 9, 8)
        return turns

    async def together():
        return [turn for turns in await asyncio.gather(*map(episode, range(6))) for turn in turns]

    return asyncio.run(together())


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_moe", "qwen3_5_moe_text"])
def test_looking_seldom_changes_no_result(load, kind, set_stride):
    policy, results = load(kind, context=42, replay_routing="moe" in kind), []
    for stride in (1, STRIDE):
        set_stride(stride)
        results.append(converse(policy))
    assert {turn.finish for turn in results[0]} == {Finish.STOP, Finish.MAX_TOKENS, Finish.CONTEXT_FULL}
    for often, seldom in zip(*results, strict=True):
        assert (seldom.tokens, seldom.finish, seldom.extras) == (often.tokens, often.finish, often.extras)
        assert seldom.logprobs == pytest.approx(often.logprobs, abs=1e-3)
        assert (Routes in seldom.extras) == ("moe" in kind)


PASSES = [("gemma2", False), ("llama", True), ("qwen3_moe", False), ("qwen3_5_moe_text", True)]


def skip_unless_capturable(kind, device, dtype):
    if "moe" in kind and device.type == "cuda" and not reads_ends_on_device(device, dtype):
        pytest.skip("torch's grouped product waits for this device")


@pytest.mark.parametrize(("kind", "lora"), PASSES)
def test_a_pass_has_no_graph_break_and_no_host_read(load, device, kind, lora, monkeypatch):
    skip_unless_capturable(kind, device, torch.bfloat16)
    policy = load(kind, dtype="bfloat16", lora=lora)
    sampler, checked = local_sampler(policy, 4), []

    def run(self, key, function, *inputs):
        with synchronisations(device) as calls:
            function(*inputs)
        checked.append(len(calls))
        return torch.compile(function, fullgraph=True, backend="eager")(*inputs)

    monkeypatch.setattr(model_runner.Graphs, "run", run)
    torch.compiler.reset()
    tiny.sample(sampler, [(4, 5, 6), (7, 8)], max_tokens=1, top_p=0.9)
    assert checked == [0]


@pytest.mark.parametrize(("kind", "lora"), PASSES[::3])
def test_replayed_graphs_change_no_result(load, device, kind, lora, set_stride, monkeypatch):
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    skip_unless_capturable(kind, device, getattr(torch, dtype))
    set_stride(4)
    policy = tiny.nudge(load(kind, context=42, dtype=dtype, lora=lora, replay_routing="moe" in kind))
    if device.type != "cuda":
        monkeypatch.setattr(model_runner, "can_capture", lambda *_: True)
        monkeypatch.setattr(model_runner, "reads_ends_on_device", lambda *_: True)
    made = captures(monkeypatch, device)
    replayed = converse(policy)
    assert 0 < len(made) < sum(turn.passes for turn in replayed) / 4
    monkeypatch.setattr(model_runner.Graphs, "run", lambda self, key, function, *inputs: function(*inputs))
    assert converse(policy) == replayed


@pytest.mark.parametrize("queries", [1, 3, 6])
@pytest.mark.parametrize("kernel", [Kernel(0.2, None, None), Kernel(0.2, 40, None), Kernel(0.2, None, 500.0)])
def test_paged_attention_in_bfloat16_survives_large_keys(device, kernel, queries):
    """Qwen2's keys have a bias in the hundreds, and scores of that size lose whole units in bfloat16."""
    generator, lengths = torch.Generator().manual_seed(0), (300, 7, 257)
    query, key, value = (torch.randn(3, heads, 300, 32, generator=generator) for heads in (4, 2, 2))
    query, key, value = (part.bfloat16() for part in (query, key + 100 * (torch.arange(32) < 4), value))
    cache = kv_cache.KVCache(device)
    cache.make_room(3 * cache.pages_for(300), force=True)
    tables = [cache.allocate() for _ in lengths]
    for length in range(1, 301):  # so that the rows' pages alternate
        for table in tables:
            cache.extend(table, length)
    numbers = to_device(page_numbers(tables, 3, cache.pages_for(300)), device)

    def attend(places):
        index = places[:, None, :, None].expand(-1, -1, -1, 32)
        parts = (part.take_along_dim(index, dim=2).to(device) for part in (query, key, value))
        return PagedAttention(cache, numbers, places.to(device)).attend(kernel, *parts).cpu()

    attend(torch.arange(300).expand(3, -1))
    output = attend(torch.tensor(lengths)[:, None] - queries + torch.arange(queries))
    for row, length in enumerate(lengths):
        own, keys, values = (part[row : row + 1, :, :length].float() for part in (query, key, value))
        expected = kernel.causal(own[:, :, -queries:], keys, values)[0].transpose(0, 1)
        torch.testing.assert_close(output[row].float(), expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe_text"])
def test_the_host_waits_once_a_stride_and_not_once_a_token(load, device, kind, set_stride):
    skip_unless_capturable(kind, device, torch.bfloat16)
    policy = load(kind, dtype="bfloat16", replay_routing="moe" in kind)
    policy.renderer.stop_tokens = frozenset()
    sampler = local_sampler(policy, 4)

    def count(stride, length):
        set_stride(stride)
        with synchronisations(device) as calls:
            tiny.sample(sampler, [(4, 5, 6)] * 2 + [(7, 8)], max_tokens=length, top_p=0.9)
        return len(calls)

    reads = 4  # one after another: tokens and log-probs, each by way of numpy
    count(STRIDE, 2)  # whatever is set up once
    assert 0 < count(STRIDE, 3 * STRIDE) - count(STRIDE, STRIDE) <= 2 * reads
    assert count(1, 6) - count(1, 2) >= 4


def test_a_token_that_is_ruled_out_is_not_drawn_where_a_parallel_sum_rounds_upwards(device, monkeypatch):
    cumsum = torch.Tensor.cumsum
    rounding = torch.tensor([0, 0, 0, 2**-23], device=device)
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda weights, dim: cumsum(weights, dim) + rounding)
    logits = torch.tensor([[0.0, 1.0, -9.0, -9.0]], device=device)
    token, logprob, _ = sample_tokens(logits, torch.zeros(1, device=device), Decoding(min_p=0.1))
    assert token.item() < 2
    assert logprob.isfinite().all()


def test_logits_that_are_not_finite_are_still_an_error(load, set_stride):
    set_stride(STRIDE)
    with pytest.raises(DivergedError, match="not finite"):
        tiny.sample(local_sampler(tiny.nudge(load("llama"), float("nan")), 2), [(4, 5)] * 3)
