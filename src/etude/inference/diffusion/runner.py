"""Runs the forward pass of a denoising step, over as few positions as the model and the settings allow."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.core.records import Tokens
from etude.core.views import View
from etude.inference.diffusion.canvas import Canvas
from etude.models.diffusion.attention import FlatLayout, Grid, RangeMask, as_rows, bounds, by_length, padded
from etude.models.diffusion.network import DiffusionNetwork

LENGTH_STEP = 32
"""Lengths grow in steps, which keeps copies rare and the shapes that kernels are compiled for few."""


def rounded(length: int) -> int:
    return -(-length // LENGTH_STEP) * LENGTH_STEP


def fill_gaps(stays: Sequence[bool]) -> list[int]:
    """The rows that stay, ordered so that as few as possible move: the last ones fill the gaps."""
    count = sum(stays)
    spare = (row for row in range(count, len(stays)) if stays[row])
    return [row if stays[row] else next(spare) for row in range(count)]


class KVBuffer:
    """Growing tensors of [rows, heads, length, dim], from which rows leave without the rest being copied.

    Places not yet written hold finite leftovers, which the reader must mask.
    """

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, like: Tensor, rows: int, length: int) -> Tensor:
        """A view of this size, with the heads and dim of `like`."""
        held = self._tensors.get(name)
        held_rows, held_length = (0, 0) if held is None else (held.shape[0], held.shape[2])
        if held is None or rows > held_rows or length > held_length:
            # Rows that return one at a time would otherwise each copy all the others.
            room = max(rows, held_rows * 5 // 4) if rows > held_rows else held_rows
            grown = like.new_zeros(room, like.shape[1], max(length, held_length), like.shape[3])
            if held is not None:
                grown[:held_rows, :, :held_length] = held
            held = self._tensors[name] = grown
        return held[:rows, :, :length]

    def copy(self, row: int, length: int) -> list[Tensor]:
        """The start of a row in each tensor, as [heads, length, dim]."""
        return [tensor[row, :, :length].clone() for tensor in self._tensors.values()]

    def put(self, row: int, parts: Sequence[Tensor]) -> None:
        """The inverse of `copy`, for tensors whose names count from 0."""
        for name, part in enumerate(parts):
            length = part.shape[1]
            self.get(name, part[None], row + 1, rounded(length))[row, :, :length] = part

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps these rows, in this order."""
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        indices: dict[int, Tensor] = {}  # by the number of rows, so that the index goes to the device once
        for tensor in self._tensors.values() if moves else ():
            if len(tensor) not in indices:
                # A row that has not been written yet may lie beyond the end, and has nothing to move.
                written = [move for move in moves if move[1] < len(tensor)]
                indices[len(tensor)] = torch.tensor(written, dtype=torch.long, device=tensor.device).view(-1, 2).T
            new_rows, old_rows = indices[len(tensor)]
            tensor[new_rows] = tensor[old_rows]


class Window(NamedTuple):
    """The part of a row that a pass computes. Its keys and values replace those in the row's slot."""

    slot: int
    tokens: Tokens
    start: int
    reach: int
    """How many of the slot's positions hold valid keys and values."""
    grid: Grid
    wanted: Sequence[int]
    """The positions whose states to return."""


class BlockKVCache:
    """Keys and values with one slot for each row. A pass overwrites them in place, rather than appending."""

    def __init__(self, network: DiffusionNetwork) -> None:
        self._network = network
        self._buffer = KVBuffer()
        self._size = (0, 0)
        self._stored: dict[Hashable, Tensor] = {}

    def reserve(self, slots: int, length: int) -> None:
        """Makes room ahead, so that the storage is not copied as rows advance."""
        self._size = (max(slots, self._size[0]), max(rounded(length), self._size[1]))
        self._stored = {name: self._buffer.get(name, held, *self._size) for name, held in self._stored.items()}

    def stored(self, name: Hashable, like: Tensor) -> Tensor:
        """[slots, heads, length, dim], for states like these of [tokens, heads, dim]."""
        if name not in self._stored:
            self._stored[name] = self._buffer.get(name, like.unsqueeze(2), *self._size)
        return self._stored[name]

    def rearrange(self, sources: Sequence[int]) -> None:
        """Copies slot `sources[i]` into slot i."""
        self._buffer.keep(sources)

    def run(self, windows: Sequence[Window]) -> Tensor:
        """The wanted states of each window in turn."""
        layout = _Windows(windows, self, self._network.device)
        return self._network.run(layout, layout.wanted)


class _Rectangle(NamedTuple):
    rows: int
    size: int
    slots: slice | Tensor
    reach: int
    mask: RangeMask


