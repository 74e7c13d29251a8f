"""The base of tasks in which an agent repairs code in a sandbox."""

import asyncio
from typing import Self

from pydantic import model_validator

from etude.core.environment import Environment, Limits
from etude.core.records import Problem, Row, Verdict
from etude.envs.swe.agent import Agent, AgentTask, CodeAct, grade_with_retry
from etude.sandbox.backends import Backend, Bubblewrap
from etude.tasks.dataset import DatasetTask


class RepairTask(DatasetTask, AgentTask):
    """An `AgentTask` with rows. Outside an episode, as in `etude score`, a completion is taken as the submission."""

    agent: Agent = Agent()
    limits: Limits = Limits()
    sandbox: Backend = Bubblewrap()

    def environment(self, problem: Problem) -> Environment:
        return CodeAct(self, problem.row, self.agent, self.limits)

    def grade(self, completion: str, row: Row) -> Verdict:
        return asyncio.run(grade_with_retry(self, completion, row))

    def check(self) -> None:
        super().check()
        self.sandbox.check()

    @model_validator(mode="after")
    def _refuse_examples(self) -> Self:
        if self.shots or self.examples:
            raise ValueError(f"{self.name} is played with tools, and takes no few-shot examples. Remove them.")
        return self
