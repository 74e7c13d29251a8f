"""Choices that the sampler records, so that training can make the same ones: experts, and the tokens that were kept."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Experts = tuple[bytes, ...]
"""For each of a run of tokens: its experts in one layer after another, as 16-bit integers."""


@dataclass(frozen=True, slots=True)
class Routes:
    """The experts that a mixture chose in sampling, for every token but the last, which is drawn and never fed.

    A segment's begin with its prompt. A generation's begin after the tokens that a kept cache already held.
    """

    experts: Experts = ()

    def extended(self, later: "Routes", length: int) -> "Routes":
        """The routes of a segment that has grown to `length` tokens. A token computed twice keeps its first experts."""
        return Routes(self.experts + later.experts[len(self.experts) - (length - 1) :])

    def completed(self, later: "Routes", length: int) -> "Routes":
        """The routes of a new segment of `length` tokens, which may share its start with this one through the cache."""
        return Routes(self.experts[: length - 1 - len(later.experts)] + later.experts)


Support = bytes
"""A set of tokens, as the nonzero 32-bit words of a bitmap of the vocabulary, each with its place.

That is at most 6 bytes for each token kept, and 28 kB for all of a vocabulary of 150,000. Empty means no truncation.
"""
Bitmaps = NDArray[np.uint8]
"""[positions, `bitmap_bytes`]. Token t is bit t % 8 of byte t // 8."""

_WORD = np.dtype([("place", "<u2"), ("bits", "<u4")])


@dataclass(frozen=True, slots=True)
class Supports:
    """The tokens that `top_p`, `top_k` and `min_p` kept at each draw, for training to score over the same ones.

    This is the sampling mask of DeepSeek-V3.2 (arXiv:2512.02556). Applying the filters again in training would not do:
    rounding or an update moves their edge, and a sampled token beyond it would have probability 0.
    """

    each: tuple[Support, ...] = ()
    """One for each sampled token."""


def bitmap_bytes(vocabulary: int) -> int:
    return 4 * -(-vocabulary // 32)


def compress(bitmaps: Bitmaps) -> list[Support]:
    words = bitmaps.view("<u4")
    rows, places = words.nonzero()
    entries = np.empty(len(rows), _WORD)
    entries["place"], entries["bits"] = places, words[rows, places]
    bounds = rows.searchsorted(range(len(words) + 1)).tolist()
    return [entries[start:end].tobytes() for start, end in itertools.pairwise(bounds)]


def expand(supports: Sequence[Support], vocabulary: int) -> Bitmaps:
    entries = np.frombuffer(b"".join(supports), _WORD)
    counts = np.array([len(support) // _WORD.itemsize for support in supports], int)
    words = np.zeros((len(supports), bitmap_bytes(vocabulary) // 4), "<u4")
    words[np.arange(len(supports)).repeat(counts), entries["place"]] = entries["bits"]
    words[counts == 0] = 2**32 - 1
    return words.view(np.uint8)


def support_of(tokens: Sequence[int]) -> Support:
    kept = np.zeros((1, 8 * bitmap_bytes(max(tokens) + 1)), bool)
    kept[0, tokens] = True
    return compress(np.packbits(kept, axis=1, bitorder="little"))[0]
