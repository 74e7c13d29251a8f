"""A repair task that an outside agent works on, in the task's own sandbox, in place of CodeAct."""

import math
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress

from etude.core.environment import Limits
from etude.core.records import Problem, Tokens, Verdict
from etude.envs.harnesses.command import CommandHarness
from etude.envs.harnesses.programs import Program
from etude.envs.swe.agent import Agent, AgentTask, grade_with_retry
from etude.sandbox.backends import Mounts
from etude.sandbox.bubblewrap import KilledError
from etude.sandbox.session import Session, WreckedError


class RepairingCommand(CommandHarness):
    def __init__(self, task: AgentTask, problem: Problem, program: Program, agent: Agent, limits: Limits) -> None:
        super().__init__(program, problem.prompt, limits)
        self._task, self._row, self._submission = task, problem.row, ""
        self.variables["QUIET_SECONDS"] = str(math.ceil(agent.quiet_seconds))
        self.variables["COMMAND_SECONDS"] = str(math.ceil(agent.command_seconds))

    def workspace(self, mounts: Mounts) -> AbstractAsyncContextManager[Session]:
        return self._task.workspace(self._row, mounts)

    async def grade(self, text: str, tokens: Tokens) -> Verdict:
        if not self.is_wrecked:
            with suppress(KilledError, WreckedError):
                await self.session.kill_all()
                self._submission = await self._task.submission(self.session)
                await self.__aexit__()
                return await grade_with_retry(self._task, self._submission, self._row)
        return Verdict.of(False)

    def artefacts(self) -> Mapping[str, str]:
        return {self._task.artefact: self._submission.encode(errors="replace").decode()}
