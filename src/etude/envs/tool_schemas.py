"""What a model is told of a function, from its annotations and its docstring, in the manner of transformers."""

import contextlib
import functools
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Optional

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from etude.core.environment import Tool
from etude.core.errors import EtudeError

_SECTION = re.compile(r"^(?P<title>Args|Arguments|Returns|Raises): *(?P<body>(?:\n+ .*)+)\n*", re.MULTILINE)
_ARGUMENT = re.compile(r"^(\w+) *(?:\(.*?\))?:", re.MULTILINE)
_CHOICES = re.compile(r"(?P<text>.*?) ?\(choices: ?(?P<choices>\[.*\])\)", re.IGNORECASE)
_NULL = {"type": "null"}


@dataclass(frozen=True, slots=True)
class Signature:
    tool: Tool
    arguments: type[BaseModel]
    """Checks a call's. Its fields go by alias, since a parameter may have a name that pydantic reserves."""
    takes_row: bool


def signature_of(function: Callable[..., Any], *, hides_row: bool = False) -> Signature:
    """Of a function or a bound method."""
    if inspect.ismethod(function):
        return method_signature(function.__func__, hides_row)
    return (_cached if inspect.isfunction(function) else _signature)(function, 0, hides_row)


def method_signature(function: Callable[..., Any], hides_row: bool = False) -> Signature:
    """Of a method as its class holds it."""
    return _cached(function, 1, hides_row)


def _signature(function: Callable[..., Any], bound: int, hides_row: bool) -> Signature:
    """The first `bound` parameters are left out."""
    name = getattr(function, "__name__", repr(function))
    if not callable(function) or not (docstring := inspect.getdoc(function)):
        raise EtudeError(f"The tool {name} must be a function with a docstring, which is what the model reads.")
    try:
        parameters = dict(list(inspect.signature(function, eval_str=True).parameters.items())[bound:])
        takes_row = hides_row and parameters.pop("row", None) is not None
        arguments = _model(name, parameters.values())
        schema = arguments.model_json_schema()
    except (NameError, TypeError, PydanticUserError) as error:
        cause = str(error).partition("\n")[0]
        raise EtudeError(f"The tool {name} needs parameters with types that JSON can hold: {cause}") from error
    description, described = _sections(docstring)
    del schema["title"]  # it only repeats the name
    definitions = schema.pop("$defs", {})
    schema["properties"] = {
        key: _flattened(own, definitions) | _described(described.get(key, ""))
        for key, own in schema["properties"].items()
    }
    if '"$ref"' in json.dumps(schema):
        schema["$defs"] = definitions
    return Signature(Tool(name, description, schema, docstring=docstring), arguments, takes_row)


_cached = functools.lru_cache(maxsize=256)(_signature)  # Each episode has an environment of its own.


def _model(name: str, parameters: Iterable[inspect.Parameter]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for place, parameter in enumerate(parameters):
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not is_named:
            raise TypeError(f"'{parameter}' has no type, or cannot be given by name.")
        default = ... if parameter.default is parameter.empty else parameter.default
        kind = Optional[parameter.annotation] if default is None else parameter.annotation  # noqa: UP045
        fields[f"field{place}"] = (kind, Field(default, alias=parameter.name))
    return create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)


def _flattened(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    """With a `type` of its own where it has just one, since many chat templates show nothing else."""
    flat = dict(schema)
    if len(options := flat.get("anyOf", ())) == 2 and _NULL in options:
        del flat["anyOf"]
        flat = next(option for option in options if option != _NULL) | {"nullable": True} | flat
    if reference := flat.get("$ref"):
        definition = definitions[reference.rpartition("/")[2]]
        if json.dumps(reference) not in json.dumps(definition):  # A type may contain itself.
            del flat["$ref"]
            flat = definition | flat
    flat.pop("title", None)
    return flat


def _sections(docstring: str) -> tuple[str, dict[str, str]]:
    """The tool's description, and each argument's. Text outside Google's indented sections stays in the description."""
    described: dict[str, str] = {}

    def kept(section: re.Match[str]) -> str:
        if section["title"] == "Raises":
            return ""
        if section["title"] == "Returns":  # Neither OpenAI's form of a tool nor most templates have a place for it.
            return f"Returns: {' '.join(section['body'].split())}\n\n"
        other, *parts = _ARGUMENT.split(textwrap.dedent(section["body"]))
        described.update((name, " ".join(text.split())) for name, text in zip(parts[::2], parts[1::2], strict=True))
        return section[0] if other.strip() else ""

    return _SECTION.sub(kept, docstring).strip(), described


def _described(text: str) -> dict[str, Any]:
    """A description may end in `(choices: ["a", "b"])`."""
    if found := _CHOICES.fullmatch(text):
        with contextlib.suppress(ValueError):
            return {"enum": json.loads(found["choices"]), "description": found["text"]}
    return {"description": text} if text else {}
