"""A block schedule of your own:

etude train quickstart-diffusion blocks.name=examples/own_schedule.py:Rotating
"""

from etude import BlockPlan, Choice, Lexicon, Occasion, Planner, Schedule, Sizes


class Rotating(Schedule):
    """Training takes the sizes in turn, and evaluation takes the largest."""

    sizes: Sizes = (18, 36)

    def build(self, model: Lexicon, seed: int) -> Planner:
        return _Rotation(model, self.sizes)


class _Rotation(Planner):
    def __init__(self, model: Lexicon, sizes: Sizes) -> None:
        super().__init__(model)
        self._choices = [Choice(BlockPlan(size)) for size in sizes]

    def plan(self, occasion: Occasion) -> list[Choice]:
        if occasion.draw is None:
            return self._choices[-1:] * occasion.count
        return [self._choices[turn] for turn in occasion.rotation(len(self._choices))]
