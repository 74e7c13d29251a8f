"""A `Sampler` whose completions come from a pool of servers."""

import asyncio
import functools
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.needs import Needs
from etude.core.protocols import Generation, Request
from etude.inference.remote import agreement, wire
from etude.inference.remote.nccl import NcclRefit
from etude.inference.remote.pool import Pool, Server
from etude.inference.remote.refit import ADAPTER_NAME, FolderRefit, Refit
from etude.inference.remote.settings import Servers
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy


class RemoteSampler:
    """The servers say which weights drew each token, by the label that their last refit gave them.

    A label names this launch as well as the version, which unmasks a server that has restarted or joined another run.
    """

    def __init__(
        self, policy: Policy, settings: Servers, folder: Path, warn: Callable[[str], None], training: Decoding
    ) -> None:
        """`folder` is where refits are written, and may hold nothing else. `training` is the run's `sampling`."""
        self._training = training
        self._policy = policy
        self._settings = settings
        self._denoises = isinstance(policy.network, DiffusionNetwork)
        self._pool = pool = Pool(settings, policy.ranks, warn)
        self._refit: Refit = NcclRefit(policy, pool) if settings.refit == "nccl" else FolderRefit(policy, pool, folder)
        self._launch = policy.ranks.on_leader(lambda: secrets.token_hex(4))
        self._has_started = False

    async def sample(self, request: Request) -> Generation:
        return await self._pool.anywhere(request, functools.partial(self._ask, request))

    def forget(self, episode: int) -> None:
        self._pool.forget(episode)

    async def refresh(self, version: int) -> None:
        if not self._has_started:
            await self._pool.everywhere(self._meet)
        await self._refit.send(f"{self._launch}-{version}")
        if not self._has_started:
            agreement.refuse_disagreement(self._policy, await self._pool.lead(self._probe), self._settings.tolerance)
            self._has_started = True

    async def aclose(self) -> None:
        self._refit.close()
        await self._pool.close()

    async def _ask(self, request: Request, server: Server) -> Generation:
        def version(label: str) -> int:
            launch, _, number = str(label).partition("-")
            if launch != self._launch:
                raise server.drop("it no longer holds this run's weights, so it has restarted or another run uses it")
            return int(number)

        renderer = self._policy.renderer
        # A canvas is paced by the length asked for, so its server does the cutting.
        room = None if self._denoises else renderer.context - len(request.prompt)
        body = wire.question(request, ADAPTER_NAME if self._policy.adapter else None, renderer.stop_tokens, room)
        if server.is_etude:
            body["etude"], server.ended = wire.extension(request, server.ended), []
        elif request.records_supports:
            body |= wire.support_question(request.decoding, self._policy.network.vocabulary)
        return await server.complete(body, lambda choice: wire.generation(choice, request, version))

    async def _meet(self, server: Server) -> None:
        await server.meet()
        if server.is_etude and self._settings.refit == "nccl":
            raise EtudeError(f"{server.address} is `etude serve`, which loads from a folder. Remove servers.refit.")
        if self._denoises and not server.is_etude:
            raise EtudeError(f"{server.address} is vLLM, which cannot sample a diffusion model. Use `etude serve`.")
        if self._training.truncates and not self._training.top_k and not server.is_etude:
            raise EtudeError(
                f"{server.address} is vLLM, which can list the tokens that sampling.top_p or sampling.min_p kept only "
                "if their number is bounded. Set sampling.top_k too, such as to 50."
            )

    async def _probe(self, server: Server) -> list[Generation]:
        context = await server.get("/v1/models", lambda models: int(models["data"][0]["max_model_len"]))
        if context < self._policy.renderer.context:
            raise EtudeError(
                f"The server {server.address} holds {context} tokens, and the run's context is "
                f"{self._policy.renderer.context}. Set model.context={context}, or raise the server's limit."
            )
        probes = agreement.probes(self._policy)
        if self._training.truncates:  # so that a server which cannot list what it kept is refused before the first step
            brief = self._training.model_copy(update={"max_tokens": 1})
            await self._ask(replace(probes[0], decoding=brief, needs=Needs(supports=True)), server)
        return await asyncio.gather(*(self._ask(request, server) for request in probes))
