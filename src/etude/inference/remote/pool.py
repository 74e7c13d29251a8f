"""The servers of a job: which of them are live, and which one gets each request."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from etude.core.distributed import ProcessGroup
from etude.core.errors import EtudeError
from etude.core.protocols import Request
from etude.inference.remote.client import DroppedError, Server
from etude.inference.remote.job import Cancellable

Result = TypeVar("Result")

PROMPT_AFFINITY = 16
"""A server at work on the same prompt is preferred until it is this many requests busier than another."""


class NoServerError(EtudeError):
    """Every server has been dropped."""


class Pool:
    """Balances requests over the live servers. An episode stays on the server that holds its cache."""

    def __init__(self, servers: Sequence[Server], ranks: ProcessGroup, cancellable: Cancellable) -> None:
        self.servers = servers
        self.is_strict = True
        """Whether one server's refusal stops the job. Otherwise that server is dropped, if another has complied."""
        self._ranks = ranks
        self._cancellable = cancellable
        self._episode_servers: dict[int, Server] = {}
        self._prompts: Counter[tuple[Server, int]] = Counter()

    def live(self) -> list[Server]:
        """Those that may be asked for completions."""
        return [server for server in self.servers if server.fault is None and not server.is_joining]

    def dropped(self) -> list[Server]:
        return [server for server in self.servers if server.fault]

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
        """Every process does its `work`, if it has any, on all servers but the dropped. Each gets the leader's results.

        A server that any process has dropped is then dropped by all, so that none samples from one that missed a refit.
        """
        results, faults = await self._agree(work)
        if len(faults) == len(self.servers):
            raise self.exhausted()
        return {server: results[server.address] for server in self.servers if server.address not in faults}

    async def lead(self, work: Callable[[Server], Awaitable[Result]]) -> dict[Server, Result]:
        """`everywhere`, for work that one process does for all."""
        return await self.everywhere(work if self._ranks.is_leader else None)

    async def recall(self, is_back: Callable[[Server], Awaitable[bool]]) -> None:
        """Has each dropped server join again, in every process, if the leader finds that it is back."""

        async def look() -> list[bool]:
            return await asyncio.gather(*map(is_back, dropped)) if self._ranks.is_leader else []

        _, faults = await self._agree(None)
        if not (dropped := [server for server in self.servers if server.address in faults]):
            return
        are_back, *_ = await self._ranks.gather_async(self._cancellable(look()))
        for server in itertools.compress(dropped, are_back):
            server.recall()
        if not any(are_back) and len(dropped) == len(self.servers):
            raise self.exhausted()

    def forget(self, episode: int) -> None:
        if (server := self._episode_servers.pop(episode, None)) and server.is_etude:
            server.ended.append(episode)

    def exhausted(self) -> NoServerError:
        faults = (f"  {server.address}: {server.fault}" for server in self.servers)
        return NoServerError(
            "\n".join(["No server is left:", *faults, "Once that is mended, the same command resumes."])
        )

    async def close(self) -> None:
        for server in self.servers:
            await server.close()

    async def _agree(
        self, work: Callable[[Server], Awaitable[Result]] | None
    ) -> tuple[dict[str, Result], dict[str, str]]:
        """The leader's results and all processes' faults, by address."""
        reports = await self._ranks.gather_async(self._cancellable(self._on_each(work)))
        faults = {address: fault for _, seen in reports for address, fault in seen.items()}
        for server in self.servers:
            if server.address in faults:
                server.drop(faults[server.address])
        return reports[0][0], faults

    async def _on_each(
        self, work: Callable[[Server], Awaitable[Result]] | None
    ) -> tuple[dict[str, Result], dict[str, str]]:
        results = {}
        if work:
            servers = [server for server in self.servers if server.fault is None]
            outcomes = dict(
                zip(servers, await asyncio.gather(*map(work, servers), return_exceptions=True), strict=True)
            )
            results = {server.address: each for server, each in outcomes.items() if not isinstance(each, BaseException)}
            for server, outcome in outcomes.items():
                if isinstance(outcome, EtudeError) and results and not self.is_strict:
                    server.drop(str(outcome))
                elif isinstance(outcome, BaseException) and not isinstance(outcome, DroppedError):
                    raise outcome
        return results, {server.address: server.fault for server in self.servers if server.fault}

    def _choose(self, prompt: int, episode: int | None) -> Server:
        if not (live := self.live()):
            raise self.exhausted()
        if episode in self._episode_servers and self._episode_servers[episode] in live:
            return self._episode_servers[episode]
        first = self._ranks.rank % len(live)  # so that the processes do not all break ties alike
        best = min(
            live[first:] + live[:first],
            key=lambda server: server.load - PROMPT_AFFINITY * ((server, prompt) in self._prompts),
        )
        if episode is not None:
            self._episode_servers[episode] = best
        return best
