"""The trainer's clients of its servers, and the choice of a server for each request."""

import asyncio
import contextlib
import functools
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx2

from etude.core.distributed import ProcessGroup
from etude.core.errors import DivergedError, EtudeError
from etude.core.protocols import Request
from etude.data import http
from etude.inference.remote.settings import TOKEN_VARIABLE, Servers, read_token
from etude.inference.remote.wire import Json

Result = TypeVar("Result")

OLDEST_VLLM = (0, 33)
"""The oldest release whose source etude was checked against."""
_POLL_SECONDS = 0.25
_REMEDIES = {
    401: f"Set {TOKEN_VARIABLE} to the server's token.",
    404: "vLLM needs VLLM_SERVER_DEV_MODE=1 and, for an adapter, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora.",
}


class DroppedError(Exception):
    """The server is out of the pool, and its work must go to another."""


class Server:
    """The client of one server. When a request has used up its retries, the server is dropped for good."""

    def __init__(self, address: str, settings: Servers, warn: Callable[[str], None]) -> None:
        self.address = address
        self.is_etude = False
        self.load = 0
        """How many of this process's completions are waiting or running there."""
        self.ended: list[int] = []
        """Episodes that it has yet to be told are over."""
        self.fault: str | None = None
        """Why it was dropped."""
        self._settings = settings
        self._warn = warn
        self._open: set[asyncio.Task[httpx2.Response]] = set()
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._client = http.new_client(address, read_token(), httpx2.Timeout(None, connect=settings.timeout))

    async def connect(self) -> None:
        """Waits for the server to start, and learns whether it is etude or vLLM."""
        deadline = time.monotonic() + self._settings.timeout
        if not await self._is_healthy():
            self._warn(f"Waiting up to {self._settings.timeout:g} seconds for the server {self.address}.")
            while not await self._is_healthy():
                if time.monotonic() > deadline:
                    raise self.drop("it did not start within servers.timeout")
                await asyncio.sleep(_POLL_SECONDS)
        version, self.is_etude = await self.get("/version", lambda about: (str(about["version"]), "etude" in about))
        if not self.is_etude and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_VLLM:
            oldest = ".".join(map(str, OLDEST_VLLM))
            raise EtudeError(f"The server {self.address} is vLLM {version}. Upgrade it to {oldest} or later.")

    async def get(self, path: str, read: Callable[[Any], Result]) -> Result:
        return await self._call("GET", path, None, lambda response: read(response.json()), self._settings.retries)

    async def post(self, path: str, body: Json | None = None, *, repeatable: bool = True) -> None:
        await self._call("POST", path, body, lambda _: None, self._settings.retries if repeatable else 0)

    async def complete(self, body: Json, read: Callable[[Json], Result]) -> Result:
        def read_choice(response: httpx2.Response) -> Result:
            return read(response.json()["choices"][0])

        self.load += 1
        try:
            async with self._semaphore:
                return await self._call("POST", "/v1/completions", body, read_choice, self._settings.retries)
        finally:
            self.load -= 1

    def drop(self, fault: str) -> DroppedError:
        if self.fault is None:
            self.fault = fault
            self._warn(f"The server {self.address} is dropped: {fault}.")
            for task in self._open:
                task.cancel()
        return DroppedError()

    async def close(self) -> None:
        await self._client.aclose()

    async def _call(
        self, method: str, path: str, body: Json | None, read: Callable[[httpx2.Response], Result], retries: int
    ) -> Result:
        send = functools.partial(self._send, method, path, body)
        lost_adapter = [404] if path == "/v1/completions" else []  # which may be this server's fault alone
        try:
            return await http.with_retries(path, send, read, retries, lost_adapter)
        except http.RejectedError as error:
            raise self._explain(path, error) from None
        except http.HttpError as error:
            raise self.drop(str(error)) from None

    async def _send(self, method: str, path: str, body: Json | None) -> httpx2.Response:
        """Waits for as long as the server stays healthy."""
        if self.fault:
            raise DroppedError
        task = asyncio.create_task(self._client.request(method, path, json=body))
        self._open.add(task)
        try:
            while not (await asyncio.wait([task], timeout=self._settings.timeout))[0]:
                if not await self._is_healthy() and not task.done():
                    raise httpx2.ReadTimeout("nor did a health check")
        finally:
            self._open.discard(task)
            task.cancel()
        if task.cancelled():
            raise DroppedError
        return task.result()

    async def _is_healthy(self) -> bool:
        with contextlib.suppress(httpx2.RequestError):
            return not (await self._client.get("/health", timeout=self._settings.timeout)).is_server_error
        return False

    def _explain(self, path: str, error: http.RejectedError) -> EtudeError:
        """For a refusal that any server would repeat, and that therefore stops the run."""
        if error.kind == DivergedError.__name__:
            return DivergedError(error.message)
        remedy = _REMEDIES.get(error.status, "") if error.status == 401 or not self.is_etude else ""
        if "sample logprobs" in error.message:
            remedy = "Start vLLM with --max-logprobs at twice sampling.top_k, or more."
        refusal = f"The server {self.address} refuses {path} with {error.status}: {error.message} {remedy}"
        return EtudeError(refusal.strip())


