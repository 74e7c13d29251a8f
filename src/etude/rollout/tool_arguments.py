"""A tool's arguments as text, by their JSON schema: how they are read, and how a model is shown what to write."""

import json
from collections.abc import Mapping
from typing import Any

from etude.data.text import read_json

Schema = Mapping[str, Any]

_KINDS: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""As templates print these values, and so as models learn to write them."""


def json_or_text(text: str) -> Any:
    """What the text holds, or else the text. NaN and infinity are not JSON, and could not be stored."""
    try:
        value = read_json(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return text
    return value


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def typed(text: str, schema: Schema, definitions: Schema) -> Any:
    """The value that raw text stands for. One that will not convert stays text, for the tool to complain of."""
    allowed = kinds(schema, definitions) or _KINDS.keys() - {"string"}
    if "string" in allowed:  # a number stays text, since "007" or "1.10" would lose digits
        allowed &= {"array", "object", "null"}
    value = json_or_text(_PYTHON_WORDS.get(text.strip(), text)) if allowed else text
    return value if any(isinstance(value, _KINDS[kind]) for kind in allowed) else text


def kinds(schema: Schema, definitions: Schema) -> set[str]:
    """The JSON types that it names, through unions and references."""
    if not isinstance(schema, Mapping):  # `true` is a schema too
        return set()
    declared = schema.get("type", ())
    found = {declared} if isinstance(declared, str) else set(declared)
    for choice in schema.get("enum", ()):
        found.update([kind for kind, types in _KINDS.items() if isinstance(choice, types)][:1])
    if schema.get("nullable"):
        found.add("null")
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        found |= kinds(option, definitions)
    if referred := _referred(schema, definitions):
        found |= kinds(*referred)
    return found & _KINDS.keys()


def slot(key: str, schema: Schema, definitions: Schema) -> str:
    """Where an argument goes in an example call, with its type or choices, and those of its parts."""
    if not isinstance(schema, Mapping):
        return f"<{key}>"
    if options := [option for option in schema.get("anyOf", ()) if kinds(option, definitions) != {"null"}]:
        return " or ".join(slot(key, option, definitions) for option in options)
    if referred := _referred(schema, definitions):
        return slot(key, *referred)
    if properties := schema.get("properties"):
        return "{" + ", ".join(f'"{own}": {slot(own, part, definitions)}' for own, part in properties.items()) + "}"
    if (items := schema.get("items")) and isinstance(items, Mapping):
        return f"[{slot(key, items, definitions)}, ...]"
    named, choices = sorted(kinds(schema, {}) - {"null"}), "|".join(map(as_text, schema.get("enum", ())))
    return f'"<{choices or key}>"' if "string" in named else f"<{choices or ' or '.join(named) or 'object'}>"


def _referred(schema: Schema, definitions: Schema) -> tuple[Schema, Schema] | None:
    """The definition that it refers to, and the others. A type may contain itself."""
    name = schema.get("$ref", "").rpartition("/")[2]
    if name not in definitions:
        return None
    return definitions[name], {own: definitions[own] for own in definitions.keys() - {name}}
