"""What the rest of etude needs from a task."""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from etude.core.environment import Environment, Message, Reply
from etude.core.errors import EtudeError
from etude.core.records import Problem, Split, Tokens, Verdict
from etude.core.settings import Component


class Task(Component):
    """Problems, and the one verifier that judges answers to them in training and in evaluation."""

    package: ClassVar[str] = "etude.tasks.named"

    @abstractmethod
    def problems(self, split: Split) -> Sequence[Problem]:
        """The split's problems, empty if the task has no such split. A bad row is an `EtudeError` here."""

    @abstractmethod
    def verify(self, problem: Problem, completion: str, tokens: Tokens = ()) -> Verdict:
        """Judges a completion, whose ids are `tokens`. Called from several threads at once."""

    def environment(self, problem: Problem) -> Environment:
        """A new one for each episode. By default it has no tools, and the first reply is the answer."""
        return _Question(self, problem)

    def transcript(self, problem: Problem) -> Sequence[Message] | None:
        """A worked episode for supervised training: the messages after the prompt, from a reply to a reply."""
        return None if problem.solution is None else [Reply(problem.solution).message()]

    def check(self) -> None:
        """Refuses what can be seen to be wrong without a download, such as a missing file or sandbox."""

    def judge(self, problem: Problem, completion: str, tokens: Tokens = ()) -> Verdict:
        """`verify`, with a verifier's breakage recorded in the verdict."""
        try:
            return self.verify(problem, completion, tokens)
        except EtudeError as error:
            return Verdict.broken(str(error))
        except Exception as error:
            return Verdict.broken(f"{type(error).__name__}: {error}")


class _Question(Environment):
    limits = None

    def __init__(self, task: Task, problem: Problem) -> None:
        self._task, self._problem = task, problem

    async def grade(self, text: str, tokens: Tokens) -> Verdict:
        return await asyncio.to_thread(self._task.judge, self._problem, text, tokens)
