"""The user's own rows, played with their own tools, in their own environment or by their own agent."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, PlainValidator, model_validator

from etude.config.components import domain_of
from etude.config.references import load_object
from etude.core.environment import Environment, EpisodeResult, Limits, Message, Tool
from etude.core.errors import EtudeError
from etude.core.records import UNTRAINED, Problem, Prompt, Row, TrainerState, Verdict
from etude.data.cells import cell, is_blank, structured
from etude.data.messages import normalised_chat
from etude.data.paths import anchor_reference
from etude.envs.harnesses.command import AnsweringCommand
from etude.envs.harnesses.function import (
    FunctionHarness,
    HarnessFunction,
    HarnessReward,
    check_function,
    exempt_loopback_from_proxies,
)
from etude.envs.harnesses.programs import Program, named
from etude.envs.mcp import McpServer, McpToolbox, as_server
from etude.envs.tools import FunctionTool, Toolbox
from etude.envs.trl import EnvironmentPool, EnvironmentReward, TrlEnvironment
from etude.sandbox.backends import Bubblewrap
from etude.tasks.named.custom import Custom
from etude.tasks.problems import digest
from etude.tasks.rewards import RewardTerm, listed
from etude.verifiers.builtin import Builtin
from etude.verifiers.calls import Reward

Reference = Annotated[object, BeforeValidator(anchor_reference)]
"""`file.py:object`, `module:object`, or from Python the object itself."""

_SERVERS_AT_ONCE = 32  # The default, where each open episode has a process.
_NO_EPISODE = "A world or a harness grades whole episodes, so a completion cannot be scored by itself."


def _as_harness(given: Any) -> Any:
    is_function = callable(given) or (isinstance(given, str) and ":" in given)
    return anchor_reference(given) if is_function or given is None else Program.model_validate(named(given))


class Agent(Custom):
    """Rows as for `custom`. For supervised training, a row's `transcript` holds the messages after its prompt."""

    name: str = "agent"
    tools: Annotated[tuple[Reference, ...], BeforeValidator(listed)] = ()
    """Typed functions, or lists of them. The first reply without a call goes to `verifier`."""
    mcp: Annotated[McpServer | None, BeforeValidator(as_server)] = None
    """An MCP server, whose tools are offered beside any `tools`: its command, its address, or a table."""
    world: Reference | None = None
    """In place of `tools`: an `Environment` class, which is made from each row, or a class written for TRL."""
    harness: Annotated[object, PlainValidator(_as_harness)] = None
    """Or an agent that calls the OpenAI chat API: a function of (row, endpoint), or a table with a `command`."""
    sandbox: Bubblewrap | None = None
    """Where a harness's command runs."""
    limits: Limits | None = None
    """In place of the world's own."""

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if sum(map(bool, (self.tools or self.mcp, self.world, self.harness))) != 1:
            raise ValueError("needs either tools (file.py:function) or mcp, a world (file.py:Class) or a harness.")
        if self._grades_itself:
            self._refuse_changed("in a world" if self.world else "with a harness", "answer_column", "format_reward")
        if self._grades_itself and self.verifier is None:
            raise ValueError("verifier cannot be turned off, since a world or a harness gives the reward. Remove it.")
        if self._has_function:
            self._refuse_changed(
                "with a harness, which writes its own prompts", "template", "system", "examples", "shots"
            )
        if not isinstance(self.harness, Program):
            self._refuse_changed("without a harness that is a command", "sandbox")
        if self.harness and self.limits and self.limits.is_changed("observation"):
            raise ValueError("limits.observation would do nothing: a harness decides what the model sees. Remove it.")
        return self

    @property
    def verifiers(self) -> tuple[str | Reward, ...]:
        if self._grades_itself and not self.is_changed("verifier"):
            return (self.own_verifier,) if self.own_verifier else ()
        return super().verifiers

    @property
    def own_verifier(self) -> str | None:
        if not self._grades_itself:
            return super().own_verifier
        return None if self._pool or self._has_function else domain_of(self.name)

    def added_rewards(self) -> Mapping[str, RewardTerm]:
        if self._has_function:
            return {"harness": HarnessReward()}
        return {self._pool.name: EnvironmentReward(self._pool.name)} if self._pool and self._pool.has_reward else {}

    def check(self) -> None:
        if self.world:
            try:
                self._check_rewards()
            except ValueError as error:
                raise EtudeError(f"task: {error}") from error
        if self.world and not self._pool:
            _check_awaitable(self._world)
        super().check()
        if isinstance(self.harness, Program):
            self.harness.check()
            (self.sandbox or Bubblewrap()).check()
        elif self.harness:
            _ = self._harness_function
        names = self._tool_names
        if len(set(names)) < len(names):
            raise EtudeError(f"task.tools has two functions of one name: {', '.join(names)}.")
        if self._pool and not self._terms:
            raise EtudeError(
                f"Nothing gives a reward. Define {self._pool.name}.get_reward, or set task.verifier to your function."
            )

    def question(self, row: Row) -> Prompt:
        return "" if self._opens_itself(row) else super().question(row)

    def identity(self, row: Row) -> int:
        """Rows for TRL often share one prompt, and pose their problems through `reset`. So may a harness's."""
        is_whole_row = self._pool or self._has_function or self._opens_itself(row)
        return digest(sorted(row.items())) if is_whole_row else super().identity(row)

    def instruct(self) -> str:
        return "" if self._grades_itself else super().instruct()

    def header_names(self) -> tuple[str, ...]:
        return (self.prompt_column,) if self._grades_itself else super().header_names()

    def check_row(self, row: Row) -> None:
        if not self._grades_itself:
            super().check_row(row)
        if self.tools or self.mcp:
            self._offered(row)
        _transcript(row)

    def grade(self, completion: str, row: Row) -> Verdict:
        if self._grades_itself:
            raise EtudeError(_NO_EPISODE)
        return super().grade(completion, row)

    async def judge_group(
        self, problem: Problem, results: Sequence[EpisodeResult], state: TrainerState = UNTRAINED
    ) -> list[Verdict]:
        verdicts = await super().judge_group(problem, results, state)
        if self._pool:
            for result in results:
                self._pool.release(result.environment)
        return verdicts

    def environment(self, problem: Problem) -> Environment:
        limits, judge = self.limits or Limits(), functools.partial(self.judge_reply, problem)
        if isinstance(self.harness, Program):
            return AnsweringCommand(self.harness, problem.prompt, limits, self.sandbox or Bubblewrap(), judge)
        if self.harness:
            return FunctionHarness(self._harness_function, problem.row, limits)
        if self._pool:
            return TrlEnvironment(self._pool, problem.row, limits, hold=self.takes_groups)
        if not self.world:
            functions, served = self._offered(problem.row)
            if not self.mcp:
                return Toolbox(functions, problem.row, limits, judge)
            if self.mcp.command and not limits.is_changed("at_once"):
                limits = limits.model_copy(update={"at_once": _SERVERS_AT_ONCE})
            return McpToolbox(self.mcp, served, functions, problem.row, limits, judge)
        takes_row = self._world.__init__ is not object.__init__
        try:
            environment: Environment = self._world(problem.row) if takes_row else self._world()
        except Exception as error:
            raise EtudeError(f"task.world cannot be made from the row {problem.id}: {error!r}") from error
        environment.limits = self.limits or environment.limits
        return environment

    def transcript(self, problem: Problem) -> Sequence[Message] | None:
        return _transcript(problem.row) or super().transcript(problem)

    @property
    def _needs_code_for_rewards(self) -> bool:
        return bool(self.world)

    @property
    def _has_function(self) -> bool:
        return self.harness is not None and not isinstance(self.harness, Program)

    @property
    def _grades_itself(self) -> bool:
        """Whether the user's code gives the verdict, so that rows need no answer."""
        return bool(self.world) or self._has_function

    def _describe_own(self, unknown_name: str) -> str:
        if self._has_function:
            return "usable with a harness, whose result counts without being listed."
        if self._pool:
            return f"usable with {self._pool.name}, whose get_reward counts without being listed."
        return f"'{self.own_verifier}', the world's own grade." if self.world else super()._describe_own(unknown_name)

    def _own_verdict(self, problem: Problem, completion: str) -> Verdict:
        return Verdict.broken(_NO_EPISODE) if self._grades_itself else super()._own_verdict(problem, completion)

    def _start_of_answer(self, roles: Sequence[str]) -> int:
        """The calls that follow the last question are the agent's own work."""
        return len(roles) - roles[::-1].index("user")

    def _opens_itself(self, row: Row) -> bool:
        """Whether the row has no prompt, and the user's code can give the whole opening message."""
        if self.is_changed("prompt_column") or not is_blank(cell(row, self._prompt_column(row))):
            return False
        if self.world and not self._pool:
            return self._world.prompt_suffix is not Environment.prompt_suffix
        return self._grades_itself

    def _offered(self, row: Row) -> tuple[list[FunctionTool], list[Tool]]:
        """Those of the functions and of the server's tools that the row's `tools` name, or all if it has none."""
        functions, served = {own.tool.name: own for own in self._functions}, {own.name: own for own in self._served}
        names = dict.fromkeys([tool.name for tool in self._tools(row)] or self._tool_names)
        if unknown := [name for name in names if name not in functions and name not in served]:
            raise ValueError(f"its tools name {unknown[0]!r:.80}, which is not among the functions of task.tools.")
        return [functions[own] for own in names if own in functions], [served[own] for own in names if own in served]

    @property
    def _tool_names(self) -> list[str]:
        return [*(function.tool.name for function in self._functions), *(tool.name for tool in self._served)]

    @functools.cached_property
    def _served(self) -> list[Tool]:
        return self.mcp.list_tools() if self.mcp else []

    @functools.cached_property
    def _functions(self) -> list[FunctionTool]:
        return [FunctionTool(function, hides_row=True) for tool in self.tools for function in listed(_loaded(tool))]

    @functools.cached_property
    def _harness_function(self) -> HarnessFunction:
        exempt_loopback_from_proxies()  # before the import, which may make a client
        return check_function(_loaded(self.harness))

    @functools.cached_property
    def _world(self) -> Any:
        return _loaded(self.world)

    @functools.cached_property
    def _pool(self) -> EnvironmentPool | None:
        """The instances of a world that is written for TRL. None for any other."""
        if not self.world or (isinstance(self._world, type) and issubclass(self._world, Environment)):
            return None
        return EnvironmentPool(self._world)

    @functools.cached_property
    def _builtin(self) -> Builtin | None:
        return None if self._grades_itself else super()._builtin


def _loaded(reference: Any) -> Any:
    if isinstance(reference, str) and ":" not in reference:
        raise EtudeError(f"'{reference}' must name a file and an object in it, as in file.py:name.")
    return load_object(reference) if isinstance(reference, str) else reference


def _transcript(row: Row) -> list[Message]:
    given = row.get("transcript")
    written = [] if is_blank(given) else structured(given)
    if not isinstance(written, list | np.ndarray):
        raise ValueError(f"the transcript must be a list of messages, not {written!r:.80}.")
    messages = normalised_chat(list(written))
    before = None
    for place, message in enumerate(messages, 1):
        role = message["role"]
        if not (before != "assistant" if role == "assistant" else before and role in ("tool", "user")):
            raise ValueError(
                f"message {place} of the transcript is out of place: {message!r:.80}. "
                "A transcript starts with the assistant's reply, and has a tool or user message between any two."
            )
        before = role
    return messages


def _check_awaitable(world: type[Environment]) -> None:
    for name in ("grade", "respond", "call"):
        if not inspect.iscoroutinefunction(inspect.unwrap(getattr(world, name), stop=inspect.iscoroutinefunction)):
            raise EtudeError(f"task.world: write `async def {name}` in {world.__name__}, since episodes await it.")
