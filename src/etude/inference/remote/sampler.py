"""A `Sampler` whose completions come from a pool of servers."""

import asyncio
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from etude.core.blocks import BlockPlan, Denoising
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.needs import Needs
from etude.core.protocols import Generation, Request
from etude.core.views import MASK, View
from etude.inference.remote import wire
from etude.inference.remote.pool import Pool, Server
from etude.inference.remote.refit import ADAPTER_NAME, FolderRefit, NcclRefit, Refit
from etude.inference.remote.settings import Servers
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy

PROBE_TEMPERATURE = 1.5
"""Not 1, so that log-probs taken before the temperature show. High, so that unlikely tokens are compared too."""
_PROMPT = "name a river."
_SAMPLES, _TOKENS = 4, 16


class RemoteSampler:
    """The servers say which weights drew each token, by the label that their last refit gave them.

    A label names this launch as well as the version, which exposes a server that has restarted or joined another run.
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
            await self._pool.everywhere(self._connect)
        await self._refit.send(f"{self._launch}-{version}")
        if not self._has_started:
            refuse_disagreement(self._policy, await self._pool.lead(self._probe), self._settings.tolerance)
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
        # A canvas's steps depend on the length asked for, so the server cuts it to the context.
        room = None if self._denoises else renderer.context - len(request.prompt)
        body = wire.request_body(request, ADAPTER_NAME if self._policy.adapter else None, renderer.stop_tokens, room)
        if server.is_etude:
            body["etude"], server.ended = wire.extension(request, server.ended), []
        elif request.records_supports:
            body |= wire.support_fields(request.decoding, self._policy.network.vocabulary)
        return await server.complete(body, lambda choice: wire.generation(choice, request, version))

    async def _connect(self, server: Server) -> None:
        await server.connect()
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
        requests = probes(self._policy)
        if self._training.truncates:  # so that a server which cannot list what it kept is refused before the first step
            brief = self._training.model_copy(update={"max_tokens": 1})
            await self._ask(replace(requests[0], decoding=brief, needs=Needs(supports=True)), server)
        return await asyncio.gather(*(self._ask(request, server) for request in requests))


def probes(policy: Policy) -> list[Request]:
    """The requests by which each server is compared with the learner at start-up."""
    prompt = policy.renderer.encode_prompt(_PROMPT)[: policy.renderer.context // 2]
    decoding, plan = Decoding(max_tokens=_TOKENS, temperature=PROBE_TEMPERATURE), None
    if isinstance(policy.network, DiffusionNetwork):  # in a single pass, so that one view holds every log-prob
        decoding, plan = decoding.model_copy(update={"steps": 1}), BlockPlan(_TOKENS)
    return [Request(prompt, decoding, seed, plan) for seed in range(_SAMPLES)]


@torch.no_grad()
def refuse_disagreement(policy: Policy, answers: Mapping[Server, Sequence[Generation]], tolerance: float) -> None:
    """Refuses a server whose answers to the `probes` have other log-probs than the learner gives them.

    `answers` must be the same in every process.
    """
    requests = probes(policy)
    for server, generations in answers.items():
        theirs = torch.tensor([logprob for generation in generations for logprob in generation.logprobs])
        gap = torch.inf
        if all(0 <= token < policy.network.vocabulary for each in generations for token in each.tokens):
            ours = torch.cat([scores.logprobs for scores in policy.score(list(map(_view, requests, generations)))])
            gap = (ours.cpu() - theirs).abs().mean().item()
        if not gap <= tolerance:
            raise EtudeError(
                f"The log-probs of the server {server.address} differ from the learner's by {gap:.3g} a token, where "
                f"servers.tolerance is {tolerance:g}. It must hold the model that the run started from, at a like "
                "precision, and vLLM must be started with --logprobs-mode processed_logprobs."
            )


def _view(request: Request, generation: Generation) -> View:
    tokens, trace = generation.tokens, generation.extras.get(Denoising)
    seen, block_size = ((MASK,) * len(trace.canvas), trace.block_size) if trace else (tokens, None)
    return View(request.prompt, seen, tuple(range(len(tokens))), tokens, PROBE_TEMPERATURE, block_size=block_size)
