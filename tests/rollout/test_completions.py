"""The text that a verifier is given of a reply."""

import asyncio

import pytest

from etude.core.environment import Call, Environment, Limits, Observation, Reply, Tool
from etude.core.records import Verdict
from etude.models.renderer import TokenizerRenderer
from etude.models.settings import InferenceSettings
from etude.verifiers.builtin import BUILTINS, Case
from tests.rollout import scripted


class Listener(Environment):
    tools = (Tool("wait", "Waits.", {"type": "object", "properties": {}}),)

    async def call(self, call):
        return Observation("Done. <think>")

    async def grade(self, text, tokens):
        self.heard = text
        return Verdict.of(True)


def heard(replies, prompt="Go.", cue="", special=(), **settings):
    tokenizer, listener = scripted.tokenizer(), Listener()
    listener.limits = Limits(turns=len(replies))
    tokenizer.chat_template = scripted.TEMPLATE.replace("assistant\n{% endif %}", f"assistant\n{cue}{{% endif %}}")
    tokenizer.add_tokens(list(special), special_tokens=True)
    renderer = TokenizerRenderer(tokenizer, InferenceSettings(name="scripted", **settings), (), None)
    asyncio.run(scripted.episode(listener, replies, prompt, using=renderer))
    return listener.heard


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("before", [[], [Reply("</think>", [Call("wait", {})])]], ids=["first", "later"])
@pytest.mark.parametrize(
    ("cue", "is_open"),
    [("", False), ("<think>", True), ("<think>\n", True), ("<think>\nWell, ", True), ("<think>\n\n</think>\n", False)],
)
def test_a_reply_starts_in_reasoning_only_where_the_template_opened_it(cue, is_open, before, special):
    text = heard([*before, "7"], "Begin with <think>", cue, special)
    assert (text, text.starts_in_reasoning) == ("7", is_open)


@pytest.mark.parametrize(("prompt", "is_open"), [("Assistant: <think>\n", True), ("Use <think>. Assistant:", False)])
def test_a_prompt_without_a_template_can_open_the_reasoning(prompt, is_open):
    assert heard(["7"], prompt, chat=False, describe_tools=False).starts_in_reasoning == is_open


@pytest.mark.parametrize(("reply", "answer"), [("\\boxed{7}, but", None), ("8?</think>\\boxed{7}", "7")])
def test_a_draft_in_reasoning_that_the_template_opened_is_no_answer(reply, answer):
    assert BUILTINS["math"].answer(heard([reply], cue="<think>\n"), Case("7", "", {})) == answer


def test_tags_that_the_tokenizer_marks_special_are_kept():
    reply = "<think>8?</think><answer>7</answer>"
    assert heard([reply], special=("<think>", "</think>", "<answer>", "</answer>")) == reply
