"""One row being unmasked: which positions its next pass predicts, and which predictions it keeps."""

import math
from collections.abc import Sequence, Set

import numpy as np

from etude.core.blocks import Denoising, Withdrawn
from etude.core.needs import Predictions
from etude.core.protocols import Generation, Request
from etude.core.records import Finish, Tokens
from etude.core.views import MASK
from etude.models.diffusion.attention import Grid
from etude.models.diffusion.network import DiffusionNetwork
from etude.sampling.diffusion.pace import quotas
from etude.sampling.diffusion.proposals import Proposal


class Canvas:
    """Positions count from the prompt's end."""

    block: range
    wanted: list[int]
    """The positions that the next pass predicts."""
    _open: list[int]
    """The block's positions that may still change: its masks or, with editing, all of it."""
    is_block_fresh: bool
    """Whether the next pass is the block's first."""
    _edit_passes_left: int

    def __init__(self, request: Request, network: DiffusionNetwork, context: int, stops: Set[int]) -> None:
        self.request = request
        self.decoding = decoding = request.decoding
        self._needs = needs = request.needs
        self.cache = None if needs.predictions else decoding.cache  # its stale keys would skew the proposals
        self.random = np.random.default_rng(request.seed)
        self._stops = stops
        self._edits = decoding.sampler == "llada2.1" and not needs.left_to_right
        self._threshold = None if needs.left_to_right else decoding.reveal_threshold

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
        self._withdrawn: list[Withdrawn] = []
        self._written_at = [0] * len(self.tokens)
        self._predictions: list[tuple[Tokens, Tokens, tuple[float, ...]]] = []
        self._block_ends: list[int] = []
        self._passes = 0
        self.is_finished = False
        self._open_block(0)
        self._aim()

    @property
    def settled(self) -> int:
        """How many of the first tokens will never change."""
        return self._open[0] if self._open else self.block.stop

    def commit(self, proposals: Sequence[Proposal]) -> None:
        """Takes a pass's proposals, one for each of the `wanted` positions, and moves on."""
        offered = dict(zip(self.wanted, proposals, strict=True))
        if self._needs.predictions:
            self._record(offered)
        offered = {place: offer for place, offer in offered.items() if place in self.block}
        masked = {place: offer for place, offer in offered.items() if self.tokens[place] == MASK}
        revealed = self._choose(masked) if masked else []
        edited = [
            place
            for place, offer in (offered.items() if self._edits else ())
            if self.tokens[place] not in (MASK, offer.token) and offer.confidence > self.decoding.edit_threshold
        ]
        for place in revealed:
            self._revealed_at[place] = self._passes
        for place in edited:
            self._withdraw(place)
        for place in revealed + edited:
            self._written_at[place] = self._passes
            self.tokens[place], self._logprobs[place], _ = offered[place]
        self._passes += 1
        self.is_block_fresh = False
        if self.request.watch:
            self.request.watch(tuple(self.tokens))

        if not self._edits:
            self._open = [place for place in self._open if self.tokens[place] == MASK]
        elif len(revealed) == len(masked):
            self._edit_passes_left -= 1
            if self._edit_passes_left < 0 or not (masked or edited):
                self._open = []
        has_stopped = not self._stops.isdisjoint(self.tokens[self.block.start : self.settled])
        self.is_finished = self.settled == len(self.tokens) or (has_stopped and not self._needs.whole_canvas)
        if not self._open and not self.is_finished:
            self._open_block(self.block.stop)
        self._aim()

    def generation(self, version: int) -> Generation:
        decoding = self.decoding
        tokens = self.tokens[: decoding.max_tokens]
        finish = Finish.MAX_TOKENS if len(tokens) == decoding.max_tokens else Finish.CONTEXT_FULL
        if (stop := next((place for place, token in enumerate(tokens) if token in self._stops), None)) is not None:
            tokens, finish = tokens[: stop + 1], Finish.STOP
        in_use = {
            f"{self.cache}_cache": self.cache,
            "threshold": self._threshold,
            "editing": self._edits,
        }
        blocks = math.ceil((len(self.tokens) - self._blocks.start(0)) / self._size)
        trace = Denoising(
            canvas=tuple(self.tokens),
            revealed_at=tuple(self._revealed_at),
            block_ends=tuple(self._block_ends),
            block_size=self._size,
            steps=len(self.tokens) if self._needs.left_to_right else self._steps and self._steps * blocks,
            approximations=tuple(name for name, setting in in_use.items() if setting),
            withdrawn=tuple(self._withdrawn),
        )
        extras: dict[type, object] = {Denoising: trace}
        if self._needs.predictions:
            extras[Predictions] = Predictions(*zip(*self._predictions, strict=True))
        logprobs, versions = self._logprobs[: len(tokens)], [version] * len(tokens)
        return Generation(tuple(tokens), logprobs, versions, finish, self._passes, extras)

    def _aim(self) -> None:
        if self._needs.predictions:
            self.wanted = [*self._open, *range(self.block.stop, len(self.tokens))]
        else:
            self.wanted = self._open[:1] if self._needs.left_to_right else self._open

    def _record(self, offered: dict[int, Proposal]) -> None:
        filled, logprobs = list(self.tokens), [0.0] * len(self.tokens)
        for place, offer in offered.items():
            if filled[place] == MASK:
                filled[place], logprobs[place], _ = offer
        self._predictions.append((tuple(self.tokens), tuple(filled), tuple(logprobs)))

    def _withdraw(self, place: int) -> None:
        self._withdrawn.append(Withdrawn(place, self.tokens[place], self._written_at[place], self._passes))

    def _open_block(self, start: int) -> None:
        self.block = range(start, min(self._blocks.end(start), len(self.tokens)))
        self._open = list(self.block)
        self.is_block_fresh = True
        self._block_ends.append(self.block.stop)
        self._quotas = quotas(self.decoding, len(self.block), self._size, self._steps, self.random)
        self._edit_passes_left = self.decoding.edit_passes

    def _choose(self, masked: dict[int, Proposal]) -> list[int]:
        """The positions to reveal."""
        decoding = self.decoding
        if self._needs.left_to_right:
            return [min(masked)]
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
        if threshold := self._threshold:
            count = max(count, int((ranks > threshold).sum()))
        places = list(masked)
        return [places[index] for index in (-ranks).argsort(kind="stable")[:count].tolist()]
