"""Attempts at held-out problems, for evaluation during training and on its own."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping, Sequence

from etude.core.decoding import Decoding
from etude.core.environment import TrainerState
from etude.core.randomness import derive_seed, stream
from etude.core.records import Problem
from etude.launch.interruption import Interruption
from etude.rollout.builder import RolloutBuilder
from etude.rollout.endpoint import EndpointRolloutBuilder
from etude.runs.attempts import attempt_record
from etude.runs.logs import Record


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


async def attempt_all(
    episodes: RolloutBuilder | EndpointRolloutBuilder,
    problems: Sequence[Problem],
    decoding: Decoding,
    samples: int,
    seed: int,
    wave: int,
    interruption: Interruption,
    state: TrainerState,
    made: Mapping[str, Collection[int]] | None = None,
) -> AsyncIterator[list[Record]]:
    """The attempts, about `wave` a process at a time. Fixed waves bound memory, and keep the batches the same.

    `made` holds, by a problem's id, the samples that it has already.
    """

    async def attempt(problem: Problem) -> list[Record]:
        lacking = [sample for sample in range(samples) if sample not in (made or {}).get(problem.id, ())]
        seeds = [derive_seed(seed, "eval", problem.id, sample) for sample in lacking]
        rollouts = await episodes.attempt(problem, decoding, seeds, state=state)
        return [attempt_record(problem, *pair, episodes.renderer) for pair in zip(lacking, rollouts, strict=True)]

    ranks = interruption.ranks
    size = max(1, wave // samples) * ranks.size
    for first in range(0, len(problems), size):
        own = [problems[index] for index in ranks.shard(range(first, min(first + size, len(problems))))]
        shares = await ranks.gather_async(interruption.cancellable(asyncio.gather(*map(attempt, own))))
        yield [record for records in ranks.unshard(shares) for record in records]
