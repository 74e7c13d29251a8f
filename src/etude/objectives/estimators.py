"""How a rollout's log-probability is estimated."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from etude.core.records import Rollout
from etude.core.settings import Component
from etude.core.views import View


class Estimator(Component):
    @abstractmethod
    def views(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> list[View]:
        """What to show the model. The current, old and reference weights all score these same views."""

    def combine(self, logprobs: Sequence[Tensor]) -> Tensor:
        """The estimate, one number per trained token, from the log-probs of each view."""
        return torch.cat(list(logprobs))


class Exact(Estimator):
    """An autoregressive model's log-probs, from one pass over the rollout."""

    name: str = "exact"

    def views(self, rollout: Rollout, temperature: float, random: np.random.Generator) -> list[View]:
        positions = tuple(place for place, trained in enumerate(rollout.trained) if trained)
        targets = tuple(rollout.tokens[place] for place in positions)
        return [View(rollout.prompt, rollout.tokens, positions, targets, temperature)]
