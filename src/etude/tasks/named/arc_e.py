"""ARC-Easy (Clark et al. 2018)."""

from typing import ClassVar

from etude.tasks.bases.arc import ArcTask


class ArcEasy(ArcTask):
    name: str = "arc_e"
    config: ClassVar[str] = "ARC-Easy"
