"""A curriculum of your own. One that learns from rewards subclasses `Selector` in place of using `Epochs`.

etude train quickstart curriculum.name=examples/own_curriculum.py:ShortFirst
"""

from collections.abc import Sequence

from etude import Curriculum, Epochs, Problem, Selector


class ShortFirst(Curriculum):
    """Each epoch goes from the shortest prompt to the longest."""

    def build(self, problems: Sequence[Problem], seed: int, group_size: int = 8) -> Selector:
        order = sorted(range(len(problems)), key=lambda index: len(str(problems[index].prompt)))
        return Epochs(len(problems), lambda epoch: order)
