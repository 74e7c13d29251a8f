"""`etude blocks`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from etude.core.errors import EtudeError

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
    from etude.report.block_sizes import describe
    from etude.workflows.datasets import block_r1

    try:
        order = [int(size) for size in sizes.replace(",", " ").split()]
    except ValueError:
        raise EtudeError(f"--sizes takes numbers with commas, such as 4,8,16, not '{sizes}'.") from None
    meta = block_r1.build(teacher, student, out, order, keep, dedup)
    print(json.dumps(meta) if as_json else describe(meta))
