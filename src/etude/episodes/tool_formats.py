"""How a reply spells its tool calls. Reading takes time in proportion to the text, whatever a model writes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from etude.core.environment import Call, Reply, Tool
from etude.core.values import read_json

UNREADABLE = Call("", {})
"""Stands for a block that was meant as a call. The policy is told so, and nothing runs."""

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KINDS: dict[str, type | tuple[type, ...]] = {
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}


class ToolFormat:
    is_native: ClassVar[bool] = True
    """Whether the chat template lists the tools and has a role for their results."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    def read(self, text: str) -> Reply:
        thought, end, rest = text.partition("</think>")
        start = len(thought + end) if end and not self._ends_in_call(thought) else 0
        found = list(self._find(rest if start else text)) if self.tools else []
        return Reply(text[: start + found[0][0]].rstrip(), [call for _, call in found]) if found else Reply(text)

    def write(self, reply: Reply) -> str:
        return "\n".join(filter(None, [reply.text, *map(self._spell, reply.calls)]))

    def _find(self, text: str) -> Iterator[tuple[int, Call]]:
        """Each call, and where it starts."""
        raise NotImplementedError

    def _spell(self, call: Call) -> str:
        raise NotImplementedError

    def _ends_in_call(self, text: str) -> bool:
        """Whether what follows is part of an argument, where `</think>` is only text."""
        return text.count(_OPEN) > text.count(_CLOSE)

    def _parameters(self, name: str) -> Mapping[str, Any]:
        properties: Mapping[str, Any] = self.tools[name].parameters.get("properties", {}) if name in self.tools else {}
        return properties


class Hermes(ToolFormat):
    """Qwen2.5's and Qwen3's: a JSON object in each block."""

    def _find(self, text: str) -> Iterator[tuple[int, Call]]:
        for start, block in _blocks(text):
            match _json(block):
                case {"name": str(name), **rest}:
                    yield start, json_call(name, rest.get("arguments", {}))
                case _:
                    yield start, UNREADABLE

    def _spell(self, call: Call) -> str:
        return f"{_OPEN}\n{_as_text({'name': call.name, 'arguments': dict(call.arguments)})}\n{_CLOSE}"


class Qwen3Xml(ToolFormat):
    """Qwen3.5's and Qwen3-Coder's. It only looks like XML: values are raw, and their whitespace matters."""

    def write(self, reply: Reply) -> str:
        return super().write(Reply(reply.text + "\n", reply.calls) if reply.text and reply.calls else reply)

    def _find(self, text: str) -> Iterator[tuple[int, Call]]:
        for start, block in _blocks(text):
            head = re.match(r"\s*<function=([^>\n]*)>", block)
            body, closing, _ = block.rpartition("</function>")
            # Half a command must not run, nor one function with another's arguments.
            if not head or not closing or re.search(r"(?:</function>|</parameter>|^\s*<[^>]*>)\s*<function=", body):
                yield start, UNREADABLE
                continue
            name, arguments = head[1].strip(), {}
            listed = body[head.end() :].partition("<parameter=")[2]
            for parameter in filter(None, re.split(r"(?<=</parameter>)\s*<parameter=", listed)):
                key, _, rest = parameter.partition(">")
                value = rest.rsplit("</parameter>", 1)[0].removeprefix("\n").removesuffix("\n")
                arguments[key] = _typed(value, self._parameters(name).get(key, {}))
            yield start, Call(name, arguments)

    def _spell(self, call: Call) -> str:
        body = "".join(f"<parameter={key}>\n{_as_text(value)}\n</parameter>\n" for key, value in call.arguments.items())
        return f"{_OPEN}\n<function={call.name}>\n{body}</function>\n{_CLOSE}"


