"""Decoding as an accelerator does it, with several passes between two looks at the tokens."""

import asyncio
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from etude.core.decoding import Decoding
from etude.core.errors import DivergedError
from etude.core.protocols import Request
from etude.core.records import Finish
from etude.core.replay import Routes
from etude.inference import autoregressive
from etude.inference.diffusion import engine as denoising
from etude.inference.local import local_sampler
from tests import tiny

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


class HostReads(TorchFunctionMode):
    """The calls that would wait for a GPU: reading values, shapes that depend on them, and blocking uploads."""

    READS = "tolist item cpu numpy __bool__ __int__ __float__ __index__ nonzero unique bincount new_tensor".split()  # noqa: SIM905

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        is_indexed = any(isinstance(each, list) or getattr(each, "dtype", None) is torch.bool for each in indices)
        if name in self.READS or is_indexed or (name in ("tensor", "as_tensor") and "device" in (kwargs or {})):
            self.calls.append(name)
        return func(*args, **kwargs or {})


@contextmanager
def synchronisations(device):
    if device.type == "cpu":
        with HostReads() as reads:
            yield reads.calls
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_moe", "qwen3_5_moe_text"])
def test_the_host_waits_once_a_stride_and_not_once_a_token(load, device, kind, set_stride):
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


@pytest.mark.parametrize("block_size", [None, 8])
def test_denoising_waits_no_more_for_more_rows_or_chunks_of_logits(device, block_size, monkeypatch):
    scratch = {"width": 64, "layers": 2, "heads": 2, "block_size": block_size}
    policy = tiny.policy("", scratch=scratch, device=str(device))
    policy.renderer.stop_tokens = frozenset()
    for name in ("CPU_CHUNK", "ACCELERATOR_CHUNK"):
        monkeypatch.setattr(denoising, name, 1)

    def count(rows):
        with synchronisations(device) as calls:
            tiny.sample(local_sampler(policy, rows), [(4, 5, 6)] * rows, max_tokens=8, steps=2)
        return len(calls)

    count(1)  # whatever is set up once
    assert 0 < count(6) <= count(2)


def test_logits_that_are_not_finite_are_still_an_error(load, set_stride):
    set_stride(STRIDE)
    with pytest.raises(DivergedError, match="not finite"):
        tiny.sample(local_sampler(tiny.nudge(load("llama"), float("nan")), 2), [(4, 5)] * 3)
