"""`etude swe`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from etude.core.wording import counted, printable

Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Settings of the task r2e_gym, such as sandbox.name=podman or sandbox.python=.venv/bin/python.",
        show_default=False,
    ),
]
Out = Annotated[Path, typer.Option(help="The tasks' folder. The same command resumes.", show_default=False)]
Jobs = Annotated[int | None, typer.Option(min=1, help="Tasks at once.", show_default="one a core")]


class Order(StrEnum):
    STAGED = "curriculum-v2"
    SOURCE = "source"


def prepare(
    out: Out,
    settings: Settings = None,
    train_ids: Annotated[Path | None, typer.Option(help="A file of ids, one a line.", show_default="all")] = None,
    test_ids: Annotated[Path | None, typer.Option(help="The ids to hold out for validation.")] = None,
    rows: Annotated[str | None, typer.Option(help="A file, folder or hub id.", show_default="R2E-Gym-Subset")] = None,
    order: Annotated[Order, typer.Option(help="Of the training file.")] = Order.STAGED,
    images: Annotated[bool, typer.Option(help="Whether to pull the images.")] = True,
    pull_with: Annotated[str | None, typer.Option(help="For bubblewrap: apptainer, podman or docker.")] = None,
    registry: Annotated[str, typer.Option(help="Where images are pulled from, such as a mirror.")] = "docker.io",
    verify: Annotated[bool, typer.Option("--verify", help="Pull again any image whose checksum has changed.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Pulls at once.")] = 2,
) -> None:
    """Write R2E-Gym's training and validation files, and pull their images for a sandbox."""
    from etude.builders.swe import prepare as workflow
    from etude.config.recipes import parse_overrides

    given = {"train": rows, "test": test_ids and rows, "train_ids": train_ids, "test_ids": test_ids}
    splits = workflow.prepare(
        out,
        {key: value for key, value in given.items() if value} | parse_overrides(settings or ()),
        staged=order is Order.STAGED,
        images=images,
        pull_with=pull_with,
        registry=registry,
        verify=verify,
        jobs=jobs,
        log=_log,
    )
    print(f"{out} holds {len(splits['train'])} training and {counted(len(splits['test']), 'validation task')}.")


def build(
    repo: Annotated[Path, typer.Argument(metavar="REPO", help="A Python project's git clone.", show_default=False)],
    out: Out,
    settings: Settings = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop at this many tasks.", show_default="all")] = None,
    max_lines: Annotated[int, typer.Option(min=1, help="The most lines of Python that a fix may change.")] = 50,
    jobs: Jobs = None,
) -> None:
    """Make repair tasks from a repository's history, newest commit first."""
    from etude.builders.swe import build as workflow
    from etude.config.recipes import parse_overrides

    overrides = parse_overrides(settings or ())
    made = workflow.build(repo, out, overrides, limit=limit, max_lines=max_lines, jobs=jobs, log=_log)
    print(f"{out} holds {counted(len(made), 'task')} from {repo}.")


def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Or a file of tasks.", show_default=False)],
    settings: Settings = None,
    sound: Annotated[Path | None, typer.Option(help="A file for the ids of the sound training tasks.")] = None,
    jobs: Jobs = None,
) -> None:
    """Prove for each task that the true fix scores 1 and no change scores 0. Exits 1 if any is unsound."""
    from etude.builders.swe import check as workflow
    from etude.config.recipes import parse_overrides

    def tell(name: str, fault: str | None) -> None:
        print(f"{name}: {printable(f'UNSOUND, {fault}') if fault else 'sound'}", flush=True)

    faults = workflow.check(folder, parse_overrides(settings or ()), jobs, tell, sound)
    print(f"{sum(fault is None for fault in faults.values())} of {len(faults)} tasks are sound.")
    if any(faults.values()):
        raise typer.Exit(1)


def _log(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
