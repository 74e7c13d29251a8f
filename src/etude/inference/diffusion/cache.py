"""Keys and values that a pass reads without appending to them, and overwrites in place."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.core.records import Tokens
from etude.inference.kv_cache import KVBuffer, rounded
from etude.models.diffusion.attention import Grid, Sight, as_rows, bounds, by_length, padded
from etude.models.diffusion.network import DiffusionNetwork


class Window(NamedTuple):
    """The part of a row that a pass computes. Its keys and values replace those in the row's slot."""

    slot: int
    tokens: Tokens
    start: int
    reach: int
    """How many of the slot's positions hold something to see."""
    grid: Grid
    wanted: Sequence[int]
    """The positions whose states to return."""


class Cache:
    def __init__(self, network: DiffusionNetwork) -> None:
        self._network = network
        self._shelf = KVBuffer()
        self._size = (0, 0)
        self._stored: dict[Hashable, Tensor] = {}

    def reserve(self, slots: int, length: int) -> None:
        """Makes room ahead, so that the storage is not copied as rows advance."""
        self._size = (max(slots, self._size[0]), max(rounded(length), self._size[1]))
        self._stored = {name: self._shelf.get(name, held, *self._size) for name, held in self._stored.items()}

    def stored(self, name: Hashable, like: Tensor) -> Tensor:
        """[slots, heads, length, dim], for states like these of [tokens, heads, dim]."""
        if name not in self._stored:
            self._stored[name] = self._shelf.get(name, like.unsqueeze(2), *self._size)
        return self._stored[name]

    def rearrange(self, sources: Sequence[int]) -> None:
        """Each slot takes over what the one in its place in `sources` holds."""
        self._shelf.keep(sources)

    def run(self, windows: Sequence[Window]) -> Tensor:
        """The wanted states of each window in turn."""
        layout = _Windows(windows, self, self._network.device)
        return self._network.run(layout, layout.wanted)


class _Rectangle(NamedTuple):
    rows: int
    size: int
    slots: slice | Tensor
    reach: int
    sight: Sight


class _Windows:
    """A `Layout` in which windows of similar length attend together."""

    def __init__(self, windows: Sequence[Window], cache: Cache, device: torch.device) -> None:
        self._cache = cache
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
            sight = Sight([(0, horizons)], int(reaches.max()), device)
            are_adjacent = slots[-1] - slots[0] + 1 == len(slots)  # and so are read without a copy
            index = slice(slots[0], slots[-1] + 1) if are_adjacent else torch.tensor(slots, device=device)
            self._rectangles.append(_Rectangle(len(group), tokens.size, index, int(reaches.max()), sight))
        self.tokens, self.positions, is_real, slots = map(np.concatenate, zip(*columns, strict=True))
        self.wanted = [offsets[each.slot] + position - each.start for each in windows for position in each.wanted]
        self._real = slice(None) if is_real.all() else torch.from_numpy(is_real.nonzero()[0]).to(device)
        self._slots, self._places = (torch.from_numpy(part[is_real]).to(device) for part in (slots, self.positions))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._store(("keys", layer), key), self._store(("values", layer), value)
        queries = query.split([rectangle.size for rectangle in self._rectangles])
        outputs = [
            sight.attend(as_rows(own, rows), keys[slots, :, :reach], values[slots, :, :reach])
            for (rows, _, slots, reach, sight), own in zip(self._rectangles, queries, strict=True)
        ]
        return torch.cat(outputs) if outputs[1:] else outputs[0]

    def _store(self, name: Hashable, fresh: Tensor) -> Tensor:
        stored = self._cache.stored(name, fresh)
        stored[self._slots, :, self._places] = fresh[self._real]
        return stored
