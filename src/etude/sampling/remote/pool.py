"""The servers of a run, and which of them gets a request."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from etude.core.errors import EtudeError
from etude.core.protocols import Request
from etude.core.world import World
from etude.sampling.remote.server import DroppedError, Server
from etude.sampling.remote.settings import Servers

Result = TypeVar("Result")

SHARING_WORTH = 16
"""A server at work on the same prompt is preferred until it is this many requests busier than another."""


class Pool:
    def __init__(self, settings: Servers, world: World, warn: Callable[[str], None]) -> None:
        self._servers = [Server(address, settings, warn) for address in settings.addresses]
        self._world = world
        self._homes: dict[int, Server] = {}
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
        reports = await self._world.join(self._on_each(work))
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
        return await self.everywhere(work if self._world.is_leader else None)

    def forget(self, episode: int) -> None:
        if (home := self._homes.pop(episode, None)) and home.is_etude:
            home.ended.append(episode)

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
        if episode in self._homes and self._homes[episode].fault is None:
            return self._homes[episode]
        live = self.live()
        first = self._world.rank % len(live)  # so that the processes do not all break ties alike
        best = min(
            live[first:] + live[:first],
            key=lambda server: server.load - SHARING_WORTH * ((server, prompt) in self._prompts),
        )
        if episode is not None:
            self._homes[episode] = best
        return best
