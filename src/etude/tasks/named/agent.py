"""The user's own rows, played with their own tools or in their own environment."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from etude.core.cells import is_blank, structured
from etude.core.environment import Environment, Limits, Message
from etude.core.errors import EtudeError
from etude.core.paths import anchor_reference
from etude.core.records import Problem, Row, Verdict
from etude.core.references import load_object
from etude.core.values import read_json
from etude.tasks.functions import FunctionTool, Toolbox
from etude.tasks.named.custom import Custom
from etude.tasks.problems import domain_of
from etude.tasks.reward_functions import Reward
from etude.tasks.rewards import listed

Reference = Annotated[object, BeforeValidator(anchor_reference)]
"""`file.py:object`, `module:object`, or from Python the object itself."""


class Agent(Custom):
    """Rows as for `custom`. For supervised training, a row's `transcript` holds the messages after its prompt."""

    name: str = "agent"
    tools: Annotated[tuple[Reference, ...], BeforeValidator(listed)] = ()
    """Typed functions, or lists of them. The first reply without a call goes to `verifier`."""
    world: Reference | None = None
    """In place of `tools`: an `Environment` class, which is made from each row and grades its episode."""
    limits: Limits | None = None
    """In place of the world's own."""

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if bool(self.tools) == bool(self.world):
            raise ValueError("needs either tools (file.py:function) or a world (file.py:Class).")
        if self.world:
            self._refuse_changed("in a world that grades itself", "answer_column", "format_reward")
        return self

    @property
    def verifiers(self) -> tuple[str | Reward, ...]:
        return (domain_of(self.name),) if self.world and not self.is_changed("verifier") else super().verifiers

    @property
    def own_verifier(self) -> str | None:
        return domain_of(self.name) if self.world else super().own_verifier

    def _describe_own(self, stranger: str) -> str:
        return f"'{self.own_verifier}', the world's own grade." if self.world else super()._describe_own(stranger)

    def check(self) -> None:
        super().check()
        names = [function.tool.name for function in self._functions]
        if len(set(names)) < len(names):
            raise EtudeError(f"task.tools has two functions of one name: {', '.join(names)}.")
        if self.world and not (isinstance(self._world, type) and issubclass(self._world, Environment)):
            raise EtudeError(f"task.world must be a subclass of etude.core.environment.Environment, not {self.world}.")

    def instruct(self) -> str:
        return "" if self.world else super().instruct()

    def header_names(self) -> tuple[str, ...]:
        return (self.prompt_column,) if self.world else super().header_names()

    def check_row(self, row: Row) -> None:
        if not self.world:
            super().check_row(row)
            self._offered(row)
        _transcript(row)

    def grade(self, completion: str, row: Row) -> Verdict:
        if self.world:
            raise EtudeError("A world grades whole episodes, so a completion cannot be scored by itself.")
        return super().grade(completion, row)

    def environment(self, problem: Problem) -> Environment:
        if not self.world:
            return Toolbox(
                self._offered(problem.row),
                problem.row,
                self.limits or Limits(),
                functools.partial(self.judge_reply, problem),
            )
        try:
            environment: Environment = self._world(problem.row)
        except Exception as error:
            raise EtudeError(f"task.world cannot be made from the row {problem.id}: {error!r}") from error
        environment.limits = self.limits or environment.limits
        return environment

    def transcript(self, problem: Problem) -> Sequence[Message] | None:
        return _transcript(problem.row) or super().transcript(problem)

    def _start_of_answer(self, roles: Sequence[str]) -> int:
        """The calls that follow the last question are the agent's own work."""
        return len(roles) - roles[::-1].index("user")

    def _offered(self, row: Row) -> list[FunctionTool]:
        """Those of the functions that the row's `tools` name, or all if it has none."""
        functions = {function.tool.name: function for function in self._functions}
        names = [tool.name for tool in self._tools(row)]
        if unknown := [name for name in names if name not in functions]:
            raise ValueError(f"its tools name {unknown[0]!r:.80}, which is not among the functions of task.tools.")
        return [functions[name] for name in dict.fromkeys(names)] or self._functions

    @functools.cached_property
    def _functions(self) -> list[FunctionTool]:
        return [FunctionTool(function, hides_row=True) for tool in self.tools for function in listed(_loaded(tool))]

    @functools.cached_property
    def _world(self) -> Any:
        return _loaded(self.world)


def _loaded(reference: Any) -> Any:
    if isinstance(reference, str) and ":" not in reference:
        raise EtudeError(f"'{reference}' must name a file and an object in it, as in file.py:name.")
    return load_object(reference) if isinstance(reference, str) else reference


def _transcript(row: Row) -> list[Message]:
    given = row.get("transcript")
    messages = [] if is_blank(given) else structured(given)
    if not isinstance(messages, list):
        raise ValueError(f"the transcript must be a list of messages, not {messages!r:.80}.")
    follows_reply = False
    for place, message in enumerate(messages):
        match message:
            case {"role": "assistant"} if not follows_reply and _is_reply(message):
                follows_reply = True
            case {"role": "tool" | "user", "content": str()} if place:
                follows_reply = False
            case _:
                raise ValueError(
                    f"message {place + 1} of the transcript is out of place or not in OpenAI's form: {message!r:.80}. "
                    "A transcript starts with the assistant's reply, and has a tool or user message between any two."
                )
    return messages


def _is_reply(message: Message) -> bool:
    def is_call(call: object) -> bool:
        match call:
            case {"function": {"name": str(), "arguments": arguments}}:
                return isinstance(read_json(arguments) if isinstance(arguments, str) else arguments, Mapping)
        return False

    calls = message.get("tool_calls") or []
    return isinstance(message.get("content") or "", str) and isinstance(calls, list) and all(map(is_call, calls))
