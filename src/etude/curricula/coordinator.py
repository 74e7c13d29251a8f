"""Owns a run's draws, so that each is trained on exactly once however often the run stops."""

from collections.abc import Mapping, Sequence
from typing import Any

from etude.core.protocols import Selector
from etude.core.records import Draw, Group


class Coordinator:
    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._next_id = 0
        self._pending: dict[int, Draw] = {}
        """Handed out and not yet observed."""
        self._unclaimed: list[Draw] = []
        """Pending when the run stopped. They are handed out again before any new draw."""

    def draw(self, count: int, step: int) -> list[Draw]:
        draws, self._unclaimed = self._unclaimed[:count], self._unclaimed[count:]
        for index in self._selector.draw(count - len(draws), step) if len(draws) < count else ():
            draws.append(Draw(self._next_id, index))
            self._next_id += 1
        self._pending |= {draw.id: draw for draw in draws}
        return draws

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        for group in groups:
            del self._pending[group.draw.id]
        self._selector.observe(step, groups)

    def state_dict(self) -> dict[str, Any]:
        pending = [[draw.id, draw.index] for draw in self._pending.values()]
        return {"next_id": self._next_id, "pending": pending, "selector": self._selector.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next_id = state["next_id"]
        self._unclaimed = [Draw(*draw) for draw in state["pending"]]
        self._pending = {draw.id: draw for draw in self._unclaimed}
        self._selector.load_state_dict(state["selector"])
