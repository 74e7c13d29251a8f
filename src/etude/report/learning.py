"""Whether a run is learning: the change on held-out problems between its first evaluation and its latest."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance
from typing import Literal

from etude.core.wording import counted
from etude.report.accuracy import Z
from etude.runs.logs import Record

Answer = Literal["yes", "worse", "unclear", "unknown"]
_HEADLINES = {"yes": "Yes.", "worse": "No, it got worse.", "unclear": "No clear change.", "unknown": "Cannot tell yet."}


@dataclass(frozen=True)
class Change:
    """In pass@1, with the 95% interval of the difference."""

    task: str
    problems: int
    before: float
    after: float
    low: float
    high: float

    @property
    def answer(self) -> Answer:
        return "yes" if self.low > 0 else "worse" if self.high < 0 else "unclear"


@dataclass(frozen=True)
class Learning:
    answer: Answer
    sentence: str
    overall: Change | None = None
    """Each domain counts alike, as it does in choosing the best checkpoint."""
    domains: Sequence[Change] = ()

    @property
    def headline(self) -> str:
        return _HEADLINES[self.answer]


def is_it_learning(evals: Sequence[Record], attempts_at: Callable[[int], Iterable[Record]]) -> Learning:
    scored = [record for record in evals if record["pass@1"] is not None]
    if not scored:
        return Learning("unknown", "No held-out problems have been evaluated. That needs task.test, and eval left on.")
    first, last = scored[0]["step"], scored[-1]["step"]
    if first == last:
        rate = fmean(record["pass@1"] for record in scored)
        return Learning("unknown", f"Held-out pass@1 was {rate:.1%} at step {first}, the only evaluation so far.")
    before, after = ({record["task"]: record for record in scored if record["step"] == step} for step in (first, last))
    rates = [_pass_rates(attempts_at(step)) for step in (first, last)]
    domains = [
        _paired(task, rates[0][task], rates[1][task]) or _unpaired(before[task], after[task])
        for task in after
        if task in before
    ]
    if not domains:
        return Learning("unknown", f"The evaluations at steps {first} and {last} have no task in common.")
    overall = domains[0] if len(domains) == 1 else _mean_of(domains)
    sentence = (
        f"Held-out pass@1 went from {overall.before:.1%} at step {first} to {overall.after:.1%} at step {last}: "
        f"{100 * (overall.after - overall.before):+.1f} points, with a 95% interval of {100 * overall.low:+.1f} to "
        f"{100 * overall.high:+.1f} on {counted(overall.problems, 'problem')}."
    )
    if overall.answer != "worse" and (fallen := [change.task for change in domains if change.answer == "worse"]):
        sentence += f" It fell on {', '.join(fallen[:5])}{' and others' * (len(fallen) > 5)}."
    return Learning(overall.answer, sentence + _lost_peak(scored), overall, domains)


def _lost_peak(evals: Sequence[Record]) -> str:
    """Names the best evaluation in between, if its interval lies wholly above the latest's."""
    steps = [list(records) for _, records in itertools.groupby(evals, lambda record: record["step"])]

    def ends(records: Sequence[Record], end: int) -> float:
        return fmean(record["interval"][end] for record in records)

    best = max(steps[1:], key=lambda records: ends(records, 0))
    if ends(best, 0) <= ends(steps[-1], 1):
        return ""
    return f" It has fallen from {fmean(record['pass@1'] for record in best):.1%} at step {best[0]['step']}."


def _pass_rates(attempts: Iterable[Record]) -> defaultdict[str, dict[str, float]]:
    """By domain and problem."""
    outcomes = defaultdict[tuple[str, str], list[bool]](list)
    for attempt in attempts:
        if attempt["error"] is None:
            outcomes[attempt["domain"], attempt["problem"]].append(attempt["correct"])
    rates = defaultdict[str, dict[str, float]](dict)
    for (domain, problem), own in outcomes.items():
        rates[domain][problem] = fmean(own)
    return rates


def _paired(task: str, before: dict[str, float], after: dict[str, float]) -> Change | None:
    """Compares each problem with itself, so that the differences between problems do not widen the interval."""
    if not (shared := [problem for problem in after if problem in before]):
        return None
    first, last = (fmean(rates[problem] for problem in shared) for rates in (before, after))
    # One made-up gain and one loss (Bonett and Price's adjustment) keep a few problems from giving certainty.
    differences = [after[problem] - before[problem] for problem in shared] + [1.0, -1.0]
    centre, margin = fmean(differences), Z * math.sqrt(pvariance(differences) / len(differences))
    return Change(task, len(shared), first, last, max(-1.0, centre - margin), min(1.0, centre + margin))


def _unpaired(before: Record, after: Record) -> Change:
    """For a run whose rollouts are gone: Newcombe's interval, from the two that were logged."""
    first, last = before["pass@1"], after["pass@1"]
    low = last - first - math.hypot(last - after["interval"][0], before["interval"][1] - first)
    high = last - first + math.hypot(after["interval"][1] - last, first - before["interval"][0])
    return Change(after["task"], after["problems"], first, last, low, high)


def _mean_of(domains: Sequence[Change]) -> Change:
    centre = fmean((change.low + change.high) / 2 for change in domains)
    margin = math.hypot(*((change.high - change.low) / 2 for change in domains)) / len(domains)
    first, last = fmean(change.before for change in domains), fmean(change.after for change in domains)
    problems = sum(change.problems for change in domains)
    return Change(f"mean of {len(domains)} domains", problems, first, last, centre - margin, centre + margin)
