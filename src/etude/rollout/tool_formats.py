"""How a reply spells its tool calls. Reading takes time in proportion to the text, whatever a model writes."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from etude.core import reasoning
from etude.core.environment import Call, Message, Reply, Tool
from etude.core.records import Completion
from etude.rollout.tool_arguments import Schema, as_text, json_or_text, kinds, slot, typed

UNREADABLE = Call("", {})
"""Stands for a block that was meant as a call. The policy is told so, and nothing runs."""

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"

Found = tuple[Sequence[Call], int]
"""The calls of one block, and where it ends."""


class ToolFormat:
    """The base of all formats. Used as it is, it stands for one that etude cannot read, and finds no calls."""

    is_native: ClassVar[bool] = True
    """Whether the chat template lists the tools and has a role for their results."""
    opening: ClassVar[str] = "(?!)"
    """A pattern for the start of a block of calls."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    def read(self, text: str) -> Reply:
        """Calls in the model's reasoning are drafts, and do not count. Within a call, its tags are only text."""
        marks = re.compile(f"(?P<start>{reasoning.START.pattern})|(?P<end>{reasoning.END.pattern})|{self.opening}")
        calls: list[Call] = []
        first, place = 0, _after_reasoning(text, 0) if Completion.of(text).starts_in_reasoning else 0
        while self.tools and (mark := marks.search(text, place)):
            if mark["start"]:
                place = _after_reasoning(text, mark.end())
            elif mark["end"]:  # of reasoning that a server's template opened
                calls, place = [], mark.end()
            else:
                first = first if calls else mark.start()
                found, place = self._read_block(text, mark)
                calls += found
        return Reply(text[:first].rstrip(), calls) if calls else Reply(text)

    def _read_block(self, text: str, opening: re.Match[str]) -> Found:
        raise NotImplementedError

    def _parameters(self, name: str, part: str = "properties") -> Schema:
        schemas: Schema = self.tools[name].parameters.get(part, {}) if name in self.tools else {}
        return schemas

    def _typed_call(self, name: str, pairs: Sequence[tuple[str, str]]) -> Call:
        """A call, from each argument's name and raw text."""
        schemas, definitions = self._parameters(name), self._parameters(name, "$defs")
        arguments = {key: typed(text, schemas[key], definitions) if key in schemas else text for key, text in pairs}
        return Call(name, arguments) if len(arguments) == len(pairs) else UNREADABLE


class WrittenFormat(ToolFormat):
    """A format that etude also writes, so that any model can be taught it. The chat template writes the others."""

    def write(self, reply: Reply) -> str:
        return "\n".join(filter(None, [reply.text, *map(self._spell, reply.calls)]))

    def _spell(self, call: Call) -> str:
        raise NotImplementedError


class Hermes(WrittenFormat):
    """Qwen2.5's and Qwen3's: a JSON object in each block. The last block need not be closed."""

    opening = _OPEN

    def _read_block(self, text: str, opening: re.Match[str]) -> Found:
        block = _up_to(_CLOSE, text, opening.end())
        return [_named_call(json_or_text(block))], opening.end() + len(block)

    def _spell(self, call: Call) -> str:
        return f"{_OPEN}\n{as_text({'name': call.name, 'arguments': dict(call.arguments)})}\n{_CLOSE}"


class Qwen3Xml(WrittenFormat):
    """Qwen3.5's and Qwen3-Coder's. It only looks like XML: values are raw, and their whitespace matters."""

    opening = rf"{_OPEN}(?:\s*+<function=(?P<name>[^>\n]{{0,200}})>)?"
    _EMPTY = re.compile(rf"\s*+</function>\s*+(?:{_CLOSE}|\Z)")
    # Without the last </parameter>, the tags may be part of a value, so they end the block only if nothing follows.
    _END = re.compile(
        rf"</parameter>\s*+</function>\s*+(?:{_CLOSE}|\Z)|\n?</function>\s*+(?:{_CLOSE}\s*+(?={_OPEN}|\Z)|\Z)"
    )
    _SECOND_FUNCTION = re.compile(rf"(?:</function>|</parameter>|{_OPEN})\s*+<function=")
    _PARAMETER = re.compile(r"""(?<!['"`])<parameter=([^<>\n]*+)>""")
    """Within a value, it shows that the value was left open. One that follows a quote is only mentioned."""

    def write(self, reply: Reply) -> str:
        return super().write(Reply(reply.text + "\n", reply.calls) if reply.text and reply.calls else reply)

    def _read_block(self, text: str, opening: re.Match[str]) -> Found:
        if opening["name"] is None:
            return [UNREADABLE], _after(_CLOSE, text, opening.end())
        end = self._EMPTY.match(text, opening.end()) or self._END.search(text, opening.end())
        if not end:  # half a command must not run
            return [UNREADABLE], len(text)
        body = text[opening.end() : end.start()].lstrip()
        parts = [part.partition(">") for part in re.split(r"(?:\A|</parameter>\s*+)<parameter=", body)]
        pairs = [(key, value.removeprefix("\n").removesuffix("\n")) for key, _, value in parts[1:]]
        # Nor must a function run with another's arguments, or with one argument inside another.
        swallowed = {key for _, value in pairs for key in self._PARAMETER.findall(value)} - dict(pairs).keys()
        if any(parts[0]) or swallowed or self._SECOND_FUNCTION.search(body):
            return [UNREADABLE], end.end()
        return [self._typed_call(opening["name"].strip(), pairs)], end.end()

    def _spell(self, call: Call) -> str:
        body = "".join(f"<parameter={key}>\n{as_text(value)}\n</parameter>\n" for key, value in call.arguments.items())
        return f"{_OPEN}\n<function={call.name}>\n{body}</function>\n{_CLOSE}"


