"""Extends the pass counts of some of a task's problems to all of them, by predicting the rest from their prompts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etude.core.errors import EtudeError
from etude.core.randomness import stream
from etude.core.records import Problem
from etude.core.sequences import batched
from etude.core.wording import counted
from etude.curricula.maps import OWN_ID
from etude.curricula.predictor import RATES, Floats, Predictor, Result, beliefs_from, features_of
from etude.curricula.ranking import Ranking, equal_buckets

LEAST_ATTEMPTED = 25
_HELD_OUT_ONE_IN = 5
_CHUNK = 4096


@dataclass(frozen=True)
class Extension:
    """What is known of each problem of a task, and how well the predictor did on problems that it had not seen."""

    ids: Sequence[str]
    domains: Sequence[str]
    counts: NDArray[np.int64]
    """Passes and attempts, in two rows."""
    logits: Floats
    """The predictor's means and variances, in two rows."""
    held_out: int
    error: float
    """The root mean square of predicted less observed pass rates. It includes the luck of the attempts."""
    plain_error: float
    """The same, if each problem is given its domain's mean."""

    def __str__(self) -> str:
        attempted = int(np.count_nonzero(self.counts[1]))
        return (
            f"{counted(attempted, 'problem')} attempted, and {len(self.ids) - attempted:,} predicted from their "
            f"prompts.\nOn {self.held_out:,} held-out problems, the predicted pass rates are off by {self.error:.3f} "
            f"(root mean square). Their domain's mean is off by {self.plain_error:.3f}."
        )

    def rows(self, ranking: Ranking, model: str | None) -> Iterator[dict[str, Any]]:
        """The rows of a map, ranked across all the domains."""
        pooled = np.sum([beliefs.sum(0) for beliefs in self._beliefs()], axis=0) / len(self.ids)
        easier = 1 - pooled.cumsum() + pooled / 2
        figures = [
            [
                beliefs @ RATES,
                RATES[(beliefs.cumsum(1) >= ranking.posterior_lower_quantile).argmax(1)],
                beliefs @ easier,
            ]
            for beliefs in self._beliefs()
        ]
        means, bounds, quantiles = np.concatenate(figures, axis=1)
        count = min(ranking.difficulty_buckets, len(self.ids))
        buckets = equal_buckets(quantiles.argsort(kind="stable"), count)
        for at, (problem, domain) in enumerate(zip(self.ids, self.domains, strict=True)):
            passes, attempts = self.counts[:, at].tolist()
            difficulty = {
                "value": 1 - bounds[at],
                "posterior_mean": means[at],
                "posterior_lower_bound": bounds[at],
                "expected_quantile": min(max(quantiles[at], 0.0), 1.0),
                "bucket_index": buckets.item(at) if count else None,
                "bucket_count": count or None,
            }
            counts = {"pass_count": passes, "num_samples": attempts}
            yield {OWN_ID: problem, "dataset": domain, "generator_model": model, **counts, "difficulty": difficulty}

    def _beliefs(self) -> Iterable[Floats]:
        parts = (slice(start, start + _CHUNK) for start in range(0, len(self.ids), _CHUNK))
        return (beliefs_from(*self.logits[:, part], *self.counts[:, part]) for part in parts)


def extend(results: Mapping[str, tuple[int, int]], problems: Sequence[Problem]) -> Extension:
    """`results` has the passes and attempts of some of the problems, by id."""
    ids, domains = zip(*((problem.id, problem.domain) for problem in problems), strict=True) if problems else ((), ())
    if strangers := results.keys() - ids:
        raise EtudeError(
            f"extend_to lacks {len(strangers):,} of the {len(results):,} attempted problems, such as "
            f"{min(strangers)!r:.80}. Give it the settings of the task that was evaluated with split=train."
        )
    if len(results) < LEAST_ATTEMPTED:
        raise EtudeError(f"extend_to needs attempts at {LEAST_ATTEMPTED} problems or more, and has {len(results)}.")
    counts = np.array([results.get(problem, (0, 0)) for problem in ids]).T
    attempted = stream(0, "extension").permutation(np.flatnonzero(counts[1]))
    held_out, taught = np.split(attempted, [len(attempted) // _HELD_OUT_ONE_IN])
    predictor = Predictor()

    def learn(indices: NDArray[np.intp]) -> None:
        predictor.learn([Result(features_of(problems[at]), *results[ids[at]]) for at in indices.tolist()])

    def predict(indices: Sequence[int]) -> Floats:
        parts = batched(indices, _CHUNK)
        return np.hstack([predictor.predict([features_of(problems[at]) for at in part]) for part in parts])

    learn(taught)
    rates, domain_of = counts[0] / counts[1].clip(1), np.unique(domains, return_inverse=True)[1]
    sums, sizes = (np.bincount(domain_of[taught], own, domain_of.max() + 1) for own in (rates[taught], None))
    plain = np.where(sizes, sums / sizes.clip(1), rates[taught].mean())[domain_of[held_out]]
    predicted = beliefs_from(*predict(held_out.tolist())) @ RATES
    error, plain_error = (float(np.sqrt(np.mean((own - rates[held_out]) ** 2))) for own in (predicted, plain))
    learn(held_out)
    return Extension(ids, domains, counts, predict(range(len(ids))), len(held_out), error, plain_error)
