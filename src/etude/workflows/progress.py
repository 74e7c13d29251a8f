"""How far a run has come, and what is due next."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from etude.report.measures import mean
from etude.runs.logs import Record
from etude.workflows.recipe import Evaluation, Recipe


@dataclass
class Progress:
    step: int = 0
    evaluated_step: int = -1
    best_step: int | None = None
    best_pass_rate: float = -1.0
    met_target: bool = False
    needs_baseline: bool = False
    """The way of scoring has changed, and nothing has been evaluated in the new way."""

    def is_finished(self, recipe: Recipe) -> bool:
        return self.step == recipe.steps or self.met_target

    def is_due_evaluation(self, recipe: Recipe) -> bool:
        if not recipe.eval or self.evaluated_step == self.step:
            return False
        is_baseline = self.needs_baseline and self.step >= recipe.eval.first
        return is_baseline or self.is_finished(recipe) or recipe.eval.is_due(self.step)

    def is_due_checkpoint(self, recipe: Recipe) -> bool:
        is_periodic = self.step > 0 and self.step % recipe.checkpoint_every == 0
        return is_periodic or self.step == self.best_step or self.is_finished(recipe)

    def take_evaluation(self, settings: Evaluation, domains: Sequence[Record]) -> float:
        """Returns the figure that the best checkpoint and the target go by."""
        figure = mean(domain[settings.metric] for domain in domains if domain[settings.metric] is not None) or 0.0
        self.evaluated_step, self.needs_baseline = self.step, False
        if figure > self.best_pass_rate:
            self.best_step, self.best_pass_rate = self.step, figure
        self.met_target = bool(settings.target and figure >= settings.target)
        return figure

    def forget_scores(self) -> None:
        """Earlier figures no longer compare, so this step is evaluated again and the best is chosen afresh."""
        fresh = Progress(self.step, min(self.evaluated_step, self.step - 1), needs_baseline=True)
        self.load_state_dict(fresh.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
