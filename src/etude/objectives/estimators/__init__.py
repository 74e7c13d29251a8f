"""How a rollout's log-probability is estimated."""

from etude.objectives.estimators.elbo import BernoulliElbo, BlockBounds, Coupled, Quadrature
from etude.objectives.estimators.estimator import Distillation, Estimate, Estimator, Exact
from etude.objectives.estimators.trajectory import Hindsight, OneStep, RecordedSteps, StepMerge

__all__ = [
    "BernoulliElbo",
    "BlockBounds",
    "Coupled",
    "Distillation",
    "Estimate",
    "Estimator",
    "Exact",
    "Hindsight",
    "OneStep",
    "Quadrature",
    "RecordedSteps",
    "StepMerge",
]
