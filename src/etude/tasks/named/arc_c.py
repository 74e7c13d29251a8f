"""ARC-Challenge (Clark et al. 2018)."""

from typing import ClassVar

from etude.tasks.bases.arc import ArcTask


class ArcChallenge(ArcTask):
    name: str = "arc_c"
    config: ClassVar[str] = "ARC-Challenge"
