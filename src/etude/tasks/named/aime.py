"""The 30 problems of one year's American Invitational Mathematics Examination."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from etude.core.records import Split
from etude.tasks.bases.maths import MathsTask
from etude.tasks.dataset import Hub

_YEARS = {2024: Hub("HuggingFaceH4/aime_2024"), 2025: Hub("MathArena/aime_2025")}


class Aime(MathsTask):
    name: str = "aime"
    year: Annotated[int, Field(ge=min(_YEARS), le=max(_YEARS))] = 2025
    """Which year's problems to take from the hub."""

    def default_source(self, split: Split) -> Hub | None:
        return _YEARS[self.year] if split == "test" else None

    @model_validator(mode="after")
    def _refuse_idle_year(self) -> Self:
        if self.test is not None and self.is_changed("year"):
            raise ValueError("test is set, so year would do nothing. Remove one of them.")
        return self
