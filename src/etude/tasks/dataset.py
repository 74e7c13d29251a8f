"""The base of every task that has rows."""

import contextlib
import functools
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from etude.config.components import domain_of
from etude.core.environment import Message
from etude.core.errors import EtudeError
from etude.core.records import Problem, Prompt, Row, Split, Verdict
from etude.data import sources
from etude.data.cells import ROW_FAULTS, bad_row, require
from etude.data.messages import messages_of
from etude.data.paths import LocalPath
from etude.data.sources import Hub, Rows, RowSource
from etude.tasks import prompts
from etude.tasks.problems import Problems, RowStore, copy_numbers, digest, prompt_digest
from etude.tasks.rewards import RewardedTask


class DatasetTask(RewardedTask):
    """A task whose problems are rows. A subclass says where they are, what they ask and how an answer is graded:

        class Capitals(DatasetTask):
            name: str = "capitals"
            columns: ClassVar[tuple[str, ...]] = ("country", "capital")
            instruction: ClassVar[str] = "Give the city between <answer> and </answer>."

            def default_source(self, split: Split) -> Hub:
                return Hub("someone/capitals", split=split)

            def question(self, row: Row) -> str:
                return f"What is the capital of {row['country']}?"

            def grade(self, completion: str, row: Row) -> Verdict:
                return Verdict.of(f"<answer>{row['capital']}</answer>" in completion)

    It may also define `solution`, `check_row` and `domain`, and select rows with `keep`, `prepare` and `choose`.
    """

    columns: ClassVar[tuple[str, ...]] = ()
    """The columns that every row must fill."""
    instruction: ClassVar[str] = ""
    """Follows each question after a blank line, unless the user gives a template."""
    partial_metric: ClassVar[str | None] = None
    """The metric of `grade`, from 0 to 1, that `partial_credit` pays for. Where it is absent, `correct` stands in."""
    format_metric: ClassVar[str | None] = None
    """The metric of `grade`, from 0 to 1, that `format_reward` pays for."""
    confidential: ClassVar[bool] = False
    hub_splits: ClassVar[Mapping[Split, Hub]] = {}
    """Where the hub has each split, for a task that does not define `default_source`."""

    train: RowSource = None
    """The training rows: a file, a folder or a hub id, in place of the task's own; false for none."""
    test: RowSource = None
    """The held-out rows, given like `train`."""
    train_limit: PositiveInt | None = None
    """Uses a fixed random sample of this many training rows."""
    test_limit: PositiveInt | None = None
    """Uses a fixed random sample of this many held-out rows."""
    template: str | None = None
    """The user message, in which `{question}` and `{column}` are filled in. It replaces the task's instruction."""
    system: str | None = None
    """A system message to open every prompt."""
    examples: tuple[dict[str, Any], ...] | LocalPath | None = None
    """Few-shot examples, each with a `question` and a `solution`: a list, or a file of them."""
    shots: NonNegativeInt = 0
    """Makes the first this many training rows few-shot examples, and leaves them out of training."""
    partial_credit: NonNegativeFloat = 0.0
    """The weight of partial credit, which is added to the 1 that a correct answer earns."""
    format_reward: NonNegativeFloat = 0.0
    """The weight of giving an answer in the form asked for, right or wrong."""

    # What a subclass defines.

    def default_source(self, split: Split) -> Hub | Iterable[Row] | None:
        """The split's rows when the user names none: on the hub, made here (a finite generator), or absent."""
        return self.hub_splits.get(split)

    @abstractmethod
    def question(self, row: Row) -> Prompt:
        """What the row asks. Called for every row when loading, so it is cheap."""

    @abstractmethod
    def grade(self, completion: str, row: Row) -> Verdict:
        """Judges a completion from the row alone. The score leaves out partial credit and format rewards."""

    def solution(self, row: Row) -> str | None:
        """A completion that `grade` accepts, for supervised training and few-shot examples."""
        return None

    def check_row(self, row: Row) -> None:
        """Raises `ValueError` with the reason if the row cannot be used. Called for every row, so it is cheap."""

    def instruct(self) -> str:
        """The instruction, for a task whose settings choose it."""
        return self.instruction

    def domain(self, row: Row) -> str:
        """The name under which the row's metrics are reported."""
        return domain_of(self.name)

    def identity(self, row: Row) -> int:
        """A digest that rows share if they pose one problem. An agent's task adds what the prompt leaves to tools."""
        return prompt_digest(self._ask(self.question(row), row))

    def keep(self, row: Row, split: Split) -> bool:
        """Whether the row belongs to the split. Rows that do not are not checked."""
        return True

    def prepare(self, row: Row, number: int) -> Row:
        """The row as the other methods will see it, given its place in the source, counted from 0."""
        return row

    def choose(self, count: int, split: Split) -> Sequence[int] | None:
        """Which of the `count` kept rows make the split, and in what order. None means all of them."""
        return None

    # What the base provides.

    def problems(self, split: Split) -> Problems:
        problems, examples = self.split_problems(split), self._example_turns
        if split == "train" and self.shots:
            problems = problems.take(np.flatnonzero(~np.isin(problems.prompts, problems.prompts[: self.shots])))
        if limit := self.train_limit if split == "train" else self.test_limit:
            problems = problems.take(problems.sample(limit))
        framed = problems.map(lambda own: replace(own, prompt=prompts.with_context(own.prompt, self.system, examples)))
        return replace(framed, context=digest((self.system, examples)))

    def verify_own(self, problem: Problem, completion: str) -> Verdict:
        try:
            return self.weigh(self.grade(completion, problem.row))
        except KeyError as error:  # A row given to `etude score` has not been through the checks of loading.
            if error.args[0] in self.header_names():
                raise bad_row(self.name, problem.row, error) from error
            raise

    def prompt_for_rewards(self, problem: Problem) -> Prompt:
        """The prompt, made from the row if `etude score` gave none. Empty if that row holds only the gold."""
        if not problem.prompt:
            with contextlib.suppress(*ROW_FAULTS):
                return prompts.with_context(self._ask(self.question(problem.row), problem.row), self.system, [])
        return problem.prompt

    def weigh(self, verdict: Verdict) -> Verdict:
        """`verdict` with partial credit and the format reward added to its score."""
        if verdict.error is not None:
            return verdict
        partial = verdict.metrics.get(self.partial_metric or "", verdict.correct)
        formatted = verdict.metrics.get(self.format_metric or "", verdict.correct)
        return replace(verdict, score=verdict.score + self.partial_credit * partial + self.format_reward * formatted)

    def check(self) -> None:
        self._source("train")
        self._source("test")
        prompts.given_turns(self.examples, self._ask)
        super().check()

    def header_names(self) -> tuple[str, ...]:
        """The names by which a CSV file's header is recognised."""
        return self.columns

    def split_problems(self, split: Split) -> Problems:
        """All of a split, before examples, the system prompt and limits. Each source is read once."""
        if split not in self._loaded:
            self._loaded[split] = self._load(split)
        return self._loaded[split]

    def is_undivided(self, split: Split) -> bool:
        """For a data set that has one split: whether `split` is read from all of it, and so has to be cut out.

        So it is for the hub's own, one source given as both, and a `test` folder or hub id with only training rows.
        """
        return self._undivided[split]

    @model_validator(mode="after")
    def _refuse_idle_settings(self) -> Self:
        if self.partial_credit and not self.partial_metric:
            raise ValueError(f"{self.name} has no partial credit, so partial_credit would do nothing. Remove it.")
        if self.format_reward and not self.format_metric:
            raise ValueError(f"{self.name} asks for no format, so format_reward would do nothing. Remove it.")
        if self.shots and self.examples:
            raise ValueError("shots and examples both give few-shot examples. Keep one.")
        if self.template is not None and not prompts.fields_in(self.template):
            raise ValueError("template has no {question} or {column}, so every prompt would be the same. Add one.")
        for split in ("train", "test"):
            if getattr(self, split) is False and getattr(self, f"{split}_limit"):
                raise ValueError(f"{split} is false, so {split}_limit would do nothing. Remove it.")
        return self

    def _source(self, split: Split) -> Hub | list[Path] | Rows | None:
        given = self.train if split == "train" else self.test
        if given is False:
            return None
        if isinstance(given, Rows):
            return given
        default = self.default_source(split)
        if isinstance(given, str):
            layout = default if isinstance(default, Hub) else Hub(given, split=split)
            return sources.locate(given, layout, split, f"task.{split}")
        return default if default is None or isinstance(default, Hub) else Rows(default)

    def _load(self, split: Split) -> Problems:
        source = self._source(split)
        if source is None:
            return Problems.of([])
        store, contents, asked = RowStore(), array("Q"), array("Q")
        for number, (place, raw) in enumerate(sources.read(source, self.header_names(), f"task.{split}")):
            try:
                if not isinstance(raw, (dict, Mapping)):
                    raise ValueError(f"a row must be a dict of columns, not {type(raw).__name__}.")
                if self.keep(raw, split):
                    require(raw, self.columns)
                    row = self.prepare(raw, number)
                    self.check_row(row)
                    asked.append(self.identity(row))
                    contents.append(digest(sorted(raw.items())))
                    store.append(row)
            except ROW_FAULTS as error:
                raise bad_row(place, raw, error) from error
        digests = np.array(contents, np.uint64)
        copies = copy_numbers(digests)

        def build(index: int) -> Problem:
            row = store[index]
            key = f"{digests[index]:016x}" + (f"-{copies[index]}" if copies[index] else "")
            prompt = self._ask(self.question(row), row)
            return Problem(key, self.domain(row), prompt, row, self.solution(row), self.confidential)

        problems = Problems(build, digests, np.array(asked, np.uint64))
        if (chosen := self.choose(len(problems), split)) is not None:
            problems = problems.take(np.array(chosen, np.intp))
        if not problems:
            given = getattr(self, split)
            raise EtudeError(f"task.{split}: {given if isinstance(given, str) else self.name} has no {split} rows.")
        return problems

    def _ask(self, question: Prompt, row: Row) -> Prompt:
        question = question if isinstance(question, str) else messages_of(question)
        if self.template is not None:
            return prompts.fill(self.template, question, row)
        instruction = self.instruct()
        return f"{question}\n\n{instruction}" if instruction and isinstance(question, str) else question

    @functools.cached_property
    def _example_turns(self) -> list[Message]:
        if self.shots:
            return prompts.first_turns(self.split_problems("train"), self.shots, self.name)
        return prompts.given_turns(self.examples, self._ask)

    @functools.cached_property
    def _undivided(self) -> dict[Split, bool]:
        train, test = self._source("train"), self._source("test")
        is_hubs = self.train is None and isinstance(train, Hub)
        is_training = isinstance(test, Hub | list) and sources.is_training_split(test, str(self.test))
        return {"train": train == test or is_hubs, "test": train == test or is_training}

    @functools.cached_property
    def _loaded(self) -> dict[Split, Problems]:
        return {}
