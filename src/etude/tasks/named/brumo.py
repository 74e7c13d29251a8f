"""The 30 problems of the 2025 Brown University Math Olympiad, as MathArena publishes them."""

from etude.core.records import Split
from etude.tasks.bases.maths import MathsTask
from etude.tasks.dataset import Hub


class Brumo(MathsTask):
    name: str = "brumo"

    def default_source(self, split: Split) -> Hub | None:
        return Hub("MathArena/brumo_2025") if split == "test" else None
