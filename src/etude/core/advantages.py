"""Credit: how much better each rollout did than the others for the same draw."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from etude.core.records import Group
from etude.core.settings import Settings

ROUNDING = 1e-6
"""Rewards that differ by less than this share of their size (or of 1) are equal."""
LARGEST_LEAD = 20
"""A rollout this many of the others' deviations away from them is not measured in those deviations."""


class Advantage(Settings):
    """(reward - baseline) / (standard deviation + epsilon)."""

    baseline: Literal["mean", "leave_one_out", "none"] = "mean"
    """The group's mean reward, or the mean of the other rollouts' rewards."""
    scale: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides. Under `leave_one_out`, the group's leaves the rollout out too."""
    epsilon: float = Field(1e-4, ge=0)
    """Added to the standard deviation."""
    outcome_filter: bool = False
    """Give no advantage in a group that is all right or all wrong, whatever partial credit and shaping say."""

    @model_validator(mode="after")
    def _refuse_idle_scale(self) -> Self:
        if self.baseline == "none" and self.scale != "none":
            raise ValueError("without a baseline nothing is scaled. Set scale to none too.")
        return self

    def assign(self, groups: Sequence[Group]) -> list[Group]:
        """The groups with their advantages. Rollouts that were not judged neither get credit nor affect it."""
        rewards = [np.array([rollout.reward for rollout in group.judged], dtype=float) for group in groups]
        batch_spread = _spread(np.concatenate(rewards))
        credited = []
        for group, own in zip(groups, rewards, strict=True):
            advantages = np.zeros(len(group.rollouts))
            if group.has_mixed_outcomes or not self.outcome_filter:
                advantages[[rollout.judged for rollout in group.rollouts]] = self._within(own, batch_spread)
            credited.append(replace(group, advantages=advantages.tolist()))
        return credited

    def _within(self, rewards: NDArray[np.float64], batch_spread: float) -> NDArray[np.float64]:
        if self.baseline == "none":
            return rewards
        if not _spread(rewards):
            return np.zeros_like(rewards)
        size = len(rewards)
        centred: NDArray[np.float64] = rewards - rewards.mean()
        if self.baseline == "leave_one_out":
            centred *= size / (size - 1)
        if self.scale == "none":
            return centred
        if self.scale == "batch":
            return centred / (batch_spread + self.epsilon)
        if self.baseline == "mean":
            return centred / (_spread(rewards) + self.epsilon)
        # The others may agree, or differ only by a length penalty, while this rollout stands far apart.
        # Their spread is then no scale at all. With 0/1 rewards this is the case only when it is exactly 0.
        others = np.array([_spread(np.delete(rewards, place)) for place in range(size)])
        return centred / np.where(others * LARGEST_LEAD > np.abs(centred), others + self.epsilon, 1.0)


def _spread(rewards: NDArray[np.float64]) -> float:
    """The sample standard deviation, or exactly 0 where it is only rounding."""
    if len(rewards) < 2 or np.ptp(rewards) <= ROUNDING * max(1.0, np.abs(rewards).max()):
        return 0.0
    return float(rewards.std(ddof=1))
