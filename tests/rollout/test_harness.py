"""Outside agents, which call an episode's endpoint through OpenAI's own client."""

import asyncio
import json
import os
import socket
import threading
import time
from urllib.parse import urlsplit

import openai
import pytest
import torch
from safetensors.torch import load_file

import etude
from etude.blocks.named.fixed import Fixed
from etude.core.decoding import Decoding
from etude.core.environment import Environment, Limits, Observation, Transcript
from etude.core.errors import DivergedError, EtudeError
from etude.core.randomness import stream
from etude.core.records import Finish, Verdict
from etude.envs.harnesses.function import FunctionHarness
from etude.inference.local import local_sampler
from etude.objectives.objective import Objective
from etude.rollout.conversation import KEPT_CACHES, EpisodeFormat
from etude.rollout.loading import make_builder
from etude.rollout.runner import EpisodeRunner
from etude.runs.run import RunFolder
from etude.tasks.task import Task
from tests import tiny
from tests.rollout import scripted
from tests.rollout.test_turns import Echo, echo

TOOLS = [tool.schema() for tool in Echo.tools]
TOKENIZER = scripted.tokenizer()
HTTP = openai.DefaultHttpxClient(trust_env=False)


def client(endpoint, **options):
    defaults = {"base_url": endpoint.base_url, "api_key": endpoint.api_key, "max_retries": 0, "http_client": HTTP}
    return openai.OpenAI(**defaults | options)


def ask(endpoint, messages, **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    return client(endpoint).chat.completions.create(model=endpoint.model, messages=messages, **options).choices[0]


def user(text):
    return {"role": "user", "content": text}


def play(function, replies, limits=None, **settings):
    harness = FunctionHarness(lambda row, endpoint: function(endpoint), {}, Limits(**limits or {}))
    writer = EpisodeFormat(scripted.renderer(**settings), Echo())
    written = [own if isinstance(own, str | tuple) else writer.write(own.message()) for own in replies]
    return scripted.play(harness, written, **settings)


def appending(endpoint, streams=False):
    """Does what `Echo` does."""
    messages = [user("Go.")]
    while True:
        if streams:
            with client(endpoint).chat.completions.stream(
                model="any", messages=messages, tools=TOOLS, stream_options={"include_usage": True}
            ) as events:
                answer = events.until_done().current_completion_snapshot
            assert answer.usage.total_tokens > answer.usage.completion_tokens > 0
            reply = answer.choices[0].message.model_dump()
        else:
            reply = ask(endpoint, messages, tools=TOOLS).message.model_dump()
        if reply["content"] == "yes":
            return True
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": json.loads(call["function"]["arguments"])["text"]}
            for call in reply["tool_calls"] or ()
        ]
        messages += [reply, *(results[::-1] or [user("Go on.")])]


@pytest.mark.parametrize(("tool_format", "streams"), [("auto", False), ("auto", True), ("plain", False)])
def test_an_agent_that_appends_gets_the_ids_and_masks_of_etudes_own_loop(tool_format, streams):
    cut_short = scripted.renderer().encode_answer("Hm")[:-1]
    replies = [echo("one", "<|close|>"), "<think>Why?</think>\n\nHmm. ", cut_short, echo("two"), "yes"]
    own = scripted.play(Echo(), replies, tool_format=tool_format)
    outside = play(lambda endpoint: appending(endpoint, streams), replies, tool_format=tool_format)
    assert outside.segments == own.segments
    assert (outside.finish, outside.verdict.correct, outside.verdict.metrics["turns"]) == (Finish.STOP, True, 6)
    transcript = outside.extra(Transcript)
    assert (transcript.prompt, transcript.tools["echo"].calls) == ([user("Go.")], 3)
    assert {"role": "assistant", "content": "Hmm. ", "reasoning_content": "Why?"} in transcript.messages


class Counting(Environment):
    """Answers two replies with their lengths, and pays for the length of the third."""

    replies = 0

    async def respond(self, text):
        self.replies += 1
        return Observation(f"{len(text)}?", ends=self.replies == 3)

    async def grade(self, text, tokens):
        return Verdict(False, sum(text.encode()) / 1000)


def counting(row, endpoint):
    messages = [user(row["prompt"])]
    for _ in range(3):
        text = ask(endpoint, messages, temperature=0, max_tokens=1, seed=1).message.content
        messages += [{"role": "assistant", "content": text}, user(f"{len(text)}?")]
    return sum(text.encode()) / 1000


