"""The user's own rows, judged by a built-in verifier or by their own function."""

import functools
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from etude.core.cells import cell, is_blank
from etude.core.errors import EtudeError, suggest
from etude.core.records import Problem, Prompt, Row, Split, Verdict
from etude.core.values import read_json
from etude.tasks import prompts
from etude.tasks.bases.choice import lettered, with_options
from etude.tasks.dataset import DatasetTask
from etude.tasks.problems import Problems
from etude.tasks.reward_functions import Reward
from etude.tasks.rewards import Verifiers, listed
from etude.tasks.standard import BUILTINS, Builtin, Case

_VERL_ANSWER = "reward_model.ground_truth"


class Custom(DatasetTask):
    """Rows with a prompt, as text or chat messages, and whatever the verifier needs."""

    format_metric: ClassVar[str] = "answered"

    name: str = "custom"
    verifier: Verifiers = "math"
    """math, number, exact or choice; or `file.py:function`; or a list of functions and at most one of those four."""
    prompt_column: str = "prompt"
    """The column that holds the prompt. In these three settings, `a.b` reaches into a nested column."""
    answer_column: str = "answer"
    """The column that a built-in verifier compares with. Rows in verl's layout need no setting."""
    solution_column: str | None = None
    """The column that holds a worked answer for supervised training. By default `solution`, where rows have one."""
    holdout: float = Field(0.1, ge=0, lt=1)
    """Without `test`, the share of distinct prompts that is held out of training, rounded down."""
    max_holdout: PositiveInt = 500
    """The most distinct prompts to hold out."""

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        if not self.verifiers:
            raise ValueError("verifier cannot be turned off. Name a built-in one, or file.py:function.")
        if not self._builtin:
            self._refuse_changed("when your own function gives the reward", "answer_column")
        if self.holdout and (self.test is not None or self.train is False):
            self._refuse_changed("when test is set", "holdout", "max_holdout")
        return self

    @property
    def verifiers(self) -> tuple[str | Reward, ...]:
        return () if self.verifier is None else listed(self.verifier)

    @property
    def own_verifier(self) -> str | None:
        return next((entry for entry in self.verifiers if isinstance(entry, str) and entry in BUILTINS), None)

    def _describe_own(self, stranger: str) -> str:
        if stranger in BUILTINS:
            return f"usable beside {self.own_verifier}. List one built-in verifier at most."
        return f"built in. {suggest(stranger, BUILTINS)}"

    def prompt_for_rewards(self, problem: Problem) -> Prompt:
        """The row's own, as in TRL."""
        prompt = cell(problem.row, self.prompt_column)
        return "" if is_blank(prompt) else _as_prompt(prompt)

    def check(self) -> None:
        if self.train is None and self.test is None:
            raise EtudeError("The custom task needs rows. Set task.train, or task.test to evaluate only.")
        super().check()

    def split_problems(self, split: Split) -> Problems:
        if self.test is not None:
            return super().split_problems(split)
        problems = super().split_problems("train")
        # Ranked by row, the prompts that are held out stay the same under another template or order of rows.
        ranked = problems.prompts[np.argsort(problems.contents)]
        firsts = np.sort(np.unique(ranked, return_index=True)[1])
        count = min(int(self.holdout * len(firsts)), self.max_holdout)
        is_held = np.isin(problems.prompts, ranked[firsts[:count]])
        return problems.take(np.flatnonzero(is_held == (split == "test")))

    def header_names(self) -> tuple[str, ...]:
        answer_column = self.answer_column if self._builtin else None
        return tuple(filter(None, (self.prompt_column, answer_column, self.solution_column)))

    def question(self, row: Row) -> Prompt:
        if self.template is not None and "question" not in prompts.fields_in(self.template):
            return ""
        prompt = _as_prompt(_filled(row, self.prompt_column, "prompt_column"))
        if isinstance(prompt, str) and (options := self._options(row)):
            return with_options(prompt, options)
        return prompt

    def instruct(self) -> str:
        return self._builtin.instruction if self._builtin else ""

    def check_row(self, row: Row) -> None:
        if self._builtin:
            self._builtin.check(self._case(row, str(cell(row, self.prompt_column) or "")))
        if self.solution_column:
            _filled(row, self.solution_column, "solution_column")

    def solution(self, row: Row) -> str | None:
        solution = cell(row, self.solution_column or "solution")
        match solution:
            case [*_, {"content": str(content)}]:  # Chat messages, as TRL keeps a completion.
                return content
        return None if is_blank(solution) else str(solution)

    def grade(self, completion: str, row: Row) -> Verdict:
        if not self._builtin:
            return self.verify(Problem("", self.name, "", row), completion)
        case = self._case(row, str(cell(row, self.prompt_column) or ""))
        correct = self._builtin.is_correct(completion, case)
        answered = correct or self._builtin.answer(completion, case) is not None
        return Verdict(correct, float(correct), {self.format_metric: float(answered)})

    def _case(self, row: Row, question: str = "") -> Case:
        is_verl = self.answer_column == "answer" and "answer" not in row and "reward_model" in row
        gold = _filled(row, _VERL_ANSWER if is_verl else self.answer_column, "answer_column")
        if not isinstance(gold, (str, int, float, Decimal)):
            raise ValueError(f"the answer must be text or a number, not {gold!r:.80}. Or give a function as verifier.")
        text = format(Decimal(str(gold)), "f") if isinstance(gold, float) else str(gold)  # 0.00001, not 1e-05
        return Case(text.strip(), question, self._options(row))

    def _options(self, row: Row) -> dict[str, str]:
        choices = row.get("choices") if self.own_verifier == "choice" else None
        return {} if choices is None else lettered(choices)

    @functools.cached_property
    def _builtin(self) -> Builtin | None:
        return BUILTINS.get(self.own_verifier or "")


def _filled(row: Row, column: str, setting: str) -> Any:
    value = cell(row, column)
    if not is_blank(value):
        return value
    if column.partition(".")[0] in row or column in row:
        raise ValueError(f"the column '{column}' is empty. Fill it in or remove the row.")
    raise ValueError(
        f"the row has no column '{column}', only {list(row)[:30]}. "
        f"Name the columns in a header line, or set task.{setting} to the right one."
    )


def _as_prompt(value: Any) -> Prompt:
    if isinstance(value, str):
        if not (value.startswith("[") and '"role"' in value and value[1:].lstrip().startswith("{")):
            return value
        value = read_json(value)  # A CSV cell can hold messages only as JSON text.
    messages = list(value) if isinstance(value, Sequence | np.ndarray) else value
    if not prompts.is_chat(messages):
        raise ValueError(f'the prompt must be text or a list of {{"role", "content"}} messages, not {value!r:.80}.')
    if not any(message["role"] == "user" for message in messages) or messages[-1]["role"] == "assistant":
        raise ValueError("the prompt must have a user message, and must not end with the assistant's reply.")
    return messages
