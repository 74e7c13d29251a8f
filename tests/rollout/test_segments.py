"""Turns recorded in segments, and rollouts of several segments as they are read and stored."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.blocks.planner import block_measures
from etude.core.blocks import BlockPlan, Denoising
from etude.core.decoding import Decoding
from etude.core.needs import Needs
from etude.core.protocols import Generation, Request
from etude.core.records import Finish, Problem, Rollout, Verdict
from etude.inference.local import local_sampler
from etude.objectives.estimators import Exact
from etude.rollout.conversation import add_turn
from etude.runs.attempts import attempt_record
from tests import tiny
from tests.models.test_routing_replay import replaying

PROBLEM = Problem("id", "test", "?", {})
IDS = st.lists(st.integers(0, 1), min_size=1, max_size=3).map(tuple)


def generation(tokens, version=0, extras=None):
    return Generation(tokens, [-1.0 - version] * len(tokens), [version] * len(tokens), Finish.STOP, 1, extras or {})


def recorded(*turns):
    segments = []
    for context, made in turns:
        add_turn(segments, context, made)
    return Rollout(segments, Finish.STOP, "", Verdict.of(True), passes=len(turns))


@given(st.lists(st.tuples(st.integers(0, 3), IDS, IDS), min_size=1, max_size=6))
def test_every_sampled_token_is_trained_once_in_the_context_that_it_was_sampled_in(script):
    history, turns, ends = (), [], []
    for version, (dropped, told, reply) in enumerate(script):
        context = history[: max(0, len(history) - dropped)] + told
        if extended := [end for end in ends if context[: len(end)] == end]:
            ends.remove(max(extended, key=len))
        turns.append((context, generation(reply, version)))
        ends.append(history := context + reply)
    rollout = recorded(*turns)
    found = [
        (own.prompt + own.tokens[: place + 1], own.logprobs[place], own.versions[place])
        for own in rollout.segments
        for place, is_trained in enumerate(own.trained)
        if is_trained
    ]
    assert sorted(found) == sorted(
        (context + made.tokens[: place + 1], made.logprobs[place], made.versions[place])
        for context, made in turns
        for place in range(len(made.tokens))
    )
    assert len(rollout.segments) == len(ends)
    assert rollout.sampled == rollout.trained


def test_the_members_of_a_rollout_run_through_its_segments_and_can_be_assigned():
    rollout = recorded(((1,), generation((2,))), ((1, 2, 3), generation((4,))), ((5,), generation((6, 7), 1)))
    assert (rollout.prompt, rollout.tokens) == ((1,), (2, 3, 4, 6, 7))
    assert (rollout.sampled, rollout.logprobs) == ([True, False, True, True, True], [-1, 0, -1, -2, -2])
    rollout.trained = [False, False, True, False, True]
    assert [segment.trained for segment in rollout.segments] == [[False, False, True], [False, True]]


@pytest.mark.parametrize(("dropped", "segments"), [(0, 1), (1, 3), (4, 3)])
def test_each_segment_replays_its_own_routes_and_supports(model, dropped, segments):
    """A context that drops one token starts a segment, though the sampler's cache still serves it."""
    policy = replaying(model("qwen3_moe"))
    sampler, decoding = local_sampler(policy, 2), Decoding(max_tokens=3, top_k=5)

    async def play():
        context, turns = (5, 6, 7, 8), []
        for seed in range(3):
            made = await sampler.sample(Request(context, decoding, seed, needs=Needs(supports=True), episode=0))
            turns.append((context, made))
            history = context + made.tokens
            kept = len(history) - dropped
            context = (*history[:kept], 5 if history[kept:][:1] != (5,) else 6, 9)
        return recorded(*turns)

    rollout = asyncio.run(play())
    views = [Exact().estimate(segment, 1.0, None)[0].views[0] for segment in rollout.split()]
    assert [len(view.experts) for view in views] == [len(view.prompt + view.tokens) - 1 for view in views]
    assert len(views) == segments
    scored = torch.cat([scores.logprobs for scores in policy.score(views)])
    torch.testing.assert_close(scored, torch.tensor(rollout.logprobs)[rollout.trained], atol=1e-4, rtol=1e-4)


def canvases():
    first, second = ({Denoising: Denoising.given(canvas, BlockPlan(2))} for canvas in [(2, 3), (5, 6, 7)])
    return recorded(((1,), generation((2, 3), extras=first)), ((1, 2, 3, 4), generation((5, 6, 7), extras=second)))


def test_each_canvas_is_a_segment_with_its_own_trace():
    assert [own.extra(Denoising).canvas for own in canvases().split()] == [(2, 3), (5, 6, 7)]
    assert block_measures([tiny.group([canvases()])])["block_count"] == 3


def test_several_segments_are_stored_whole_unless_the_problem_is_confidential():
    record = json.loads(json.dumps(attempt_record(PROBLEM, 0, canvases(), None)))
    assert (record["length"], record["tokens"]) == (5, [2, 3, 5, 6, 7])
    stored = [(own["context"], own["tokens"], own["denoising"]["block_ends"]) for own in record["segments"]]
    assert stored == [([1], [2, 3], [2]), ([1, 2, 3, 4], [5, 6, 7], [2, 3])]
    secret = attempt_record(replace(PROBLEM, confidential=True), 0, canvases(), None)
    assert [set(own) for own in secret["segments"]] == [{"length", "finish", "denoising"}] * 2
    assert "segments" not in attempt_record(PROBLEM, 0, tiny.rollout(), None)
