"""Text to token ids and back, the same way for sampling, training and evaluation."""

import functools
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from etude.core.environment import Call, Message, Reply, Tool
from etude.core.errors import EtudeError
from etude.core.records import Prompt, Tokens
from etude.models.settings import InferenceSettings

UNLIMITED_CONTEXT = 2**24
TEMPLATE_DATE = datetime(2025, 1, 1)
"""For templates that print today's date, which would change a run's prompts at midnight."""

_CALL_MARKERS = ("<tool_call>", "</tool_call>")
_BREAK = "\ufdd0"
"""A noncharacter. No token spans one, and it is not itself encoded."""


class TokenizerCodec:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        settings: InferenceSettings,
        declared_stops: Iterable[int],
        declared_context: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._chat = settings.chat and tokenizer.chat_template is not None
        self._template = _with_fixed_date(tokenizer.get_chat_template()) if self._chat else ""
        self._chat_options: dict[str, Any] = settings.chat_options
        if self._chat_options and not self._chat:
            raise EtudeError("model.chat_options would do nothing, since no chat template is in use. Remove it.")
        for option in self._chat_options:
            if not re.search(rf"\b{re.escape(option)}\b", self._template):
                raise EtudeError(f"model.chat_options.{option} would do nothing: the chat template does not use it.")
        if settings.context and declared_context and settings.context > declared_context:
            raise EtudeError(f"model.context is {settings.context}, but the model holds {declared_context} tokens.")
        self.context = settings.context or declared_context or UNLIMITED_CONTEXT
        self._turn_end = self._end_of_turn()
        stops = [token for token in (self._turn_end, tokenizer.eos_token_id, *declared_stops) if token is not None]
        self.stop_tokens = frozenset(stops)
        self._closing = tuple(stops[:1])
        self._padding = (tokenizer.eos_token_id,) if tokenizer.eos_token_id is not None else self._closing
        self.tool_format = _tool_format(settings.tool_format, self._template)
        self.describes_tools = settings.describe_tools
        self._stand_in = functools.lru_cache(self._make_stand_in)

        added = tokenizer.added_tokens_decoder
        self._unspoken = {*stops, tokenizer.pad_token_id}
        cue = (
            self._render([{"role": "user", "content": "QUESTION"}], True).rpartition("QUESTION")[2]
            if self._chat
            else ""
        )
        _, opened, thought = cue.rpartition("<think>")
        self._thought_start = "<think>" + (thought.rstrip() if opened and "</think>" not in thought else "")
        # Markers such as <tool_response> and <think> are seldom declared special.
        control = [own.content for own in added.values() if own.special or re.fullmatch(r"<.+>|\[.+]", own.content)]
        openers = re.escape("".join({"<", *(content[0] for content in control)}))  # spares most places the long list
        self._control_start = re.compile(f"(?=[{openers}])(?={'|'.join(map(re.escape, control)) or '(?!)'}).")

    def encode_prompt(self, prompt: Prompt, *, raw: bool = False, tools: Sequence[Tool] = ()) -> Tokens:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._chat and not raw:
            # The template writes every special token that the model expects, BOS included.
            return self._encode(self._render(messages, True, tools), add_special_tokens=False)
        text = "\n\n".join(message["content"] for message in messages)
        bos = self._tokenizer.bos_token
        tokens = self._encode(text, add_special_tokens=not (bos and text.startswith(str(bos))))
        if not tokens:
            raise EtudeError("The prompt is empty, so the model has nothing to continue.")
        return tokens

    def encode_answer(self, answer: str) -> Tokens:
        return self._encode(answer, add_special_tokens=False) + self._closing

    def extend(self, tokens: Tokens, calls: Sequence[Call], observations: Sequence[Message]) -> Tokens:
        if self._turn_end is None:
            raise EtudeError("Episodes of several turns need a chat template that ends a reply with a control token.")
        history, to_reply = self._stand_in(tuple(call.name for call in calls))
        inert = [
            {key: self._defused(value) if isinstance(value, str) else value for key, value in message.items()}
            for message in observations
        ]
        full = self._encode_defused(self._render([*history, *inert], add_generation_prompt=True))
        return splice(tokens, to_reply, full, self._turn_end)

    def opens_reasoning(self, prompt: Tokens) -> bool:
        # Only the end counts, since a question may speak of the tag.
        end = str(self._tokenizer.decode(prompt[-64:], clean_up_tokenization_spaces=False))
        return end.rstrip().endswith(("<think>", self._thought_start))

    def pad(self, tokens: Tokens, length: int) -> Tokens:
        return tokens + self._padding * (length - len(tokens))

    def decode(self, tokens: Tokens) -> str:
        spoken = [token for token in tokens if token not in self._unspoken]
        return str(self._tokenizer.decode(spoken, clean_up_tokenization_spaces=False))

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _encode(self, text: str, add_special_tokens: bool) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _make_stand_in(self, called: tuple[str, ...]) -> tuple[list[Message], Tokens]:
        """Only what follows the last reply is ever taken, so one short exchange does for a history of any length."""
        calls = [Call(self._defused(name), {}) for name in called]  # some templates repeat a name above its result
        history = [{"role": "user", "content": "?"}, Reply("?", calls).message()]
        return history, self._encode_defused(self._render(history, add_generation_prompt=False))

    def _encode_defused(self, text: str) -> Tokens:
        first, *others = text.split(_BREAK)
        tokens = list(self._encode(first, add_special_tokens=False))
        for piece in others:  # after a control token, since some tokenizers put a space before a text's start
            anchor = self._tokenizer.convert_ids_to_tokens(self._closing[0])
            tokens += self._encode(f"{anchor}{piece}", add_special_tokens=False)[1:]
        return tuple(tokens)

    def _defused(self, text: str) -> str:
        """With a break inside whatever spells a control token. All other text is tokenised as usual."""
        text = re.sub(f"[{_BREAK}\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
        return self._control_start.sub(rf"\g<0>{_BREAK}", text)

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool, tools: Sequence[Tool] = ()) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [dict(message) for message in messages],
                tools=[tool.schema() for tool in tools] or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=self._template,
                **self._chat_options,
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages)
            raise EtudeError(f"The model's chat template refuses a prompt with the roles {roles}: {error}") from error
        return str(text)

    def _end_of_turn(self) -> int | None:
        """The control token with which the template closes a reply. Many checkpoints do not declare it as a stop."""
        if not self._chat:
            return None
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        closing = self._render(exchange, add_generation_prompt=False).rpartition("REPLY")[2]
        control = {token for token, added in self._tokenizer.added_tokens_decoder.items() if added.special}
        return next((token for token in self._encode(closing, add_special_tokens=False) if token in control), None)


def splice(so_far: Tokens, to_reply: Tokens, full: Tokens, turn_end: int) -> Tokens:
    """An episode's ids, untouched, and then what the template puts after its last reply.

    `to_reply` and `full` render one conversation, up to that reply and to its end. Turns are counted rather than
    tokens, since a template may write a reply in another way once more follows it.
    """
    if not so_far:
        return full
    ends = [place for place, token in enumerate(full) if token == turn_end]
    return so_far + full[ends[to_reply.count(turn_end) - 1] + (so_far[-1] == turn_end) :]


def _tool_format(chosen: str, template: str) -> str:
    if chosen == "auto":
        return "qwen3_xml" if "<function=" in template else "hermes" if _CALL_MARKERS[0] in template else "plain"
    if chosen != "plain" and not re.search(r"\btools\b", template):
        raise EtudeError(f"model.tool_format={chosen} needs a chat template that takes tools. Use plain.")
    return chosen


def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)
