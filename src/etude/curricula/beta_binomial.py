"""The statistics of pass counts: a Beta prior over problems' pass rates, and each problem's rank under it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

Floats = NDArray[np.float64]

_MIDPOINTS = (np.arange(512) + 0.5) / 512
"""open-instruct's grid."""
_EDGES = np.array([0, *special.expit(np.sinh(np.linspace(-4, 4, 1023))), 1])
"""Cells that narrow towards 0 and 1, where the densities of never and always solved problems are unbounded."""
_CHUNK = 1024


class Prior(NamedTuple):
    alpha: float
    beta: float
    source: Literal["empirical_bayes", "jeffreys", "jeffreys_fallback"]


JEFFREYS = Prior(0.5, 0.5, "jeffreys")


@dataclass(frozen=True)
class Outcomes:
    """The distinct results among some problems. Work is done once for each, so equal problems tie exactly."""

    passes: Floats
    failures: Floats
    problems: Floats
    """How many problems had each result."""


def fit_prior(outcomes: Outcomes) -> Prior:
    """The prior of greatest likelihood, searched for as open-instruct does. Jeffreys's if there is none."""
    passes, failures, problems = outcomes.passes, outcomes.failures, outcomes.problems
    mean = (problems @ passes) / (problems @ (passes + failures))
    if mean in (0, 1):
        return JEFFREYS._replace(source="jeffreys_fallback")

    def surprise(logs: Floats) -> tuple[float, Floats]:
        a, b = np.exp(logs)
        shared = special.digamma(a + b) - special.digamma(a + b + passes + failures)
        slopes = [
            c * (special.digamma(c + own) - special.digamma(c) + shared) for c, own in ((a, passes), (b, failures))
        ]
        return problems @ (special.betaln(a, b) - special.betaln(a + passes, b + failures)), -np.dot(slopes, problems)

    start = np.log(np.maximum([2 * mean, 2 * (1 - mean)], 1e-3))
    a, b = np.exp(optimize.minimize(surprise, start, jac=True, method="L-BFGS-B", bounds=[(-10, 10)] * 2).x)
    return Prior(float(a), float(b), "empirical_bayes")


def exact_quantiles(outcomes: Outcomes, prior: Prior) -> Floats:
    """For each result, the chance that its problem is harder than one taken at random.

    A cell weighs what the CDF gains across it, so no mass is lost, and over the problems they average exactly 0.5.
    """
    chunks = _posteriors(outcomes, prior)
    pooled = np.sum([share @ special.betainc(a, b, _EDGES) for a, b, share in chunks], axis=0)
    easier = 1 - (pooled[:-1] + pooled[1:]) / 2
    quantiles: Floats = np.concatenate([np.diff(special.betainc(a, b, _EDGES)) @ easier for a, b, _ in chunks])
    return quantiles.clip(0, 1)


def grid_quantiles(outcomes: Outcomes, prior: Prior) -> Floats:
    """The same by open-instruct's midpoint rule over failure rates, which misses mass where a density is unbounded."""
    if outcomes.problems.sum() == 1:
        return np.array([0.5])
    chunks, x = _posteriors(outcomes, prior), _MIDPOINTS
    pooled = np.sum([share @ special.betainc(b, a, x) for a, b, share in chunks], axis=0)
    densities = (np.exp((b - 1) * np.log(x) + (a - 1) * np.log1p(-x) - special.betaln(a, b)) for a, b, _ in chunks)
    quantiles: Floats = np.concatenate([density @ pooled / len(x) for density in densities])
    return quantiles.clip(0, 1)


def _posteriors(outcomes: Outcomes, prior: Prior) -> list[tuple[Floats, Floats, Floats]]:
    """The results' Beta parameters as columns, and their shares of the problems, in chunks that bound memory."""
    a, b = prior.alpha + outcomes.passes, prior.beta + outcomes.failures
    shares = outcomes.problems / outcomes.problems.sum()
    parts = (slice(start, start + _CHUNK) for start in range(0, len(shares), _CHUNK))
    return [(a[part, None], b[part, None], shares[part]) for part in parts]
