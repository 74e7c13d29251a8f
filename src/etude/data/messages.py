"""Messages and tools as OpenAI's API and data sets write them, to and from the one form that etude uses."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etude.core.environment import Message, Tool
from etude.core.records import Prompt
from etude.data.cells import structured
from etude.data.text import read_json

_NO_PARAMETERS = {"type": "object", "properties": {}}


def normalised_chat(given: Sequence[object]) -> list[Message]:
    """Normalises each message, and puts results in the order of their calls, since most templates show no ids."""
    # A table, as in Parquet, gives each message the fields of all and each call the arguments of all, as nulls.
    is_table = any(isinstance(message, Mapping) and message.get("tool_calls", ()) is None for message in given)
    messages = (normalised(_without_nulls(message) if is_table else message) for message in given)
    chat: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        calls = chat[-1].get("tool_calls", ()) if are_results and chat else ()
        places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        chat += sorted(run, key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))
    return chat


def normalised(given: object) -> Message:
    """The message with text as its content, a table as each call's arguments and no null field, or a `ValueError`."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f'a message must have a "role" and a "content", unlike {given!r:.80}.')
    message = {key: value for key, value in given.items() if value is not None}
    calls = message.pop("tool_calls", ())
    if not isinstance(calls, list | tuple | np.ndarray):
        raise ValueError(f"a message's tool_calls must be a list, not {calls!r:.80}.")
    if len(calls):
        message["tool_calls"] = [_call(call) for call in calls]
    elif "content" not in message:
        raise ValueError(f"a message has neither content nor tool calls: {given!r:.80}.")
    return {**message, "content": _text(message.get("content", ""))}


def with_suffix(prompt: Prompt, suffix: str) -> str | list[dict[str, Any]]:
    """A copy of the prompt, with `suffix` at the end of its last message."""
    if isinstance(prompt, str):
        return prompt + suffix
    messages = [dict(message) for message in prompt]
    if suffix:
        messages[-1]["content"] += suffix
    return messages


def paired(messages: Sequence[Message]) -> list[Message]:
    """Adds an id to each call, and that id and the tool's name to each result, as some templates and servers need."""
    done: list[Message] = []
    waiting: dict[str, str] = {}
    count = itertools.count()
    for message in messages:
        if "tool_calls" in message:
            # Mistral's template takes only nine letters or digits.
            calls = [{"id": f"call{next(count):05}", **call} for call in message["tool_calls"]]
            message, waiting = {**message, "tool_calls": calls}, {own["id"]: own["function"]["name"] for own in calls}
        elif message["role"] == "tool" and waiting:
            given = str(message.get("tool_call_id"))
            answered = given if given in waiting else next(iter(waiting))
            message = {"name": waiting.pop(answered), **message, "tool_call_id": answered}
        done.append(message)
    return done


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Puts each of a reply's calls in a message of its own, followed by its result."""
    done: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            done += waiting
            calls = message.get("tool_calls", ())
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
            message = {**message, "tool_calls": calls[:1]} if calls else message
        elif waiting and done[-1]["role"] == "tool":
            done.append(waiting.pop(0))
        done.append(message)
    return done + waiting


def with_json_arguments(message: Message) -> Message:
    """The message with its calls' arguments as JSON text, which OpenAI's API and some templates expect."""

    def encoded(function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [{**call, "function": encoded(call["function"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def tools_of(value: object) -> list[Tool]:
    """The tools in a list of function schemas, which may be saved as text. Other values, such as names, hold none."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["']""", value):
        value = structured(value)
    listed = list(value) if isinstance(value, list | tuple | np.ndarray) else []
    if not any(isinstance(item, Mapping) and item.keys() & {"function", "parameters"} for item in listed):
        return []
    return [_tool(_without_nulls(item)) for item in listed]


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple | np.ndarray):
        raise ValueError(f"a message's content must be text or a list of text parts, not {content!r:.80}.")
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                texts.append(text)
            case _:
                raise ValueError(f"a message has a part that is not text, and etude reads only text: {part!r:.80}.")
    return "".join(texts)


def _call(given: object) -> Message:
    match given:
        case {"function": {"name": str(name), **function}, **rest}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments := read_json(arguments) if isinstance(arguments, str) else arguments, Mapping):
                known = {"id": str(rest["id"])} if rest.get("id") else {}
                return {**known, "type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    raise ValueError(f'a tool call must be {{"function": {{"name", "arguments"}}}}, not {given!r:.80}.')


def _tool(schema: object) -> Tool:
    match schema:
        case {"function": {"name": str(name), **rest}} | {"name": str(name), **rest}:
            description, parameters = rest.get("description", ""), rest.get("parameters", _NO_PARAMETERS)
            if isinstance(description, str) and isinstance(parameters, Mapping):
                return Tool(name, description, parameters)
    raise ValueError(f'a tool must be a schema with "name", "description" and "parameters", not {schema!r:.80}.')


def _without_nulls(value: object) -> Any:
    """Drops the null fields that a table adds, at any depth, except the null default of a schema that allows null."""
    if isinstance(value, Mapping):
        kept = "default" if value.get("nullable") or "null" in f"{value.get('type')}{value.get('anyOf')}" else None
        return {key: _without_nulls(own) for key, own in value.items() if own is not None or key == kept}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else value


def messages_of(prompt: Prompt) -> list[Message]:
    """The prompt as a normalised chat. Text becomes one user message."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not len(prompt):
        raise ValueError("there are no messages.")
    return normalised_chat(prompt)
