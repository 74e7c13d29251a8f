"""Curricula that draw every problem once an epoch: shuffled, or in the order of the rows."""

from collections.abc import Sequence

from etude.core.randomness import stream
from etude.core.records import Problem
from etude.curricula.curriculum import Curriculum
from etude.curricula.selector import Epochs
from etude.curricula.staged_order import StagedOrder


class Shuffle(Curriculum):
    """Every problem once an epoch, in a new random order each time."""

    name: str = "shuffle"

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> Epochs:
        return Epochs(len(problems), lambda epoch: stream(seed, "shuffle", epoch).permutation(len(problems)).data)


class FixedOrder(Curriculum):
    """The same order in every epoch: the file's, or MLPerf's curriculum-v2."""

    name: str = "fixed"
    staged: StagedOrder | None = None

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> Epochs:
        order = self.staged.order([problem.row for problem in problems]) if self.staged else range(len(problems))
        return Epochs(len(problems), lambda epoch: order)
