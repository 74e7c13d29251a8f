"""How a diffusion model is asked to cut a completion into blocks, and the record of how it did."""

from dataclasses import dataclass

from etude.core.records import Tokens


@dataclass(frozen=True, slots=True)
class BlockPlan:
    """One row's blocks."""

    size: int
    """The last block is shorter if this does not divide the canvas. Also a block-causal model's attention block."""


@dataclass(frozen=True, slots=True)
class Denoising:
    """How a completion was unmasked: an extra of its rollout. Positions count from the prompt's end."""

    canvas: Tokens
    """What follows the stop token too. It holds `MASK` where decoding stopped early."""
    revealed_at: tuple[int | None, ...]
    """For each position, the pass that unmasked it, counted from 0. An edit does not change it."""
    block_ends: tuple[int, ...]
    """Where each block that was begun ends."""
    block_size: int
    steps: int | None
    """The budget of passes, after rounding to whole steps per block. None if confidence alone sets the pace."""
    approximations: tuple[str, ...] = ()
    """Those of `prefix_cache`, `dual_cache`, `threshold` and `editing` that were in use."""

    @classmethod
    def given(cls, canvas: Tokens, block_size: int) -> "Denoising":
        """Of a worked solution, which no pass revealed."""
        ends = (*range(block_size, len(canvas), block_size), len(canvas))
        return cls(canvas, (None,) * len(canvas), ends, block_size, steps=None)
