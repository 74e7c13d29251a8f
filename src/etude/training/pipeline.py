"""Makes each step's rollouts, up to `max_lag` steps ahead of the learner. Synchronous training is a lag of 0."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from etude.core.decoding import Decoding
from etude.core.distributed import ProcessGroup, Value
from etude.core.randomness import derive_seed
from etude.core.records import Draw, Group, Problem, TrainerState
from etude.curricula.coordinator import Coordinator
from etude.launch.interruption import Interruption
from etude.learner.shares import Shares
from etude.objectives.terms import Update
from etude.rollout.builder import RolloutBuilder
from etude.rollout.heldout import HeldOutRunner
from etude.runs.logs import Record
from etude.training.exchange import Exchange
from etude.training.recipe import Recipe

Batch = list[asyncio.Task[Group]]
"""The parts of a step's groups that this process plays."""


@dataclass
class Pipeline:
    """Each step has draws of its own, begun up to `max_lag` steps early, and waits for them all.

    So a long episode is as sure to be trained on as a short one, and none can become too old to use. Every process
    makes the same draws, and plays a share of their episodes.
    """

    recipe: Recipe
    problems: Sequence[Problem]
    coordinator: Coordinator
    builder: RolloutBuilder
    ranks: ProcessGroup
    interruption: Interruption
    sync_seconds: float = 0.0
    """How long the sampler has taken to get new weights, in all."""
    _batches: dict[int, Batch] = field(default_factory=dict)
    _synced_version: int | None = None

    def __post_init__(self) -> None:
        self._exchange = Exchange(self.recipe, self.problems, self.ranks)

    async def groups(self, step: int) -> list[Group]:
        """Every group sampled for a step, with its advantages, in the order of the draws.

        Outside the leader, the rollouts may hold only their verdicts.
        """
        recipe, ranks = self.recipe, self.ranks
        # A sharded model's embeddings are whole only in the sampler's copy.
        if not recipe.objective.supervised or (recipe.blocks.embeds and recipe.is_sharded and ranks.size > 1):
            await self.sync_weights(step - 1, drain=not recipe.update_in_flight)
        prompts = self.coordinator.prompts(recipe.prompts_per_step)
        for ahead in range(step, min(step + recipe.max_lag, recipe.steps) + 1):
            if ahead not in self._batches:
                self._batches[ahead] = self._begin(prompts, step, ahead)
        groups: list[Group] = []
        while True:
            played = await ranks.together(self.interruption.cancellable(asyncio.gather(*self._batches[step])))
            groups = await ranks.aside(functools.partial(self._exchange.credit, groups, played))
            if not (count := self.coordinator.shortfall(recipe.prompts_per_step, groups)):
                del self._batches[step]
                return groups
            self._batches[step] = self._begin(count, step, step)

    def observe(self, step: int, groups: Sequence[Group]) -> list[Group]:
        """Shows a step's groups to the curriculum and the block schedule. Returns those that are to be trained on."""
        self.coordinator.observe(step - 1, groups)
        self.builder.planner.update(groups)
        return list(filter(self.coordinator.keeps, groups))

    async def updates(self, step: int, groups: Sequence[Group], shares: Shares) -> list[Update]:
        """This process's terms of each update on the groups that `observe` kept."""
        return await self.ranks.aside(lambda: self._exchange.own_updates(step, groups, shares))

    async def in_background(self, work: Callable[..., Value], *arguments: Any) -> Value:
        """Does blocking work, on a thread of its own if episodes are under way, so that they go on."""
        if not self._batches:
            return work(*arguments)
        with ThreadPoolExecutor(1) as thread:
            return await asyncio.wrap_future(thread.submit(work, *arguments))

    async def attempt_held_out(
        self, problems: Sequence[Problem], decoding: Decoding, samples: int, step: int
    ) -> list[Record]:
        recipe = self.recipe
        runner = HeldOutRunner(self.builder, recipe.seed, recipe.sampler_batch, self.ranks, self.interruption)
        state = self._trainer_state(step, self.coordinator.observed)
        waves = runner.waves(recipe.task, problems, decoding, samples, state)
        return [attempt async for attempts in waves for attempt in attempts]

    async def sync_weights(self, version: int, drain: bool) -> None:
        """Gives the sampler the current weights. With `drain`, it first waits for every process's running episodes."""

        async def finish() -> None:
            await asyncio.gather(*self._tasks())

        if drain:
            await self.ranks.together(self.interruption.cancellable(finish()))
        if self._synced_version != version:
            started = time.perf_counter()
            await self.builder.sampler.refresh(version)
            self.sync_seconds += time.perf_counter() - started
            self._synced_version = version

    async def aclose(self) -> None:
        """Cancels running episodes. The coordinator still holds those draws, and a resumed run makes them again."""
        for task in self._tasks():
            task.cancel()
        await asyncio.gather(*self._tasks(), return_exceptions=True)
        await self.builder.sampler.aclose()

    def _begin(self, count: int, step: int, for_step: int) -> Batch:
        draws = self.coordinator.draw(count, step - 1)
        state = self._trainer_state(for_step - 1, drawn=draws[0].id)
        return [asyncio.create_task(self._roll_out(*each, state)) for each in self._exchange.own_episodes(draws)]

    async def _roll_out(self, draw: Draw, samples: slice, state: TrainerState) -> Group:
        recipe, problem = self.recipe, self.problems[draw.index]
        if recipe.objective.supervised:
            return Group(draw, problem, [self.builder.demonstrate(recipe.task, problem, recipe.sampling, draw.id)])
        seeds = [derive_seed(recipe.seed, "rollout", draw.id, sample) for sample in range(recipe.group_size)]
        play = functools.partial(
            self.builder.attempt, recipe.task, problem, recipe.sampling, seeds, draw.id, recipe.objective.needs, state
        )
        grow = recipe.curriculum.grow
        return Group(draw, problem, await (grow.group(play, recipe.group_size) if grow else play(samples)))

    def _trainer_state(self, trained: int, drawn: int) -> TrainerState:
        return TrainerState(trained, self.recipe.steps, drawn / len(self.problems))

    def _tasks(self) -> Batch:
        return [task for batch in self._batches.values() for task in batch]


def lags_of(groups: Sequence[Group], step: int) -> list[int]:
    """How many updates behind the learner each rollout's oldest token is."""
    rollouts = (rollout for group in groups for rollout in group.rollouts)
    versions = (list(itertools.compress(rollout.versions, rollout.sampled)) for rollout in rollouts)
    return [step - 1 - min(own) for own in versions if own] or [0]
