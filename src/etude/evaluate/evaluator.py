"""Makes the attempts that an evaluation's folder lacks."""

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from etude.core.decoding import Decoding
from etude.core.environment import TrainerState
from etude.core.records import Problem
from etude.evaluate.endpoint import chat_episodes
from etude.evaluate.settings import EvaluationSettings
from etude.evaluate.suite import EvaluationSet
from etude.inference.local import local_sampler
from etude.launch.interruption import Interrupted, Interruption
from etude.models.loading import load_policy
from etude.report.terminal import Display
from etude.rollout import heldout
from etude.rollout.assembly import learnt_planner, own_blocks, refuse_before_loading
from etude.rollout.builder import RolloutBuilder
from etude.rollout.endpoint import EndpointRolloutBuilder
from etude.runs import atomic
from etude.runs.evaluation import Cell, EvaluationFolder
from etude.runs.logs import Log, Record
from etude.tasks.problems import Problems


@dataclass
class Evaluator:
    settings: EvaluationSettings
    eval_sets: Mapping[str, EvaluationSet]
    folder: EvaluationFolder
    fixed: Record
    fingerprints: Mapping[str, str]
    retry: bool
    display: Display
    interruption: Interruption

    def cells(self, step: int | None) -> dict[Cell, Decoding]:
        choices = itertools.product(self.settings.decodings(), self.eval_sets, self.settings.schedules())
        return {Cell(step, decoding.max_tokens, label, size): decoding for decoding, label, size in choices}

    def attempt_with(self, step: int | None, name: str) -> None:
        pending = {cell: decoding for cell, decoding in self.cells(step).items() if self._remaining(cell)[0]}
        if not pending:
            return
        episodes_of = self._open(name)
        self.interruption.ranks.on_leader(self._begin)
        try:
            for cell, decoding in pending.items():
                self.interruption.run(self._fill(cell, decoding, episodes_of(cell), name))
        except Interrupted:
            self.display.note(f"Finished attempts are in {self.folder.path}. The same command resumes.")
            raise

    def _begin(self) -> None:
        self.folder.begin(self.fixed, self.fingerprints)
        for label, eval_set in self.eval_sets.items():
            if self.settings.split == "train" and not (manifest := self.folder.manifest(label).path).exists():
                with atomic.replacing(manifest) as draft:
                    Log(draft).append(eval_set.manifest(label))

    def _open(self, name: str) -> Callable[[Cell], RolloutBuilder | EndpointRolloutBuilder]:
        """Loads a model, unless a server holds it. Returns what makes each cell's episodes."""
        settings, eval_sets, schedules = self.settings, self.eval_sets, self.settings.schedules()
        if settings.endpoint:
            return lambda cell: chat_episodes(settings, eval_sets[cell.task].task)
        model = settings.model.model_copy(update={"name": name})
        tasks = [(eval_set.task, eval_set.problems) for eval_set in eval_sets.values()]
        refuse_before_loading(model, settings.sampling, schedules.values(), tasks)
        self.display.note(f"Loading {name}")
        policy = load_policy(model)
        own, sampler = own_blocks(policy, settings.sampling), local_sampler(policy, settings.sampler_batch)
        planners = {size: learnt_planner(each, policy, name, self.display.warn) for size, each in schedules.items()}
        return lambda cell: RolloutBuilder(
            eval_sets[cell.task].task, policy.renderer, sampler, planners[cell.block_size], own
        )

    async def _fill(
        self, cell: Cell, decoding: Decoding, episodes: RolloutBuilder | EndpointRolloutBuilder, name: str
    ) -> None:
        settings, log, ranks = self.settings, self.folder.attempts(cell), self.interruption.ranks
        ranks.on_leader(lambda: log.keep(self._stands))  # also drops a line that a crash left torn
        problems, made = self._remaining(cell)
        total = len(self.eval_sets[cell.task].problems) * settings.samples
        done = before = sum(map(len, made.values()))
        started, has_warned = time.perf_counter(), False
        self.display.advance(f"{cell}:", done, total, None, {})
        state = TrainerState(cell.step or 0, cell.step or 1)  # as at the end of a run of that many steps
        waves = heldout.attempt_all(
            episodes,
            problems,
            decoding,
            settings.samples,
            settings.seed,
            4 * settings.sampler_batch,
            self.interruption,
            state,
            made,
        )
        async for new in waves:
            ranks.on_leader(
                functools.partial(log.append, [{"model": name, **asdict(cell), **attempt} for attempt in new])
            )
            done += len(new)
            self.display.advance(f"{cell}:", done, total, (time.perf_counter() - started) / (done - before), {})
            if not has_warned and (errors := [attempt["error"] for attempt in new if attempt["error"] is not None]):
                self.display.warn(f"{cell}: an attempt is left out: {errors[0]}")
                has_warned = True

    def _stands(self, attempt: Record) -> bool:
        return not self.retry or attempt["error"] is None

    def _made(self, cell: Cell) -> Mapping[str, set[int]]:
        made = defaultdict[str, set[int]](set)
        for attempt in filter(self._stands, self.folder.attempts(cell)):
            made[attempt["problem"]].add(attempt["sample"])
        return made

    def _remaining(self, cell: Cell) -> tuple[Sequence[Problem], Mapping[str, set[int]]]:
        """The problems that lack an attempt, and the samples that each problem has."""
        made = self.interruption.ranks.on_leader(lambda: self._made(cell))
        problems = Problems.of(self.eval_sets[cell.task].problems)
        lacking = [len(made.get(problem.id, ())) < self.settings.samples for problem in problems]
        return problems.take(np.flatnonzero(lacking)), made
