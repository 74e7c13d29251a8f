"""`etude sweep`."""

from pathlib import Path
from typing import Annotated

import typer

from etude.cli.options import AcceptChanges, Overrides
from etude.core.errors import EtudeError
from etude.core.wording import printable

FAILED_CELLS = 1


def sweep(
    name: Annotated[str, typer.Argument(metavar="SWEEP", help="A TOML file, or a shipped sweep such as small.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The sweep's folder.", show_default="sweeps/SWEEP")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=A,B", help="Run just these values.", show_default=False)
    ] = None,
    cells: Annotated[str, typer.Option(help="Run just these cells, named with commas.", show_default=False)] = "",
    jobs: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Cells at once.", show_default="one per GPU")
    ] = None,
    accept_changes: AcceptChanges = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Write a Slurm array, and print its path.")] = False,
    table: Annotated[bool, typer.Option("--table", help="Print the table so far, and run nothing.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the cells' settings, and list them.")] = False,
) -> None:
    """Train and evaluate every cell of a grid, and compare them in one table. The same command resumes."""
    from etude.core.recipes import parse_overrides
    from etude.report.comparison import Comparison
    from etude.report.terminal import Display
    from etude.runs.sweep import SweepFolder
    from etude.workflows.sweeps import running as workflow
    from etude.workflows.sweeps.grid import read_grid

    if slurm + table + dry_run > 1:
        raise EtudeError("--slurm, --table and --dry-run each do something else. Keep one.")
    folder, display = SweepFolder(out or Path("sweeps", Path(name).stem), accept_changes), Display()
    if table:
        print(Comparison.of(folder.outcomes()))
        return
    grid = read_grid(name, parse_overrides(overrides or []))
    chosen = grid.select(only or [], cells.split(",") if cells else [])
    if dry_run:
        faults = workflow.faults_in(chosen, len(chosen))
        for job in chosen:
            fault = faults.get(job.cell.name)
            state = f"faulty: {' '.join(fault.split())}" if fault else folder.outcome(job.cell).status
            print(printable(f"{job.cell.name}  {state}"))
        has_failed = bool(faults)
    elif slurm:
        arguments = [name, *(overrides or []), *["--accept-changes"] * accept_changes]
        if script := workflow.write_array(grid, chosen, folder, arguments, jobs, display):
            print(script)
        display.note("Submit it with sbatch." if script else "No cell is left to run.")
        has_failed = False
    else:
        workflow.run(grid, chosen, folder, jobs, display)
        print(workflow.tabulate(folder))
        has_failed = any(folder.outcome(job.cell).status != "done" for job in chosen)
    if has_failed:
        raise typer.Exit(FAILED_CELLS)
