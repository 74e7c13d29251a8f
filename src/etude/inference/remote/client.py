"""The client of one server: its requests and their retries, and noticing that it has died or frozen."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import httpx2

from etude.core.errors import DivergedError, EtudeError
from etude.core.threads import wait_among
from etude.data import http
from etude.inference.remote.settings import TOKEN_VARIABLE, Servers
from etude.inference.remote.wire import Json

Result = TypeVar("Result")

OLDEST_VLLM = (0, 33)
"""The oldest release whose source etude was checked against."""
POLL_SECONDS = 0.25
_REMEDIES = {
    "sample logprobs": "Start vLLM with --max-logprobs at twice sampling.top_k, or more.",
    "max_lora_rank": "Start vLLM with a --max-lora-rank of at least model.lora.rank.",
    "update did not load": "etude trains only the text model, so start vLLM with --language-model-only.",
    "mixed-moe-lora-format": "Start vLLM with --enable-mixed-moe-lora-format.",
}
"""By words in vLLM's message."""
_NO_ROUTE = (
    "vLLM needs VLLM_SERVER_DEV_MODE=1 and, for an adapter, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora."
)


class DroppedError(Exception):
    """The server is out of the pool, and its work must go to another."""


class Server:
    """A server is dropped when a request has used up its retries, or when it gives no sign of life."""

    def __init__(self, address: str, token: str | None, settings: Servers, warn: Callable[[str], None]) -> None:
        self.address = address
        self.is_etude = False
        self.load = 0
        """How many of this process's completions are waiting or running there."""
        self.ended: list[int] = []
        """Episodes that it has yet to be told are over."""
        self.fault: str | None = None
        """Why it was dropped."""
        self.is_joining = False
        """It has come back and takes weights, but gets no completions until it has been checked."""
        self._settings = settings
        self._warn = warn
        self._open: set[asyncio.Task[httpx2.Response]] = set()
        self._watcher: asyncio.Task[None] | None = None
        self._excuses = 0
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._client = http.new_client(address, token, httpx2.Timeout(None, connect=settings.silence))

    async def wait_until_up(self, failure: Callable[[], str | None] = lambda: None) -> str | None:
        """Returns why it did not come up, if it did not. `failure` tells that its process has ended."""
        deadline = time.monotonic() + self._settings.timeout
        while not await self.is_up():
            if cause := failure():
                return cause
            if time.monotonic() > deadline:
                return f"it did not start within {self._settings.timeout:g} seconds, which is servers.timeout"
            await asyncio.sleep(POLL_SECONDS)
        return None

    async def is_up(self) -> bool:
        # vLLM binds its port long before it answers there, so a check must not wait for long.
        with contextlib.suppress(httpx2.RequestError):
            return not (await self._client.get("/health", timeout=min(5, self._settings.timeout))).is_server_error
        return False

    async def identify(self) -> None:
        """Learns whether it is etude or vLLM."""
        version, self.is_etude = await self.get("/version", lambda about: (str(about["version"]), "etude" in about))
        if not self.is_etude and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VLLM:
            oldest = ".".join(map(str, OLDEST_VLLM))
            raise EtudeError(f"The server {self.address} is vLLM {version}. Upgrade it to {oldest} or later.")

    async def label(self, seconds: float) -> str | None:
        """What its weights are called, or None if it does not say in time. A dropped server can be asked."""
        with contextlib.suppress(httpx2.HTTPError, ValueError, TypeError, LookupError):
            response = await self._client.get("/weight_info", timeout=seconds)
            return str(response.raise_for_status().json()["weight_version"])
        return None

    async def get(self, path: str, read: Callable[[Any], Result]) -> Result:
        return await self._call(path, lambda: self._send("GET", path, None), lambda response: read(response.json()))

    async def post(self, path: str, body: Json | None = None) -> None:
        await self._call(path, lambda: self._send("POST", path, body), lambda _: None)

    async def move_weights(self, path: str, body: Json | None = None) -> None:
        """A post that may take long and is not repeated. vLLM gives its reason for refusing one with a 500."""
        async with self.working():
            try:
                response = await self._send("POST", path, body)
            except httpx2.RequestError as error:
                raise self.drop(f"{path} got no answer ({str(error) or type(error).__name__})") from None
        if not response.is_success:
            raise self._explain(path, http.RejectedError(path, response))

    async def complete(self, body: Json, read: Callable[[Json], Result]) -> Result:
        path = "/v1/completions"
        self.load += 1
        try:
            async with self._semaphore:
                return await self._call(
                    path, lambda: self._send("POST", path, body), lambda response: read(response.json()["choices"][0])
                )
        finally:
            self.load -= 1

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """While vLLM's engine loads weights or compiles kernels, only its front end can give a sign of life."""
        self._excuses += 1
        try:
            yield
        finally:
            self._excuses -= 1

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """`excused`, for at most `servers.timeout`."""
        try:
            with self.excused():
                async with asyncio.timeout(self._settings.timeout):
                    yield
        except TimeoutError:
            raise self.drop(f"it was busy for {self._settings.timeout:g} seconds, which is servers.timeout") from None

    def drop(self, fault: str) -> DroppedError:
        if self.fault is None:
            self.fault, self.is_joining = fault, False
            self._warn(f"The server {self.address} is dropped: {fault.removesuffix('.')}.")
            for task in self._open:
                task.cancel()
        return DroppedError()

    def recall(self) -> None:
        self.fault, self.is_joining = None, True

    def admit(self) -> None:
        self.fault, self.is_joining = None, False
        self._warn(f"The server {self.address} has rejoined.")

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        await self._client.aclose()

    async def _call(self, path: str, send: http.Send, read: Callable[[httpx2.Response], Result]) -> Result:
        lost_adapter = [404] if path == "/v1/completions" else []  # which may be this server's fault alone
        try:
            return await http.with_retries(path, send, read, self._settings.retries, lost_adapter)
        except http.RejectedError as error:
            raise self._explain(path, error) from None
        except http.HttpError as error:
            raise self.drop(str(error)) from None

    async def _send(self, method: str, path: str, body: Json | None) -> httpx2.Response:
        """Waits for as long as the server gives signs of life."""
        if self.fault:
            raise DroppedError
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        task = await wait_among(self._open, self._client.request(method, path, json=body))
        if task.cancelled():
            raise DroppedError
        return task.result()

    async def _watch(self) -> None:
        silence = self._settings.silence
        while True:
            await asyncio.sleep(0.2 * silence)
            if not (waiting := set(self._open)):
                return
            # It is asked twice, since the first wait also runs out if this process is the one that stood still.
            is_frozen = await self._is_silent(0.7 * silence) and await self._is_silent(0.1 * silence)
            if is_frozen and waiting & self._open:
                self.drop(f"it gave no sign of life for {silence:g} seconds, which is servers.silence")

    async def _is_silent(self, seconds: float) -> bool:
        # vLLM's front end answers /health by itself, even when the engine behind it has frozen.
        path = "/health" if self._excuses else "/is_paused"
        try:
            await self._client.get(path, timeout=seconds)
        except httpx2.RequestError as error:
            is_excused = self._excuses and path != "/health"
            return isinstance(error, httpx2.TimeoutException) and not is_excused
        return False

    def _explain(self, path: str, error: http.RejectedError) -> EtudeError:
        if error.kind == DivergedError.__name__:
            return DivergedError(error.message)
        remedy = next((remedy for words, remedy in _REMEDIES.items() if words in error.body), "")
        if error.status == 401:
            remedy = f"Set {TOKEN_VARIABLE} to the server's token."
        elif error.status == 404 and not self.is_etude:
            remedy = _NO_ROUTE if error.kind is None else "It must see the job's folder at the same path."
        refusal = f"The server {self.address} refuses {path} with {error.status}: {error.message} {remedy}"
        return EtudeError(refusal.strip())
