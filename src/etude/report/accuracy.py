"""Held-out figures from stored attempts."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean

from etude.core.records import Finish
from etude.report.measures import mean
from etude.runs.logs import Record

Z = NormalDist().inv_cdf(0.975)

POOLED = {"per_cell": ("blanks_right", "blanks")}
"""Metrics that are published as one total over another, not as a mean over attempts."""


def accuracy_by_domain(attempts: Iterable[Record]) -> list[Record]:
    """Reads the attempts once, and holds only a few numbers per problem."""
    tallies = defaultdict[str, _Tally](_Tally)
    for attempt in attempts:
        tallies[attempt["domain"]].add(attempt)
    return [{"task": domain, **tallies[domain].figures()} for domain in sorted(tallies)]


class _Means:
    def __init__(self) -> None:
        self.totals = defaultdict[str, float](int)
        self.counts = Counter[str]()

    def add(self, values: Record) -> None:
        for name, value in values.items():
            self.totals[name] += value
            self.counts[name] += 1

    def __getitem__(self, name: str) -> float | None:
        return self.totals[name] / self.counts[name] if self.counts[name] else None


class _Tally:
    """Each problem counts once. A prompt too long for the model is a failure; a broken verifier is no result."""

    def __init__(self) -> None:
        self._outcomes: dict[str, tuple[int, int]] = {}
        self._long_prompts: set[str] = set()
        self._samples = 0
        self._usage, self._metrics = _Means(), _Means()

    def add(self, attempt: Record) -> None:
        problem, finish, is_broken = attempt["problem"], Finish(attempt["finish"]), attempt["error"] is not None
        self._samples = max(self._samples, attempt["sample"] + 1)
        self._usage.add({"length": attempt["length"], "passes": attempt["passes"]})
        self._usage.add({"truncated": finish.truncated, "broken": is_broken})
        if finish is Finish.PROMPT_TOO_LONG:
            self._long_prompts.add(problem)
        right, tried = self._outcomes.setdefault(problem, (0, 0))
        if not is_broken:
            self._outcomes[problem] = right + attempt["correct"], tried + 1
            self._usage.add({"score": attempt["score"]})
            self._metrics.add(attempt["metrics"])

    def figures(self) -> Record:
        usage, totals = self._usage, self._metrics.totals
        metrics = {name: self._metrics[name] for name in sorted(totals)}
        for name, (part, whole) in POOLED.items():
            if name in metrics and totals.get(whole):
                metrics[name] = totals[part] / totals[whole]
        return _pass_rates([(right, tried) for right, tried in self._outcomes.values() if tried], self._samples) | {
            "score": usage["score"],
            "metrics": metrics,
            "problems": len(self._outcomes),
            "samples": self._samples,
            "length": usage["length"],
            "passes": usage["passes"],
            "total_tokens": usage.totals["length"],
            "total_passes": usage.totals["passes"],
            "truncated": usage["truncated"],
            "long_prompts": len(self._long_prompts),
            "verifier_errors": usage.totals["broken"],
        }


def _pass_rates(counts: Sequence[tuple[int, int]], samples: int) -> Record:
    figures: Record = {"pass@1": mean(right / tried for right, tried in counts), "interval": interval(counts)}
    for k in sorted({2**power for power in range(1, samples.bit_length())} | {samples} - {1}):
        enough = [(right, tried) for right, tried in counts if tried >= k]
        # Unbiased for k of the attempts drawn without replacement (Chen et al. 2021, arXiv:2107.03374).
        figures[f"pass@{k}"] = mean(1 - math.comb(tried - right, k) / math.comb(tried, k) for right, tried in enough)
        figures[f"pass^{k}"] = mean(math.comb(right, k) / math.comb(tried, k) for right, tried in enough)
    return figures


def interval(counts: Sequence[tuple[int, int]]) -> tuple[float, float] | None:
    """A 95% Wilson interval for pass@1, from each problem's (right, tried).

    Attempts at one problem are not independent, so the sample size is the number of independent trials that would
    give the variance seen between problems: from one per problem up to one per attempt.
    """
    if not counts:
        return None
    rates = [right / tried for right, tried in counts]
    rate = fmean(rates)
    variance = fmean((own - rate) ** 2 for own in rates)
    size: float = len(rates)
    if variance:
        size = min(size * rate * (1 - rate) / variance, sum(tried for _, tried in counts))
    centre = (rate + Z**2 / (2 * size)) / (1 + Z**2 / size)
    margin = Z * math.sqrt(rate * (1 - rate) / size + Z**2 / (4 * size**2)) / (1 + Z**2 / size)
    return max(0.0, centre - margin), min(1.0, centre + margin)
