"""The figures that sum up a step's blocks."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from etude.core.blocks import Denoising
from etude.core.records import Group


def block_measures(groups: Sequence[Group]) -> dict[str, float]:
    """Empty for an autoregressive model."""
    rollouts = [rollout for group in groups for rollout in group.rollouts if Denoising in rollout.extras]
    if not rollouts:
        return {}
    sizes = Counter(rollout.extra(Denoising).block_size for rollout in rollouts)
    rewards = [rollout.shaping["blocks"] for rollout in rollouts if "blocks" in rollout.shaping]
    return {
        "passes": fmean(rollout.passes for rollout in rollouts),
        "block_count": fmean(rollout.extra(Denoising).blocks_in(len(rollout.tokens)) for rollout in rollouts),
        **({"block_reward": fmean(rewards)} if rewards else {}),
        **{f"blocks/{size}": sizes[size] / len(rollouts) for size in sorted(sizes)},
    }
