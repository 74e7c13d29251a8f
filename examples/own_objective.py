"""A diffusion method of your own: one new estimator, beside built-in parts.

etude train quickstart-diffusion objective.name=examples/own_objective.py:HalfMasked
"""

from collections.abc import Sequence

import numpy as np

from etude import Advantage, Canvas, Estimate, Estimator, Kl, Objective, Rollout


class Halves(Estimator):
    """Scores each answer token once, with a random half of the answer showing."""

    def estimate(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> Sequence[Estimate]:
        canvas = Canvas(rollout)
        half = random.permutation(canvas.length) < canvas.length // 2
        sides = [side & canvas.answer for side in (half, ~half)]
        views = [canvas.noised(side | ~canvas.answer, scored=side) for side in sides if side.any()]
        return [Estimate(views, tokens=len(rollout.tokens))]


class HalfMasked(Objective):
    advantage: Advantage = Advantage(baseline="leave_one_out", scale="none")
    estimator: Estimator = Halves()
    kl: Kl | None = Kl(beta=1e-3, form="k2")
    epochs: int = 2
