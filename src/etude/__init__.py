"""Reinforcement learning with verifiable rewards. Only the names in `__all__` are public: see docs/api.md."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etude.api import Run, evaluate, generate, train
    from etude.blocks.planner import Choice, Occasion, Planner
    from etude.blocks.schedule import Schedule, Sizes
    from etude.core.advantages import Advantage
    from etude.core.blocks import BlockPlan, Lexicon
    from etude.core.environment import Call, Environment, Limits, Observation, Tool
    from etude.core.errors import EtudeError
    from etude.core.needs import Needs
    from etude.core.randomness import stream
    from etude.core.records import Draw, Finish, Group, Problem, Prompt, Rollout, Row, Split, Tokens, Verdict
    from etude.core.views import View
    from etude.curricula.curriculum import Curriculum
    from etude.curricula.named.orders import StagedOrder
    from etude.curricula.selector import Epochs, Selector
    from etude.data.sources import Hub
    from etude.evaluation.running import Results
    from etude.objectives.canvas import Canvas
    from etude.objectives.estimators import Estimate, Estimator
    from etude.objectives.objective import Objective
    from etude.objectives.regularisers import Correction, Kl, LengthPenalty, ReferenceSync
    from etude.objectives.surrogates import Row as SurrogateRow
    from etude.objectives.surrogates import Surrogate
    from etude.sandbox.programs import Sandbox
    from etude.tasks.dataset import DatasetTask
    from etude.tasks.task import Task
    from etude.verifiers.code import run_cases

__version__ = "0.1.0"

__all__ = [  # noqa: RUF022
    "train", "evaluate", "generate", "Run", "Results", "EtudeError",
    "Task", "DatasetTask", "Hub", "Problem", "Verdict", "Row", "Prompt", "Split", "Tokens", "Sandbox", "run_cases",
    "Environment", "Limits", "Tool", "Call", "Observation",
    "Curriculum", "Selector", "Epochs", "StagedOrder", "Group", "Draw", "Rollout", "Finish", "stream",
    "Schedule", "Sizes", "Planner", "Occasion", "Choice", "BlockPlan", "Lexicon",
    "Objective", "Advantage", "Correction", "Kl", "LengthPenalty", "ReferenceSync",
    "Estimator", "Estimate", "Needs", "Canvas", "View", "Surrogate", "SurrogateRow",
]  # fmt: skip

_MODULES = {
    "api": "Run evaluate generate train",
    "blocks.planner": "Choice Occasion Planner",
    "blocks.schedule": "Schedule Sizes",
    "core.advantages": "Advantage",
    "core.blocks": "BlockPlan Lexicon",
    "core.environment": "Call Environment Limits Observation Tool",
    "core.errors": "EtudeError",
    "core.needs": "Needs",
    "core.randomness": "stream",
    "core.records": "Draw Finish Group Problem Prompt Rollout Row Split Tokens Verdict",
    "core.views": "View",
    "curricula.curriculum": "Curriculum",
    "curricula.selector": "Epochs Selector",
    "curricula.named.orders": "StagedOrder",
    "data.sources": "Hub",
    "evaluation.running": "Results",
    "objectives.canvas": "Canvas",
    "objectives.estimators": "Estimate Estimator",
    "objectives.objective": "Objective",
    "objectives.regularisers": "Correction Kl LengthPenalty ReferenceSync",
    "objectives.surrogates": "Surrogate",
    "sandbox.programs": "Sandbox",
    "tasks.dataset": "DatasetTask",
    "tasks.task": "Task",
    "verifiers.code": "run_cases",
}
_HOMES = {name: f"etude.{module}:{name}" for module, names in _MODULES.items() for name in names.split()}
_HOMES["SurrogateRow"] = "etude.objectives.surrogates:Row"


def __getattr__(name: str) -> Any:
    """Imports on first use, so that what needs no model does not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'etude' has no attribute '{name}'")
    return pkgutil.resolve_name(_HOMES[name])


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
