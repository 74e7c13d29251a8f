"""Parts of a sequence, read one at a time, since problems may be loaded on demand."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    """Slices of `size` items, of which the last may be shorter."""
    return (items[start : start + size] for start in range(0, len(items), size))


def spread(items: Sequence[Item], most: int) -> Iterator[Item]:
    """At most `most` items, evenly spaced. The first ones would not do as a sample, since a mix's parts differ."""
    return (items[index] for index in range(0, len(items), 1 + len(items) // most))