class _Windows(FlatLayout):
    """A `FlatLayout` in which windows of similar length attend together."""

    def __init__(self, windows: Sequence[Window], cache: BlockKVCache, device: torch.device) -> None:
        self._cache, self._layer = cache, 0
        self._rectangles: list[_Rectangle] = []
        offsets: dict[int, int] = {}
        columns = []
        offset = 0
        for group in by_length(sorted(windows), lambda window: len(window.tokens)):
            tokens, is_real = padded([window.tokens for window in group])
            slots, starts, reaches = np.array([(window.slot, window.start, window.reach) for window in group]).T
            positions = starts[:, None] + np.arange(tokens.shape[1])
            columns.append([part.ravel() for part in (tokens, positions, is_real, slots.repeat(tokens.shape[1]))])
            offsets |= zip(slots.tolist(), range(offset, offset + tokens.size, tokens.shape[1]), strict=True)
            offset += tokens.size

            horizons = np.minimum(bounds([window.grid for window in group], positions)[1], reaches[:, None])
            mask = RangeMask([(0 * horizons, horizons)], int(reaches.max()), device)
            are_adjacent = slots[-1] - slots[0] + 1 == len(slots)  # and so are read without a copy
            index = slice(slots[0], slots[-1] + 1) if are_adjacent else torch.tensor(slots, device=device)
            self._rectangles.append(_Rectangle(len(group), tokens.size, index, int(reaches.max()), mask))
        self.tokens, self.positions, is_real, slots = map(np.concatenate, zip(*columns, strict=True))
        self.wanted = [offsets[each.slot] + position - each.start for each in windows for position in each.wanted]
        self._real = slice(None) if is_real.all() else torch.from_numpy(is_real.nonzero()[0]).to(device)
        self._slots, self._places = (torch.from_numpy(part[is_real]).to(device) for part in (slots, self.positions))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        layer = self._layer = self._layer + 1
        keys, values = self._store(("keys", layer), key), self._store(("values", layer), value)
        queries = query.split([rectangle.size for rectangle in self._rectangles])
        outputs = [
            mask.attend(as_rows(own, rows), keys[slots, :, :reach], values[slots, :, :reach])
            for (rows, _, slots, reach, mask), own in zip(self._rectangles, queries, strict=True)
        ]
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def _store(self, name: Hashable, fresh: Tensor) -> Tensor:
        stored = self._cache.stored(name, fresh)
        stored[self._slots, :, self._places] = fresh[self._real]
        return stored


@dataclass(eq=False, slots=True)
class Row:
    """A row of the batch: a prompt and its canvas. With guidance a canvas has a second, with the prompt masked."""

    canvas: Canvas
    prompt: Tokens
    cached: int = 0
    """How many positions have their final keys and values in the cache."""

    @property
    def shareable(self) -> tuple[Tokens, Grid]:
        """A block-causal prompt's whole blocks, which nothing after them changes."""
        grid = self.canvas.grid.of_prompt
        return self.prompt[: grid.start(len(self.prompt))], grid


class ModelRunner:
    """For a bidirectional model without a cache: every pass is over the whole canvas. Equal ones run once."""

    def __init__(self, network: DiffusionNetwork) -> None:
        self._network = network
        self.rows: list[Row] = []

    def add(self, rows: Sequence[Row]) -> None:
        self.rows += rows

    def drop_finished(self) -> None:
        self.rows = [row for row in self.rows if not row.canvas.is_finished]

    def states(self) -> Tensor:
        """For each row in turn, the states that predict its canvas's wanted positions."""
        views = [View(row.prompt, tuple(row.canvas.tokens), tuple(row.canvas.wanted), ()) for row in self.rows]
        return self._network.read(views)


class CachedModelRunner(ModelRunner):
    """Computes only a window of each row, and reads the rest from a cache. A row's index is its slot there."""

    def __init__(self, network: DiffusionNetwork) -> None:
        super().__init__(network)
        self._cache = BlockKVCache(network)

    def add(self, rows: Sequence[Row]) -> None:
        super().add(rows)
        self._cache.reserve(len(self.rows), max(len(row.prompt) + len(row.canvas.tokens) for row in rows))
        if self._network.block_causal:
            self._prefill(first=len(self.rows) - len(rows))

    def drop_finished(self) -> None:
        staying = fill_gaps([not row.canvas.is_finished for row in self.rows])
        self._cache.rearrange(staying)
        self.rows = [self.rows[slot] for slot in staying]

    def states(self) -> Tensor:
        return self._cache.run([self._window(slot, row) for slot, row in enumerate(self.rows)])

    def _prefill(self, first: int) -> None:
        """Computes each new prompt once. Rows that share it with another get a copy."""
        holders = {row.shareable: slot for slot, row in enumerate(self.rows[:first])}
        sources, windows = list(range(first)), []
        for slot, row in enumerate(self.rows[first:], first):
            tokens, grid = shareable = row.shareable
            row.cached = len(tokens)
            sources.append(holders.setdefault(shareable, slot) if tokens else slot)
            if tokens and sources[slot] == slot:
                windows.append(Window(slot, tokens, 0, len(tokens), grid, wanted=[0]))
        if windows:
            self._cache.run(windows)
        self._cache.rearrange(sources)

    def _window(self, slot: int, row: Row) -> Window:
        canvas, offset, shift = row.canvas, len(row.prompt), self._network.architecture.shift
        tokens = row.prompt + tuple(canvas.tokens)
        wanted = [offset + place - shift for place in canvas.wanted]
        if self._network.block_causal:
            # A finished block is computed once more, to store its final keys and values.
            start, row.cached = min(row.cached, wanted[0]), canvas.grid.start(offset + canvas.settled)
            end = reach = min(canvas.grid.end(wanted[-1]), len(tokens))
        elif canvas.is_block_fresh:
            start, end, reach = 0, len(tokens), len(tokens)
        else:
            start, reach = offset + canvas.block.start - shift, len(tokens)
            end = offset + canvas.block.stop if canvas.cache == "dual" else len(tokens)
        return Window(slot, tokens[start:end], start, reach, canvas.grid, wanted)
