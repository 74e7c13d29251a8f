"""One row being unmasked: which positions its next pass predicts, and which predictions it keeps."""

import math
from collections.abc import Sequence, Set

import numpy as np

from etude.core.blocks import Denoising
from etude.core.protocols import Generation, Request
from etude.core.records import Finish
from etude.core.views import MASK
from etude.models.diffusion.attention import Grid
from etude.models.diffusion.network import DiffusionNetwork
from etude.sampling.diffusion.pace import quotas
from etude.sampling.diffusion.proposals import Proposal


class Canvas:
    """Positions count from the prompt's end."""

    block: range
    wanted: list[int]
    """The positions that the next pass predicts: the block's masks or, with editing, all of it."""
    is_block_fresh: bool
    """Whether the next pass is the block's first."""
    _edit_passes_left: int

    def __init__(self, request: Request, network: DiffusionNetwork, context: int, stops: Set[int]) -> None:
        self.request = request
        self.decoding = decoding = request.decoding
        self.random = np.random.default_rng(request.seed)
        self._stops = stops
        self._edits = decoding.sampler == "llada2.1"

        default_size = decoding.max_tokens if decoding.sampler == "dream" else network.block_size
        self._size = request.plan.size if request.plan else default_size
        offset = len(request.prompt)
        self.grid = network.grid(offset, self._size)
        # These vendors decode attention blocks, whole, wherever in one the prompt ends.
        on_grid = network.block_causal and decoding.sampler in ("sdar", "llada2", "llada2.1")
        self._blocks = Grid(self.grid.origin - offset if on_grid else 0, self._size)
        length = self._blocks.end(decoding.max_tokens - 1) if on_grid else decoding.max_tokens
        self.tokens = [MASK] * min(length, context - offset)
        budget = decoding.step_budget
        self._steps = budget and max(1, budget // math.ceil(decoding.max_tokens / self._size))
        """For each block."""

        self._logprobs = [0.0] * len(self.tokens)
        self._revealed_at: list[int | None] = [None] * len(self.tokens)
        self._block_ends: list[int] = []
        self._passes = 0
        self.is_finished = False
        self._open_block(0)

    @property
    def settled(self) -> int:
        """How many of the first tokens will never change."""
        return self.wanted[0] if self.wanted else self.block.stop

    def commit(self, proposals: Sequence[Proposal]) -> None:
        """Takes a pass's proposals, one for each of the `wanted` positions, and moves on."""
        offered = dict(zip(self.wanted, proposals, strict=True))
        masked = {place: offer for place, offer in offered.items() if self.tokens[place] == MASK}
        revealed = self._choose(masked) if masked else []
        edited = [
            place
            for place, offer in (offered.items() if self._edits else ())
            if self.tokens[place] not in (MASK, offer.token) and offer.confidence > self.decoding.edit_threshold
        ]
        for place in revealed:
            self._revealed_at[place] = self._passes
        for place in revealed + edited:
            self.tokens[place], self._logprobs[place], _ = offered[place]
        self._passes += 1
        self.is_block_fresh = False
        if self.request.watch:
            self.request.watch(tuple(self.tokens))

        if not self._edits:
            self.wanted = [place for place in masked if self.tokens[place] == MASK]
        elif len(revealed) == len(masked):
            self._edit_passes_left -= 1
            if self._edit_passes_left < 0 or not (masked or edited):
                self.wanted = []
        has_stopped = not self._stops.isdisjoint(self.tokens[self.block.start : self.settled])
        self.is_finished = self.settled == len(self.tokens) or (has_stopped and not self.request.needs.whole_canvas)
        if not self.wanted and not self.is_finished:
            self._open_block(self.block.stop)

    def generation(self, version: int) -> Generation:
        decoding = self.decoding
        tokens = self.tokens[: decoding.max_tokens]
        finish = Finish.MAX_TOKENS if len(tokens) == decoding.max_tokens else Finish.CONTEXT_FULL
        if (stop := next((place for place, token in enumerate(tokens) if token in self._stops), None)) is not None:
            tokens, finish = tokens[: stop + 1], Finish.STOP
        in_use = {
            f"{decoding.cache}_cache": decoding.cache,
            "threshold": decoding.reveal_threshold,
            "editing": self._edits,
        }
        blocks = math.ceil((len(self.tokens) - self._blocks.start(0)) / self._size)
        trace = Denoising(
            canvas=tuple(self.tokens),
            revealed_at=tuple(self._revealed_at),
            block_ends=tuple(self._block_ends),
            block_size=self._size,
            steps=self._steps and self._steps * blocks,
            approximations=tuple(name for name, setting in in_use.items() if setting),
        )
        logprobs, versions = self._logprobs[: len(tokens)], [version] * len(tokens)
        return Generation(tuple(tokens), logprobs, versions, finish, self._passes, {Denoising: trace})

    def _open_block(self, start: int) -> None:
        self.block = range(start, min(self._blocks.end(start), len(self.tokens)))
        self.wanted = list(self.block)
        self.is_block_fresh = True
        self._block_ends.append(self.block.stop)
        self._quotas = quotas(self.decoding, len(self.block), self._size, self._steps, self.random)
        self._edit_passes_left = self.decoding.edit_passes

    def _choose(self, masked: dict[int, Proposal]) -> list[int]:
        """The positions to reveal."""
        decoding = self.decoding
        if decoding.remasking == "sequential":
            ranks = -np.arange(len(masked), dtype=float)
        elif decoding.remasking == "random":
            ranks = self.random.random(len(masked))
        else:
            ranks = np.array([offer.confidence for offer in masked.values()])
        if decoding.order_temperature:  # the largest under Gumbel noise are a draw without replacement
            ranks = ranks / decoding.order_temperature + self.random.gumbel(size=len(masked))
        if decoding.suppress_stop == "postpone":
            ranks[[offer.token in self._stops for offer in masked.values()]] = -np.inf
        count = next(self._quotas)
        if threshold := decoding.reveal_threshold:
            count = max(count, int((ranks > threshold).sum()))
        places = list(masked)
        return [places[index] for index in (-ranks).argsort(kind="stable")[:count].tolist()]
