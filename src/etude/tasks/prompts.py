"""Builds prompts from a question or chat, a template, a system prompt and few-shot examples."""

import functools
import re
from collections.abc import Sequence
from typing import TypeGuard

from etude.core.environment import Message
from etude.core.errors import suggest
from etude.core.messages import normalised_chat
from etude.core.records import Prompt, Row

# The braces of a LaTeX command are not a field, or `\boxed{answer}` would give the answer away.
_PIECE = re.compile(r"\{(?P<escaped>\{\w*\})\}|\\[A-Za-z]+(?:\{\w+\})+|\{(?P<field>[^\W\d][\w -]*)\}")


@functools.cache
def fields_in(template: str) -> frozenset[str]:
    return frozenset(piece["field"] for piece in _PIECE.finditer(template) if piece["field"])


def fill(template: str, question: Prompt, row: Row) -> Prompt:
    """`template` with `{question}` and `{column}` filled in. Of a chat, it rewrites the last user message."""
    if not isinstance(question, str):
        last = max(index for index, message in enumerate(question) if message["role"] == "user")
        rewritten = {**question[last], "content": fill(template, question[last]["content"], row)}
        return [*question[:last], rewritten, *question[last + 1 :]]

    def value(piece: re.Match[str]) -> str:
        field = piece["field"]
        if field is None:
            return piece["escaped"] or piece[0]
        if field == "question":
            return question
        if row.get(field) is None:
            hint = "" if field in row else f" {suggest(field, ['question', *row])}"
            raise ValueError(f"task.template uses {{{field}}}, which the row lacks.{hint}")
        return str(row[field])

    return _PIECE.sub(value, template)


def messages_of(prompt: Prompt) -> list[Message]:
    """As `normalised_chat` gives them."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not len(prompt):
        raise ValueError("there are no messages.")
    return normalised_chat(prompt)


def is_chat(value: object) -> TypeGuard[list[Message]]:
    """Whether it is a list of one or more messages."""
    try:
        return isinstance(value, list) and bool(messages_of(value))
    except ValueError:
        return False


def begun_reply(prompt: Prompt) -> str:
    """The start of the reply, if the prompt ends with one for the model to continue."""
    last = messages_of(prompt)[-1]
    return str(last["content"]) if last["role"] == "assistant" else ""


def with_context(prompt: Prompt, system: str | None, examples: Sequence[Message]) -> Prompt:
    """`prompt` after the examples' turns. `system` replaces any system message of its own."""
    if system is None and not examples:
        return prompt
    messages = messages_of(prompt)
    own = [messages.pop(0)] if messages[0]["role"] == "system" else []
    return [*(own if system is None else [{"role": "system", "content": system}]), *examples, *messages]
