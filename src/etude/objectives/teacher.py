"""On-policy distillation: the `teacher` table of an objective, and its part of the loss."""

from typing import Self

from pydantic import Field, model_validator
from torch import Tensor

from etude.core.settings import Settings
from etude.data.http import Address, KeyVariable
from etude.data.paths import Source
from etude.objectives.surrogates import LARGEST_LOG_RATIO, SurrogateRow


class Teacher(Settings):
    """Another model, which scores the student's own samples. The loss is the reverse KL (arXiv:2306.13649)."""

    name: Source = ""
    """A hub id, a model's or an adapter's folder, a run or a checkpoint. Every process loads it whole."""
    url: Address | None = None
    """In place of a name: the address of `etude serve` or vLLM, such as `http://localhost:8000`."""
    weight: float = Field(1.0, gt=0)
    """Of this term, beside the reward's."""
    quantise: bool = False
    """Hold a named teacher in 4 bits. It needs the `4bit` extra."""
    model: str | None = None
    """The teacher's name on the server, if that holds several."""
    key_variable: KeyVariable | None = None
    """The environment variable that holds the server's token."""

    @model_validator(mode="after")
    def _refuse_clashes(self) -> Self:
        if bool(self.name) == bool(self.url):
            raise ValueError("needs either a name, to be loaded here, or the url of a server.")
        for key in ("quantise",) if self.url else ("model", "key_variable"):
            if self.is_changed(key):
                raise ValueError(f"{key} would do nothing {'with' if self.url else 'without'} a url. Remove it.")
        return self

    def losses(self, row: SurrogateRow, current: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and its log(student / teacher), whose mean estimates the KL.

        The gradient is that log times the gradient of `current`. Its mean over the student's choices is the KL's,
        since the derivative of the log itself has a mean of 0. The ratio keeps that true in a batch's later updates.
        """
        gap, bound = current.detach() - teacher, LARGEST_LOG_RATIO * row.span
        return self.weight * row.ratio.detach() * gap.clamp(-bound, bound) * (1 + current - current.detach()), gap
