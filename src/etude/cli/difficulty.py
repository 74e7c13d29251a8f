"""`etude difficulty`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from etude.core.wording import printable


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
    from etude.report.difficulty import describe
    from etude.workflows.datasets.difficulty import MapSettings, build_map

    settings = MapSettings.parse(override({"rank": rank, "strict": strict}, parse_overrides(overrides or [])))
    for (task, model), ranked in build_map(attempts, out, settings).items():
        print(printable(f"{task}{f' by {model}' if model else ''}: {describe(ranked)}\n"))
    print(f"Wrote {out}")
