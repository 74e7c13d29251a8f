"""Held-out figures from stored attempts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean

from etude.core.records import Finish
from etude.report.measures import mean
from etude.runs.logs import Record

Z = NormalDist().inv_cdf(0.975)


def accuracy_by_domain(attempts: Iterable[Record]) -> list[Record]:
    domains = defaultdict(list)
    for attempt in attempts:
        domains[attempt["domain"]].append(attempt)
    return [{"task": domain, **_accuracy(own)} for domain, own in sorted(domains.items())]


def _accuracy(attempts: Sequence[Record]) -> Record:
    """Each problem counts once. A prompt too long for the model is a failure; a broken verifier is no result."""
    judged = [attempt for attempt in attempts if attempt["error"] is None]
    outcomes, metrics = defaultdict(list), defaultdict(list)
    for attempt in judged:
        outcomes[attempt["problem"]].append(attempt["correct"])
        for name, value in attempt["metrics"].items():
            metrics[name].append(value)
    counts = [(sum(own), len(own)) for own in outcomes.values()]
    samples = 1 + max(attempt["sample"] for attempt in attempts)
    figures: Record = {"pass@1": mean(right / tried for right, tried in counts), "interval": interval(counts)}
    for k in sorted({2**power for power in range(1, samples.bit_length())} | {samples} - {1}):
        enough = [(right, tried) for right, tried in counts if tried >= k]
        # Unbiased for k of the attempts drawn without replacement (Chen et al. 2021, arXiv:2107.03374).
        figures[f"pass@{k}"] = mean(1 - math.comb(tried - right, k) / math.comb(tried, k) for right, tried in enough)
        figures[f"pass^{k}"] = mean(math.comb(right, k) / math.comb(tried, k) for right, tried in enough)
    return figures | {
        "score": mean(attempt["score"] for attempt in judged),
        "metrics": {name: mean(values) for name, values in sorted(metrics.items())},
        "problems": len({attempt["problem"] for attempt in attempts}),
        "samples": samples,
        "length": mean(attempt["length"] for attempt in attempts),
        "passes": mean(attempt["passes"] for attempt in attempts),
        "truncated": mean(Finish(attempt["finish"]).truncated for attempt in attempts),
        "long_prompts": len({each["problem"] for each in attempts if each["finish"] == Finish.PROMPT_TOO_LONG}),
        "verifier_errors": len(attempts) - len(judged),
    }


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
