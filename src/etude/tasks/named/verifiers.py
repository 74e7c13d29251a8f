"""The tasks and rewards of a task set that was written for the package verifiers."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field, PositiveInt

from etude.core.environment import Environment, Limits
from etude.core.errors import require_extra
from etude.core.records import Problem, Row, Split
from etude.envs.harnesses.function import FunctionHarness
from etude.tasks.episodes import EpisodeTask
from etude.tasks.problems import digest

if TYPE_CHECKING:
    from etude.envs.harnesses.taskset import TasksetPlayer

_LABELS = ("idx", "id", "name")


class VerifiersTaskset(EpisodeTask):
    """A row holds a task's `data`, and its `prompt` as text."""

    columns: ClassVar[tuple[str, ...]] = ("data",)
    idle: ClassVar[tuple[str, ...]] = ("template", "system", "examples")

    name: str = "verifiers"
    taskset: str
    """Its id: the name of an installed package, or of a module on Python's path."""
    env: dict[str, Any] = Field(default_factory=dict)
    """verifiers' own `env` table, such as `taskset.split`, `agent.harness.id` and `agent.runtime.type`."""
    take: PositiveInt | None = None
    """Uses only the first this many tasks. A task set without an end needs it."""
    limits: Limits = Limits(at_once=32)
    """What an episode may use. Each open one is a process or a container."""

    def check(self) -> None:
        _ = self._player
        super().check()

    def default_source(self, split: Split) -> Iterator[Row] | None:
        return self._player.rows(self.take) if split == "train" else None

    def identity(self, row: Row) -> int:
        return digest({key: value for key, value in row["data"].items() if key not in _LABELS})

    def environment(self, problem: Problem) -> Environment:
        return FunctionHarness(self._player.play, problem.row, self.limits)

    @functools.cached_property
    def _player(self) -> "TasksetPlayer":
        require_extra("verifiers", "verifiers")
        from etude.envs.harnesses.taskset import TasksetPlayer

        return TasksetPlayer(self.taskset, self.env, self.limits.turns)
