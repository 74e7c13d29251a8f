"""The experts that a mixture chose in sampling, for training to choose again."""

from dataclasses import dataclass

Experts = tuple[bytes, ...]
"""For each of a run of tokens: its experts in one layer after another, as 16-bit integers."""


@dataclass(frozen=True, slots=True)
class Routes:
    """An extra that ends with the last token but one, since the last is drawn and never fed.

    A rollout's begins with its prompt. A generation's begins after whatever a kept cache had computed before.
    """

    experts: Experts = ()

    def extended(self, later: "Routes", length: int) -> "Routes":
        """Those of an episode that has grown to `length` tokens. A token that was computed again keeps its first."""
        return Routes(self.experts + later.experts[len(self.experts) - (length - 1) :])
