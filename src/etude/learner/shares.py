"""Divides an update among the processes, so that each has about as many tokens to pass through the model."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from etude.core.records import Group, Tokens
from etude.models.policy import Policy
from etude.objectives.objective import Objective
from etude.objectives.terms import LazyTerm, Term, Update

Item = TypeVar("Item")


@dataclass(frozen=True)
class Shares:
    """An update has a share for each process or, under tensor parallelism, for each group of neighbouring ones."""

    processes: int
    tensor: int
    shares_prompts: bool

    @classmethod
    def of(cls, policy: Policy) -> "Shares":
        tensor = policy.sharding.dims.tensor if policy.sharding else 1
        return cls(policy.ranks.size, tensor, policy.network.shares_prompts)

    def of_terms(self, update: Update) -> list[Update]:
        """Each process's terms, by rank."""
        if self.processes == self.tensor:
            return [update] * self.processes

        def tokens(places: Sequence[int]) -> int:
            views = dict.fromkeys(view for place in places for view in update[place].views)
            return self._tokens([(view.prompt, len(view.tokens)) for view in views])

        runs = [list(run) for _, run in itertools.groupby(range(len(update)), lambda place: _prompt(update[place]))]
        return [[update[place] for place in sorted(own)] for own in self._balance(runs, tokens)]

    def of_rollouts(self, groups: Sequence[Group], objective: Objective) -> list[list[Group]]:
        """Each process's rollouts, by rank, as parts of their groups."""

        def tokens(places: Sequence[tuple[int, int]]) -> int:
            own = ((groups[group].rollouts[sample], groups[group].advantages[sample]) for group, sample in places)
            scored = (rollout for rollout, advantage in own if objective.weights_needed(bool(advantage)))
            return self._tokens([(each.prompt, len(each.tokens)) for rollout in scored for each in rollout.segments])

        def part(group: Group, samples: Sequence[int]) -> Group:
            rollouts, advantages = [group.rollouts[own] for own in samples], [group.advantages[own] for own in samples]
            return replace(group, rollouts=rollouts, advantages=advantages)

        runs = [[(place, sample) for sample in range(len(group.rollouts))] for place, group in enumerate(groups)]
        return [
            [
                part(groups[place], [sample for _, sample in run])
                for place, run in itertools.groupby(sorted(own), lambda pair: pair[0])
            ]
            for own in self._balance(runs, tokens)
        ]

    def _tokens(self, rows: Sequence[tuple[Tokens, int]]) -> int:
        prompts = [prompt for prompt, _ in rows]
        return sum(map(len, set(prompts) if self.shares_prompts else prompts)) + sum(length for _, length in rows)

    def _balance(self, runs: Sequence[list[Item]], tokens: Callable[[Sequence[Item]], int]) -> list[list[Item]]:
        """Each process's items. A run of items with one prompt stays together, if that saves work and is fair."""
        count = self.processes // self.tensor
        fair = sum(map(tokens, runs)) / count if self.shares_prompts else 0
        units = [unit for run in runs for unit in ([run] if tokens(run) <= fair else [[item] for item in run])]
        loads = [(0, share) for share in range(count)]
        shares: list[list[Item]] = [[] for _ in range(count)]
        for unit in sorted(units, key=tokens, reverse=True):  # largest first, each to the least loaded
            load, share = loads[0]
            heapq.heapreplace(loads, (load + tokens(unit), share))
            shares[share] += unit
        return [shares[rank // self.tensor] for rank in range(self.processes)]


def _prompt(term: Term | LazyTerm) -> Tokens:
    return term.views[0].prompt if term.views else ()
