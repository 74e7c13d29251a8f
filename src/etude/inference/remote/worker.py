"""What `etude serve` keeps between requests: one set of weights, their sampler, and whether it is paused."""

import asyncio
import gc
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Protocol

from etude.core.errors import EtudeError
from etude.core.protocols import Generation, Request, Sampler
from etude.core.threads import wait_among
from etude.inference.diffusion.engine import check_decoding
from etude.inference.local import local_sampler
from etude.inference.remote import wire
from etude.inference.remote.scoring import ScoreRequest
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy

PauseMode = Literal["abort", "wait", "keep"]

_QUIET_SECONDS, _MOST_WAITS = 0.005, 50
_ABORTED = {"index": 0, "text": "", "token_ids": [], "finish_reason": "abort"}


class RefusedError(EtudeError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Weights(Protocol):
    """Reads the folders that requests name. Both methods are called on a thread."""

    def swap(self, folder: Path, present: Policy) -> bool:
        """Puts the folder's adapter into `present`, if it fits there."""

    def open(self, folder: Path) -> Policy: ...


class Worker:
    def __init__(self, weights: Weights, batch_size: int) -> None:
        self._weights = weights
        self._batch_size = batch_size
        self._held: tuple[Policy, Sampler] | None = None
        self._loading = asyncio.Lock()
        self._not_opening = asyncio.Event()
        """Clear while a whole model is being opened."""
        self._not_opening.set()
        self.name = ""
        self._labels = ["default"]
        """The trainer's name for each version of the weights."""
        self.pause_mode: PauseMode | None = None
        self._resumed = asyncio.Event()
        self._running: set[asyncio.Task[Generation]] = set()
        self._arrivals = 0
        self._batching: asyncio.Task[None] | None = None

    @property
    def policy(self) -> Policy | None:
        return self._held and self._held[0]

    @property
    def label(self) -> str:
        return self._labels[-1]

    def relabel(self, label: str) -> None:
        self._labels[-1] = label

    async def load(self, folder: Path, name: str) -> None:
        """Completions that have begun end under the weights that they began with."""
        async with self._loading:
            if self._held is not None and await asyncio.to_thread(self._weights.swap, folder, self._held[0]):
                await self._activate(*self._held, name)
            else:
                await self.hold(lambda: self._weights.open(folder), name)

    async def hold(self, open_policy: Callable[[], Policy], name: str) -> None:
        """Opens a whole model. Nothing is sampled meanwhile, since transformers sets torch's default dtype to load."""
        self._not_opening.clear()
        try:
            if self._running:
                await asyncio.wait(self._running)
            policy = await asyncio.to_thread(open_policy)
            await self._activate(policy, await asyncio.to_thread(local_sampler, policy, self._batch_size), name)
            gc.collect()  # cycles in its sampler would keep the replaced model on the device
        finally:
            self._not_opening.set()

    async def _activate(self, policy: Policy, sampler: Sampler, name: str) -> None:
        self._labels.append(self.label)  # until the trainer names them
        await sampler.refresh(len(self._labels) - 1)
        self._held, self.name = (policy, sampler), name

    async def pause(self, mode: PauseMode) -> None:
        self.pause_mode = mode
        self._resumed.clear()
        if mode == "abort":
            for task in self._running:
                task.cancel()
        if mode != "keep" and self._running:
            await asyncio.wait(self._running)

    def resume(self) -> None:
        self.pause_mode = None
        self._resumed.set()

    async def complete(self, body: wire.CompletionRequest) -> wire.Json:
        """The answer's `choices[0]`."""
        await self._await_batch()
        while self.pause_mode == "keep" or not self._not_opening.is_set():
            await (self._resumed if self._not_opening.is_set() else self._not_opening).wait()
        if self.pause_mode or not self._held:
            raise RefusedError(503, "The server is paused." if self.pause_mode else "The server has no weights yet.")
        if body.model not in (None, self.name):
            raise RefusedError(404, f"The model `{body.model}` does not exist. The server holds `{self.name}`.")
        policy, sampler = self._held
        request = body.request(default_seed=secrets.randbits(63))
        _check(policy, request, body.stop_token_ids)
        for episode in body.etude.ended:
            sampler.forget(episode)

        task = await wait_among(self._running, sampler.sample(request))
        if task.cancelled():
            return _ABORTED
        return wire.choice(task.result(), policy.renderer.decode(task.result().tokens), self._labels.__getitem__)

    async def score(self, body: ScoreRequest) -> list[list[float]]:
        """One pass at a time, and none while the weights change."""
        async with self._loading:
            return await asyncio.to_thread(body.logprobs, self.held_policy())

    def held_policy(self) -> Policy:
        if not self.policy:
            raise RefusedError(503, "The server has no weights yet.")
        return self.policy

    async def _await_batch(self) -> None:
        """Waits until requests stop arriving, so that a group enters the batch together and shares its prefill."""

        async def until_quiet() -> None:
            for _ in range(_MOST_WAITS):
                before = self._arrivals
                await asyncio.sleep(_QUIET_SECONDS)
                if self._arrivals == before:
                    return

        self._arrivals += 1
        if self._batching is None or self._batching.done():
            self._batching = asyncio.create_task(until_quiet())
        await asyncio.shield(self._batching)


def _check(policy: Policy, request: Request, stops: list[int] | None) -> None:
    """Refuses what would otherwise fail the whole batch, or be ignored."""
    network, renderer, plan = policy.network, policy.renderer, request.plan
    if stops is not None and set(stops) != renderer.stop_tokens:
        raise EtudeError(f"stop_token_ids must be the model's own, {sorted(renderer.stop_tokens)}.")
    named = (*request.prompt, *(label.token for label in (plan.labels if plan else ())))
    if not all(0 <= token < network.vocabulary for token in named):
        raise EtudeError(f"Token ids must be below {network.vocabulary}.")
    length = len(request.prompt) + 1
    if isinstance(network, DiffusionNetwork):
        check_decoding(network, request.decoding)
        if plan and not all(0 < size <= 2**24 for size in (plan.size, *(label.size for label in plan.labels))):
            raise EtudeError(f"Block sizes must be from 1 to {2**24}.")
    elif plan or request.decoding.diffusion_keys():
        raise EtudeError("Only a diffusion model has blocks and denoising settings, and this one is autoregressive.")
    else:
        length = len(request.prompt) + request.decoding.max_tokens
    if length > renderer.context:
        raise EtudeError(f"The request needs {length} tokens, and the model's context holds {renderer.context}.")
