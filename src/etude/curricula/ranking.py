"""A difficulty map: each problem's posterior, its rank among the others, and its bucket."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy import special

from etude.core.settings import Settings
from etude.curricula.beta_binomial import JEFFREYS, Outcomes, Prior, exact_quantiles, fit_prior, grid_quantiles
from etude.curricula.maps import MOST_BUCKETS


@dataclass(frozen=True)
class Ranked:
    prior: Prior
    outcomes: Outcomes
    bucket_count: int
    difficulties: list[dict[str, Any]]
    """The distinct `difficulty` objects."""
    difficulty_of: NDArray[np.intp]
    """For each problem, which of them is its own."""
    is_inverted: bool
    """Whether some problem ranks easier than one that passed more of as many attempts."""


class Ranking(Settings):
    rank: Literal["exact", "grid"] = "exact"
    """`grid` reproduces open-instruct's maps, in which never-solved problems can rank too easy."""
    beta_prior: Literal["empirical-bayes", "jeffreys"] = "empirical-bayes"
    posterior_lower_quantile: float = Field(0.1, gt=0, lt=1)
    """A problem's `value` is 1 less this quantile of its pass rate."""
    difficulty_buckets: int = Field(5, ge=0, le=MOST_BUCKETS)
    """0 leaves the problems without buckets."""

    def apply(self, passes: NDArray[np.int64], attempts: NDArray[np.int64], ids: Sequence[str]) -> Ranked:
        """Ranks one model's results on one task."""
        distinct, outcome_of, problems = np.unique(attempts << 32 | passes, return_inverse=True, return_counts=True)
        tried, passed = np.divmod(distinct, 2**32)
        outcomes = Outcomes(passed.astype(float), (tried - passed).astype(float), problems.astype(float))
        prior = JEFFREYS if self.beta_prior == "jeffreys" else fit_prior(outcomes)
        a, b = prior.alpha + outcomes.passes, prior.beta + outcomes.failures
        bounds = special.betaincinv(a, b, self.posterior_lower_quantile)
        quantiles = (exact_quantiles if self.rank == "exact" else grid_quantiles)(outcomes, prior)

        by_id = np.array(sorted(range(len(ids)), key=ids.__getitem__))
        order = by_id[np.lexsort(((1 - bounds)[outcome_of[by_id]], quantiles[outcome_of[by_id]]))]
        bucket_count = min(self.difficulty_buckets, len(ids))
        bucket_of = np.zeros(len(ids), np.int64)
        for bucket, members in enumerate(np.array_split(order, max(bucket_count, 1))):
            bucket_of[members] = bucket

        pairs, difficulty_of = np.unique(outcome_of * MOST_BUCKETS + bucket_of, return_inverse=True)
        difficulties = [
            {
                "value": 1 - bounds[outcome],
                "posterior_mean": a[outcome] / (a[outcome] + b[outcome]),
                "posterior_lower_bound": bounds[outcome],
                "expected_quantile": quantiles[outcome],
                "bucket_index": bucket if bucket_count else None,
                "bucket_count": bucket_count or None,
            }
            for outcome, bucket in (divmod(pair, MOST_BUCKETS) for pair in pairs.tolist())
        ]
        is_inverted = bool(np.any((np.diff(quantiles) > 1e-9) & (np.diff(tried) == 0)))
        return Ranked(prior, outcomes, bucket_count, difficulties, difficulty_of, is_inverted)