PROMPT_AFFINITY = 16
"""A server at work on the same prompt is preferred until it is this many requests busier than another."""


class Pool:
    """Balances requests over the live servers. An episode stays on the server that holds its cache."""

    def __init__(self, settings: Servers, ranks: ProcessGroup, warn: Callable[[str], None]) -> None:
        self._servers = [Server(address, settings, warn) for address in settings.addresses]
        self._ranks = ranks
        self._episode_servers: dict[int, Server] = {}
        self._prompts: Counter[tuple[Server, int]] = Counter()

    def live(self) -> list[Server]:
        if live := [server for server in self._servers if server.fault is None]:
            return live
        raise self._exhausted()

    async def anywhere(self, request: Request, work: Callable[[Server], Awaitable[Result]]) -> Result:
        """Does `work` on the best server for the request, and on the next best if that one is dropped."""
        prompt = hash(request.prompt)
        while True:
            server = self._choose(prompt, request.episode)
            self._prompts[server, prompt] += 1
            try:
                with contextlib.suppress(DroppedError):
                    return await work(server)
            finally:
                self._prompts[server, prompt] -= 1
                if not self._prompts[server, prompt]:
                    del self._prompts[server, prompt]

    async def everywhere(self, work: Callable[[Server], Awaitable[Result]] | None) -> dict[Server, Result]:
        """Every process does its `work`, if it has any, on all servers. Each gets the leader's results.

        A server that any process has dropped is then dropped by all, so that none samples from one that missed a refit.
        """
        reports = await self._ranks.gather_async(self._on_each(work))
        results, _ = reports[0]
        faults = {address: fault for _, seen in reports for address, fault in seen.items() if fault}
        for server in self._servers:
            if server.address in faults:
                server.drop(faults[server.address])
        if len(faults) == len(self._servers):
            raise self._exhausted()
        return {server: results[server.address] for server in self._servers if server.address not in faults}

    async def lead(self, work: Callable[[Server], Awaitable[Result]]) -> dict[Server, Result]:
        """`everywhere`, for work that one process does for all."""
        return await self.everywhere(work if self._ranks.is_leader else None)

    def forget(self, episode: int) -> None:
        if (server := self._episode_servers.pop(episode, None)) and server.is_etude:
            server.ended.append(episode)

    async def close(self) -> None:
        for server in self._servers:
            await server.close()

    async def _on_each(
        self, work: Callable[[Server], Awaitable[Result]] | None
    ) -> tuple[dict[str, Result], dict[str, str | None]]:
        results = {}
        if work:
            servers = self.live()
            outcomes = await asyncio.gather(*map(work, servers), return_exceptions=True)
            for server, outcome in zip(servers, outcomes, strict=True):
                if not isinstance(outcome, BaseException):
                    results[server.address] = outcome
                elif not isinstance(outcome, DroppedError):
                    raise outcome
        return results, {server.address: server.fault for server in self._servers}

    def _exhausted(self) -> EtudeError:
        faults = (f"  {server.address}: {server.fault}" for server in self._servers)
        return EtudeError("\n".join(["No server is left:", *faults, "Start one, or change servers.addresses."]))

    def _choose(self, prompt: int, episode: int | None) -> Server:
        if episode in self._episode_servers and self._episode_servers[episode].fault is None:
            return self._episode_servers[episode]
        live = self.live()
        first = self._ranks.rank % len(live)  # so that the processes do not all break ties alike
        best = min(
            live[first:] + live[:first],
            key=lambda server: server.load - PROMPT_AFFINITY * ((server, prompt) in self._prompts),
        )
        if episode is not None:
            self._episode_servers[episode] = best
        return best
