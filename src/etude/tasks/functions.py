"""Typed Python functions as an environment's tools."""

import asyncio
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from etude.core.environment import Call, Environment, Limits, Observation, Tool
from etude.core.errors import EtudeError
from etude.core.records import Row, Tokens, Verdict
from etude.core.threads import on_own_thread


class FunctionTool:
    """The docstring describes it, the annotations check its arguments, and a parameter `row` gets the problem's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, name = function, getattr(function, "__name__", repr(function))
        if not callable(function) or not (description := inspect.getdoc(function)):
            raise EtudeError(f"The tool {name} must be a function with a docstring, which is what the model reads.")
        try:
            parameters = dict(inspect.signature(function, eval_str=True).parameters)
            self._takes_row = parameters.pop("row", None) is not None
            self._arguments = _model(name, parameters.values())
            schema = self._arguments.model_json_schema()
        except (NameError, TypeError, PydanticUserError) as error:
            cause = str(error).partition("\n")[0]
            raise EtudeError(f"The tool {name} needs parameters with types that JSON can hold: {cause}") from error
        for titled in (schema, *schema["properties"].values()):
            titled.pop("title", None)  # it only repeats the name
        self.tool = Tool(name, description, schema)

    async def __call__(self, call: Call, row: Row) -> Observation:
        """The policy chose the arguments, so it is shown what they raise. Only an `EtudeError` is breakage."""
        try:
            checked = self._arguments.model_validate(call.arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors())
            return Observation(f"Bad arguments. {' '.join(faults)}", failed=True)
        fields = self._arguments.model_fields
        arguments = {str(fields[key].alias): value for key, value in checked} | (
            {"row": row} if self._takes_row else {}
        )
        try:
            result = await on_own_thread(functools.partial(self._function, **arguments))
            result = await result if inspect.isawaitable(result) else result
        except EtudeError:
            raise
        except Exception as error:
            return Observation(f"{type(error).__name__}: {error}", failed=True)
        if isinstance(result, Observation):
            return result
        return Observation(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))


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
        self._row, self._judge, self.has_answer = row, judge, False
        self.tools, self.limits = [function.tool for function in functions], limits

    async def call(self, call: Call) -> Observation:
        return await self._functions[call.name](call, self._row)

    async def respond(self, text: str) -> Observation:
        self.has_answer = True
        return Observation(ends=True)

    async def grade(self, text: str, tokens: Tokens) -> Verdict:
        # A verifier that takes the last number would otherwise find an answer among a call's arguments.
        return await asyncio.to_thread(self._judge, text, tokens) if self.has_answer else Verdict.of(False)


def _model(name: str, parameters: Iterable[inspect.Parameter]) -> type[BaseModel]:
    """Fields go by alias, since a parameter may have a name that pydantic reserves."""
    fields: dict[str, Any] = {}
    for place, parameter in enumerate(parameters):
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not is_named:
            raise TypeError(f"'{parameter}' has no type, or cannot be given by name.")
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"field{place}"] = (parameter.annotation, Field(default, alias=parameter.name))
    return create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
