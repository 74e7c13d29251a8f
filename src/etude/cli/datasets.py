"""`etude difficulty` and `etude blocks`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from etude.core.errors import EtudeError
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
    from etude.builders.difficulty import MapSettings, build_map, describe_map, extend_map
    from etude.config.overrides import override
    from etude.config.recipes import parse_overrides

    settings = MapSettings.parse(override({"rank": rank, "strict": strict}, parse_overrides(overrides or [])))
    if settings.extend_to:
        print(extend_map(attempts, out, settings.extend_to, settings))
    else:
        for (task, model), ranked in build_map(attempts, out, settings).items():
            print(printable(f"{task}{f' by {model}' if model else ''}: {describe_map(ranked)}\n"))
    print(f"Wrote {out}")


_EVALUATION = "The folder of the {}'s `etude eval split=train block_sizes=...`."


def build(
    teacher: Annotated[Path, typer.Argument(help=_EVALUATION.format("stronger model"), show_default=False)],
    student: Annotated[Path, typer.Argument(help=_EVALUATION.format("weaker model"), show_default=False)],
    out: Annotated[Path, typer.Option(help="Gets train.jsonl and META.json.", show_default=False)],
    sizes: Annotated[
        str, typer.Option(help="With commas. Ties go to the first.", show_default="all, smallest first")
    ] = "",
    keep: Annotated[
        Literal["lenient", "strict", "none"],
        typer.Option("--filter", help="Keep rows where the teacher is no worse, where it is better, or all."),
    ] = "lenient",
    dedup: Annotated[bool, typer.Option("--dedup", help="Drop rows whose question lies inside another's.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print META.json instead of tables.")] = False,
) -> None:
    """Label each training problem with the block size at which a teacher most outdoes a student."""
    from etude.builders import block_r1

    try:
        order = [int(size) for size in sizes.replace(",", " ").split()]
    except ValueError:
        raise EtudeError(f"--sizes takes numbers with commas, such as 4,8,16, not '{sizes}'.") from None
    meta = block_r1.build(teacher, student, out, order, keep, dedup)
    print(json.dumps(meta) if as_json else block_r1.describe_block_sizes(meta))