class Glm(ToolFormat):
    """GLM's and Laguna's: the tool's name, then each argument's name and raw value."""

    opening = rf"{_OPEN}\s*+(?P<name>[^<\s]*+)\s*+"
    _END = re.compile(rf"</arg_value>\s*+{_CLOSE}")

    def _read_block(self, text: str, opening: re.Match[str]) -> Found:
        if not text.startswith("<arg_key>", opening.end()):
            call = Call(opening["name"], {}) if text.startswith(_CLOSE, opening.end()) else UNREADABLE
            return [call], _after(_CLOSE, text, opening.end())
        if not (end := self._END.search(text, opening.end())):
            return [UNREADABLE], len(text)
        listed = re.split(r"(?:\A|</arg_value>\s*+)<arg_key>", text[opening.end() : end.start()])[1:]
        parts = [re.split(r"</arg_key>\s*+<arg_value>", part) for part in listed]
        if any(len(part) != 2 for part in parts):
            return [UNREADABLE], end.end()
        return [self._typed_call(opening["name"], [(key, value) for key, value in parts])], end.end()


class Llama(ToolFormat):
    """Llama 3.1 to 3.3's: the reply is one JSON object with `name` and `parameters`. Other JSON is an answer."""

    opening = (
        r"<\|python_tag\|>|(?:\A|(?<=</think>))\s*+"
        r'(?=\{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"[^"]*+",\s*+"(?:parameters|arguments)")'
    )

    def _read_block(self, text: str, opening: re.Match[str]) -> Found:
        return [_named_call(json_or_text(text[opening.end() :]))], len(text)


class Mistral(ToolFormat):
    """`[TOOL_CALLS]name[ARGS]{...}` for each call or, in older models, `[TOOL_CALLS]` and a JSON list of them all."""

    opening = r"\[TOOL_CALLS]\s*+(?:(?P<name>[^\[\s]++)(?:\[CALL_ID]\w*+)?\[ARGS])?"

    def _read_block(self, text: str, opening: re.Match[str]) -> Found:
        block = _up_to("[TOOL_CALLS]", text, opening.end())
        value, end = _leading_json(block), opening.end() + len(block)
        if opening["name"]:
            return [Call(opening["name"], value) if isinstance(value, dict) else UNREADABLE], end
        return list(map(_named_call, value if isinstance(value, list) and value else [value])), end


class Harmony(ToolFormat):
    """gpt-oss's: a reply is several messages, and one whose header names a recipient is a call, and the last."""

    def read(self, text: str) -> Reply:
        said: list[str] = []
        place = 0
        for message in text.split(separator := "<|end|><|start|>assistant"):
            header, marker, body = message.partition("<|message|>")
            is_header = marker or header.lstrip().startswith(("to=", "<|channel|>"))
            if self.tools and is_header and (recipient := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header)):
                arguments = json_or_text(text[place + len(header + marker) :])
                call = Call(recipient[1], arguments) if isinstance(arguments, dict) else UNREADABLE
                return Reply("\n".join(said), [call])
            said.append(body)
            place += len(message + separator)
        return Reply(text)


class ResponseTemplate(ToolFormat):
    """Whatever the tokenizer's `response_template` describes, read by transformers."""

    def __init__(self, tools: Sequence[Tool], parse: Callable[[str, Sequence[Tool]], Message]) -> None:
        super().__init__(tools)
        self._parse = parse

    def read(self, text: str) -> Reply:
        completion = Completion.of(text)
        is_reasoning = completion.starts_in_reasoning or reasoning.START.match(text.lstrip())
        start = _after_reasoning(text, 0) if is_reasoning else 0
        try:
            message = self._parse(text[start:], list(self.tools.values()))
            calls = [_named_call(json_or_text(as_text(call["function"]))) for call in message.get("tool_calls") or ()]
        except Exception:  # its parsers raise whatever json and ast do
            return Reply(text, [UNREADABLE])
        if not calls:
            return Reply(text)
        # transformers also reads a call that was cut off.
        return Reply(text[:start] + message.get("content", ""), calls if completion.ended else [UNREADABLE])


