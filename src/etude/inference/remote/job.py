"""What the servers need to know of the training run or the evaluation that they sample for."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from etude.core.decoding import Decoding

Result = TypeVar("Result")


class Cancellable(Protocol):
    def __call__(self, work: Awaitable[Result]) -> Awaitable[Result]:
        """Awaits `work`, and raises `AbandonedError` if the job is told to stop meanwhile."""


def uninterrupted(work: Awaitable[Result]) -> Awaitable[Result]:
    return work


@dataclass(frozen=True)
class Job:
    folder: Path
    """Weights pass through it, and it gets the logs of the servers that etude starts."""
    model: str
    """What the job began from. Empty for random weights."""
    note: Callable[[str], None]
    warn: Callable[[str], None]
    cancellable: Cancellable = field(default=uninterrupted)
    training: Decoding = field(default_factory=Decoding)
    """The decoding that will be trained on."""
    replays_routing: bool = False
    lag: int = 0
    """Above 0, it samples while the learner works."""
    pending_bytes: Callable[[], int] = field(default=lambda: 0)
    """What the learner has yet to take on its device, and will then hold between updates."""
