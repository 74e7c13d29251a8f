"""Predicts a problem's pass rate from its prompt, and learns from each group's outcome.

It is a Bayesian logistic regression on hashed features, updated like a Kalman filter. PCL (arXiv:2510.01135) and GPS
(arXiv:2602.01970) use neural models for this. A linear one needs no device, and so serves with any sampler.
"""

import base64
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from etude.core.records import Problem
from etude.core.sequences import batched
from etude.data.messages import messages_of

Floats = NDArray[np.float64]

_LOGITS = np.linspace(-15, 15, 91)
RATES: Floats = special.expit(_LOGITS)
"""A belief about a pass rate is a probability for each of these."""

_WIDTH = 1024
_CHARACTERS = 1000
_TOKEN = re.compile(r"[^\W\d]\w*|\d+|\S")
_SPREADS = np.array([0.5, 1, 1.5, 2, 3, 4.5, 7]) ** 2
"""The candidates for the variance of logits among problems whose features are the same."""
_BATCH = 64


class Features(NamedTuple):
    """A sparse vector."""

    places: NDArray[np.intp]
    values: Floats


class Result(NamedTuple):
    features: Features
    passes: float
    attempts: float
    earlier: tuple[float, float] = (0, 0)
    """The problem's passes and attempts before these. Only news teaches, or those drawn most would set the prior."""


def features_of(problem: Problem, label: str | None = None) -> Features:
    """The words, numbers and length of the question, with its domain. Problems of equal `label` have more in common."""
    asked = [str(message["content"]) for message in messages_of(problem.prompt) if message["role"] == "user"]
    text = asked[-1] if asked else ""  # Earlier messages are mostly examples that every problem has.
    read = text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS // 2]} {text[-_CHARACTERS // 2 :]}"
    tokens = _TOKEN.findall(read.lower())
    digits = [len(token) for token in tokens if token.isdecimal()]
    numbers = [f"{len(digits)} numbers", f"{max(digits, default=0)} digits", f"{sum(digits)} in all"]
    # Each kind has a prior variance in logits. Its members share it, so that a long prompt says no more.
    kinds = [
        (4.0, ["any problem"]),
        (3.0, [f"domain {problem.domain}"]),
        (12.0, [] if label is None else [f"label {problem.domain} {label}"]),
        (20.0, list(dict.fromkeys(token for token in tokens if len(token) < 3 or not token.isdecimal()))),
        (4.0, numbers),
        (1.5, [f"length {round(3 * math.log2(1 + len(text)))}"]),
    ]
    codes = np.array([zlib.crc32(name.encode(errors="replace")) for _, names in kinds for name in names])
    sizes = np.array([math.sqrt(variance / len(names)) for variance, names in kinds for _ in names])
    return Features(codes % _WIDTH, np.where(codes >> 31, sizes, -sizes))  # Signs keep collisions from adding up.


def beliefs_from(means: ArrayLike, variances: ArrayLike, passes: ArrayLike = 0, attempts: ArrayLike = 0) -> Floats:
    """Normal priors on logits, after these results. The last axis runs along `RATES`."""
    beliefs: Floats = special.softmax(_log_prior(means, variances) + _log_likelihood(passes, attempts), axis=-1)
    return beliefs


class Predictor:
    """A problem's logit is its features times some weights, plus noise of its own. The weights' posterior is normal."""

    def __init__(self) -> None:
        self._weights = np.zeros(_WIDTH)
        self._covariance = np.eye(_WIDTH)
        self._fits = -0.5 * np.log(_SPREADS / 2) ** 2
        """How well each of `_SPREADS` has predicted the results, as a log-probability."""

    def predict(self, problems: Sequence[Features]) -> tuple[Floats, Floats]:
        """The mean and the variance of each one's logit."""
        flat = self._covariance.reshape(-1)
        means = [self._weights[places] @ values for places, values in problems]
        variances = [values @ flat[places[:, None] * _WIDTH + places] @ values for places, values in problems]
        return np.array(means), np.array(variances) + _SPREADS[self._fits.argmax()]

    def learn(self, results: Sequence[Result]) -> None:
        """Takes each result in turn, and keeps the normal that has the posterior's moments."""
        for batch in batched(results, _BATCH):
            # The covariance loses an outer product for each result. They are subtracted together, in one product.
            losses = np.zeros((len(batch), _WIDTH))
            for loss, result in zip(losses, batch, strict=True):
                places, values = result.features
                direction = values @ self._covariance[places] - losses[:, places] @ values @ losses
                mean, variance = self._weights[places] @ values, direction[places] @ values
                shift, narrowing = self._update(float(mean), float(variance), result)
                self._weights += shift * direction
                loss[:] = math.sqrt(narrowing) * direction
            self._covariance -= losses.T @ losses

    def fade(self, kept: float) -> None:
        """Moves back towards the prior, since the policy has changed."""
        self._weights *= kept
        self._covariance *= kept**2
        self._covariance[np.diag_indices(_WIDTH)] += 1 - kept**2
        self._fits *= kept

    def state_dict(self) -> dict[str, Any]:
        triangle = self._covariance[np.tri(_WIDTH, dtype=bool)].astype("<f8").tobytes()
        covariance = base64.b64encode(triangle).decode()
        return {"weights": self._weights.tolist(), "covariance": covariance, "fits": self._fits.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._weights, self._fits = np.array(state["weights"]), np.array(state["fits"])
        lower, triangle = np.tri(_WIDTH, dtype=bool), np.frombuffer(base64.b64decode(state["covariance"]), "<f8")
        self._covariance[lower] = self._covariance.T[lower] = triangle

    def _update(self, mean: float, variance: float, result: Result) -> tuple[float, float]:
        """The slope and the negated curvature of the result's log-probability, as functions of `mean`."""
        chosen = self._fits.argmax()
        priors = _log_prior(mean, variance + _SPREADS) + _log_likelihood(*result.earlier)
        priors -= np.logaddexp.reduce(priors, axis=1, keepdims=True)
        joint = priors + _log_likelihood(result.passes, result.attempts)
        evidence = np.logaddexp.reduce(joint, axis=1)
        self._fits += evidence - evidence.max()
        before, after = _moments(np.exp(priors[chosen])), _moments(np.exp(joint[chosen] - evidence[chosen]))
        total = variance + _SPREADS[chosen]
        return (after[0] - before[0]) / total, max(before[1] - after[1], 0.0) / total**2


def _log_prior(means: ArrayLike, variances: ArrayLike) -> Floats:
    logs: Floats = -0.5 * (_LOGITS - np.asarray(means)[..., None]) ** 2 / np.asarray(variances)[..., None]
    return logs


def _log_likelihood(passes: ArrayLike, attempts: ArrayLike) -> Floats:
    logs: Floats = np.asarray(passes)[..., None] * _LOGITS + np.asarray(attempts)[..., None] * np.log1p(-RATES)
    return logs


def _moments(belief: Floats) -> tuple[float, float]:
    mean = belief @ _LOGITS
    return float(mean), float(belief @ (_LOGITS - mean) ** 2)
