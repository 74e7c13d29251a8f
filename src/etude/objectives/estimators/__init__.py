"""How a rollout's log-probability is estimated."""

from etude.objectives.estimators.elbo import BernoulliElbo, BlockBounds, Coupled, Quadrature
from etude.objectives.estimators.estimator import Estimate, Estimator, Exact, Lesson
from etude.objectives.estimators.trajectory import Hindsight, OneStep, RecordedSteps, StepMerge

__all__ = [
    "BernoulliElbo",
    "BlockBounds",
    "Coupled",
    "Estimate",
    "Estimator",
    "Exact",
    "Hindsight",
    "Lesson",
    "OneStep",
    "Quadrature",
    "RecordedSteps",
    "StepMerge",
]
