"""Growing storage for keys and values, from which rows leave without the rest being copied."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

LENGTH_STEP = 32
"""Lengths grow in steps, which keeps copies rare and the shapes that kernels are compiled for few."""


def rounded(length: int) -> int:
    return -(-length // LENGTH_STEP) * LENGTH_STEP


def fill_gaps(stays: Sequence[bool]) -> list[int]:
    """The rows that stay, ordered so that as few as possible move: the last ones fill the gaps."""
    count = sum(stays)
    spare = (row for row in range(count, len(stays)) if stays[row])
    return [row if stays[row] else next(spare) for row in range(count)]


class Shelf:
    """Tensors of [rows, heads, length, dim]. Places not yet written hold finite leftovers, for the reader to mask."""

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
