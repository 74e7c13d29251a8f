"""Arguments that several commands take, and where a command runs: here, in several processes, or under Slurm."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from etude.core.errors import EtudeError

if TYPE_CHECKING:
    from etude.inference.remote.settings import Servers

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a model's folder or a run.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as sampling.max_tokens=64.", show_default=False),
]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Resume although your code or optimizer.lr has changed.")
]
Checkpoint = Annotated[str | None, typer.Option(help="Of a run: latest, best or a step.", show_default="latest")]


_PANEL = "Where it runs"
Processes = Annotated[int, typer.Option(min=1, help="On each machine, one for each GPU.", rich_help_panel=_PANEL)]
Nodes = Annotated[int, typer.Option(min=1, help="Machines, for --slurm or --dry-run.", rich_help_panel=_PANEL)]
Slurm = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write a script for sbatch, and run nothing.", rich_help_panel=_PANEL),
]


def run_here(job: Callable[[], None], processes: int, nodes: int) -> None:
    """`job` must be picklable, since each new process is handed it."""
    if nodes > 1:
        raise EtudeError("etude starts processes on this machine only. Add --slurm FILE, or use torchrun on each.")
    if processes == 1:
        return job()
    from etude.launch.processes import launch

    return launch(job, processes)


def write_for_slurm(
    script: Path,
    arguments: Sequence[object],
    out: Path,
    processes: int,
    nodes: int,
    device: str,
    servers: "Servers | None",
    lag: int = 0,
) -> None:
    from etude.launch.slurm import job_script, uses_gpus

    if script.exists():
        raise EtudeError(f"{script} exists, and may hold your own changes. Remove it, or name another file.")
    has_gpus, vllm = uses_gpus(device), servers.vllm if servers else None
    if servers:
        servers.check(lag if has_gpus else 0)
    gpus = has_gpus * (vllm.gpus_per_node(processes) if vllm else processes)
    text = job_script(arguments, script.absolute(), out, nodes, processes, gpus, vllm.nodes if vllm else 0)
    script.write_text(text, encoding="utf-8")
    print(f"Wrote {script}. Submit it with sbatch, adding your --partition, --account and --time.")
