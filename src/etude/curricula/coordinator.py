"""Owns a run's draws, and applies the filters that stack on any curriculum."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import Field

from etude.core.errors import EtudeError
from etude.core.outcomes import Outcomes
from etude.core.records import Draw, Finish, Group, Rollout, with_metrics
from etude.core.settings import Settings
from etude.curricula.selector import Selector

_KEPT = 0.8
"""What a step's group sizes still count for, a step later."""


class Refill(Settings):
    """Leaves groups without any advantage out of the update, and draws others in their place (arXiv:2503.14476)."""

    cap: int = Field(4, ge=1)
    """A step samples at most this many times its usual number of groups, and then trains on what it has."""
    patience: int = Field(5, ge=1)
    """The run stops after this many steps in a row that reach the cap with nothing to train on."""


class Retire(Settings):
    """Never draws a problem again once it is solved (arXiv:2510.13786)."""

    pass_rate: float = Field(0.9, gt=0, le=1)
    """A problem is solved when one of its groups passes at this rate or better."""

    def applies_to(self, group: Group) -> bool:
        return bool(group.judged) and fmean(rollout.verdict.correct for rollout in group.judged) >= self.pass_rate


class Grow(Settings):
    """Starts a group small, and doubles it up to `group_size` while no answer is right (after arXiv:2510.04996).

    A step draws more prompts with the completions that this saves.
    """

    start: int = Field(2, ge=2)
    """The size of a group at first."""

    async def group(self, play: Callable[[slice], Awaitable[list[Rollout]]], most: int) -> list[Rollout]:
        """A group's rollouts. `play` makes some of its samples."""
        rollouts: list[Rollout] = []
        for samples in self.rounds(most):
            rollouts += await play(samples)
            if not _have_all_failed(rollouts):
                break
        return rollouts

    def rounds(self, most: int) -> Iterator[slice]:
        """The samples that each round adds to a group that grows to the end."""
        done, size = 0, self.start
        while done < most:
            yield slice(done, min(size, most))
            done, size = size, 2 * size


def _have_all_failed(rollouts: Sequence[Rollout]) -> bool:
    return {rollout.verdict.correct for rollout in rollouts if rollout.judged} == {False}


