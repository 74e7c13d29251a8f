"""Runs the vLLM servers that etude starts, and starts again any that dies or freezes."""

import asyncio
import contextlib
import secrets
import shutil
from collections.abc import Awaitable, Callable

import torch

from etude.core.errors import EtudeError
from etude.inference.remote import launching
from etude.inference.remote.client import POLL_SECONDS, DroppedError, Server
from etude.inference.remote.job import Job
from etude.inference.remote.process import VllmProcess
from etude.inference.remote.settings import Servers
from etude.models.policy import Policy

MOST_RESTARTS = 2
"""Of one server between two refits, so that a request which crashes it cannot hold the job for ever."""
_REMEDIES = {
    "To serve at least one request": "Its cache must hold one whole context, so set model.context lower.",
    "available Mamba cache": "Set sampler_batch lower.",
}
"""By words in vLLM's error, whose own advice names its flags."""


def _remedy(cause: str) -> str:
    return "".join(f"\n{remedy}" for words, remedy in _REMEDIES.items() if words in cause)


class Supervisor:
    """Every process has one, and has a client of every server. It runs only the servers that it owns."""

    def __init__(self, policy: Policy, settings: Servers, job: Job, batch_size: int) -> None:
        assert settings.vllm
        self._policy, self._settings, self._job, self._batch_size = policy, settings, job, batch_size
        self._vllm = settings.vllm
        self._folder = job.folder / "vllm"
        self._key = policy.ranks.on_leader(secrets.token_urlsafe)
        self._placements = launching.place(settings.vllm, policy)
        self.servers = [Server(each.address, self._key, settings, job.warn) for each in self._placements]
        self.is_on_loopback = all(each.host == launching.LOOPBACK for each in self._placements)
        self.sleeps = settings.vllm.shares_gpus and not job.lag
        """Whether the servers and the learner take turns on the GPUs."""
        self.given_up: set[Server] = set()
        self._processes: dict[Server, VllmProcess] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._restarts: dict[Server, int] = {}
        self._starting: set[Server] = set()
        self._may_start = True

    async def start(self) -> None:
        """Returns when every server answers. Every process calls it."""
        policy, job = self._policy, self._job
        model = launching.starting_model(policy, job, self._folder / "model")
        memory = launching.memory_share(self._vllm, policy, job)
        flags = launching.flags(self._settings, policy, job, self._batch_size, memory)
        environment = launching.environment(self._vllm, self._key, self._settings.timeout)
        job.note(f"Starting vLLM, which can take minutes. Its log is in {self._folder}.")
        for number, (server, placement) in enumerate(zip(self.servers, self._placements, strict=True)):
            if placement.owner == policy.ranks.rank:
                command = launching.command(self._vllm, placement, model, flags)
                log = self._folder / f"server-{number}.log"
                self._processes[server] = VllmProcess(command, environment, log)

        async def start_own(server: Server) -> None:
            if cause := await self._start(server):
                raise EtudeError(f"The server {server.address} did not start: {cause}{_remedy(cause)}")

        starts = [asyncio.create_task(start_own(server)) for server in self._processes]
        try:
            await policy.ranks.gather_async(job.cancellable(asyncio.gather(*starts)))
        finally:
            for start in starts:
                start.cancel()

    def keep_running(self, catch_up: Callable[[Server], Awaitable[None]]) -> None:
        """From now on a server that fails is started again, and is then given to `catch_up`."""
        self._keepers = [asyncio.create_task(self._keep(server, catch_up)) for server in self._processes]

    def note_deaths(self) -> None:
        for server, process in self._processes.items():
            if failure := process.failure():
                server.drop(failure)

    async def before_learning(self) -> None:
        """A server sizes its cache as it starts, so none may start while the learner is using the same GPUs."""
        self._may_start = False
        while self._starting:
            await asyncio.sleep(POLL_SECONDS)

    def before_refit(self) -> None:
        if self.sleeps and self._policy.device.type != "cpu":
            torch.accelerator.empty_cache()
        self._may_start = True
        self._restarts.clear()
        self.note_deaths()

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*(asyncio.to_thread(process.stop) for process in self._processes.values()))
        if self._policy.ranks.is_leader:
            shutil.rmtree(self._folder / "model", ignore_errors=True)

    async def _start(self, server: Server) -> str | None:
        process = self._processes[server]
        process.start()
        return await server.wait_until_up(process.failure)

    async def _keep(self, server: Server, catch_up: Callable[[Server], Awaitable[None]]) -> None:
        process = self._processes[server]
        while server not in self.given_up:
            await asyncio.sleep(POLL_SECONDS)
            self.note_deaths()
            # One that was dropped but still answers rejoins at the next refit.
            if not server.fault or await server.label(self._settings.silence / 5) is not None:
                continue
            await asyncio.to_thread(process.stop)
            while not self._may_start:
                await asyncio.sleep(POLL_SECONDS)
            self._restarts[server] = self._restarts.get(server, 0) + 1
            if self._restarts[server] > MOST_RESTARTS:
                self.given_up.add(server)
                return
            self._job.note(f"Starting the server {server.address} again.")
            self._starting.add(server)
            try:
                if cause := await self._start(server):
                    raise EtudeError(cause)
                with contextlib.suppress(DroppedError):
                    await catch_up(server)
            except (EtudeError, OSError) as error:
                server.fault = f"it failed, and then could not be started again: {error}"
                self._job.warn(f"The server {server.address} is given up: {error}")
                self.given_up.add(server)
                await asyncio.to_thread(process.stop)
            finally:
                self._starting.discard(server)
