"""How many masks each step of a block reveals, unless a threshold reveals more."""

import itertools
from collections.abc import Iterator

import numpy as np

from etude.core.decoding import Decoding

DREAM_LAST_TIME = 1e-3


def quotas(decoding: Decoding, masks: int, size: int, steps: int | None, random: np.random.Generator) -> Iterator[int]:
    """For a block of `size` with this many `masks`. A step that would reveal nothing is left out."""
    if steps is None:
        return itertools.repeat(decoding.least_reveals)
    if decoding.sampler == "dream":
        return filter(None, _along_time(masks, steps, random if decoding.remasking == "random" else None))
    # SDAR and LLaDA2 keep a whole block's pace in one that the prompt partly fills.
    each, extra = divmod(masks if decoding.sampler == "reference" else size, steps)
    return (each + (step < extra) for step in range(steps))


def _along_time(masks: int, steps: int, random: np.random.Generator | None) -> Iterator[int]:
    """Dream's: the masks shrink in proportion to a time that falls evenly. With `random`, only on average."""
    times = np.linspace(1, DREAM_LAST_TIME, steps + 1)
    for share in 1 - times[1:-1] / times[:-2]:
        count = int(random.binomial(masks, share) if random else masks * share)
        masks -= count
        yield count
    yield masks
