"""A `Sampler` whose completions come from a pool of servers."""

import asyncio
import contextlib
import functools
import itertools
import re
import secrets
import time
from dataclasses import replace

from etude.core.errors import EtudeError
from etude.core.needs import Needs
from etude.core.protocols import Generation, Request
from etude.core.records import Tokens
from etude.core.replay import Routes
from etude.inference.remote import probe, wire
from etude.inference.remote.client import POLL_SECONDS, Server
from etude.inference.remote.job import Job
from etude.inference.remote.launching import LOOPBACK
from etude.inference.remote.pool import NoServerError, Pool
from etude.inference.remote.refit import ADAPTER_NAME, FolderRefit, NcclRefit
from etude.inference.remote.settings import Servers, read_token
from etude.inference.remote.supervisor import Supervisor
from etude.models.causal.routers import routed_layers
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy

TRIAL_VERSION = -1
_LABEL = re.compile(r"([0-9a-f]{8})-(-?\d+)")
_ROLL_CALL_SECONDS = 2.0


class RemoteSampler:
    """The servers say which weights drew each token, by the label that their last refit gave them.

    A label names this launch as well as the version, which exposes a server that has restarted or joined another run.
    """

    def __init__(self, policy: Policy, settings: Servers, job: Job, batch_size: int) -> None:
        self._policy, self._settings, self._job = policy, settings, job
        self._denoises = isinstance(policy.network, DiffusionNetwork)
        if settings.vllm:
            self._check_vllm()
        self._supervisor = Supervisor(policy, settings, job, batch_size) if settings.vllm else None
        given = [Server(address, read_token(), settings, job.warn) for address in settings.addresses]
        self._pool = Pool(self._supervisor.servers if self._supervisor else given, policy.ranks, job.cancellable)
        self._sleeps = bool(self._supervisor and self._supervisor.sleeps)
        host = LOOPBACK if self._supervisor and self._supervisor.is_on_loopback else None
        self._refit = (
            NcclRefit(policy, self._pool, settings.timeout, host)
            if settings.refit == "nccl"
            else FolderRefit(policy, self._pool, job.folder / "serving", self._sleeps)
        )
        self._launch = policy.ranks.on_leader(lambda: secrets.token_hex(4))
        self._label: str | None = None
        """Of the weights that the servers hold."""
        self._has_started = self._is_asleep = False
        self._refitting, self._waiting = asyncio.Lock(), asyncio.Lock()
        self._routed_layers = routed_layers(policy.network.layers()) if job.replays_routing else []
        self._routed: dict[int, Tokens] = {}
        """For each episode, the tokens whose experts it has been given."""

    async def sample(self, request: Request) -> Generation:
        deadline = None
        while True:
            try:
                return await self._pool.anywhere(request, functools.partial(self._ask, request))
            except NoServerError:
                deadline = deadline or time.monotonic() + self._settings.timeout
                if not await self._wait_for_a_server(deadline):
                    raise self._pool.exhausted() from None

    def forget(self, episode: int) -> None:
        self._pool.forget(episode)
        self._routed.pop(episode, None)

    async def refresh(self, version: int) -> None:
        async with self._refitting:
            with contextlib.ExitStack() as stack:
                if not self._policy.ranks.is_leader:  # only the leader knows when they are busy with weights
                    for server in self._pool.servers:
                        stack.enter_context(server.excused())
                await (self._update if self._has_started else self._start)(version)

    async def release(self) -> None:
        """Puts vLLM to sleep, if it shares the learner's GPUs."""
        if not (self._supervisor and self._sleeps and self._has_started) or self._is_asleep:
            return
        await self._policy.ranks.gather_async(self._job.cancellable(self._supervisor.before_learning()))
        self._supervisor.note_deaths()
        self._is_asleep = True
        # Level 1 keeps the weights in the host's memory. Level 2 discards them, which suits a refit of them all.
        sleep = f"/sleep?level={1 if self._policy.adapter else 2}"
        with contextlib.suppress(NoServerError):  # the step has its rollouts, and the next refit waits for a restart
            await self._pool.recall(self._is_back)
            await self._pool.lead(lambda server: server.move_weights(sleep))

    async def aclose(self) -> None:
        if self._supervisor:
            await self._supervisor.stop()
        self._refit.close()
        await self._pool.close()

    async def _start(self, version: int) -> None:
        """Connects, and proves that each server applies a refit and then samples as the learner would."""
        policy, pool = self._policy, self._pool
        if self._supervisor:
            await self._supervisor.start()
        await pool.everywhere(self._connect)
        with probe.trial_weights(policy):
            await self._send(TRIAL_VERSION)
            trials = await pool.lead(self._probe)
            trial_gaps = {server: probe.gap(policy, answers) for server, answers in trials.items()}
        await self._send(version)
        for server, answers in (await pool.lead(self._probe)).items():
            if fault := self._disagreement(server, answers):
                raise EtudeError(fault)
            if not 3 * trial_gaps[server] <= (unmoved := probe.gap(policy, trials[server])):
                raise EtudeError(
                    f"The server {server.address} accepts {'an adapter' if policy.adapter else 'new weights'} without "
                    f"applying all of it. Sent trial weights, it gave log-probs {trial_gaps[server]:.3g} a token from "
                    f"theirs, and {unmoved:.3g} from those that it had before."
                    + " Leave the layers that it cannot adapt out of model.lora.targets."
                    * bool(policy.adapter)
                )
        if self._supervisor:
            self._supervisor.keep_running(self._catch_up)
        self._has_started, pool.is_strict = True, False

    async def _update(self, version: int) -> None:
        """A refit. If no server is left before or during it, it waits for one that etude is starting again."""
        if self._supervisor:
            self._supervisor.before_refit()
        deadline = None
        while True:
            try:
                return await self._send_and_readmit(version)
            except NoServerError:
                deadline = deadline or time.monotonic() + self._settings.timeout
                if not all(self._policy.ranks.gather(self._may_restart() and time.monotonic() < deadline)):
                    raise self._pool.exhausted() from None
            await asyncio.sleep(POLL_SECONDS)

    async def _send_and_readmit(self, version: int) -> None:
        pool = self._pool
        await pool.recall(self._is_back)
        are_joining = self._policy.ranks.on_leader(lambda: [server.is_joining for server in pool.servers])
        joining = list(itertools.compress(pool.servers, are_joining))

        async def connect(server: Server) -> None:
            if server in joining:
                await self._connect(server)

        async def ask(server: Server) -> list[Generation]:
            return await self._probe(server) if server in joining else []

        if joining:
            await pool.everywhere(connect)
        await self._send(version)
        self._is_asleep = False
        for server, answers in (await pool.lead(ask) if joining else {}).items():
            if answers and (fault := self._disagreement(server, answers)):
                server.drop(fault)
            elif server.is_joining:
                server.admit()

    async def _send(self, version: int) -> None:
        label = f"{self._launch}-{version}"
        await self._refit.send(label)
        self._label = label

    async def _is_back(self, server: Server) -> bool:
        """Not if another run has taken it."""
        label = await server.label(_ROLL_CALL_SECONDS)
        return label is not None and (not (owner := _LABEL.fullmatch(label)) or owner[1] == self._launch)

    def _may_restart(self) -> bool:
        return bool(self._supervisor and len(self._supervisor.given_up) < len(self._pool.servers))

    async def _catch_up(self, server: Server) -> None:
        """Gives a server that etude has restarted the present weights. A broadcast must wait for the next refit."""
        async with self._refitting:
            if server.fault and self._label and isinstance(self._refit, FolderRefit):
                server.recall()
                await self._refit.load(server, self._label)
                server.admit()

    async def _wait_for_a_server(self, deadline: float) -> bool:
        """For one that is joining, or that its owner is starting again."""
        pool = self._pool
        async with self._waiting:
            while time.monotonic() < deadline:
                if pool.live():
                    return True
                is_coming = isinstance(self._refit, FolderRefit) and self._may_restart()
                if not is_coming and not any(server.is_joining for server in pool.servers):
                    break
                await asyncio.sleep(POLL_SECONDS)
                for server in pool.dropped():
                    if await server.label(_ROLL_CALL_SECONDS) == self._label and not self._refitting.locked():
                        server.admit()
        return False

    async def _ask(self, request: Request, server: Server) -> Generation:
        def version(label: str) -> int:
            if not (parts := _LABEL.fullmatch(str(label))) or parts[1] != self._launch:
                raise server.drop("it no longer holds this run's weights, so it has restarted or another run uses it")
            return int(parts[2])

        def read(choice: wire.Json) -> Generation:
            generation = wire.generation(choice, request, version)
            if self._routed_layers:
                fed = request.prompt + generation.tokens[:-1]
                generation.extras[Routes] = wire.routes(choice, self._routed_layers, len(fed) - known)
                if request.episode is not None:
                    self._routed[request.episode] = fed
            return generation

        renderer = self._policy.renderer
        # A canvas's steps depend on the length asked for, so the server cuts it to the context.
        room = None if self._denoises else renderer.context - len(request.prompt)
        body = wire.request_body(request, ADAPTER_NAME if self._policy.adapter else None, renderer.stop_tokens, room)
        if server.is_etude:
            body["etude"], server.ended = wire.extension(request, server.ended), []
        elif request.records_supports:
            body |= wire.support_fields(request.decoding, self._policy.network.vocabulary)
        if self._routed_layers:  # each turn would otherwise bring the experts of the whole episode again
            earlier = () if request.episode is None else self._routed.get(request.episode, ())
            known = body["routed_experts_prompt_start"] = len(earlier) * (request.prompt[: len(earlier)] == earlier)
        return await server.complete(body, read)

    async def _connect(self, server: Server) -> None:
        if not await server.is_up():
            self._job.warn(f"Waiting up to {self._settings.timeout:g} seconds for the server {server.address}.")
            if cause := await server.wait_until_up():
                raise server.drop(cause)
        await server.identify()
        if not server.is_etude:
            self._check_vllm()
        elif self._settings.refit == "nccl":
            raise EtudeError(f"{server.address} is `etude serve`, which loads from a folder. Remove servers.refit.")
        elif self._job.replays_routing:
            raise EtudeError(f"{server.address} is `etude serve`, which reports no experts for model.replay_routing.")

    def _check_vllm(self) -> None:
        if self._denoises:
            raise EtudeError("vLLM cannot sample a diffusion model. Use `etude serve`.")
        if self._job.training.truncates and not self._job.training.top_k:
            raise EtudeError(
                "vLLM can list the tokens that sampling.top_p or sampling.min_p kept only if their number is bounded. "
                "Set sampling.top_k too, such as to 50."
            )

    async def _probe(self, server: Server) -> list[Generation]:
        context = await server.get("/v1/models", lambda models: int(models["data"][0]["max_model_len"]))
        if context < self._policy.renderer.context:
            raise EtudeError(
                f"The server {server.address} holds {context} tokens, and the run's context is "
                f"{self._policy.renderer.context}. Set model.context={context}, or raise the server's limit."
            )
        requests = probe.requests(self._policy)
        async with server.working():  # its first requests compile kernels
            if self._job.training.truncates:  # so that a server which cannot list what it kept is refused at once
                brief = self._job.training.model_copy(update={"max_tokens": 1})
                await self._ask(replace(requests[0], decoding=brief, needs=Needs(supports=True)), server)
            return await asyncio.gather(*(self._ask(request, server) for request in requests))

    def _disagreement(self, server: Server, answers: list[Generation]) -> str | None:
        if (gap := probe.gap(self._policy, answers)) <= self._settings.tolerance:
            return None
        return (
            f"The log-probs of the server {server.address} differ from the learner's by {gap:.3g} a token, where "
            f"servers.tolerance is {self._settings.tolerance:g}. It must hold the model that the run started from, at "
            "a like precision, and vLLM must be started with --logprobs-mode processed_logprobs."
        )
