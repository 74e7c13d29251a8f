"""A diffusion method of your own: one new estimator, beside espo's other parts.

etude train quickstart-diffusion objective.name=examples/own_objective.py:HalfMasked
"""

from collections.abc import Sequence

import numpy as np

from etude.core.records import Rollout
from etude.objectives.canvas import Canvas, exactly
from etude.objectives.estimators import Estimate, Estimator
from etude.objectives.named.espo import Espo
from etude.objectives.objective import Reduction


class Halves(Estimator):
    """Scores each answer token once, with a random half of the answer showing."""

    name: str = f"{__file__}:Halves"

    def estimate(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> Sequence[Estimate]:
        canvas = Canvas(rollout)
        half = exactly(random, canvas.length, canvas.length // 2)
        sides = [side & canvas.answer for side in (half, ~half)]
        views = [canvas.noised(side | ~canvas.answer, scored=side) for side in sides if side.any()]
        return [Estimate(views, tokens=len(rollout.tokens))]


class HalfMasked(Espo):
    estimator: Estimator = Halves()
    reduction: Reduction = "token"
    epochs: int = 2
