"""Several tasks as one, with metrics kept per domain."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, field_validator, model_validator

from etude.config.components import by_label, domain_of
from etude.core.environment import Environment, EpisodeResult, Message
from etude.core.errors import EtudeError, suggest
from etude.core.records import UNTRAINED, Problem, Split, Tokens, TrainerState, Verdict
from etude.tasks.problems import Problems
from etude.tasks.rewards import SHAPED
from etude.tasks.task import Task

MAX_PROBLEMS = 20_000_000
"""The longest that repeating rows may make a weighted mix."""


class Mix(Task):
    """Trains on the rows of several tasks, and evaluates on the held-out rows of each, once."""

    lists_every_part: ClassVar[bool] = True

    name: str = "mix"
    tasks: dict[str, Task] = Field(min_length=1)
    """The parts: a list of tasks, or a table from each domain's name to its task. `false` drops one."""
    weights: dict[str, PositiveFloat] | None = None
    """Each domain's share of training. Smaller ones repeat to reach theirs, so no row is left out."""
    equal_size: bool = False
    """Cuts every domain's training rows to the size of the smallest."""
    verifier: Literal["shaped"] | None = None
    """`shaped` gives each part its published shaped reward, if it has one and its settings choose no other."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _name_parts(cls, parts: Any) -> Any:
        if isinstance(parts, Mapping):
            kept = ((key, part) for key, part in parts.items() if part is not False)
            return {key: {"name": key, **part} if isinstance(part, Mapping) else part for key, part in kept}
        return by_label(parts) if isinstance(parts, list | tuple) else parts

    @field_validator("verifier", mode="before")
    @classmethod
    def _refuse_functions(cls, verifier: Any) -> Any:
        if verifier not in (None, SHAPED):
            raise ValueError(f"for a whole mix it can only be {SHAPED!r}. Set task.tasks.DOMAIN.verifier instead.")
        return verifier

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if self.weights is not None and self.equal_size:
            raise ValueError("weights and equal_size both set the domains' shares. Keep one.")
        for domain in self.weights or ():
            if self.lists_every_part and domain not in self.tasks:
                raise ValueError(f"weights names '{domain}', which is not in the mix. {suggest(domain, self.tasks)}")
        for domain in self.tasks:
            if not domain or set(domain) & set("/#"):
                raise ValueError(f"'{domain}' cannot name a domain. Use a word without '/' or '#'.")
        return self

    @property
    def parts(self) -> Mapping[str, Task]:
        """Each domain's task."""
        return self._parts

    @functools.cached_property
    def _parts(self) -> Mapping[str, Task]:  # Private, or pydantic would list it among the settings.
        return {domain: task.with_shaped_rewards() if self.verifier else task for domain, task in self._named().items()}

    def _named(self) -> Mapping[str, Task]:
        return self.tasks

    def with_shaped_rewards(self) -> Self:
        return self.model_copy(update={"verifier": SHAPED})

    def part_problems(self, domain: str, split: Split) -> Problems:
        with within(domain):
            return Problems.of(self.parts[domain].problems(split))

    def origin(self, problem: Problem) -> tuple[Task, Problem]:
        """The part that a problem came from, and the problem as that part knows it."""
        domain, _, inner = problem.domain.partition("/")
        task = self.parts[domain]
        return task, replace(problem, id=problem.id.partition("/")[2], domain=inner or domain_of(task.name))

    def check(self) -> None:
        for domain, task in self.tasks.items():
            with within(domain):
                task.check()

    def problems(self, split: Split) -> Problems:
        parts = {domain: part for domain in self.parts if (part := self.part_problems(domain, split))}
        sizes = self._training_sizes(parts) if split == "train" else {key: len(part) for key, part in parts.items()}
        return Problems.join([self._resized(domain, part, sizes[domain]) for domain, part in parts.items()])

    def verify(self, problem: Problem, completion: str, tokens: Tokens = ()) -> Verdict:
        task, original = self.origin(problem)
        return task.verify(original, completion, tokens)

    async def judge_group(
        self, problem: Problem, results: Sequence[EpisodeResult], state: TrainerState = UNTRAINED
    ) -> list[Verdict]:
        task, original = self.origin(problem)
        return await task.judge_group(original, results, state)

    @property
    def is_rewarded(self) -> bool:
        return all(task.is_rewarded for task in self.tasks.values())

    @property
    def takes_groups(self) -> bool:
        return any(task.takes_groups for task in self.tasks.values())

    def judge_reply(self, problem: Problem, completion: str, tokens: Tokens = ()) -> Verdict:
        task, original = self.origin(problem)
        return task.judge_reply(original, completion, tokens)

    def environment(self, problem: Problem) -> Environment:
        task, original = self.origin(problem)
        return task.environment(original)

    def transcript(self, problem: Problem) -> Sequence[Message] | None:
        task, original = self.origin(problem)
        return task.transcript(original)

    def worked_messages(self, problem: Problem) -> int:
        task, original = self.origin(problem)
        return task.worked_messages(original)

    def check_judged(self, problem: Problem) -> None:
        task, original = self.origin(problem)
        task.check_judged(original)

    def _training_sizes(self, parts: Mapping[str, Problems]) -> dict[str, int]:
        sizes = {domain: len(part) for domain, part in parts.items()}
        if self.weights is None:
            return dict.fromkeys(sizes, min(sizes.values(), default=0)) if self.equal_size else sizes
        if self.weights.keys() != sizes.keys():
            raise EtudeError(f"task.weights must name just the domains that have training rows: {', '.join(sizes)}.")
        scale = max((sizes[domain] / weight for domain, weight in self.weights.items()), default=0)
        if scale * sum(self.weights.values()) > MAX_PROBLEMS:
            raise EtudeError(
                f"task.weights would repeat rows into more than {MAX_PROBLEMS:,} problems, from sizes of {sizes}. "
                "Give the largest domain a train_limit."
            )
        return {domain: round(scale * weight) for domain, weight in self.weights.items()}

    def _resized(self, domain: str, part: Problems, size: int) -> Problems:
        """Whole passes over `part`, then a sample of it for what remains, under the mix's ids and domains."""
        passes, rest = divmod(size, len(part))
        resized = part.take(np.concatenate([np.tile(np.arange(len(part)), passes), part.sample(rest)]))
        own = domain_of(self.parts[domain].name)

        def build(index: int) -> Problem:
            problem, copy = resized[index], index // len(part)
            return replace(
                problem,
                id=f"{domain}#{copy}/{problem.id}" if copy else f"{domain}/{problem.id}",
                domain=domain if problem.domain == own else f"{domain}/{problem.domain}",
            )

        return replace(resized, build=build)


@contextmanager
def within(domain: str) -> Iterator[None]:
    """Makes a part's errors name its settings as the user must write them."""
    try:
        yield
    except EtudeError as error:
        raise EtudeError(re.sub(r"(?<!\S)task\.(?=\w)", lambda _: f"task.tasks.{domain}.", str(error))) from error
