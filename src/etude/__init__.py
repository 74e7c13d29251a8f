"""Reinforcement learning with verifiable rewards."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from etude.core.errors import EtudeError
    from etude.core.records import Verdict
    from etude.workflows.api import Run, evaluate, generate, train

__version__ = "0.1.0"

__all__ = ["EtudeError", "Run", "Verdict", "evaluate", "generate", "train"]

_HOMES = {"EtudeError": "etude.core.errors", "Verdict": "etude.core.records"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that commands which need no model do not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'etude' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES.get(name, "etude.workflows.api")), name)
