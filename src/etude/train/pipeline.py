"""Rollouts under way. Synchronous training is the case in which none are begun ahead of their step."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from etude.core.decoding import Decoding
from etude.core.distributed import Value
from etude.core.environment import TrainerState
from etude.core.randomness import derive_seed
from etude.core.records import Draw, Group, Problem
from etude.curricula.coordinator import Coordinator
from etude.launch.interruption import Interruption
from etude.rollout.builder import RolloutBuilder
from etude.rollout.heldout import attempt_all
from etude.runs.logs import Record
from etude.train.recipe import Recipe

Batch = list[asyncio.Task[Group]]
"""This process's share of some draws."""


@dataclass
class Pipeline:
    """Each step has draws of its own, begun up to `max_lag` steps early, and waits for them all.

    So a long episode is as sure to be trained on as a short one, and none can become too old to use. Every process
    makes the same draws, rolls out a share, and is given all the groups.
    """

    recipe: Recipe
    problems: Sequence[Problem]
    coordinator: Coordinator
    episodes: RolloutBuilder
    interruption: Interruption
    _batches: dict[int, Batch] = field(default_factory=dict)
    _published: int | None = None

    async def groups(self, step: int) -> list[Group]:
        """All that were sampled for a step, credited, in the order in which they were drawn."""
        recipe, ranks = self.recipe, self.interruption.ranks
        if not recipe.objective.supervised:
            await self.publish(step - 1, drain=not recipe.update_in_flight)
        for ahead in range(step, min(step + recipe.max_lag, recipe.steps) + 1):
            if ahead not in self._batches:
                self._batches[ahead] = self._begin(recipe.prompts_per_step, step, ahead)
        groups: list[Group] = []
        while True:
            groups += ranks.unshard(
                await ranks.gather_async(self.interruption.cancellable(asyncio.gather(*self._batches[step])))
            )
            groups = recipe.objective.credit(groups, recipe.sampling)
            if not (count := self.coordinator.shortfall(recipe.prompts_per_step, groups)):
                del self._batches[step]
                return groups
            self._batches[step] = self._begin(count, step, step)

    def observe(self, step: int, groups: Sequence[Group]) -> list[Group]:
        """Shows a step's groups to the curriculum and the block schedule. Returns those that are to be trained on."""
        self.coordinator.observe(step - 1, groups)
        self.episodes.planner.update(groups)
        return list(filter(self.coordinator.keeps, groups))

    async def in_background(self, work: Callable[..., Value], *arguments: Any) -> Value:
        """Does blocking work, on a thread of its own if episodes are under way, so that they go on."""
        if not self._batches:
            return work(*arguments)
        with ThreadPoolExecutor(1) as thread:
            return await asyncio.wrap_future(thread.submit(work, *arguments))

    async def grade_submission(
        self, problems: Sequence[Problem], decoding: Decoding, samples: int, step: int
    ) -> list[Record]:
        seed, wave = self.recipe.seed, 4 * self.recipe.sampler_batch
        waves = attempt_all(
            self.episodes, problems, decoding, samples, seed, wave, self.interruption, self._state(step)
        )
        return [attempt async for attempts in waves for attempt in attempts]

    async def publish(self, version: int, drain: bool) -> None:
        """Hands the sampler the present weights; with `drain`, once no process has an episode running."""

        async def finish() -> None:
            await asyncio.gather(*self._tasks())

        if drain:
            await self.interruption.ranks.gather_async(self.interruption.cancellable(finish()))
        if self._published != version:
            await self.episodes.sampler.refresh(version)
            self._published = version

    async def aclose(self) -> None:
        """Gives up what is under way. The coordinator still holds those draws, and a resumed run makes them again."""
        for task in self._tasks():
            task.cancel()
        await asyncio.gather(*self._tasks(), return_exceptions=True)
        await self.episodes.sampler.aclose()

    def _begin(self, count: int, step: int, for_step: int) -> Batch:
        draws = self.interruption.ranks.shard(self.coordinator.draw(count, step - 1))
        return [asyncio.create_task(self._roll_out(draw, self._state(for_step - 1))) for draw in draws]

    async def _roll_out(self, draw: Draw, state: TrainerState) -> Group:
        recipe, problem = self.recipe, self.problems[draw.index]
        if recipe.objective.supervised:
            return Group(draw, problem, [self.episodes.demonstrate(problem, recipe.sampling, draw.id)])
        seeds = [derive_seed(recipe.seed, "rollout", draw.id, sample) for sample in range(recipe.group_size)]
        rollouts = await self.episodes.attempt(problem, recipe.sampling, seeds, draw.id, recipe.objective.needs, state)
        return Group(draw, problem, rollouts)

    def _state(self, trained: int) -> TrainerState:
        return TrainerState(trained, self.recipe.steps, trained * self.recipe.prompts_per_step / len(self.problems))

    def _tasks(self) -> Batch:
        return [task for batch in self._batches.values() for task in batch]


def lags_of(groups: Sequence[Group], step: int) -> list[int]:
    """How many updates behind the learner each rollout's oldest token is."""
    rollouts = (rollout for group in groups for rollout in group.rollouts)
    versions = (list(itertools.compress(rollout.versions, rollout.sampled)) for rollout in rollouts)
    return [step - 1 - min(own) for own in versions if own] or [0]
