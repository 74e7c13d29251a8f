"""Attempts at held-out problems, for evaluation during training and on its own."""

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass

from etude.core.decoding import Decoding
from etude.core.distributed import ProcessGroup
from etude.core.randomness import derive_seed, stream
from etude.core.records import Problem, TrainerState
from etude.core.sequences import batched
from etude.launch.interruption import Interruption
from etude.rollout.builder import RolloutBuilder
from etude.rollout.endpoint import EndpointRolloutBuilder
from etude.runs.attempts import attempt_record
from etude.runs.logs import Record
from etude.tasks.task import Task

BATCHES_PER_WAVE = 4
_CONTENTS = ("prompt", "completion", "tokens", "segments", "transcript", "artefacts")


def choose(problems: Sequence[Problem], per_domain: int | None) -> Sequence[Problem]:
    """At most this many problems of each domain: a random choice that is the same for every seed and run."""
    if per_domain is None or len(problems) <= per_domain:
        return problems
    taken: Counter[str] = Counter()
    chosen = {}
    for index in stream(0, "held-out").permutation(len(problems)).tolist():
        problem = problems[index]
        taken[problem.domain] += 1
        if taken[problem.domain] <= per_domain:
            chosen[index] = problem
    return [chosen[index] for index in sorted(chosen)]


@dataclass(frozen=True)
class HeldOutRunner:
    """Attempts problems in fixed waves, which bound memory and keep the batches the same from run to run."""

    builder: RolloutBuilder | EndpointRolloutBuilder
    seed: int
    sampler_batch: int
    ranks: ProcessGroup
    interruption: Interruption

    async def waves(
        self,
        task: Task,
        problems: Sequence[Problem],
        decoding: Decoding,
        samples: int,
        state: TrainerState,
        done: Mapping[str, Collection[int]] | None = None,
    ) -> AsyncIterator[list[Record]]:
        """Each wave's attempts, from every process. `done` holds, by a problem's id, the samples to leave out."""
        builder, ranks = self.builder, self.ranks

        async def attempt(problem: Problem) -> list[Record]:
            missing = [sample for sample in range(samples) if sample not in (done or {}).get(problem.id, ())]
            seeds = [derive_seed(self.seed, "eval", problem.id, sample) for sample in missing]
            rollouts = await builder.attempt(task, problem, decoding, seeds, state=state)
            return [attempt_record(problem, *pair, builder.renderer) for pair in zip(missing, rollouts, strict=True)]

        size = max(1, BATCHES_PER_WAVE * self.sampler_batch // samples) * ranks.size
        for wave in batched(range(len(problems)), size):
            own = [problems[index] for index in ranks.shard(wave)]
            played = await ranks.together(self.interruption.cancellable(asyncio.gather(*map(attempt, own))))
            yield await ranks.aside(functools.partial(self._share, played))

    def _share(self, played: list[list[Record]]) -> list[Record]:
        """Every process's attempts. Only the leader, which stores them, is sent their text and tokens."""
        ranks = self.ranks
        attempts = [record for records in ranks.unshard(ranks.collect(played)) for record in records]
        figures = ranks.broadcast([{key: own[key] for key in own if key not in _CONTENTS} for own in attempts])
        return attempts if ranks.is_leader else figures
