"""OpenAI's chat completions, from the server's side: reading a request, and writing its answer or its error."""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from etude.core import reasoning
from etude.core.environment import Message, Reply, Tool
from etude.core.records import Completion
from etude.data.messages import normalised_chat, tools_of, with_json_arguments
from etude.data.text import read_json
from etude.rollout.tool_formats import UNREADABLE

Json = dict[str, Any]


class ApiError(Exception):
    """A request that is refused. Clients do not repeat one whose status is 400."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status

    def body(self) -> Json:
        return {"error": {"message": str(self), "type": "invalid_request_error", "param": None, "code": self.code}}


def context_exceeded() -> ApiError:
    """Clients recognise it by its code or, as LiteLLM and OpenHands do, by these phrases."""
    message = "This model's maximum context length is exceeded. Please reduce the length of the messages."
    return ApiError(message, "context_length_exceeded")


class _Body(BaseModel):
    """The fields that count. Others, such as `temperature` and `max_tokens`, give way to the run's own."""

    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: object = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, object] | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    may_call: bool = True
    stops: Sequence[str] = ()
    streams: bool = False
    streams_usage: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = read_json(data.decode())
            # Half of a surrogate pair is valid in JSON, and not for a tokenizer.
            body = _Body.model_validate_json(json.dumps(given, ensure_ascii=False).encode(errors="replace"))
            messages = normalised_chat([{**own, "content": own.get("content") or ""} for own in body.messages])
            tools = tools_of(body.tools)
        except ValidationError as error:
            fault = error.errors()[0]
            raise ApiError(f"{'.'.join(map(str, fault['loc'])) or 'The body'}: {fault['msg']}.") from None
        except ValueError as error:
            raise ApiError(f"The request cannot be read: {error}") from None
        if not messages:
            raise ApiError("There are no messages.")
        stops = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop or ()))
        streams_usage = bool((body.stream_options or {}).get("include_usage"))
        return cls(messages, tools, body.tool_choice != "none", stops, bool(body.stream), streams_usage)

    @cached_property
    def digests(self) -> list[bytes]:
        """Item n identifies the tools and the first n messages, whatever ids and spare fields a client has added."""
        digests = [_digest(b"", [tool.schema() for tool in self.tools])]
        for message in self.messages:
            digests.append(_chained(digests[-1], message))
        return digests

    def digest_with(self, reply: Message) -> bytes:
        return _chained(self.digests[-1], reply)

    def is_stopped(self, text: str) -> bool:
        return any(stop in self._parted(text, text)[1] for stop in self.stops)

    def shown(self, text: str, reply: Reply) -> Message:
        """What the agent is given of `text`, which reads as `reply`. A reply with a malformed call is only text."""
        if not self.may_call or UNREADABLE in reply.calls or self.is_stopped(text):
            reply = Reply(text)
        thought, content = self._parted(reply.text, text)
        for stop in self.stops:
            content = content.partition(stop)[0]
        return {**Reply(content, reply.calls).message(), **({"reasoning_content": thought} if thought else {})}

    def _parted(self, said: str, whole: str) -> tuple[str, str]:
        """The reasoning and the rest. An agent whose prompt asks for such tags is left to read them itself."""
        is_asked_for = any(reasoning.START.search(own["content"]) for own in self.messages[:2])
        start = reasoning.START.match(said.lstrip()) or reasoning.END.match(said)
        if is_asked_for or not (start or Completion.of(whole).starts_in_reasoning):
            return "", said
        thought, *rest = reasoning.END.split(said, maxsplit=1)
        return reasoning.START.sub("", thought, count=1).strip(), "".join(rest).lstrip()


def _chained(before: bytes, message: Message) -> bytes:
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return _digest(before, [message["role"], content, [call["function"] for call in message.get("tool_calls", ())]])


def _digest(before: bytes, value: object) -> bytes:
    return hashlib.blake2b(before + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def completion(message: Message, number: int, model: str, truncated: bool, tokens: tuple[int, int]) -> Json:
    """The answer to an episode's request of this number. `tokens` counts the prompt's and the reply's."""
    written = dict(with_json_arguments(message))
    if calls := written.get("tool_calls"):
        # Mistral's template takes only nine letters or digits.
        written["tool_calls"] = [{"id": f"c{number:05}{place:03}", **call} for place, call in enumerate(calls)]
        written["content"] = written["content"] or None
    finish = "tool_calls" if calls else "length" if truncated else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": written, "finish_reason": finish}],
        "usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)},
    }


def events(answer: Mapping[str, Any], with_usage: bool) -> Iterator[str]:
    """A `completion` as server-sent events. Its message comes in one piece, since samplers give whole replies."""
    [choice] = answer["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(delta["tool_calls"])]
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        *[{"choices": [], "usage": answer["usage"]}] * with_usage,
    ]
    for chunk in chunks:
        yield f"data: {json.dumps({**answer, 'object': 'chat.completion.chunk', 'usage': None, **chunk})}\n\n"
    yield "data: [DONE]\n\n"
