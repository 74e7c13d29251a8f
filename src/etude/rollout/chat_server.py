"""One episode's HTTP server.

It stands directly on h11, because hundreds start and stop in each step, on the event loop that also decodes. There,
every hand-over between tasks waits for a decoding pass.
"""

import asyncio
import hmac
import json
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Self, cast

import h11

from etude.core.harness import ChatEndpoint
from etude.rollout.chat_api import ApiError, ChatRequest, Json, events

LARGEST_BODY = 2**24
"""Bytes: a conversation of some four million tokens."""
MOST_CONNECTIONS = 128
"""A program in the sandbox must not use up the trainer's file descriptors."""


class ChatServer:
    """Serves `/v1/chat/completions` and `/v1/models`. A request is cancelled if its client hangs up."""

    def __init__(self, listener: socket.socket, complete: Callable[[ChatRequest], Awaitable[Json]]) -> None:
        self._listener, self._complete = listener, complete
        self.endpoint = ChatEndpoint(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", f"sk-{secrets.token_hex(16)}")
        self.connections: set[asyncio.Transport] = set()
        self.requests: set[asyncio.Task[None]] = set()
        self.is_open = True

    async def __aenter__(self) -> Self:
        self._server = await asyncio.get_running_loop().create_server(lambda: _Connection(self), sock=self._listener)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.is_open = False
        self._server.close()
        for transport in self.connections:
            transport.abort()
        for request in self.requests:
            request.cancel()
        await asyncio.gather(*self.requests, return_exceptions=True)

    def check(self, head: h11.Request) -> None:
        headers = dict(head.headers)
        # Azure's header serves a client that takes its own key only from the process's environment, as verifiers does.
        key = b"Bearer " + headers[b"api-key"] if b"api-key" in headers else headers.get(b"authorization", b"")
        if not hmac.compare_digest(key, f"Bearer {self.endpoint.api_key}".encode()):
            raise ApiError("The API key is not this episode's.", "invalid_api_key", 401)

    async def answer(self, head: h11.Request, body: bytes) -> tuple[str, str]:
        """The media type and the text."""
        match head.method, head.target.partition(b"?")[0].rstrip(b"/"):
            case b"GET", b"/v1/models":
                model = {"id": self.endpoint.model, "object": "model", "created": 0, "owned_by": "etude"}
                return "application/json", json.dumps({"object": "list", "data": [model]})
            case b"POST", b"/v1/chat/completions":
                answer = await self._complete(request := ChatRequest.parse(body))
                if request.streams:
                    return "text/event-stream", "".join(events(answer, request.streams_usage))
                return "application/json", json.dumps(answer)
        raise ApiError("Only POST /v1/chat/completions and GET /v1/models are served.", "unknown_url", 404)


class _Connection(asyncio.Protocol):
    def __init__(self, server: ChatServer) -> None:
        self._server, self._http = server, h11.Connection(h11.SERVER)
        self._body, self._received = bytearray(), 0
        self._request: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self._transport)
        if not self._server.is_open or len(self._server.connections) > MOST_CONNECTIONS:
            self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self._transport)
        if self._request:
            self._request.cancel()

    def pause_writing(self) -> None:
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._http.receive_data(data)
        self._read()

    def _read(self) -> None:
        try:
            if self._received > LARGEST_BODY:
                raise ApiError(f"A request may hold {LARGEST_BODY >> 20} MiB.", "request_too_large", 413)
            while (event := self._http.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
                if isinstance(event, h11.Request):
                    self._server.check(event)
                    self._head = event
                elif isinstance(event, h11.Data):
                    self._body += event.data
                else:
                    self._request = asyncio.create_task(self._respond())
                    self._server.requests.add(self._request)
                    self._request.add_done_callback(self._server.requests.discard)
        except (ApiError, h11.RemoteProtocolError) as error:
            refusal = error if isinstance(error, ApiError) else ApiError(f"That is not valid HTTP: {error}")
            if self._http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
                self._send(refusal.status, "application/json", json.dumps(refusal.body()))
            self._transport.close()

    async def _respond(self) -> None:
        try:
            self._send(200, *await self._server.answer(self._head, bytes(self._body)))
        except ApiError as error:
            self._send(error.status, "application/json", json.dumps(error.body()))
        except BaseException:
            self._transport.abort()
            raise
        if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._transport.close()
            return
        self._http.start_next_cycle()
        self._body, self._received = bytearray(), len(self._http.trailing_data[0])
        self._read()

    def _send(self, status: int, media_type: str, text: str) -> None:
        data = text.encode()
        head = h11.Response(
            status_code=status, headers=[("content-type", media_type), ("content-length", f"{len(data)}")]
        )
        try:
            parts = [self._http.send(event) for event in (head, h11.Data(data), h11.EndOfMessage())]
        except h11.LocalProtocolError:  # as when the request was HEAD, whose answer has no body
            self._transport.abort()
        else:
            self._transport.write(b"".join(parts))  # In one piece, or the body would wait for an acknowledgement.