class Coordinator:
    """Hands out a run's draws, so that each is trained on exactly once however often the run stops.

    In a step, `draw` its `prompts` and then any `shortfall`, `observe` all the groups, and train on those it `keeps`.
    """

    def __init__(
        self, selector: Selector, group_size: int, refill: Refill | None, retire: Retire | None, grow: Grow | None
    ) -> None:
        self._selector = selector
        self._group_size = group_size
        self._refill = refill
        self._retire = retire
        self._grow = grow
        self._groups, self._rollouts = 0.0, 0.0
        """Fading counts, kept only under `grow`."""
        self._next_id = 0
        self._pending: dict[int, Draw] = {}
        """Handed out and not yet observed."""
        self._unclaimed: list[Draw] = []
        """Pending when the run stopped. They are handed out again before any new draw."""
        self._retired: set[int] = set()
        self._starved_steps = 0
        """How many steps in a row have kept no group."""
        self._counts: dict[str, float] = {}

    @property
    def observed(self) -> int:
        """How many draws the steps so far have used."""
        return self._next_id - len(self._pending)

    def prompts(self, wanted: int) -> int:
        """How many groups of the recent mean size have as many rollouts as `wanted` whole ones."""
        return round(wanted * self._group_size * self._groups / self._rollouts) if self._rollouts else wanted

    def draw(self, count: int, step: int) -> list[Draw]:
        """The next `count` draws at the run's current `step`. They may stay pending for any number of steps."""
        draws, self._unclaimed = self._unclaimed[:count], self._unclaimed[count:]
        for index in self._selector.draw(count - len(draws), step) if len(draws) < count else ():
            draws.append(Draw(self._next_id, index))
            self._next_id += 1
        self._pending |= {draw.id: draw for draw in draws}
        return draws

    def keeps(self, group: Group) -> bool:
        """Whether a group, whose advantages are known, enters the update."""
        return not self._refill or group.has_signal

    def shortfall(self, wanted: int, groups: Sequence[Group]) -> int:
        """How many more groups a step needs, given those that it has. Changes nothing."""
        kept = sum(map(self.keeps, groups))
        if not self._refill:
            return max(0, wanted - kept)
        room = self._refill.cap * self.prompts(wanted) - len(groups)
        if room <= 0 and not kept and self._starved_steps + 1 >= self._refill.patience:
            raise EtudeError(
                f"curriculum.refill found nothing to train on in {self._refill.patience} steps of {len(groups)} "
                f"groups: {_why_no_signal(groups)}"
            )
        return max(0, min(wanted - kept, room))

    def observe(self, step: int, groups: Sequence[Group]) -> None:
        """Takes every group that a step sampled, kept or not, once."""
        for group in groups:
            del self._pending[group.draw.id]
        self._selector.observe(step, groups)
        if self._refill:
            kept = sum(map(self.keeps, groups))
            self._starved_steps = 0 if kept else self._starved_steps + 1
            self._counts |= {"sampled_groups": len(groups), "kept_groups": kept}
        if self._grow:
            rollouts = sum(len(group.rollouts) for group in groups)
            self._groups, self._rollouts = _KEPT * self._groups + len(groups), _KEPT * self._rollouts + rollouts
            self._counts |= {"sampled_groups": len(groups), "group_size": rollouts / len(groups)}
        if self._retire:
            self._exclude({group.draw.index for group in groups if self._retire.applies_to(group)})
            self._counts["retired"] = len(self._retired)

    def metrics(self) -> dict[str, float]:
        """The curriculum's figures for the step last observed."""
        figures = with_metrics(self._counts, self._selector.metrics())
        return {f"curriculum/{name}": value for name, value in figures.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "next_id": self._next_id,
            "pending": [[draw.id, draw.index] for draw in self._pending.values()],
            "retired": sorted(self._retired),
            "starved_steps": self._starved_steps,
            "recent": [self._groups, self._rollouts],
            "selector": self._selector.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next_id = state["next_id"]
        self._unclaimed = [Draw(*draw) for draw in state["pending"]]
        self._pending = {draw.id: draw for draw in self._unclaimed}
        self._starved_steps = state["starved_steps"]
        self._groups, self._rollouts = state.get("recent", (0.0, 0.0))
        self._exclude(set(state["retired"]))
        self._selector.load_state_dict(state["selector"])

    def _exclude(self, indices: set[int]) -> None:
        for index in sorted(indices - self._retired):
            self._selector.exclude(index)
        self._retired |= indices


def _why_no_signal(groups: Sequence[Group]) -> str:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    if lost := [each.verdict for each in rollouts if each.verdict.error is not None or each.finish is Finish.CRASHED]:
        cause = next((f": {verdict.error}" for verdict in lost if verdict.error), ".")
        return f"{len(lost) / len(rollouts):.0%} of the rollouts crashed or broke the verifier. Mend that first{cause}"
    verdicts = [rollout.verdict for group in groups for rollout in group.judged]
    outcomes, results = Outcomes(), {verdict.correct for verdict in verdicts}
    for verdict in verdicts:
        outcomes.add("all", verdict)
    if not results:
        return "no answer could be judged. The rollouts give the cause under `finish`."
    if all(rollout.tokens and not any(rollout.trained) for group in groups for rollout in group.judged):
        return "no greedy answer went from right to wrong. Turn off objective.estimator.only_backsliding."
    if outcomes.without_pass_rate():
        cause = "the reward does not tell the answers apart. Read them; then raise sampling.temperature or group_size."
    elif results == {True}:
        cause = "every answer is right. Use harder problems."
    elif results == {False}:
        cause = "no answer is right. Check that the verifier accepts the model's format; then try easier problems."
    else:
        cause = "each problem is always or never solved. Raise sampling.temperature or group_size."
    return f"the rewards in every group were equal, because {cause}"
