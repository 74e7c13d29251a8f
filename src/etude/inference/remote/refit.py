"""Gives the servers new weights. Completions may be under way."""

import asyncio
import shutil
from pathlib import Path
from typing import Protocol

from etude.core.errors import EtudeError
from etude.inference.remote.pool import Pool, Server
from etude.models.policy import Policy

ADAPTER_NAME = "etude"


class Refit(Protocol):
    async def send(self, label: str) -> None:
        """Leaves every live server with the policy's weights, under this label. Every process calls it."""

    def close(self) -> None: ...


class FolderRefit:
    """An adapter, or all the weights, through a folder that the servers can read at the same path."""

    def __init__(self, policy: Policy, pool: Pool, folder: Path) -> None:
        self._policy, self._pool, self._folder = policy, pool, folder

    async def send(self, label: str) -> None:
        # vLLM keys an adapter's cached prefixes by its path, so each version has its own.
        path = self._folder / label
        try:
            await asyncio.to_thread(self._policy.save, path)  # episodes may be under way
        except OSError as error:
            raise EtudeError(f"The servers' weights could not be written to {path}: {error}") from error

        async def refit(server: Server) -> None:
            await pause(server)
            try:
                await self._load(server, str(path))
            except EtudeError:
                await server.post("/resume")  # it may be another run's, whose requests would wait for ever
                raise
            await resume(server, label)

        await self._pool.lead(refit)
        if self._policy.ranks.is_leader:  # the newest stays, since vLLM may evict an adapter and read it again
            for older in set(self._folder.iterdir()) - {path}:
                await asyncio.to_thread(shutil.rmtree, older, ignore_errors=True)

    def close(self) -> None:
        if self._policy.ranks.is_leader:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _load(self, server: Server, path: str) -> None:
        if self._policy.adapter:
            body = {"lora_name": ADAPTER_NAME, "lora_path": path, "load_inplace": True}
            await server.post("/v1/load_lora_adapter", body)
        else:
            await server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})


async def pause(server: Server) -> None:
    await server.post("/pause?mode=keep")


async def resume(server: Server, label: str) -> None:
    # Held requests compute their keys again, so that no later token rests on the old weights' cache.
    await server.post("/reset_prefix_cache?reset_running_requests=true")
    await server.post("/update_weight_version", {"new_version": label})
    await server.post("/resume")
