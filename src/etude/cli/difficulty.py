"""`etude difficulty`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from etude.curricula.ranking import Ranked

_BAR = 40


def difficulty(
    attempts: Annotated[
        str, typer.Argument(metavar="ATTEMPTS", help="An evaluation, a run, or a file or hub id of pass counts.")
    ],
    out: Annotated[Path, typer.Option(help="A .jsonl file, or a folder for open-instruct's files.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as difficulty_buckets=3.", show_default=False),
    ] = None,
    rank: Annotated[Literal["exact", "grid"], typer.Option(help="grid reproduces open-instruct's maps.")] = "exact",
    strict: Annotated[bool, typer.Option("--strict", help="Stop at a bad row instead of skipping it.")] = False,
) -> None:
    """Rank problems by how often a model solved them, for a curriculum."""
    from etude.core.recipes import override, parse_overrides
    from etude.report.terminal import printable
    from etude.workflows.datasets.difficulty import MapSettings, build_map

    settings = MapSettings.parse(override({"rank": rank, "strict": strict}, parse_overrides(overrides or [])))
    for (task, model), ranked in build_map(attempts, out, settings).items():
        print(printable(f"{task}{f' by {model}' if model else ''}: {_describe(ranked)}\n"))
    print(f"Wrote {out}")


def _describe(ranked: "Ranked") -> str:
    """The prior, and a histogram of the pass rates."""
    import numpy as np

    outcomes, prior = ranked.outcomes, ranked.prior
    fifths = np.ceil(5 * outcomes.passes / (outcomes.passes + outcomes.failures)).astype(int)
    counts = np.bincount(fifths + (outcomes.failures == 0), outcomes.problems, minlength=7)
    labels = ["never", "up to 20%", "up to 40%", "up to 60%", "up to 80%", "below 100%", "always"]
    return "\n".join(
        [
            f"{counts.sum():,.0f} problems, prior Beta({prior.alpha:.4g}, {prior.beta:.4g}) "
            f"({prior.source.replace('_', ' ')})",
            *(
                f"  {label:<11}{count:>10,.0f}  {'#' * round(_BAR * count / counts.max())}".rstrip()
                for label, count in zip(labels, counts, strict=True)
            ),
        ]
    )
