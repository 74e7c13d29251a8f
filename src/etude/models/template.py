"""A model's chat template, as text. What it does is found by rendering short probe conversations."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from etude.core import reasoning
from etude.core.environment import Call, Message, Reply, Tool
from etude.core.errors import EtudeError
from etude.data.messages import one_call_each, paired, with_json_arguments

TEMPLATE_DATE = datetime(2025, 1, 1)
"""For templates that print today's date, which would change a run's prompts at midnight."""
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
"""Under which a message may hold its reasoning."""

# Words that no template writes by itself, and that its filters leave alone.
_ASKED, _THOUGHT, _REPLIED, _TOLD = "probe0question", "probe0thought", "probe0reply", "probe0result"
_QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _REPLIED}
_FOLLOW_UP = {"role": "user", "content": _TOLD}
_TOOL = Tool(
    "probe0tool", "A tool.", {"type": "object", "properties": {"text": {"type": "string", "description": "?"}}}
)
_RESULT = {"role": "tool", "content": _TOLD}


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any], stops: Collection[str]) -> None:
        """`stops` are the tokens at which the model's configuration says that it stops."""
        self._tokenizer, self._options = tokenizer, options
        self.source = _with_fixed_date(tokenizer.get_chat_template())
        for option in options:
            if not re.search(rf"\b{re.escape(option)}\b", self.source):
                raise EtudeError(f"model.chat_options.{option} would do nothing: the chat template does not use it.")
        special = {added.content for added in tokenizer.added_tokens_decoder.values() if added.special}
        self._control = _any_of({*special, *stops})
        self._takes_parts = self._takes_json_text = False
        self._takes_parts = _REPLIED not in self._probe(_QUESTION, _ANSWER)  # as those of vision models do
        self._takes_json_text = not self._probe_call(_RESULT)  # as DeepSeek-V3's does
        self.generation_prompt = _after(self._probe(_QUESTION, add_generation_prompt=True), _ASKED)
        """What follows a question, up to where the model starts to write."""
        self.closing, self.stops, self.closes_replies = self._find_endings(stops)
        self._reply_end = functools.lru_cache(self._find_reply_end)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Up to the model's reply. If the last message is the assistant's, the model continues it."""
        if any(map(self._loses_calls, messages)):
            messages = one_call_each(messages)
        if messages[-1]["role"] != "assistant":
            return self._render(messages, tools, add_generation_prompt=True)
        begun = messages[-1]["content"]
        if begun and not reasoning.unclosed(begun):
            text = self._render(messages, tools, continue_final_message=True)
            return text.rstrip() + str(begun)[len(begun.rstrip()) :]  # some templates trim a message
        # Templates close or drop a message's reasoning, so one that is under way follows the generation prompt instead.
        text = self._render(messages[:-1], tools, add_generation_prompt=True)
        return (text.removesuffix(reasoning.unclosed(self.generation_prompt)) if begun else text) + str(begun)

    def after_reply(self, called: Sequence[str], observations: Sequence[Message]) -> str:
        """From the token that ends a reply which called these tools, through the observations, to the next reply.

        One short exchange stands for a history of any length, since nothing before the reply's end is taken.
        """
        # A model makes names up, and one must not pass for a mark.
        called = tuple(name.replace("probe0", "?") for name in called)
        content, marks, offset = self._reply_end(called, observations[0]["role"])
        text = self._render([_QUESTION, _probe_reply(called, content), *observations], add_generation_prompt=True)
        return text.split(_REPLIED, marks)[-1][offset:]

    def as_written(self, reply: Message) -> str:
        """A worked reply as the model would write it after the generation prompt, up to its closing."""
        if self._loses_calls(reply):
            names = ", ".join(call["function"]["name"] for call in reply["tool_calls"])
            raise EtudeError(
                f"The model's chat template writes one call in a reply, so the calls of {names:.200} cannot be taught "
                "together. Give each call a reply of its own, or set model.tool_format=plain."
            )
        is_text = reply.keys().isdisjoint(("tool_calls", *_REASONING_FIELDS))
        text: str = reply["content"] if is_text else self._rendered_reply(reply)
        if thought := reasoning.START.match(reasoning.unclosed(self.generation_prompt)):
            if reasoning.END.search(text):
                return text.lstrip().removeprefix(thought[0]).lstrip()
            return f"{reasoning.TAGS[thought[0]]}\n\n{text}"
        has_own = self._header.strip() and (self._control.search(text) or reasoning.END.search(text))
        return text if has_own or text.startswith(self._header) else self._header + text

    @functools.cached_property
    def lists_tools(self) -> bool:
        return _TOOL.name in self._probe(_QUESTION, tools=[_TOOL], add_generation_prompt=True)

    @functools.cached_property
    def writes_calls(self) -> bool:
        return _REPLIED in self._probe_call(_RESULT)

    @functools.cached_property
    def _writes_one_call(self) -> bool:
        """Llama's refuses a reply with two, and gpt-oss's leaves out the second."""
        both = self._probe(_QUESTION, _probe_reply([_TOOL.name] * 2), _RESULT, _RESULT, add_generation_prompt=True)
        return self.writes_calls and both.count(_REPLIED) < 2

    def _loses_calls(self, message: Message) -> bool:
        return len(message.get("tool_calls", ())) > 1 and self._writes_one_call

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **mode: Any) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [self._adapted(message) for message in paired(messages)],
                tools=[tool.schema() for tool in tools] or None,
                tokenize=False,
                chat_template=self.source,
                **mode,
                **self._options,
            )
        except (TemplateError, LookupError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            cause = f"{error!s:.300}"
            raise EtudeError(f"The model's chat template refuses the roles {roles:.200}: {cause}") from error
        return str(text)

    def _rendered_reply(self, reply: Message) -> str:
        text = _after(self._render([_QUESTION, reply]), _ASKED)
        # The generation prompt may end in reasoning that a finished reply lacks.
        opening = (
            self.generation_prompt
            if text.startswith(self.generation_prompt)
            else reasoning.START.split(self.generation_prompt)[0]
        )
        return str(_any_of(self.stops).split(text.removeprefix(opening))[0]).removesuffix("".join(self.closing[:-1]))

    def _adapted(self, message: Message) -> dict[str, Any]:
        """The message in the form that this template takes."""
        adapted = dict(with_json_arguments(message) if self._takes_json_text else message)
        if message["role"] == "developer" and "developer" not in self.source:
            adapted["role"] = "system"
        if self._takes_parts:
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        return adapted

    def _probe(self, *messages: Message, tools: Sequence[Tool] = (), add_generation_prompt: bool = False) -> str:
        """Empty if the template refuses these messages."""
        try:
            return self._render(messages, tools, add_generation_prompt=add_generation_prompt)
        except EtudeError:
            return ""

    def _probe_call(self, *results: Message) -> str:
        return self._probe(_QUESTION, _probe_reply([_TOOL.name]), *results, add_generation_prompt=bool(results))

    def _find_endings(self, declared: Collection[str]) -> tuple[list[str], set[str], bool]:
        """The control tokens that close a last reply, all that end any reply, and whether replies are closed at all.

        Many checkpoints do not declare these as stops. A template may close its last reply in another way than
        earlier ones (OLMo 3), or not at all, so that the next role's marker ends it (GLM).
        """
        reasoned = self._probe(_QUESTION, _ANSWER | dict.fromkeys(_REASONING_FIELDS, _THOUGHT))
        inside = set(self._control.findall(_between(reasoned, _THOUGHT, _REPLIED))) - {*declared}  # gpt-oss's <|end|>
        last = self._control.findall(_after(self._probe(_QUESTION, _ANSWER), _REPLIED))
        earlier = self._control.findall(_between(self._probe(_QUESTION, _ANSWER, _FOLLOW_UP), _REPLIED, _TOLD))
        tokens = last or earlier
        ends = [token for token in tokens if token in declared and token in earlier]
        ends += [token for token in tokens if token not in inside]
        closing = tokens[: tokens.index(ends[0]) + 1] if ends else []
        stops = {*declared, *closing[-1:]}
        if stops.isdisjoint(earlier):
            stops.update([token for token in earlier if token not in inside][:1])
        between = self._control.findall(_between(self._probe_call(_RESULT), _REPLIED, _TOLD))
        if stops.isdisjoint(between):  # a call has an ending of its own
            own = self._control.findall(_after(self._probe_call(), _REPLIED))
            stops.update(own[-1:] if last else between[len(own) :][:1])
        return closing, stops, bool(last)

    def _find_reply_end(self, called: tuple[str, ...], role: str) -> tuple[str, int, int]:
        """The content for a stand-in reply, how many marks it renders with, and how far after the last it ends."""
        content = "" if called and self.writes_calls else _REPLIED
        told = [{"role": role, "content": _TOLD}] * (max(len(called), 1) if role == "tool" else 1)
        text = self._render([_QUESTION, _probe_reply(called, content), *told], add_generation_prompt=True)
        before, marked, rest = text.rpartition(_REPLIED)
        stop = _any_of(self.stops).search(rest.partition(_TOLD)[0])
        if not marked or not (stop or content):
            raise EtudeError("The model's chat template does not show where a reply ends.")
        return content, before.count(_REPLIED) + 1, stop.start() if stop else 0

    @functools.cached_property
    def _header(self) -> str:
        """What the model writes between the generation prompt and a reply's text, such as gpt-oss's channel."""
        written = _between(self._probe(_QUESTION, _ANSWER, _FOLLOW_UP), _ASKED, _REPLIED)
        return written.removeprefix(self.generation_prompt) if written.startswith(self.generation_prompt) else ""


def _probe_reply(called: Sequence[str], content: str = "") -> Message:
    return Reply(content, [Call(name, {"text": _REPLIED}) for name in called]).message()


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")


def _after(text: str, mark: str) -> str:
    _, found, rest = text.rpartition(mark)
    return rest if found else ""


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = _after(text, first).partition(second)
    return between if found else ""


def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)
