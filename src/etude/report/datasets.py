"""What a difficulty map or a Block-R1 data set holds, as text."""

import itertools
from collections.abc import Mapping

import numpy as np

from etude.core.wording import aligned, counted, percent, printable
from etude.curricula.ranking import Ranked
from etude.runs.logs import Record

# A difficulty map as text.

_BAR = 40


def describe_map(ranked: Ranked) -> str:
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


# What a Block-R1 data set says about its domains: the sizes that each prefers, and how far apart they are.


def distance(one: Mapping[str, int], other: Mapping[str, int]) -> float | None:
    """The Wasserstein distance between two counts of sizes, with the sizes in order at even steps from 0 to 1."""
    sizes = sorted(one, key=int)
    totals = sum(one.values()), sum(other.values())
    if not all(totals):
        return None
    surplus = itertools.accumulate(one[size] / totals[0] - other[size] / totals[1] for size in sizes[:-1])
    return sum(map(abs, surplus)) / (len(sizes) - 1)


def describe_block_sizes(meta: Record) -> str:
    domains = meta["per_domain"]
    counts = [
        {
            "domain": name,
            "problems": str(own["seen_manifest"]),
            "kept": str(own["kept"]),
            "ties": _share(own["ties"], own["kept"]),
            "no gap": _share(own["no_gap"], own["kept"]),
            "filtered": str(own["skipped_not_a_gt_b"]),
            "incomplete": str(own["skipped_missing_reward"] + own["skipped_no_orig_idx"] or ""),
            "duplicates": str(own["skipped_duplicate"] or ""),
        }
        for name, own in domains.items()
    ]
    sizes = [
        {"block size": f"{name}: {title}", **figures}
        for name, own in domains.items()
        for title, figures in (
            ("teacher's reward", {size: percent(reward) for size, reward in own["mean_reward_a"].items()}),
            ("student's reward", {size: percent(reward) for size, reward in own["mean_reward_b"].items()}),
            ("rows labelled", {size: _share(count, own["kept"]) for size, count in own["best_sizes"].items()}),
        )
    ]
    apart = [
        {"distance": name, **{other: "-" if far is None else f"{far:.3f}" for other, far in row.items()}}
        for name, row in meta["distances"].items()
    ]
    tables = [counts, sizes, *[apart] * (len(domains) > 1)]
    ties = _share(sum(own["ties"] for own in domains.values()), meta["total_kept"])
    total = f"{meta['total_kept']:,} of {counted(meta['total_seen'], 'row')} kept."
    total += f" In {ties} of them sizes tie, and the first in the order above is taken."
    models = f"teacher: {meta['model_a']}\nstudent: {meta['model_b']}"
    return printable("\n\n".join([models, *("\n".join(aligned(table)) for table in tables), total]))


def _share(part: int, whole: int) -> str:
    return percent(part / whole if whole else None)