def forgetting(row, endpoint):
    """Keeps only its last reply, and asks a helper in between."""
    text = ask(endpoint, row["prompt"]).message.content
    hint = ask(endpoint, "a hint?").message.content
    ask(endpoint, [user(row["prompt"]), {"role": "assistant", "content": text}, user(hint)])
    return sum(ask(endpoint, f"so far: {text}").message.content.encode()) / 1000


def attempts(policy, decoding, **task):
    task = Task.parse({"name": "agent", "test": [{"prompt": "count"}], **task})
    builder = make_builder(policy, local_sampler(policy, 8), decoding, Fixed())
    needs = Objective.parse("grpo").needs
    return asyncio.run(builder.attempt(task, task.problems("test")[0], decoding, range(4), needs=needs))


def test_an_agent_that_appends_trains_the_same_weights_as_etudes_own_loop(model, tmp_path):
    def trained(name, **task):
        task |= {"name": "agent", "train": [{"prompt": "count"}, {"prompt": "more"}], "limits": {"lockstep": True}}
        settings = {"steps": 2, "prompts_per_step": 2, "group_size": 4, "optimizer.lr": 0.01, "quiet": True}
        table = {"name": model(), "device": "cpu", "dtype": "float32", "lora": False}
        sampling = {"max_tokens": 6, "temperature": 0.8, "top_k": 20}
        run = etude.train(out=tmp_path / name, model=table, task=task, sampling=sampling, **settings)
        return [step["grad_norm"] for step in run.metrics], load_file(next(run.path.rglob("model.safetensors")))

    (own_norms, own), (norms, outside) = trained("own", world=Counting), trained("outside", harness=counting)
    assert norms == own_norms
    assert min(norms) > 0
    assert all(torch.equal(own[name], outside[name]) for name in own)


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("qwen3_5_moe_text", {"replay_routing": True})])
def test_every_reply_is_trained_once_in_the_context_that_it_was_sampled_in(model, kind, settings):
    policy, decoding = (
        tiny.nudge(tiny.policy(model(kind), **settings)),
        Decoding(max_tokens=6, temperature=0.7, top_k=9),
    )
    estimator = Objective.parse("grpo").estimator
    for rollout in attempts(policy, decoding, harness=forgetting):
        for segment, word in zip(rollout.segments, ("count", "hint", "far"), strict=True):
            assert word in policy.renderer.decode(segment.prompt)
        assert (sum(rollout.trained), rollout.budget) == (rollout.passes, 30 * 6)
        assert not all(rollout.segments[0].trained)
        for part in rollout.split():
            [estimate] = estimator.estimate(part, 0.7, stream(0, "test"))
            assert len(estimate.views[0].experts) == bool(settings) * (len(part.prompt + part.tokens) - 1)
            sampled = torch.tensor(part.logprobs)[torch.tensor(part.trained)]
            # Threads decide the batches, and rounding moves the hybrid model by 2e-4. A wrong token moves it by 0.3.
            torch.testing.assert_close(policy.score(estimate.views)[0].logprobs, sampled, atol=1e-3, rtol=0)


def test_going_back_to_an_earlier_reply_reuses_its_ids_without_training_them_again():
    def retrying(endpoint):
        history = [user("Go."), ask(endpoint, "Go.").message, user("More.")]
        ask(endpoint, history)
        ask(endpoint, [*history, user("No, again.")])
        ask(endpoint, [user("Go."), {"role": "assistant", "content": "Edited."}, user("<|close|>")])
        return True

    rollout = play(retrying, ["<think>Hidden</think>One", "Two", "Three", "Four"])
    first, again, edited = rollout.segments
    assert TOKENIZER.decode(again.prompt).startswith(TOKENIZER.decode(first.prompt) + "<think>Hidden</think>One")
    assert [TOKENIZER.decode(own.tokens) for own in (again, edited)] == ["Three<|close|>", "Four<|close|>"]
    assert edited.prompt.count(TOKENIZER.convert_tokens_to_ids("<|close|>")) == 3
    assert [message["role"][0] for message in rollout.extra(Transcript).messages] == [*"auahuahaua"]


def test_text_after_a_stop_string_is_neither_shown_nor_kept():
    def reacting(endpoint):
        reply = ask(endpoint, "Go.", stop=["Result:"]).message
        ask(endpoint, [user("Go."), reply, user("Result: 2")])
        return reply.content == "Act. "

    rollout = play(reacting, ["Act. Result: 1", "Done."])
    assert rollout.verdict.correct
    assert "Result: 1" not in TOKENIZER.decode(rollout.segments[1].prompt)


