"""The HTTP client and the retry policy for every model server: rollout servers, endpoints and judges."""

import asyncio
import functools
import os
import random
import re
import ssl
from collections.abc import Awaitable, Callable, Collection
from typing import Annotated, TypeVar

import httpx2
from pydantic import AfterValidator

from etude.core.errors import EtudeError

Result = TypeVar("Result")
Send = Callable[[], Awaitable[httpx2.Response]]

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0
"""Seconds before a retry. The pause doubles each time."""
_JITTER = random.Random()  # the global generator is the user's
_IDLE_SECONDS = 2.0  # under the 5 after which uvicorn closes a connection


def _address(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@?#]+", url):
        raise ValueError(
            "must start with http:// or https://, and hold no password or query, since a run stores its settings. "
            "Put a key in the variable that key_variable names."
        )
    return url


def _variable(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("must be the name of an environment variable, and not the key itself.")
    return name


Address = Annotated[str, AfterValidator(_address)]
KeyVariable = Annotated[str, AfterValidator(_variable)]


def key_in(variable: str | None) -> str | None:
    """The API key in an environment variable. One that no header can hold is refused, or an error would quote it."""
    if variable is None:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        raise EtudeError(f"key_variable is {variable}, which is not set. Export the API key.")
    if not (key.isascii() and key.isprintable()):
        raise EtudeError(f"The key in {variable} has a line break or a character outside ASCII. Export it again.")
    return key


class HttpError(Exception):
    """A request failed, and its retries are spent."""


class RejectedError(HttpError):
    """The server answered with a status that a retry would not change."""

    def __init__(self, path: str, response: httpx2.Response) -> None:
        self.status, self.body = response.status_code, response.text
        try:
            error = response.json()["error"]
            self.kind, self.message = error["type"], str(error["message"])[:1000]
        except (ValueError, TypeError, LookupError):  # vLLM's control routes, and proxies, do not use OpenAI's shape
            self.kind, self.message = None, self.body[:300]
        super().__init__(f"{path} answered {self.status} ({self.message})")


def new_client(
    address: str, token: str | None, timeout: float | httpx2.Timeout, *, use_proxy: bool = False
) -> httpx2.AsyncClient:
    """By default it ignores proxy variables: a proxy meant for the internet must not see the token or the prompts."""
    return httpx2.AsyncClient(
        base_url=address,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=timeout,
        limits=httpx2.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS),
        verify=_certificates(),
        trust_env=use_proxy,
    )


async def with_retries(
    path: str,
    send: Send,
    read: Callable[[httpx2.Response], Result],
    retries: int,
    also_retried: Collection[int] = (),
    patience: float = 0.0,
) -> Result:
    """Sends a request and reads its answer. `path` names it in errors.

    It is sent again after no answer, an answer that `read` cannot use, a timeout (408), a rate limit (429), a server's
    error (5xx), or a status in `also_retried`. Rate limits use up no retries for the first `patience` seconds.
    """
    for attempt in range(retries + 1):
        if attempt:
            await asyncio.sleep(min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE))
        try:
            response = await _wait_out_limit(send, patience)
            if response.is_success:
                return read(response)
        except httpx2.RequestError as error:
            fault = f"{path} got no answer ({str(error) or type(error).__name__})"
        except (ValueError, TypeError, LookupError) as error:
            fault = f"its answer to {path} is unusable ({error})"
        else:
            rejection = RejectedError(path, response)
            if not response.is_server_error and response.status_code not in (408, 429, *also_retried):
                raise rejection
            fault = str(rejection)
    raise HttpError(fault)


async def _wait_out_limit(send: Send, patience: float) -> httpx2.Response:
    """Pauses for at least as long as `Retry-After` asks, and a random while more, so that requests return apart."""
    pause = FIRST_PAUSE
    while (response := await send()).status_code == httpx2.codes.TOO_MANY_REQUESTS and patience > 0:
        asked = response.headers.get("retry-after", "")
        seconds = max(pause, float(asked) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked) else 0) * _JITTER.uniform(
            1, 1.25
        )
        await asyncio.sleep(min(seconds, patience))
        pause, patience = min(2 * pause, LONGEST_PAUSE), patience - seconds
    return response


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Read once, since that takes longer than a request."""
    return httpx2.create_ssl_context()
