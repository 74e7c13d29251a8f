"""A difficulty map as text."""

import numpy as np

from etude.core.wording import counted
from etude.curricula.ranking import Ranked

_BAR = 40


def describe(ranked: Ranked) -> str:
    """The prior, and a histogram of the pass rates."""
    outcomes, prior = ranked.outcomes, ranked.prior
    fifths = np.ceil(5 * outcomes.passes / (outcomes.passes + outcomes.failures)).astype(int)
    counts = np.bincount(fifths + (outcomes.failures == 0), outcomes.problems, minlength=7)
    labels = ["never", "up to 20%", "up to 40%", "up to 60%", "up to 80%", "below 100%", "always"]
    return "\n".join(
        [
            f"{counted(round(counts.sum()), 'problem')}, prior Beta({prior.alpha:.4g}, {prior.beta:.4g}) "
            f"({prior.source.replace('_', ' ')})",
            *(
                f"  {label:<11}{count:>10,.0f}  {'#' * round(_BAR * count / counts.max())}".rstrip()
                for label, count in zip(labels, counts, strict=True)
            ),
        ]
    )