def test_a_malformed_call_is_text_and_tags_that_the_agent_asks_for_are_left_in():
    replies = {"Go.": "<tool_call>{oops</tool_call>", "Use <think> tags.": "<think>So.</think>Yes"}

    def agent(endpoint):
        return all(ask(endpoint, key, tools=TOOLS).message.content == text for key, text in replies.items())

    assert play(agent, replies.values()).verdict.correct


def endless(endpoint):
    messages = [user("Go.")]
    while True:
        messages += [ask(endpoint, messages).message, user("Go on.")]


def forgiving(endpoint):
    with pytest.raises(openai.BadRequestError) as refusal:
        endless(endpoint)
    return refusal.value.code == "context_length_exceeded"


def hanging(endpoint):
    ask(endpoint, "Go.")
    threading.Event().wait(5)


@pytest.mark.parametrize(
    ("agent", "limits", "settings", "finish", "outcome"),
    [
        (endless, {"turns": 2}, {}, Finish.MAX_TURNS, False),
        (endless, {}, {}, Finish.LOOP, False),
        (endless, {}, {"context": 60}, Finish.CONTEXT_FULL, False),
        (forgiving, {}, {"context": 60}, Finish.CONTEXT_FULL, True),
        (endless, {}, {"context": 8}, Finish.PROMPT_TOO_LONG, False),
        (hanging, {"seconds": 0.2}, {}, Finish.TIMEOUT, False),
        (lambda endpoint: ask(endpoint, "Go.").typo, {}, {}, Finish.CRASHED, "AttributeError"),
        (lambda endpoint: ask(endpoint, "Go.").typo, {"crash_is_failure": True}, {}, Finish.CRASHED, False),
        (lambda endpoint: ask(endpoint, "Go."), {}, {}, Finish.CRASHED, "must return a bool"),
        (lambda endpoint: True, {}, {}, Finish.CRASHED, "got no reply"),
    ],
)
def test_limits_and_crashes_end_an_episode_as_any_other(agent, limits, settings, finish, outcome):
    rollout = play(agent, ["Hm."] * 5, limits, **settings)
    assert rollout.finish is finish
    if isinstance(outcome, str):
        assert outcome in rollout.verdict.error
    else:
        assert (rollout.verdict.correct, rollout.verdict.error) == (outcome, None)


def test_faulty_requests_are_refused_and_the_endpoint_ends_with_its_episode():
    addresses = []

    def agent(endpoint):
        addresses.append(address := ("127.0.0.1", urlsplit(endpoint.base_url).port))
        assert [model.id for model in client(endpoint).models.list()] == [endpoint.model]
        with pytest.raises(openai.AuthenticationError):
            client(endpoint, api_key="another").models.list()
        with pytest.raises(openai.NotFoundError):
            client(endpoint).responses.create(model="any", input="Go.")
        image = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
        odd_tool = {"function": {"name": "odd", "parameters": {"properties": 3}}}
        for messages, options in [
            ([], {}),
            ([image], {}),
            ([{}], {}),
            ("Go.", {"n": 2}),
            ("Go.", {"tools": [odd_tool]}),
        ]:
            with pytest.raises(openai.BadRequestError):
                ask(endpoint, messages, **options)
        with socket.create_connection(address) as raw:
            raw.sendall(b"\0nonsense\r\n\r\n")
            assert raw.recv(12) == b"HTTP/1.1 400"
        half = json.dumps({"messages": [user("\ud800")]})
        headers = {"authorization": f"Bearer {endpoint.api_key}"}
        return HTTP.post(f"{endpoint.base_url}/chat/completions", content=half, headers=headers).is_success

    rollout = play(agent, ["Yes."], {"turns": 1}, tool_format="plain")
    assert (rollout.verdict.error, rollout.verdict.correct) == (None, True)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(addresses[0])


def played_on(sampler_class, function, replies, **limits):
    harness = FunctionHarness(function, {}, Limits(**limits))
    episode_format = EpisodeFormat(scripted.renderer(), harness)
    sampler = sampler_class(episode_format, replies)
    conversation = scripted.token_conversation(episode_format, sampler, scripted.Request((), Decoding(), 0))
    rollout = asyncio.run(EpisodeRunner().play(harness, conversation))
    assert not sampler.kept
    return rollout


