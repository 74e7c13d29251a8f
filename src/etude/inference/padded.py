"""Decoding with transformers' own attention and cache, for architectures that cannot use pages, as with ALiBi."""

import inspect
from collections import abc, deque
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.core.errors import EtudeError
from etude.core.protocols import Generation
from etude.core.records import Tokens
from etude.inference.engine import QueuedRequest
from etude.inference.sampling import sample_rows, to_device
from etude.inference.sequence import Sequence, append_samples, rules_of
from etude.models.causal.network import BodyOutput, CausalNetwork
from etude.models.network import agree
from etude.models.renderer import TokenizerRenderer


class PaddedBatch:
    """Rows padded on the left, as transformers' `generate` pads them."""

    def __init__(self, network: CausalNetwork) -> None:
        self._network = network
        self._device = network.module.device
        self._takes_positions = "position_ids" in inspect.signature(network.module.forward).parameters
        self._is_all_recurrent = set(getattr(network.config, "layer_types", None) or ()) == {"linear_attention"}
        self._cache: Any = None
        self._mask = torch.empty(0, 0)

    def start(self, prompts: abc.Sequence[Tokens]) -> BodyOutput:
        width = max(map(len, prompts))
        paddings = to_device([width - len(prompt) for prompt in prompts], self._device)
        self._cache, self._mask = None, (torch.arange(width, device=self._device) >= paddings[:, None]).long()
        return self._run([(0,) * (width - len(prompt)) + prompt for prompt in prompts])

    def keep(self, rows: abc.Sequence[int]) -> None:
        index = to_device(rows, self._device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]

    def advance(self, tokens: abc.Sequence[int]) -> BodyOutput:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._run([(token,) for token in tokens])

    def _run(self, rows: abc.Sequence[Tokens]) -> BodyOutput:
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -len(rows[0]) :]
        output = self._network.run_body(
            to_device(rows, self._device),
            attention_mask=self._mask[:, -len(rows[0]) :] if self._is_all_recurrent else self._mask,
            cache=self._cache,
            use_cache=True,
            **({"position_ids": positions} if self._takes_positions else {}),
        )
        self._cache = output.cache
        return output


class PaddedEngine:
    """An `Engine` whose rows leave at any time, but join only when the batch is empty."""

    def __init__(self, network: CausalNetwork, renderer: TokenizerRenderer, batch_size: int, version: int) -> None:
        self._network = network
        self._renderer = renderer
        self._batch_size = batch_size
        self._version = version
        self._batch = PaddedBatch(network)
        self._running: list[Sequence] = []

    def step(self, waiting: deque[QueuedRequest]) -> list[tuple[QueuedRequest, Generation]]:
        if not self._running and not waiting:
            return []
        states = self._advance() if self._running else self._start(waiting)
        running, (rules, rule_of_row, records) = self._running, rules_of(self._running)
        uniforms = to_device([sequence.random.random() for sequence in running], states.device)
        logits = self._network.logits(states)
        append_samples(running, [sample_rows(logits, uniforms, rules, to_device(rule_of_row, states.device), records)])
        staying = [row for row, sequence in enumerate(running) if not sequence.is_over]
        if 0 < len(staying) < len(running):
            self._batch.keep(staying)
        self._running = [running[row] for row in staying]
        return [(sequence.queued, sequence.generation(self._version)) for sequence in running if sequence.finish]

    def forget(self, episode: int) -> None:
        """It keeps nothing between turns."""

    def release(self) -> None:
        """Its memory goes with it."""

    def _start(self, waiting: deque[QueuedRequest]) -> Tensor:
        count = min(self._batch_size, len(waiting))
        self._running = [Sequence(waiting.popleft(), self._renderer) for _ in range(count)]
        places: dict[Tokens, int] = {}
        rows = [places.setdefault(sequence.request.prompt, len(places)) for sequence in self._running]
        output = self._batch.start(list(places))
        self._batch.keep(rows)
        for sequence, row in zip(self._running, rows, strict=True):
            sequence.experts = output.experts_at(row, slice(-len(sequence.tokens), None))
        return output.states[rows, -1]

    def _advance(self) -> Tensor:
        output = self._batch.advance([sequence.tokens[-1] for sequence in self._running])
        for row, sequence in enumerate(self._running):
            sequence.experts += output.experts_at(row, slice(None))
        return output.states[:, -1]


@torch.inference_mode()
def check_padding(network: CausalNetwork) -> None:
    """Refuses an architecture in which a row changes with padding, or with another row's leaving."""
    refusal = f"etude cannot sample from {type(network.module).__name__}"
    probe, batch = network.probe, PaddedBatch(network)
    short = [probe[start : start + 2] for start in range(6, 16, 2)]
    try:
        batch.start([probe[:6], *short])
        batch.keep(range(1, len(short) + 1))
        states = batch.advance(probe[: len(short)]).states[:, -1]
        unpadded = batch.start([(*prompt, token) for prompt, token in zip(short, probe, strict=False)]).states[:, -1]
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise EtudeError(f"{refusal}: its cache does not work in a batch ({error}).") from error
    if not agree(states, unpadded, network.module.dtype):
        raise EtudeError(f"{refusal}: padding changes its results.")
