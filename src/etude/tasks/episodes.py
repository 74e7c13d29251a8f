"""The base of tasks whose episodes another package poses and rewards."""

from collections.abc import Mapping
from typing import ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from etude.core.environment import Limits
from etude.core.errors import EtudeError
from etude.core.records import Prompt, Row, Split, Verdict
from etude.envs.harnesses.function import HarnessReward
from etude.tasks.dataset import DatasetTask
from etude.tasks.problems import Problems
from etude.tasks.rewards import RewardTerm


class EpisodeTask(DatasetTask):
    """Its environment's reward is a bare number, which counts like one that a user's function returns."""

    idle: ClassVar[tuple[str, ...]] = ()
    """The inherited settings that this task cannot honour."""

    holdout: float = Field(0.1, ge=0, lt=1)
    """Without `test`, the share of distinct rows that is held out of training, rounded down."""
    max_holdout: PositiveInt = 500
    """The most distinct rows to hold out."""
    limits: Limits = Limits()
    """What an episode may use."""

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        self._refuse_changed(f"in the task {self.name}", "shots", *self.idle)
        if self.test is not None:
            self._refuse_changed("when test is set", "holdout", "max_holdout")
        return self

    @property
    def own_verifier(self) -> None:
        return None

    def added_rewards(self) -> Mapping[str, RewardTerm]:
        return {"environment": HarnessReward()}

    def question(self, row: Row) -> Prompt:
        prompt: Prompt = row.get("prompt") or ""
        return prompt

    def grade(self, completion: str, row: Row) -> Verdict:
        raise EtudeError(f"The task {self.name} grades whole episodes, so a completion cannot be scored by itself.")

    def split_problems(self, split: Split) -> Problems:
        if self.test is not None:
            return super().split_problems(split)
        return super().split_problems("train").divided(self.holdout, self.max_holdout, split)

    def _describe_own(self, unknown_name: str) -> str:
        return f"usable in the task {self.name}, whose reward counts without being listed."
