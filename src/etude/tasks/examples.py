"""Few-shot examples, as the turns of a chat that come before a question."""

from collections.abc import Callable, Sequence
from pathlib import Path

from etude.core.cells import ROW_FAULTS, bad_row, require
from etude.core.environment import Message
from etude.core.errors import EtudeError
from etude.core.records import Problem, Prompt, Row
from etude.core.rows import numbered, read_rows
from etude.tasks.prompts import begun_reply, messages_of

_COLUMNS = ("question", "solution")


def given_turns(examples: Path | Sequence[Row] | None, ask: Callable[[Prompt, Row], Prompt]) -> list[Message]:
    """Of the setting `examples`. `ask` words a question as the task does its own."""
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
    """Of the setting `shots`."""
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
