from collections.abc import Sequence

from etude.core.randomness import stream
from etude.core.records import Problem
from etude.curricula.curriculum import Curriculum
from etude.curricula.selector import Epochs


class Shuffle(Curriculum):
    """Every problem once an epoch, in a new random order each time."""

    name: str = "shuffle"

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> Epochs:
        return Epochs(len(problems), lambda epoch: stream(seed, "shuffle", epoch).permutation(len(problems)).data)
