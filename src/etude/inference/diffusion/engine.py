"""Denoising. Each row has its own blocks and steps; finished rows leave at once, and waiting ones take their place."""

import itertools
from collections import defaultdict, deque

import numpy as np
import torch
from torch import Tensor

from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Generation
from etude.core.views import MASK
from etude.inference.diffusion.canvas import Canvas
from etude.inference.diffusion.proposals import Proposal, propose, propose_label, read
from etude.inference.diffusion.runner import CachedModelRunner, ModelRunner, Row
from etude.inference.engine import QueuedRequest
from etude.inference.sampling import to_device
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.readout import ACCELERATOR_CHUNK, CPU_CHUNK
from etude.models.renderer import TokenizerRenderer


def check_decoding(network: DiffusionNetwork, decoding: Decoding) -> None:
    if decoding.cache and network.block_causal:
        raise EtudeError("sampling.cache would do nothing: a block-causal model always has an exact cache. Remove it.")


class DenoisingEngine:
    """The `Engine` of diffusion models: a step predicts masked positions of every canvas, and reveals some."""

    def __init__(self, network: DiffusionNetwork, renderer: TokenizerRenderer, batch_size: int, version: int) -> None:
        self._network = network
        self._renderer = renderer
        self._batch_size = batch_size
        self._version = version
        self._plain, self._cached = ModelRunner(network), CachedModelRunner(network)
        self._running: dict[Canvas, tuple[QueuedRequest, list[Row]]] = {}

    def step(self, waiting: deque[QueuedRequest]) -> list[tuple[QueuedRequest, Generation]]:
        self._admit([waiting.popleft() for _ in range(min(self._batch_size - len(self._running), len(waiting)))])
        if not self._running:
            return []
        busy = [runner for runner in (self._plain, self._cached) if runner.rows]
        every_row = [row for runner in busy for row in runner.rows]
        computed = torch.cat([runner.states() for runner in busy])
        states = dict(zip(every_row, computed.split([len(row.canvas.wanted) for row in every_row]), strict=True))

        alike: dict[tuple[Decoding, bool], dict[Canvas, list[Tensor]]] = defaultdict(dict)
        for canvas, (_, own) in self._running.items():
            alike[canvas.decoding, canvas.measures_entropy][canvas] = [states[row] for row in own]
        for (decoding, with_entropy), canvases in alike.items():
            self._advance(canvases, decoding, with_entropy)

        for runner in busy:
            runner.drop_finished()
        finished = [canvas for canvas in self._running if canvas.is_finished]
        return [(self._running.pop(canvas)[0], canvas.generation(self._version)) for canvas in finished]

    def forget(self, episode: int) -> None:
        """It keeps nothing between turns."""

    def release(self) -> None:
        """Its memory goes with it."""

    def _admit(self, admitted: list[QueuedRequest]) -> None:
        joining: dict[ModelRunner, list[Row]] = defaultdict(list)
        for queued in admitted:
            prompt, decoding = queued.request.prompt, queued.request.decoding
            check_decoding(self._network, decoding)
            canvas = Canvas(queued.request, self._network, self._renderer.context, self._renderer.stop_tokens)
            rows = [Row(canvas, prompt), *([Row(canvas, (MASK,) * len(prompt))] if decoding.guidance else [])]
            self._running[canvas] = queued, rows
            joining[self._cached if self._network.block_causal or canvas.cache else self._plain] += rows
        for runner, rows in joining.items():
            runner.add(rows)

    def _advance(self, canvases: dict[Canvas, list[Tensor]], decoding: Decoding, with_entropy: bool) -> None:
        """Takes each canvas's states with the prompt and, for guidance, those without. The head runs in chunks."""
        network, stops = self._network, sorted(self._renderer.stop_tokens)
        labels: dict[Canvas, Proposal] = {}
        for canvas in filter(lambda canvas: canvas.awaits_label, canvases):
            [logits] = self._logits(decoding, *(own[:1] for own in canvases[canvas]))
            labels[canvas] = propose_label(logits, canvas.plan, decoding, network.mask_token)
            canvases[canvas] = [own[1:] for own in canvases[canvas]]

        states = [torch.cat(parts) for parts in zip(*canvases.values(), strict=True)]
        drawn = np.concatenate([canvas.random.random(len(own), np.float32) for canvas, (own, *_) in canvases.items()])
        uniforms = to_device(drawn, network.device)
        size = max(1, (CPU_CHUNK if uniforms.is_cpu else ACCELERATOR_CHUNK) // network.vocabulary)
        tables = [
            propose(self._logits(decoding, *own), chunk, decoding, network.mask_token, stops, with_entropy)
            for chunk, *own in zip(*(part.split(size) for part in (uniforms, *states)), strict=True)
        ]
        proposals = iter(read(tables))
        for canvas in canvases:
            label = [labels[canvas]] if canvas in labels else []
            canvas.commit([*label, *itertools.islice(proposals, len(canvas.wanted) - len(label))])

    def _logits(self, decoding: Decoding, prompted: Tensor, unprompted: Tensor | None = None) -> Tensor:
        logits = self._network.logits(prompted).float()
        if unprompted is not None:
            logits += decoding.guidance * (logits - self._network.logits(unprompted))
        return logits
