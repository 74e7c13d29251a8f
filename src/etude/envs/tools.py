"""Typed Python functions and methods as an environment's tools."""

import functools
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError

from etude.core.environment import Call, Environment, Limits, Observation, Tool
from etude.core.errors import EtudeError, without_secrets
from etude.core.records import Row, Tokens, Verdict
from etude.core.threads import Slots, to_thread
from etude.envs.tool_schemas import signature_of
from etude.envs.tool_threads import Runner, runner_for

_one_search = Slots(1)


class FunctionTool:
    """The docstring describes it, and the annotations check its arguments."""

    def __init__(self, function: Callable[..., Any], *, hides_row: bool = False, runner: Runner | None = None) -> None:
        """With `hides_row`, a parameter `row` is not the model's to give, and gets the problem's row."""
        self._function, self._runner = function, runner
        self._signature = signature_of(function, hides_row=hides_row)
        self.tool = self._signature.tool

    async def __call__(self, call: Call, seconds: float | None, row: Row | None = None) -> Observation:
        """The policy chose the arguments, so it is shown what they raise. Only an `EtudeError` is breakage."""
        try:
            checked = self._signature.arguments.model_validate(call.arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors())
            return Observation(without_secrets(f"Bad arguments. {' '.join(faults)}"), failed=True)
        fields = self._signature.arguments.model_fields
        arguments = {str(fields[key].alias): value for key, value in checked}
        arguments |= {"row": row} if self._signature.takes_row else {}
        if not self._runner:
            async with _one_search():  # or each of a step's first calls would search the tool's code
                self._runner = self._runner or await runner_for(self._function)
        try:
            result = await finished(self._runner, functools.partial(self._function, **arguments), seconds)
        except EtudeError:
            raise
        except Exception as error:
            return Observation(without_secrets(f"{type(error).__name__}: {error}"), failed=True, raised=error)
        if isinstance(result, Observation):
            return result
        return Observation(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))


async def finished(runner: Runner, work: Callable[[], Any], seconds: float | None) -> Any:
    """What a function gives, `async` or not."""
    result = await (work() if inspect.iscoroutinefunction(work) else runner(work, seconds))
    return await result if inspect.isawaitable(result) else result


class Tools:
    """One environment's `tools`, whichever way each is given."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._functions: dict[object, tuple[object, FunctionTool]] = {}

    def offered(self) -> list[Tool]:
        tools = [own.tool if isinstance(own, FunctionTool) else own for own in self._entries()]
        if len({tool.name for tool in tools}) < len(tools):
            raise EtudeError(f"The tools have two functions of one name: {', '.join(tool.name for tool in tools)}.")
        return tools

    async def call(self, call: Call, seconds: float | None) -> Observation:
        for entry in self._entries():
            if isinstance(entry, FunctionTool) and entry.tool.name == call.name:
                return await entry(call, seconds)
        return await self._environment.call(call)

    def _entries(self) -> list[Tool | FunctionTool]:
        """Read anew each time, since an environment may change its tools."""
        return [own if isinstance(own, Tool) else self._function(own) for own in self._environment.tools]

    def _function(self, entry: Callable[..., Any]) -> FunctionTool:
        key = entry if inspect.ismethod(entry) else id(entry)  # Each access to a method makes a new, equal object.
        if key not in self._functions:
            # A method that is listed in the class's body is still a plain function there.
            is_method = any(entry is own for kind in type(self._environment).__mro__ for own in vars(kind).values())
            bound = getattr(self._environment, entry.__name__) if is_method else entry
            self._functions[key] = entry, FunctionTool(bound)
        return self._functions[key][1]


class Toolbox(Environment):
    """Ends at the first reply without a call, which is the answer."""

    def __init__(
        self,
        functions: Sequence[FunctionTool],
        row: Row,
        limits: Limits,
        judge: Callable[[str, Tokens], Verdict],
    ) -> None:
        self._functions = {function.tool.name: function for function in functions}
        self._row, self._judge, self._seconds, self.has_answer = row, judge, limits.seconds, False
        self.tools, self.limits = [function.tool for function in functions], limits

    async def call(self, call: Call) -> Observation:
        return await self._functions[call.name](call, self._seconds, self._row)

    async def respond(self, text: str) -> Observation:
        self.has_answer = True
        return Observation(ends=True)

    async def grade(self, text: str, tokens: Tokens) -> Verdict:
        # A verifier that takes the last number would otherwise find an answer among a call's arguments.
        return await to_thread(self._judge, text, tokens) if self.has_answer else Verdict.of(False)