class Plain(WrittenFormat):
    """For small models: a fenced block named after the tool holds its first argument, or a JSON object of several."""

    is_native = False
    # A reply's first line may follow its reasoning, a space or a control token.
    opening = r"(?m:(?:^|(?<=>)|\A )(?P<fence>`{3,}+)(?P<label>[^`\n]*+)$)"

    def instructions(self) -> str:
        lines = ["To use a tool, write a fenced block and end your reply. The tools:"]
        for name, tool in self.tools.items():
            parameters, definitions, bodies = self._parameters(name), self._parameters(name, "$defs"), []
            if len(parameters) <= 1 or tool.fence:
                slots = [slot(key, parameters[key], definitions) for key in list(parameters)[:1]]
                bodies.append("".join(own.strip('"') + "\n" for own in slots))
            if len(parameters) > 1:
                bodies.append(slot(name, tool.parameters, definitions) + "\n")
            blocks = "\nor\n".join(f"```{tool.fence or name}\n{body}```" for body in bodies)
            lines += ["", tool.docstring or tool.description, blocks]
        return "\n".join(lines)

    def _read_block(self, text: str, opening: re.Match[str]) -> Found:
        fences = re.compile(r"^(`{3,}+)[^\S\n]*+$", re.MULTILINE).finditer(text, opening.end())
        closing = next((fence for fence in fences if len(fence[1]) >= len(opening["fence"])), None)
        if not closing:
            return [], len(text)
        names = (name for name, tool in self.tools.items() if opening["label"].strip() in (name, tool.fence))
        return [self._call(name, text[opening.end() + 1 : closing.start() - 1]) for name in names][:1], closing.end()

    def _call(self, name: str, body: str) -> Call:
        parameters = self._parameters(name)
        if isinstance(table := json_or_text(body), dict) and table and table.keys() <= parameters.keys():
            return Call(name, table)
        first = list(parameters)[:1]
        return self._typed_call(name, [(key, body) for key in first if body or self._may_be_blank(name, key)])

    def _may_be_blank(self, name: str, key: str) -> bool:
        """Whether an empty block gives this argument as empty text. Otherwise it leaves it out."""
        schema = self._parameters(name)[key]
        return "string" in kinds(schema, self._parameters(name, "$defs")) and "default" not in schema

    def _spell(self, call: Call) -> str:
        label = self.tools[call.name].fence or call.name if call.name in self.tools else call.name
        bare = as_text(next(iter(call.arguments.values()), ""))
        is_bare = not call.arguments or self._call(call.name, bare) == call
        body = bare if is_bare else as_text(dict(call.arguments))
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
        return f"{fence}{label}\n{body}\n{fence}" if body else f"{fence}{label}\n{fence}"


FORMATS: dict[str, type[ToolFormat]] = {
    "hermes": Hermes,
    "qwen3_xml": Qwen3Xml,
    "glm": Glm,
    "llama": Llama,
    "mistral": Mistral,
    "harmony": Harmony,
    "plain": Plain,
}
"""The formats that are made from the tools alone, by name.

A new name also goes in `models/settings.py` and, for `auto` to choose it, in `_FORMAT_SIGNS` of `models/renderer.py`.
"""


def json_call(name: str, arguments: object) -> Call:
    """Arguments may be a table or, as in OpenAI's messages, its JSON text."""
    table = json_or_text(arguments or "{}") if isinstance(arguments, str) else {} if arguments is None else arguments
    return Call(name, table) if isinstance(table, Mapping) else UNREADABLE


def reply_of(message: Message) -> Reply:
    """The reply that an assistant's message in OpenAI's form holds."""
    functions: Iterable[Any] = (call["function"] for call in message.get("tool_calls") or ())
    return Reply(message.get("content") or "", [json_call(own["name"], own["arguments"]) for own in functions])


def _named_call(value: object) -> Call:
    match value:
        case {"name": str(name), **rest}:
            return json_call(name, rest.get("arguments", rest.get("parameters")))
    return UNREADABLE


def _after_reasoning(text: str, place: int) -> int:
    end = reasoning.END.search(text, place)
    return end.end() if end else len(text)


def _after(tag: str, text: str, place: int) -> int:
    found = text.find(tag, place)
    return len(text) if found < 0 else found + len(tag)


def _up_to(tag: str, text: str, place: int) -> str:
    """The text from `place` to the next `tag` that is outside a JSON string, or to its end."""
    marks = re.compile(rf'"(?:[^"\\]++|\\.)*+"?|(?P<tag>{re.escape(tag)})', re.DOTALL).finditer(text, place)
    return text[place : next((mark.start() for mark in marks if mark["tag"]), len(text))]


def _leading_json(text: str) -> Any:
    """The JSON value with which the text starts, or else the text."""
    with contextlib.suppress(ValueError, RecursionError):
        text = text.lstrip()[: json.JSONDecoder(strict=False).raw_decode(text.lstrip())[1]]
    return json_or_text(text)
