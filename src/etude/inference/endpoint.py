"""A model behind an OpenAI-compatible address. It gives text and no token ids, so it can be evaluated, not trained."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
from pydantic import Field

from etude.core.errors import EtudeError
from etude.core.settings import Settings
from etude.data import http
from etude.inference.remote.settings import TOKEN_VARIABLE, read_token

_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|max_model_len|too long", re.IGNORECASE)


class ContextFullError(Exception):
    """The server has no room for the conversation and a reply."""


class Endpoint(Settings):
    """The `endpoint` table of an evaluation."""

    model: str | None = None
    """By default, the only one that the server lists."""
    body: dict[str, Any] = Field(default_factory=dict)
    """More for each request, such as `chat_template_kwargs`."""
    timeout: float = Field(600.0, gt=0)
    """Seconds that one reply may take."""
    retries: int = Field(5, ge=0, le=20)
    """How often a request is repeated after no answer, a rate limit or a server's error."""

    def client(self, address: str) -> httpx2.AsyncClient:
        return http.new_client(address, read_token(), self.timeout)

    async def with_model(self, address: str) -> Self:
        if self.model:
            return self
        async with self.client(address) as client:
            listing = await self.model_copy(update={"retries": 0}).ask(client, "models")
        match listing:
            case {"data": [{"id": str(only)}]}:
                return self.model_copy(update={"model": only})
        raise EtudeError(f"{address} does not list exactly one model. Set endpoint.model. It lists: {listing!r:.300}")

    async def ask(self, client: httpx2.AsyncClient, route: str, body: Mapping[str, Any] | None = None) -> Any:
        send = functools.partial(client.request, "POST" if body else "GET", route, json=body)
        try:
            return await http.with_retries(f"/{route}", send, httpx2.Response.json, self.retries)
        except http.HttpError as error:
            fault = f"The server {client.base_url} failed: {error}."
            if isinstance(error, http.RejectedError):
                if error.status in (400, 413) and _TOO_LONG.search(error.body):
                    raise ContextFullError(error.message) from None
                if error.status in (401, 403):
                    fault += f" Set {TOKEN_VARIABLE} to the server's key."
            raise EtudeError(fault) from None


def is_address(model: object) -> bool:
    return isinstance(model, str) and model.startswith(("http://", "https://"))


def base_address(address: str) -> str:
    """What stands before `/chat/completions`. A bare host gets `/v1`."""
    try:
        parts = urlsplit(address)
        is_whole = parts.hostname and parts.port != 0
    except ValueError as error:
        raise EtudeError(f"The model's address cannot be read: {error}.") from error
    if not is_whole or parts.username is not None or parts.query or parts.fragment:
        raise EtudeError(f"Give the address as http://host:port/v1, with any key in {TOKEN_VARIABLE}.")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()
