"""The block_memory schedule: a memory bank that learns a block size for each kind of prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field
from scipy.special import log_softmax, softmax

from etude.blocks.planner import Choice, Occasion, Planner, Trial, norms, trials, unit
from etude.blocks.schedule import Schedule, Sizes
from etude.core.blocks import BlockPlan, Lexicon, Vector
from etude.core.randomness import stream
from etude.core.records import Group

BETAS, EPSILON = (0.9, 0.999), 1e-8


class BlockMemory(Schedule):
    """A small bank beside the model learns, by policy gradient, which size suits which prompts.

    Built from Block-R1's description of it.
    """

    embeds = True

    name: str = "block_memory"
    sizes: Sizes = (1, 4, 8, 16, 32, 64)
    size: int | None = Field(None, ge=1)
    """For evaluation before anything is learnt. By default the smallest, since all are then equally likely."""
    slots: int = Field(16, ge=1, le=4096)
    temperature: float = Field(0.1, gt=0)
    """Divides the cosines between a prompt and the slots' keys."""
    lr: float = Field(0.05, gt=0)
    """The learning rate of the bank's own Adam."""
    entropy_bonus: float = Field(0.01, ge=0)

    def build(self, model: Lexicon, seed: int) -> Planner:
        return Bank(model, self, seed)


class Bank(Planner):
    def __init__(self, model: Lexicon, settings: BlockMemory, seed: int) -> None:
        super().__init__(model)
        self._settings, self._seed = settings, seed
        self._width = width = len(model.embed((0,)))
        keys = unit(stream(seed, "block keys").standard_normal((settings.slots, width)))
        self.slots = np.hstack([keys, np.zeros((settings.slots, len(settings.sizes)))])
        """[slots, width + sizes]: each one's key, and then its logits."""
        self._moments = np.zeros((2, *self.slots.shape))
        self._mean = np.zeros(width)
        self._prompts = self._updates = 0

    def plan(self, occasion: Occasion) -> list[Choice]:
        sizes, embedding = self._settings.sizes, self.model.embed(occasion.prompt)
        _, logprobs = self._read(unit(embedding - self._mean))
        if occasion.draw is None:
            unlearnt = None if self._updates else self._settings.size
            return [Choice(BlockPlan(unlearnt or sizes[logprobs.argmax()]))] * occasion.count
        drawn = stream(self._seed, "blocks", occasion.draw).choice(sizes, occasion.count, p=np.exp(logprobs))
        return [Choice(BlockPlan(size), sizes, embedding) for size in drawn.tolist()]

    def update(self, groups: Sequence[Group]) -> None:
        if not (batch := trials(groups)):
            return
        gradient = np.sum([*map(self._gradient, batch)], 0) / sum(len(trial.outcomes) for trial in batch)
        self._updates += 1
        betas = np.array(BETAS)[:, None, None]
        self._moments = betas * self._moments + (1 - betas) * np.stack([gradient, gradient**2])
        first, second = self._moments / (1 - betas**self._updates)
        self.slots = self.slots - self._settings.lr * first / (np.sqrt(second) + EPSILON)
        for trial in batch:
            self._prompts += 1
            self._mean = self._mean + (trial.embedding - self._mean) / self._prompts

    def state_dict(self) -> dict[str, Any]:
        arrays = {"slots": self.slots.tolist(), "moments": self._moments.tolist(), "mean": self._mean.tolist()}
        return {**arrays, "prompts": self._prompts, "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.slots, self._moments, self._mean = (np.array(state[key]) for key in ("slots", "moments", "mean"))
        self._prompts, self._updates = state["prompts"], state["updates"]

    def _read(self, query: Vector) -> tuple[Vector, Vector]:
        """Each slot's weight, and each size's log-probability."""
        keys, logits = np.hsplit(self.slots, [self._width])
        weights = softmax(unit(keys) @ query / self._settings.temperature)
        return weights, log_softmax(weights @ logits)

    def _gradient(self, trial: Trial) -> Vector:
        """The gradient, summed over completions, of -advantage * log p(size) - entropy_bonus * entropy(p)."""
        settings, query = self._settings, unit(trial.embedding - self._mean)
        keys, logits = np.hsplit(self.slots, [self._width])
        weights, logprobs = self._read(query)
        chances = np.exp(logprobs)
        by_logit = len(trial.outcomes) * settings.entropy_bonus * chances * (logprobs - chances @ logprobs)
        for size, advantage in trial.outcomes:
            by_logit += advantage * (chances - np.equal(settings.sizes, size))
        by_weight = logits @ by_logit
        by_cosine = weights * (by_weight - weights @ by_weight) / settings.temperature
        across = query - unit(keys) * (unit(keys) @ query)[:, None]  # only a turn of a key changes its cosine
        return np.hstack([by_cosine[:, None] * across / norms(keys), np.outer(weights, by_logit)])
