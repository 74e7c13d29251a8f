"""The base of tasks in which an agent repairs code in a sandbox."""

import asyncio
from typing import Self

from pydantic import model_validator

from etude.core.environment import Environment, Limits
from etude.core.records import Problem, Row, Verdict
from etude.envs.harnesses.programs import ProgramSetting
from etude.envs.swe.agent import Agent, AgentTask, CodeAct, grade_with_retry
from etude.envs.swe.harness import RepairingCommand
from etude.sandbox.backends import Backend, Bubblewrap
from etude.tasks.dataset import DatasetTask


class RepairTask(DatasetTask, AgentTask):
    """An `AgentTask` with rows. Outside an episode, as in `etude score`, a completion is taken as the submission."""

    agent: Agent = Agent()
    harness: ProgramSetting | None = None
    """An outside agent in place of etude's own: `openhands`, `mini_swe_agent`, or a table with a `command`."""
    limits: Limits = Limits()
    sandbox: Backend = Bubblewrap()

    def environment(self, problem: Problem) -> Environment:
        if self.harness:
            return RepairingCommand(self, problem, self.harness, self.agent, self.limits)
        return CodeAct(self, problem.row, self.agent, self.limits)

    def grade(self, completion: str, row: Row) -> Verdict:
        return asyncio.run(grade_with_retry(self, completion, row))

    def check(self) -> None:
        super().check()
        self.sandbox.check()
        if self.harness:
            self.harness.check()

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        for table, key in (("limits", "observation"), ("agent", "tools"), ("agent", "terse")) if self.harness else ():
            if getattr(getattr(self, table), key) != getattr(type(self).model_fields[table].default, key):
                raise ValueError(f"{table}.{key} would do nothing: a harness decides what the model sees. Remove it.")
        return self

    @model_validator(mode="after")
    def _refuse_examples(self) -> Self:
        if self.shots or self.examples:
            raise ValueError(f"{self.name} is played with tools, and takes no few-shot examples. Remove them.")
        return self
