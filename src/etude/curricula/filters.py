"""Two filters that stack on any curriculum."""

from statistics import fmean

from pydantic import Field

from etude.core.records import Group
from etude.core.settings import Settings


class Refill(Settings):
    """Leaves groups without any advantage out of the update, and draws others in their place (arXiv:2503.14476)."""

    cap: int = Field(4, ge=1)
    """A step samples at most this many times `prompts_per_step` groups, and then trains on what it has."""
    patience: int = Field(5, ge=1)
    """The run stops after this many steps in a row that reach the cap with nothing to train on."""


class Retire(Settings):
    """Never draws a problem again once it is solved (arXiv:2510.13786)."""

    pass_rate: float = Field(0.9, gt=0, le=1)
    """A problem is solved when one of its groups passes at this rate or better."""

    def applies_to(self, group: Group) -> bool:
        return bool(group.judged) and fmean(rollout.verdict.correct for rollout in group.judged) >= self.pass_rate
