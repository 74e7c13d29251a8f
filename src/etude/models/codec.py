"""Text to token ids and back, the same way for sampling, training and evaluation."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from etude.core.errors import EtudeError
from etude.core.records import Prompt, Tokens
from etude.models.settings import InferenceSettings

UNLIMITED_CONTEXT = 2**24
TEMPLATE_DATE = datetime(2025, 1, 1)
"""For templates that print today's date, which would change a run's prompts at midnight."""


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
        stops = [token for token in (self._end_of_turn(), tokenizer.eos_token_id, *declared_stops) if token is not None]
        self.stop_tokens = frozenset(stops)
        self._closing = tuple(stops[:1])
        self._padding = (tokenizer.eos_token_id,) if tokenizer.eos_token_id is not None else self._closing

    def encode_prompt(self, prompt: Prompt, *, raw: bool = False) -> Tokens:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._chat and not raw:
            # The template writes every special token that the model expects, BOS included.
            return self._encode(self._render(messages, add_generation_prompt=True), add_special_tokens=False)
        text = "\n\n".join(message["content"] for message in messages)
        bos = self._tokenizer.bos_token
        tokens = self._encode(text, add_special_tokens=not (bos and text.startswith(str(bos))))
        if not tokens:
            raise EtudeError("The prompt is empty, so the model has nothing to continue.")
        return tokens

    def encode_answer(self, answer: str) -> Tokens:
        return self._encode(answer, add_special_tokens=False) + self._closing

    def pad(self, tokens: Tokens, length: int) -> Tokens:
        return tokens + self._padding * (length - len(tokens))

    def decode(self, tokens: Tokens) -> str:
        text_tokens = [token for token in tokens if token not in self.stop_tokens]
        return str(self._tokenizer.decode(text_tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)

    def _encode(self, text: str, add_special_tokens: bool) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                [dict(message) for message in messages],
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


def _with_fixed_date(template: str) -> str:
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)
