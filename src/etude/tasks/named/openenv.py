"""The environment of an OpenEnv server."""

import functools
from collections.abc import Iterator
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from etude.core.environment import Environment
from etude.core.errors import require_extra
from etude.core.records import Problem, Row, Split
from etude.core.settings import several
from etude.core.threads import run_blocking
from etude.data.http import Address, KeyVariable, key_in
from etude.envs.openenv import Actions, OpenEnvEpisode, Server
from etude.tasks.episodes import EpisodeTask
from etude.tasks.problems import digest


class OpenEnv(EpisodeTask):
    """A row holds the arguments of `reset`, and perhaps a `prompt` to stand before the first observation."""

    idle: ClassVar[tuple[str, ...]] = ("template",)

    name: str = "openenv"
    url: Address
    """The server's address."""
    key_variable: KeyVariable | None = None
    """The environment variable that holds its bearer token."""
    seeds: int = Field(5000, ge=1, le=10**7)
    """Without `train`, the rows are this many seeds, counted from 0."""
    observation: Annotated[tuple[str, ...], BeforeValidator(several)] | None = None
    """The fields of an observation that the model is shown. By default all but `metadata`."""

    @model_validator(mode="after")
    def _refuse_idle_seeds(self) -> Self:
        if self.train is not None:
            self._refuse_changed("when train is set", "seeds")
        return self

    def check(self) -> None:
        super().check()
        _ = self._actions

    def default_source(self, split: Split) -> Iterator[Row] | None:
        return ({"seed": seed} for seed in range(self.seeds)) if split == "train" else None

    def header_names(self) -> tuple[str, ...]:
        return ("seed",)

    def prepare(self, row: Row, number: int) -> Row:
        """A CSV file's cells are text, and Python's generators take "1" and 1 for different seeds."""
        return {**row, "seed": int(row["seed"])} if isinstance(row.get("seed"), str) else row

    def identity(self, row: Row) -> int:
        return digest(sorted(row.items()))

    def environment(self, problem: Problem) -> Environment:
        return OpenEnvEpisode(self._server, self._actions, problem.row, self.observation, self.limits)

    @functools.cached_property
    def _server(self) -> Server:
        require_extra("websockets", "openenv")
        return Server(self.url, key_in(self.key_variable))

    @functools.cached_property
    def _actions(self) -> Actions:
        return run_blocking(self._server.actions())
