"""Builds prompts from a question or chat, a template, a system prompt and few-shot examples."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeGuard

from etude.core.environment import Message
from etude.core.errors import EtudeError, suggest
from etude.core.records import Problem, Prompt, Row
from etude.data.cells import ROW_FAULTS, bad_row, require
from etude.data.messages import messages_of
from etude.data.rows import numbered, read_rows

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


# Few-shot examples, as the turns of a chat that come before a question.

_COLUMNS = ("question", "solution")


def given_turns(examples: Path | Sequence[Row] | None, ask: Callable[[Prompt, Row], Prompt]) -> list[Message]:
    """The turns for the setting `examples`. `ask` words a question as the task does its own."""
    if examples is None:
        return []
    rows = read_rows(examples, _COLUMNS) if isinstance(examples, Path) else numbered(examples, "task.examples")
    turns = []
    for place, row in rows:
        try:
            require(row, _COLUMNS)
            turns += _turns(ask(str(row["question"]), row), str(row["solution"]))
        except ROW_FAULTS as error:
            raise bad_row(place, row, error) from error
    if not turns:
        raise EtudeError("task.examples has no rows. Add some, or remove the setting.")
    return turns


def first_turns(training: Sequence[Problem], shots: int, task: str) -> list[Message]:
    """The turns for the setting `shots`."""
    shown = training[:shots]
    if len(shown) < shots:
        raise EtudeError(f"task.shots is {shots}, but there are {len(shown)} training rows. Use task.examples.")
    if not all(problem.solution for problem in shown):
        raise EtudeError(f"task.shots needs worked solutions, which these {task} rows lack. Use task.examples.")
    return [turn for problem in shown for turn in _turns(problem.prompt, problem.solution or "")]


def _turns(prompt: Prompt, answer: str) -> list[Message]:
    asked = [message for message in messages_of(prompt) if message["role"] != "system"]
    if begun := begun_reply(prompt):
        asked, answer = asked[:-1], begun + answer.removeprefix(begun)
    return [*asked, {"role": "assistant", "content": answer}]