@pytest.mark.parametrize("lockstep", [False, True])
def test_requests_made_together_keep_within_the_turns_and_caches(lockstep):
    class Slow(scripted.Script):
        async def sample(self, request):
            generation = await super().sample(request)
            assert len(self.kept) <= KEPT_CACHES
            await asyncio.sleep(0.02)
            return generation

    async def voting(row, endpoint):
        async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as own:
            votes = (own.chat.completions.create(model="any", messages=[user("Go.")]) for _ in range(8))
            return sum(not isinstance(vote, Exception) for vote in await asyncio.gather(*votes, return_exceptions=True))

    rollout = played_on(Slow, voting, "abcdefgh", turns=6, lockstep=lockstep)
    assert (rollout.finish, rollout.verdict.score, len(rollout.segments)) == (Finish.MAX_TURNS, 6, 6)


def test_a_reply_that_the_agent_did_not_wait_for_is_not_trained():
    class Stalling(scripted.Script):
        async def sample(self, request):
            generation = await super().sample(request)
            await asyncio.sleep(60 * (len(generation.tokens) > 3))
            return generation

    def impatient(row, endpoint):
        with pytest.raises(openai.APITimeoutError):
            ask(endpoint, "Go.", timeout=0.2)
        time.sleep(0.05)
        return ask(endpoint, "Go.").message.content == "b"

    rollout = played_on(Stalling, impatient, ["stalls", "b"], turns=1)
    assert (rollout.verdict.correct, rollout.text, len(rollout.segments)) == (True, "b", 1)


def test_an_error_of_the_sampler_ends_the_run_even_if_the_agent_hides_it():
    class Diverged(scripted.Script):
        async def sample(self, request):
            raise DivergedError("NaN")

    def hiding(row, endpoint):
        with pytest.raises(openai.APIError):
            ask(endpoint, "Go.")
        return True

    with pytest.raises(DivergedError):
        played_on(Diverged, hiding, [])


def test_requests_do_not_go_to_a_proxy(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HTTP_PROXY": "http://127.0.0.1:1", "no_proxy": "example"})

    def agent(endpoint):
        own = client(endpoint, http_client=None)
        return bool(own.chat.completions.create(model="any", messages=[user("Go.")]))

    assert play(agent, ["Yes."]).verdict.correct
    assert os.environ["no_proxy"] == "example,127.0.0.1"


@pytest.mark.parametrize("objective", [{"name": "gspo", "kl": True}, {"name": "mlperf", "length_penalty": True}])
def test_a_run_with_lag_trains_logs_and_reports_several_segments(model, tmp_path, objective):
    task = {"name": "agent", "harness": forgetting, "train": [{"prompt": f"say {number}"} for number in range(10)]}
    settings = {"steps": 2, "prompts_per_step": 2, "group_size": 3, "max_lag": 1, "sampling.max_tokens": 6}
    table = {"name": model(), "device": "cpu", "dtype": "float32"}
    run = etude.train(out=tmp_path, model=table, task=task, objective=objective, quiet=True, **settings)
    first = run.metrics[0]
    assert (first["agent/segments"], first["agent/turns"], first["broken"]) == (3, 4, 0)
    assert first["grad_norm"] > 0
    assert first["rewards/harness"] > 0
    attempt = next(iter(RunFolder(run.path).eval_attempts(2)))
    assert attempt["prompt"][0]["content"].startswith("say")
    assert sum(segment["length"] for segment in attempt["segments"]) == attempt["length"]
    assert "A new conversation begins" in run.report().read_text()


def test_rows_need_no_prompt_and_some_are_held_out(model, tmp_path):
    async def spelling(row, endpoint):
        choice = await asyncio.to_thread(ask, endpoint, f"spell {row['number']}")
        return len(set(choice.message.content)) / 4

    task = {"name": "agent", "harness": spelling, "train": [{"number": number} for number in range(20)]}
    settings = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "sampling.max_tokens": 4}
    run = etude.train(out=tmp_path, model=model(), task=task, quiet=True, **settings)
    assert (run.evals[-1]["problems"], run.metrics[0]["broken"]) == (2, 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"harness": lambda row: 1}, r"takes \(row, endpoint\)"),
        ({"harness": counting, "world": Counting}, "needs either"),
        ({"harness": counting, "system": "Hi."}, "system would do nothing"),
        ({"harness": counting, "limits": {"observation": 10}}, "observation would do nothing"),
        ({"harness": counting, "verifier": "exact"}, "counts without being listed"),
        ({"harness": "openhand"}, "Did you mean 'openhands'"),
        ({"harness": "openhands"}, "Set task.harness.python"),
        ({"harness": {"command": "true", "files": ["/no/such/file"]}}, "does not exist"),
    ],
)
def test_a_faulty_harness_is_refused(settings, cause):
    with pytest.raises(EtudeError, match=cause):
        Task.parse({"name": "agent", "train": [{"prompt": "a", "answer": 1}], **settings}).check()
