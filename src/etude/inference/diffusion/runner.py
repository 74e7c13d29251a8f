"""Computes the states that canvases want, running as little of each as its model and settings allow."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from etude.core.records import Tokens
from etude.core.views import View
from etude.inference.diffusion.cache import Cache, Window
from etude.inference.diffusion.canvas import Canvas
from etude.inference.kv_cache import fill_gaps
from etude.models.diffusion.attention import Grid
from etude.models.diffusion.network import DiffusionNetwork


@dataclass(eq=False, slots=True)
class Lane:
    """A canvas after a prompt. With guidance a canvas has a second lane, in which the prompt is masked."""

    canvas: Canvas
    prompt: Tokens
    cached: int = 0
    """How many positions have their final keys and values in the cache."""

    @property
    def shareable(self) -> tuple[Tokens, Grid]:
        """A block-causal prompt's whole blocks, which nothing after them changes."""
        grid = self.canvas.grid.of_prompt
        return self.prompt[: grid.start(len(self.prompt))], grid


class PlainLanes:
    """For a bidirectional model without a cache: every pass is over the whole canvas. Equal ones run once."""

    def __init__(self, network: DiffusionNetwork) -> None:
        self._network = network
        self.lanes: list[Lane] = []

    def add(self, lanes: Sequence[Lane]) -> None:
        self.lanes += lanes

    def drop_finished(self) -> None:
        self.lanes = [lane for lane in self.lanes if not lane.canvas.is_finished]

    def states(self) -> Tensor:
        """For each lane in turn, the states that predict its canvas's wanted positions."""
        views = [View(lane.prompt, tuple(lane.canvas.tokens), tuple(lane.canvas.wanted), ()) for lane in self.lanes]
        return self._network.read(views)


class CachedLanes(PlainLanes):
    """A lane's place in `lanes` is its slot in the cache."""

    def __init__(self, network: DiffusionNetwork) -> None:
        super().__init__(network)
        self._cache = Cache(network)

    def add(self, lanes: Sequence[Lane]) -> None:
        super().add(lanes)
        self._cache.reserve(len(self.lanes), max(len(lane.prompt) + len(lane.canvas.tokens) for lane in lanes))
        if self._network.block_causal:
            self._prefill(first=len(self.lanes) - len(lanes))

    def drop_finished(self) -> None:
        staying = fill_gaps([not lane.canvas.is_finished for lane in self.lanes])
        self._cache.rearrange(staying)
        self.lanes = [self.lanes[slot] for slot in staying]

    def states(self) -> Tensor:
        return self._cache.run([self._window(slot, lane) for slot, lane in enumerate(self.lanes)])

    def _prefill(self, first: int) -> None:
        """Computes each new prompt once. Lanes that share it with another get a copy."""
        holders = {lane.shareable: slot for slot, lane in enumerate(self.lanes[:first])}
        sources, windows = list(range(first)), []
        for slot, lane in enumerate(self.lanes[first:], first):
            tokens, grid = shareable = lane.shareable
            lane.cached = len(tokens)
            sources.append(holders.setdefault(shareable, slot) if tokens else slot)
            if tokens and sources[slot] == slot:
                windows.append(Window(slot, tokens, 0, len(tokens), grid, wanted=[0]))
        if windows:
            self._cache.run(windows)
        self._cache.rearrange(sources)

    def _window(self, slot: int, lane: Lane) -> Window:
        canvas, offset, shift = lane.canvas, len(lane.prompt), self._network.architecture.shift
        row = lane.prompt + tuple(canvas.tokens)
        wanted = [offset + place - shift for place in canvas.wanted]
        if self._network.block_causal:
            # A finished block rides along once more, and leaves its final keys and values in the cache.
            start, lane.cached = min(lane.cached, wanted[0]), canvas.grid.start(offset + canvas.settled)
            end = reach = min(canvas.grid.end(wanted[-1]), len(row))
        elif canvas.is_block_fresh:
            start, end, reach = 0, len(row), len(row)
        else:
            start, reach = offset + canvas.block.start - shift, len(row)
            end = offset + canvas.block.stop if canvas.cache == "dual" else len(row)
        return Window(slot, row[start:end], start, reach, canvas.grid, wanted)
