"""A model behind an OpenAI-compatible address. It gives text and no token ids, so it can be evaluated, not trained."""

import asyncio
import functools
import re
import ssl
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
from pydantic import Field

from etude.core.errors import EtudeError
from etude.core.settings import Settings
from etude.inference.remote.settings import TOKEN_VARIABLE, authorisation

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0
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
        return httpx2.AsyncClient(
            base_url=address,
            headers=authorisation(),
            timeout=self.timeout,
            limits=httpx2.Limits(max_connections=None),
            verify=_certificates(),
            trust_env=False,
        )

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
        for attempt in range(self.retries + 1):
            if attempt:
                await asyncio.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))
            try:
                response = await client.request("POST" if body else "GET", route, json=body)
                if response.is_success:
                    return response.json()
            except (httpx2.RequestError, ValueError) as error:
                fault = f"gave no usable answer ({str(error) or type(error).__name__})."
                continue
            status = response.status_code
            if status in (400, 413) and _TOO_LONG.search(response.text):
                raise ContextFullError
            fault = f"answered {status}: {response.text[:300]}"
            if status in (401, 403):
                fault += f" Set {TOKEN_VARIABLE} to the server's key."
            if status < 500 and status not in (408, 429):
                break
        raise EtudeError(f"{client.base_url}{route} {fault}")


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


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Read once, since that takes longer than a request."""
    return httpx2.create_ssl_context()
