"""Denoising. Each row has its own blocks and pace; finished rows leave at once, and waiting ones take their place."""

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
from etude.inference.diffusion.runner import CachedLanes, Lane, PlainLanes
from etude.inference.draw import send
from etude.inference.scheduler import Job
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.readout import ACCELERATOR_CHUNK, CPU_CHUNK
from etude.models.renderer import TokenizerRenderer


def check_decoding(network: DiffusionNetwork, decoding: Decoding) -> None:
    if decoding.cache and network.block_causal:
        raise EtudeError("sampling.cache would do nothing: a block-causal model always has an exact cache. Remove it.")


class DenoisingEngine:
    def __init__(self, network: DiffusionNetwork, renderer: TokenizerRenderer, batch_size: int, version: int) -> None:
        self._network = network
        self._renderer = renderer
        self._batch_size = batch_size
        self._version = version
        self._plain, self._cached = PlainLanes(network), CachedLanes(network)
        self._rows: dict[Canvas, tuple[Job, list[Lane]]] = {}

    def step(self, waiting: deque[Job]) -> list[tuple[Job, Generation]]:
        self._admit([waiting.popleft() for _ in range(min(self._batch_size - len(self._rows), len(waiting)))])
        if not self._rows:
            return []
        busy = [lanes for lanes in (self._plain, self._cached) if lanes.lanes]
        every_lane = [lane for lanes in busy for lane in lanes.lanes]
        computed = torch.cat([lanes.states() for lanes in busy])
        states = dict(zip(every_lane, computed.split([len(lane.canvas.wanted) for lane in every_lane]), strict=True))

        alike: dict[tuple[Decoding, bool], dict[Canvas, list[Tensor]]] = defaultdict(dict)
        for canvas, (_, own) in self._rows.items():
            alike[canvas.decoding, canvas.measures_entropy][canvas] = [states[lane] for lane in own]
        for (decoding, with_entropy), rows in alike.items():
            self._advance(rows, decoding, with_entropy)

        for lanes in busy:
            lanes.drop_finished()
        finished = [canvas for canvas in self._rows if canvas.is_finished]
        return [(self._rows.pop(canvas)[0], canvas.generation(self._version)) for canvas in finished]

    def _admit(self, jobs: list[Job]) -> None:
        joining: dict[PlainLanes, list[Lane]] = defaultdict(list)
        for job in jobs:
            prompt, decoding = job.request.prompt, job.request.decoding
            check_decoding(self._network, decoding)
            canvas = Canvas(job.request, self._network, self._renderer.context, self._renderer.stop_tokens)
            lanes = [Lane(canvas, prompt), *([Lane(canvas, (MASK,) * len(prompt))] if decoding.guidance else [])]
            self._rows[canvas] = job, lanes
            joining[self._cached if self._network.block_causal or canvas.cache else self._plain] += lanes
        for kind, lanes in joining.items():
            kind.add(lanes)

    def _advance(self, rows: dict[Canvas, list[Tensor]], decoding: Decoding, with_entropy: bool) -> None:
        """Takes each canvas's states with the prompt and, for guidance, those without. The head runs in chunks."""
        network, stops = self._network, sorted(self._renderer.stop_tokens)
        labels: dict[Canvas, Proposal] = {}
        for canvas in filter(lambda canvas: canvas.awaits_label, rows):
            [logits] = self._logits(decoding, *(lane[:1] for lane in rows[canvas]))
            labels[canvas] = propose_label(logits, canvas.plan, decoding, network.mask_token)
            rows[canvas] = [lane[1:] for lane in rows[canvas]]

        states = [torch.cat(lanes) for lanes in zip(*rows.values(), strict=True)]
        drawn = np.concatenate([canvas.random.random(len(own), np.float32) for canvas, (own, *_) in rows.items()])
        uniforms = send(drawn, network.device)
        size = max(1, (CPU_CHUNK if uniforms.is_cpu else ACCELERATOR_CHUNK) // network.vocabulary)
        tables = [
            propose(self._logits(decoding, *own), chunk, decoding, network.mask_token, stops, with_entropy)
            for chunk, *own in zip(*(part.split(size) for part in (uniforms, *states)), strict=True)
        ]
        proposals = iter(read(tables))
        for canvas in rows:
            label = [labels[canvas]] if canvas in labels else []
            canvas.commit([*label, *itertools.islice(proposals, len(canvas.wanted) - len(label))])

    def _logits(self, decoding: Decoding, prompted: Tensor, unprompted: Tensor | None = None) -> Tensor:
        logits = self._network.logits(prompted).float()
        if unprompted is not None:
            logits += decoding.guidance * (logits - self._network.logits(unprompted))
        return logits
