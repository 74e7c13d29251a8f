"""Gives the servers new weights, through a folder or by NCCL. Completions may be under way."""

import asyncio
import functools
import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from etude.core.errors import EtudeError
from etude.inference.remote.pool import DroppedError, Pool, Server
from etude.inference.remote.wire import Json
from etude.models.hardware import enter_device
from etude.models.policy import Policy
from etude.models.sharding import whole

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


class NcclRefit:
    """By vLLM's own NCCL transfer: the leader broadcasts each weight to every worker of every server."""

    def __init__(self, policy: Policy, pool: Pool) -> None:
        self._policy, self._pool = policy, pool
        self._engine: Any = None
        self._members: list[Server] = []

    async def send(self, label: str) -> None:
        paused = await self._pool.lead(pause)  # which also finds the dead, before a broadcast can wait for them
        if self._members != list(paused):
            await self._regroup()
        await self._on_thread(self._engine.send_weights)
        await self._pool.lead(lambda server: resume(server, label))

    def close(self) -> None:
        if self._engine:
            self._engine.shutdown()
            self._engine = None

    async def _regroup(self) -> None:
        """Forms a new NCCL group of the leader and the live servers."""
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
        from vllm.utils.network_utils import get_ip, get_open_port

        async def release(server: Server) -> int:
            await server.post("/shutdown_weight_transfer_engine")  # from this group, or an earlier run's
            return await server.get("/get_world_size?include_dp=true", lambda answer: int(answer["world_size"]))

        self.close()
        sizes = await self._pool.lead(release)
        self._members = list(sizes)
        host, port = self._policy.ranks.on_leader(lambda: (get_ip(), get_open_port()))
        group = NCCLTrainerInitInfo(
            master_address=host, master_port=port, world_size=1 + sum(sizes.values()), rank=self._policy.ranks.rank
        )
        client = Receivers(sizes, asyncio.get_running_loop())
        self._engine = await self._on_thread(
            lambda: WeightTransferTrainerFactory.trainer_init(group, client=client, source=_source(self._policy))
        )

    async def _on_thread(self, work: Callable[[], Any]) -> Any:
        """vLLM's engine blocks, while the event loop must carry its requests."""

        def on_device() -> Any:
            enter_device(self._policy.device)
            return work()

        try:
            return await asyncio.to_thread(on_device)
        except EtudeError as error:
            if self._policy.ranks.size == 1:
                raise
            # Only the leader knows, and the others may be gathering a weight. To save, it would wait for them for ever.
            raise ConnectionError(str(error)) from error


class Receivers:
    """vLLM's `VLLMWeightSyncClient`, for several servers in one group. It is called from other threads."""

    def __init__(self, sizes: Mapping[Server, int], loop: asyncio.AbstractEventLoop) -> None:
        self._offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        self._loop = loop

    def init_weight_transfer_engine(self, init_info: Json) -> None:
        first = init_info["rank_offset"]
        self._post(
            "/init_weight_transfer_engine", lambda offset: {"init_info": init_info | {"rank_offset": first + offset}}
        )

    def start_weight_update(self) -> None:
        self._post("/start_weight_update", lambda _: None)

    def update_weights(self, update_info: Json) -> None:
        self._post("/update_weights", lambda _: {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("/finish_weight_update", lambda _: {"weight_version": weight_version})

    def _post(self, path: str, body: Callable[[int], Json | None]) -> None:
        """To all at once, since each blocks until the whole group has joined."""
        posts = (server.post(path, body(offset), repeatable=False) for server, offset in self._offsets.items())
        try:
            for future in [asyncio.run_coroutine_threadsafe(post, self._loop) for post in posts]:
                future.result()
        except DroppedError:
            raise EtudeError("A server failed during a transfer of weights. Restart the servers, and resume.") from None


def checkpoint_weights(policy: Policy) -> Iterator[tuple[str, Tensor]]:
    """Every weight as a checkpoint holds it, which is what vLLM loads: fused experts come apart."""
    module: Any = policy.network.module
    for name, weight in module.named_parameters():
        yield from revert_weight_conversion(module, {name: whole(weight).to(policy.dtype)}).items()


def _source(policy: Policy) -> Any:
    from vllm.distributed.weight_transfer import ParamMeta, WeightSource

    class Source(WeightSource):  # type: ignore[misc]
        @functools.cached_property
        def metadata(self) -> list[Any]:
            return [ParamMeta(name, weight.dtype, tuple(weight.shape)) for name, weight in self.iter_full()]

        def iter_full(self) -> Iterator[tuple[str, Tensor]]:
            return ((name, weight.contiguous()) for name, weight in checkpoint_weights(policy))

    return Source()
