import asyncio
import functools
import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from etude.blocks.schedule import Marking
from etude.core.blocks import BlockPlan, Denoising, Label
from etude.core.decoding import Decoding
from etude.core.needs import Needs, Predictions
from etude.core.protocols import Request
from etude.core.views import MASK, View
from etude.inference.diffusion.canvas import quotas
from etude.inference.diffusion.engine import DenoisingEngine
from etude.inference.diffusion.runner import DenoisingRunner
from etude.inference.engine import LocalSampler
from tests.inference.diffusion.test_engine import PROMPT, ask, logprobs_on, sample, shared_network, trace
from tests.models.diffusion.vendors import FOLDER, Dense, block_numbers, each_kind, load

VECTORS = json.loads((FOLDER.parent / "block-schedules.json").read_text())
TABLE, CASES = VECTORS["b1_model"], VECTORS["b1_decode"]
LABELS = (Label(1, 2), Label(2, 4), Label(3, 8))
WHOLE = Needs(whole_canvas=True)


def on_tables(cases, plans=None):
    """Decodes the cases in one batch. Each one's prompt tells the vectors' table model which table to read."""

    def run(layout, wanted):
        starts, rows = np.flatnonzero(layout.positions == 0), []
        for at in wanted:
            start, place = starts[starts <= at][-1], layout.positions[at] - 1
            case = cases[layout.tokens[start]]
            unmasked = (layout.tokens[start + 1 :][: len(case["tokens"])] != MASK).sum()
            rows.append(torch.zeros(TABLE["vocab"]))
            rows[-1][case["tokens"][place]] = case["heights"][place] + case["gain"] * unmasked
        return torch.stack(rows)

    network, renderer = load("llada"), SimpleNamespace(context=999, stop_tokens={TABLE["eos"]})
    network.run, network.logits, network.mask_token = run, torch.clone, TABLE["mask"]
    sampler = LocalSampler(None, functools.partial(DenoisingEngine, DenoisingRunner(network), renderer, 64))
    plans = plans or [BlockPlan(case["gen_length"] // 2, TABLE["indicator"]) for case in cases]
    decodings = [Decoding(max_tokens=case["gen_length"], steps=case["steps"], temperature=0) for case in cases]

    async def together():
        requests = (Request((row,), decodings[row], 0, plans[row]) for row in range(len(cases)))
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(together())


def table(tokens, steps, first=1.0, label=0):
    heights = [first, *(4 - place / 10 for place in range(1, len(tokens)))]
    return {"tokens": tokens, "heights": heights, "gain": 0, "gen_length": len(tokens) - label, "steps": steps}


@pytest.mark.parametrize("together", [False, True])
def test_b1_decodes_as_upstream_does_alone_and_the_same_in_a_batch(together):
    generations = on_tables(CASES) if together else [on_tables([case])[0] for case in CASES]
    for case, generation in zip(CASES, generations, strict=True):
        record, expected = trace(generation), case["expected"]
        assert [TABLE["mask"] if token == MASK else token for token in record.canvas] == expected["completion"]
        assert record.block_ends == tuple(itertools.accumulate(expected["block_sizes"]))
        assert record.entropies == pytest.approx(expected["block_entropies"], abs=1e-5)
        assert Marking().reward(record.entropies, "") == pytest.approx(expected["reward"], abs=1e-5)
        assert generation.passes == expected["forward_passes"] <= record.steps
        seen = ["".join(map(str, record.seen_by(step))).replace(str(MASK), "_") for step in range(generation.passes)]
        assert seen == expected["inputs"]


@pytest.mark.parametrize("case", VECTORS["unmask_counts"])
def test_masks_are_spread_as_upstream_spreads_them(case):
    assert list(quotas(Decoding(), case["masked"], case["masked"], case["steps"], None)) == case["expected"]


def test_the_plain_word_closes_no_block():
    case = table([1, 2, 5, 1, 4, 5, 2, 5, 1, 1, 1, 1], steps=12)
    plain, led = on_tables([case] * 2, [BlockPlan(6, 5), plan := BlockPlan(6, 5, leads=frozenset([4]))])
    assert (trace(plain).block_ends, trace(led).block_ends) == ((3, 6, 8, 12), (6, 12))
    assert Denoising.given(tuple(case["tokens"]), plan).block_ends == (6, 12)


def test_a_label_is_the_likeliest_or_forced_and_sets_the_blocks():
    body = [4] * 8
    cases = [table([first, *body], 4, height, label=1) for first, height in [(3, 1), (3, 1), (0, 1), (3, torch.nan)]]
    chosen = BlockPlan(4, labels=LABELS)
    generations = on_tables(cases, [chosen, BlockPlan(4, labels=LABELS[1:2]), chosen, chosen])
    assert [generation.tokens for generation in generations] == [(first, *body) for first in (3, 2, 1, 2)]
    assert [trace(each).block_ends for each in generations] == [(1, 9), (1, 5, 9), (1, 3, 5, 7, 9), (1, 5, 9)]
    for generation in generations:
        assert (generation.passes, trace(generation).steps) == (5, 5)
        assert trace(generation).seen_by(1) == (generation.tokens[0], *[MASK] * 8)


def uneven_requests(kind, needs=WHOLE, **settings):
    """Two with a closer that the model is seen to write, and one with labels."""
    asked = (ask(PROMPT[:length], seed=length, temperature=0.7, max_tokens=12, **settings) for length in (3, 17))
    requests = [replace(request, plan=BlockPlan(6, closer=999), needs=needs) for request in asked]
    closers = [trace(generation).canvas[2] for generation in sample(kind, requests)]
    closed = [replace(request, plan=BlockPlan(6, closer)) for request, closer in zip(requests, closers, strict=True)]
    return [*closed, replace(requests[1], plan=BlockPlan(4, labels=LABELS[1:2] if needs.predictions else LABELS))]


@each_kind
@pytest.mark.parametrize("needs", [WHOLE, Needs(True, left_to_right=True), Needs(True, predictions=True)])
def test_sampler_and_scorer_agree_on_uneven_blocks(kind, needs):
    requests = uneven_requests(kind, needs, remasking="sequential")
    generations = sample(kind, requests)
    assert any(end % 6 for generation in generations[:2] for end in trace(generation).block_ends)
    for request, generation in zip(requests, generations, strict=True):
        record = trace(generation)
        assert record.causal_ends == (record.block_ends if shared_network(kind).block_causal else ())
        for step in range(generation.passes):
            state = record.seen_by(step)
            places = tuple(place for place in range(len(generation.tokens)) if record.revealed_at[place] == step)
            targets, logprobs = record.canvas, generation.logprobs
            if made := generation.extras.get(Predictions):
                places = tuple(place for place, token in enumerate(state) if token == MASK)
                targets, logprobs = made.filled[step], made.logprobs[step]
            if places:
                own = tuple(targets[place] for place in places)
                view = View(request.prompt, state, places, own, 0.7, block_ends=record.attention_ends(step))
                scored = logprobs_on(shared_network(kind), view)
                assert [logprobs[place] for place in places] == pytest.approx(scored, abs=1e-3)


@pytest.mark.parametrize("kind", ["llada", "sdar"])
def test_every_sampler_fills_uneven_blocks_alike_in_any_batch(kind):
    variants = [{"guidance": 1.0}, {"threshold": 0.5}, {"sampler": "dream"}, {"sampler": "sdar"}]
    variants += [{"sampler": "llada2.1", "edit_threshold": 0.1, "edit_passes": 1}] + [{"cache": "dual"}] * (
        kind == "llada"
    )
    requests = [request for variant in variants for request in uneven_requests(kind, **variant)]
    for request, own, batched in zip(requests, sample(kind, requests, 1), sample(kind, requests), strict=True):
        assert replace(trace(own), entropies=()) == replace(trace(batched), entropies=())
        assert trace(own).entropies == pytest.approx(trace(batched).entropies, abs=1e-3)
        assert MASK not in trace(own).canvas
        assert not request.plan.labels or trace(own).block_size == dict(LABELS)[own.tokens[0]]


@pytest.mark.parametrize("kind", ["llada2", "sdar", "adapted"])
def test_uneven_attention_is_the_dense_mask_of_its_blocks(kind):
    network, prompt, clean, ends = shared_network(kind), PROMPT[:11], tuple(range(30, 40)), (1, 4, 5, 10)
    blocks = block_numbers(network, len(prompt), len(prompt), network.block_size)
    blocks += [99 + sum(end <= place for end in ends) for place in range(len(clean))]
    expected = []
    for start, end in itertools.pairwise((0, *ends)):
        row = [*prompt, *clean[:start], *[network.mask_token] * (len(clean) - start)]
        first = len(prompt) - network.architecture.shift
        expected.append(network.run(Dense(row, blocks), range(first + start, first + end)))
    view = View(prompt, (MASK,) * 10, tuple(range(10)), clean, clean=clean, block_ends=ends)
    torch.testing.assert_close(network.read([view]), torch.cat(expected), atol=1e-4, rtol=1e-3)
