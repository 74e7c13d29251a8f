"""Divides an update's terms among processes, so that each computes about as many tokens."""

import heapq
import itertools
from collections.abc import Sequence

from etude.core.records import Tokens
from etude.objectives.terms import Deferred, Term, Update


def divide(update: Update, processes: int, shares_prompts: bool) -> list[Update]:
    """Largest first, each to the process with least. A prompt's terms stay together unless they exceed a fair share."""
    if processes == 1:
        return [update]
    runs = [list(run) for _, run in itertools.groupby(range(len(update)), lambda place: _prompt(update[place]))]

    def tokens(places: Sequence[int]) -> int:
        views = dict.fromkeys(view for place in places for view in update[place].views)
        prompts = [view.prompt for view in views]
        return sum(map(len, set(prompts) if shares_prompts else prompts)) + sum(len(view.tokens) for view in views)

    fair = sum(map(tokens, runs)) / processes
    units = [unit for run in runs for unit in ([run] if tokens(run) <= fair else [[place] for place in run])]
    loads = [(0, rank) for rank in range(processes)]
    places: list[list[int]] = [[] for _ in range(processes)]
    for unit in sorted(units, key=tokens, reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + tokens(unit), rank))
        places[rank] += unit
    return [[update[place] for place in sorted(own)] for own in places]


def _prompt(term: Term | Deferred) -> Tokens:
    return term.views[0].prompt if term.views else ()
