"""Denoising. Each row has its own blocks and pace; finished rows leave at once, and waiting ones take their place."""

from collections import defaultdict, deque

import numpy as np
import torch
from torch import Tensor

from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Generation
from etude.core.views import MASK
from etude.models.codec import TokenizerCodec
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.readout import ACCELERATOR_CHUNK, CPU_CHUNK
from etude.sampling.batcher import Job
from etude.sampling.diffusion.canvas import Canvas
from etude.sampling.diffusion.lanes import CachedLanes, Lane, PlainLanes
from etude.sampling.diffusion.proposals import Proposal, propose


def check_decoding(network: DiffusionNetwork, decoding: Decoding) -> None:
    if decoding.cache and network.block_causal:
        raise EtudeError("sampling.cache would do nothing: a block-causal model always has an exact cache. Remove it.")


class DenoisingEngine:
    def __init__(self, network: DiffusionNetwork, codec: TokenizerCodec, batch_size: int, version: int) -> None:
        self._network = network
        self._codec = codec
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

        alike: dict[Decoding, list[Canvas]] = defaultdict(list)
        for canvas in self._rows:
            alike[canvas.decoding].append(canvas)
        for decoding, canvases in alike.items():
            by_prompt = zip(*(self._rows[canvas][1] for canvas in canvases), strict=True)
            stacked = [torch.cat([states[lane] for lane in lanes]) for lanes in by_prompt]
            uniforms = np.concatenate([canvas.random.random(len(canvas.wanted), np.float32) for canvas in canvases])
            proposals = iter(self._propose(decoding, torch.from_numpy(uniforms).to(computed.device), *stacked))
            for canvas in canvases:
                canvas.commit([next(proposals) for _ in canvas.wanted])

        for lanes in busy:
            lanes.drop_finished()
        finished = [canvas for canvas in self._rows if canvas.is_finished]
        return [(self._rows.pop(canvas)[0], canvas.generation(self._version)) for canvas in finished]

    def _admit(self, jobs: list[Job]) -> None:
        joining: dict[PlainLanes, list[Lane]] = defaultdict(list)
        for job in jobs:
            prompt, decoding = job.request.prompt, job.request.decoding
            check_decoding(self._network, decoding)
            canvas = Canvas(job.request, self._network, self._codec.context, self._codec.stop_tokens)
            lanes = [Lane(canvas, prompt), *([Lane(canvas, (MASK,) * len(prompt))] if decoding.guidance else [])]
            self._rows[canvas] = job, lanes
            joining[self._cached if self._network.block_causal or canvas.cache else self._plain] += lanes
        for kind, lanes in joining.items():
            kind.add(lanes)

    def _propose(self, decoding: Decoding, uniforms: Tensor, *states: Tensor) -> list[Proposal]:
        """Runs the head in chunks, on the states with the prompt and, for guidance, those without."""
        network, stops = self._network, sorted(self._codec.stop_tokens)
        rows = max(1, (CPU_CHUNK if uniforms.is_cpu else ACCELERATOR_CHUNK) // network.vocabulary)
        proposals = []
        for chunk, prompted, *unprompted in zip(*(part.split(rows) for part in (uniforms, *states)), strict=True):
            logits = network.logits(prompted).float()
            if unprompted:
                logits += decoding.guidance * (logits - network.logits(unprompted[0]))
            proposals += propose(logits, chunk, decoding, network.mask_token, stops)
        return proposals
