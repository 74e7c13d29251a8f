"""Random streams. Each derives from the run's seed and its own place, so none has state to save or to disturb."""

import hashlib

import numpy as np


def derive_seed(seed: int, *place: int | str) -> int:
    """A 63-bit seed for one use, such as `("rollout", draw, sample, turn)`. Different places are independent."""
    digest = hashlib.blake2b(repr((seed, *place)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def stream(seed: int, *place: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *place))
