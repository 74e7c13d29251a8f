"""The HTTP client and the retry policy for every model server: rollout servers, endpoints and judges."""

import asyncio
import functools
import ssl
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

import httpx2

Result = TypeVar("Result")
Send = Callable[[], Awaitable[httpx2.Response]]

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0
"""Seconds before a retry. The pause doubles each time."""
_IDLE_SECONDS = 2.0  # under the 5 after which uvicorn closes a connection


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
) -> Result:
    """Sends a request and reads its answer. `path` names it in errors.

    It is sent again after no answer, an answer that `read` cannot use, a timeout (408), a rate limit (429), a server's
    error (5xx), or a status in `also_retried`.
    """
    for attempt in range(retries + 1):
        if attempt:
            await asyncio.sleep(min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE))
        try:
            response = await send()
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


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Read once, since that takes longer than a request."""
    return httpx2.create_ssl_context()
