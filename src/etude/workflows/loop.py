"""The training loop: draw problems, roll out, assign credit, update, record."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from etude.blocks.measures import block_measures
from etude.core.errors import DivergedError, EtudeError
from etude.core.protocols import Codec
from etude.core.randomness import derive_seed, stream
from etude.core.records import Draw, Group, Problem
from etude.core.world import AbandonedError
from etude.curricula.coordinator import Coordinator
from etude.episodes.single_turn import Episodes
from etude.learner.learner import Learner
from etude.report.accuracy import accuracy_by_domain
from etude.report.measures import mean, step_measures
from etude.report.terminal import TrainingDisplay
from etude.runs.attempts import attempt_record
from etude.runs.logs import Log, Record
from etude.runs.run import RunFolder
from etude.workflows import heldout
from etude.workflows.interruption import Interruption
from etude.workflows.mllog import Mllog
from etude.workflows.pipeline import Pipeline, lags_of
from etude.workflows.recipe import Recipe
from etude.workflows.saving import Saver


@dataclass
class Progress:
    step: int = 0
    evaluated_step: int = -1
    best_step: int | None = None
    best_pass_rate: float = -1.0
    met_target: bool = False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Loop:
    recipe: Recipe
    problems: Sequence[Problem]
    held_out: Sequence[Problem]
    progress: Progress
    coordinator: Coordinator
    episodes: Episodes
    learner: Learner
    run: RunFolder
    saver: Saver
    display: TrainingDisplay
    interruption: Interruption
    mllog: Mllog

    def __post_init__(self) -> None:
        self._world = self.interruption.world
        self._pipeline = Pipeline(self.recipe, self.coordinator, self._roll_out, self.interruption)
        self._published_step: int | None = None

    async def train(self) -> None:
        recipe, progress = self.recipe, self.progress
        async with aclosing(self.episodes.sampler), aclosing(self._pipeline):
            while True:
                is_last = progress.step == recipe.steps
                if self._evaluation_is_due(is_last):
                    with self._saving_if_stopped():
                        await self._evaluate()
                if is_last := is_last or progress.met_target:
                    self.mllog.stop(progress.step, progress.met_target)
                is_periodic = progress.step > 0 and progress.step % recipe.checkpoint_every == 0
                if is_last or is_periodic or progress.step == progress.best_step:
                    await self._pipeline.meanwhile(self.saver.save, progress.step, progress.best_step)
                if is_last:
                    return
                await self._step()

    async def _step(self) -> None:
        recipe, step, started = self.recipe, self.progress.step + 1, time.perf_counter()
        self.mllog.step_begins(step)
        with self._saving_if_stopped():
            if not recipe.objective.supervised:
                await self._publish(drain=not recipe.update_in_flight)
            groups = await self._pipeline.groups(step)
            attempts = _records(groups, self.episodes.codec)
            heldout.refuse_if_all_broken(attempts)
        self.coordinator.observe(self.progress.step, groups)
        self.episodes.planner.update(groups)
        rolled_out = time.perf_counter()

        rate = recipe.optimizer.rate(step, recipe.steps)
        kept = list(filter(self.coordinator.keeps, groups))
        updates = recipe.objective.updates(kept, recipe.sampling, stream(recipe.seed, "updates", step))
        lags = lags_of(groups, step) if recipe.max_lag else [0]
        learnt = await self._pipeline.meanwhile(self.learner.learn, updates, rate, max(lags))
        self.learner.reference.move(recipe.objective.reference_share(step))
        self.progress.step = step

        seconds = time.perf_counter() - started
        metrics = {"step": step, **step_measures(groups, recipe.objective.supervised), **learnt, "lr": rate}
        metrics |= {"seconds": seconds, "rollout_seconds": rolled_out - started, **self.coordinator.metrics()}
        metrics |= block_measures(groups)
        metrics["tokens_per_second"] = metrics["tokens"] / seconds
        if recipe.max_lag:
            metrics |= {"lag": mean(lags), "oldest_lag": max(lags)}
        self._write(self.run.rollouts(step), attempts)
        self._write(self.run.metrics, [metrics])
        self.mllog.step_ends(metrics)
        self.display.step(metrics)

    async def _publish(self, drain: bool) -> None:
        """Hands the sampler the present weights."""
        if drain:
            await self._pipeline.drain()
        if self._published_step != self.progress.step:
            await self.episodes.sampler.refresh(self.progress.step)
            self._published_step = self.progress.step

    async def _roll_out(self, draw: Draw) -> Group:
        recipe, problem = self.recipe, self.problems[draw.index]
        if recipe.objective.supervised:
            return Group(draw, problem, [self.episodes.demonstrate(problem, recipe.sampling, draw.id)])
        seeds = [derive_seed(recipe.seed, "rollout", draw.id, sample) for sample in range(recipe.group_size)]
        rollouts = await self.episodes.attempt(problem, recipe.sampling, seeds, draw.id, recipe.objective.needs)
        return Group(draw, problem, rollouts)

    def _evaluation_is_due(self, is_last: bool) -> bool:
        if not self.recipe.eval or not self.held_out or self.progress.evaluated_step == self.progress.step:
            return False
        return is_last or self.recipe.eval.is_due(self.progress.step)

    async def _evaluate(self) -> None:
        recipe, progress = self.recipe, self.progress
        assert recipe.eval
        decoding = recipe.eval.decoding(recipe.sampling)
        await self._publish(drain=True)
        self.mllog.evaluation_begins(progress.step)
        samples, wave = recipe.eval.samples, 4 * recipe.sampler_batch
        waves = heldout.attempt_all(
            self.episodes, self.held_out, decoding, samples, recipe.seed, wave, self.interruption
        )
        attempts = [attempt async for wave in waves for attempt in wave]
        heldout.refuse_if_all_broken(attempts)

        records = [
            {"step": progress.step, **figures, **decoding.to_table()} for figures in accuracy_by_domain(attempts)
        ]
        self._write(self.run.eval_attempts(progress.step), attempts)
        self._write(self.run.evals, records)
        progress.evaluated_step = progress.step
        metric, target = recipe.eval.metric, recipe.eval.target
        pass_rate = mean(record[metric] for record in records if record[metric] is not None) or 0.0
        self.mllog.evaluation_ends(progress.step, pass_rate)
        if pass_rate > progress.best_pass_rate:
            progress.best_step, progress.best_pass_rate = progress.step, pass_rate
        for record in records:
            self.display.evaluation(record)
        if target and pass_rate >= target:
            progress.met_target = True
            self.display.note(f"{metric} is {pass_rate:.3f}, which meets the target of {target:g}. The run ends here.")

    def _write(self, log: Log, records: Sequence[Record]) -> None:
        self._world.lead(lambda: log.append(records))

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        """For work that leaves the weights and the optimiser alone, so that the last step can still be saved."""
        try:
            yield
        except (AbandonedError, EtudeError) as stop:
            self.mllog.stop(self.progress.step, met_target=False)
            if self.progress.step and not isinstance(stop, DivergedError):
                self.saver.save(self.progress.step, self.progress.best_step)
                self.display.note(f"Saved step {self.progress.step}. The same command resumes from it.")
            raise


def _records(groups: Sequence[Group], codec: Codec) -> list[Record]:
    return [
        {"draw": group.draw.id, "advantage": advantage, **attempt_record(group.problem, sample, rollout, codec)}
        for group in groups
        for sample, (rollout, advantage) in enumerate(zip(group.rollouts, group.advantages, strict=True))
    ]
