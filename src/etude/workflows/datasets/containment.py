"""Finds texts within texts, without comparing every pair."""

import bisect
import itertools
from collections.abc import Iterable


def contained(texts: Iterable[str]) -> set[str]:
    """The texts that lie inside a longer one."""
    ordered = sorted(set(texts))
    inner = {text for text, following in itertools.pairwise(ordered) if following.startswith(text)}
    # None of the rest begins another, so the only one that can begin a suffix is the last that sorts before it.
    outer = [text for text in ordered if text not in inner]
    width = min([32, *map(len, outer)])
    heads = {text[:width] for text in outer}
    for text in outer:
        for start in range(1, len(text) - width + 1):
            if text[start : start + width] in heads:
                candidate = outer[bisect.bisect_right(outer, text[start:]) - 1]
                if text.startswith(candidate, start):
                    inner.add(candidate)
    return inner