class Plain(ToolFormat):
    """For small models: a fenced block named after the tool holds its first argument, or a JSON object of several."""

    is_native = False

    def instructions(self) -> str:
        lines = ["To use a tool, write a fenced block and end your reply. The tools:"]
        for name, tool in self.tools.items():
            parameters, definitions, bodies = self._parameters(name), tool.parameters.get("$defs", {}), []
            if len(parameters) <= 1 or tool.fence:
                slots = [_slot(key, parameters[key], definitions) for key in list(parameters)[:1]]
                bodies.append("".join(slot.strip('"') + "\n" for slot in slots))
            if len(parameters) > 1:
                bodies.append(_slot(name, tool.parameters, definitions) + "\n")
            lines += ["", tool.description, "\nor\n".join(f"```{tool.fence or name}\n{body}```" for body in bodies)]
        return "\n".join(lines)

    def _find(self, text: str) -> Iterator[tuple[int, Call]]:
        for name, opening, closing in self._fences(text):
            if closing:
                yield opening.start(), Call(name, self._arguments(name, text[opening.end() + 1 : closing.start() - 1]))

    def _ends_in_call(self, text: str) -> bool:
        return any(closing is None for _, _, closing in self._fences(text))

    def _fences(self, text: str) -> Iterator[tuple[str, re.Match[str], re.Match[str] | None]]:
        """The blocks that are named after a tool: its name, their first line and, if they are closed, their last."""
        names = {label: name for name, tool in self.tools.items() for label in (name, tool.fence)}
        fences = re.finditer(r"^(`{3,})([^`\n]*)$", text, re.MULTILINE)
        for opening in fences:
            closing = next((own for own in fences if len(own[1]) >= len(opening[1]) and not own[2].strip()), None)
            if name := names.get(opening[2].strip()):
                yield name, opening, closing

    def _arguments(self, name: str, body: str) -> dict[str, Any]:
        parameters = self._parameters(name)
        if isinstance(table := _json(body), dict) and table and table.keys() <= parameters.keys():
            return table
        return {key: _typed(body, parameters[key]) for key in list(parameters)[:1]}

    def _spell(self, call: Call) -> str:
        label = self.tools[call.name].fence or call.name if call.name in self.tools else call.name
        is_bare = list(call.arguments) in ([], list(self._parameters(call.name))[:1])
        body = _as_text(next(iter(call.arguments.values()), "") if is_bare else dict(call.arguments))
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
        return f"{fence}{label}\n{body}\n{fence}" if body else f"{fence}{label}\n{fence}"


FORMATS: dict[str, type[ToolFormat]] = {"hermes": Hermes, "qwen3_xml": Qwen3Xml, "plain": Plain}


def json_call(name: str, arguments: object) -> Call:
    """Arguments may be a table or, as in OpenAI's messages, its JSON text."""
    table = _json(arguments or "{}") if isinstance(arguments, str) else arguments
    return Call(name, table) if isinstance(table, Mapping) else UNREADABLE


def _blocks(text: str) -> Iterator[tuple[int, str]]:
    """The last block need not be closed."""
    for block in re.finditer(rf"{_OPEN}(.*?)(?:{_CLOSE}|\Z)", text, re.DOTALL):
        yield block.start(), block[1]


def _json(text: str) -> Any:
    """What the text holds, or else the text. NaN and infinity are not JSON, and could not be stored."""
    try:
        value = read_json(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return text
    return value


def _kinds(schema: Mapping[str, Any]) -> set[str]:
    declared = [option.get("type", ()) for option in (schema, *schema.get("anyOf", ()))]
    return {kind for each in declared for kind in ([each] if isinstance(each, str) else each)}


def _slot(key: str, schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> str:
    """Where an argument goes in an example call, with its type or choices, and those of its parts."""
    if options := [option for option in schema.get("anyOf", ()) if option.get("type") != "null"]:
        return " or ".join(_slot(key, option, definitions) for option in options)
    if (name := schema.get("$ref", "").rpartition("/")[2]) in definitions:
        others = {own: definitions[own] for own in definitions.keys() - {name}}  # a type may contain itself
        return _slot(key, definitions[name], others)
    if properties := schema.get("properties"):
        return "{" + ", ".join(f'"{own}": {_slot(own, part, definitions)}' for own, part in properties.items()) + "}"
    if (items := schema.get("items")) and isinstance(items, Mapping):
        return f"[{_slot(key, items, definitions)}, ...]"
    kinds, choices = sorted(_kinds(schema) - {"null"}), "|".join(map(_as_text, schema.get("enum", ())))
    return f'"<{choices or key}>"' if "string" in kinds else f"<{choices or ' or '.join(kinds) or 'object'}>"


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """A value that will not convert stays text, for the tool to complain of."""
    kinds = _kinds(schema)
    if "string" in kinds:
        return text
    value = _json(text.lower() if text in ("True", "False") else text)
    fits = isinstance(value, tuple(_KINDS[kind] for kind in kinds & _KINDS.keys())) or "$ref" in schema
    return value if fits else text


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
