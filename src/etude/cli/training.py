"""`etude train` and `etude sweep`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from etude.cli.options import AcceptChanges, Nodes, Overrides, Processes, Slurm, run_here, write_for_slurm
from etude.core.errors import EtudeError
from etude.core.wording import printable

if TYPE_CHECKING:
    from etude.runs.run import RunFolder
    from etude.training.recipe import Recipe


def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a name from `etude list`.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder.", show_default="runs/RECIPE")] = None,
    accept_changes: AcceptChanges = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the recipe, and print it in full with the memory that it needs.")
    ] = False,
    processes: Processes = 1,
    nodes: Nodes = 1,
    slurm: Slurm = None,
    gpu_memory: Annotated[
        float | None, typer.Option(min=0.1, metavar="GIB", help="With --dry-run: plan for GPUs of this size.")
    ] = None,
) -> None:
    """Train a model. The same command on the same folder resumes."""
    from etude.config.overrides import override
    from etude.config.recipes import parse_overrides, read_recipe
    from etude.runs.run import RunFolder
    from etude.training.recipe import Recipe

    table = override(read_recipe(recipe, Recipe), parse_overrides(overrides or []), Recipe)
    out = out or Path("runs", Path(recipe).stem)
    run = RunFolder(out, accept_changes)
    if dry_run:
        _print_plan(table, run, processes, nodes, gpu_memory)
    elif gpu_memory:
        raise EtudeError("--gpu-memory only plans. Add --dry-run.")
    elif slurm:
        planned = _planned(table, run)  # a mistake should not wait in the queue
        planned.parallel.check(processes * nodes)
        arguments = ["train", recipe, *(overrides or []), "--out", out, *["--accept-changes"] * accept_changes]
        device = planned.model.device
        write_for_slurm(slurm, arguments, run.path, processes, nodes, device, planned.servers, planned.max_lag)
    else:
        run_here(functools.partial(_train, table, run), processes, nodes)


def _train(table: dict[str, Any], run: "RunFolder") -> None:
    from etude.report.summary import summarise
    from etude.training import trainer
    from etude.training.recipe import Recipe

    if trainer.train(Recipe.resolve(table), run).is_leader:
        print(summarise(run))


def _planned(table: dict[str, Any], run: "RunFolder") -> "Recipe":
    from etude.training.recipe import Recipe
    from etude.training.trainer import plan

    return plan(Recipe.resolve(table), run, download=False)


def _print_plan(table: dict[str, Any], run: "RunFolder", processes: int, nodes: int, gpu_memory: float | None) -> None:
    import tomli_w

    from etude.training.planning import describe_memory
    from etude.training.trainer import describe

    recipe = _planned(table, run)
    memory = describe_memory(recipe, processes, nodes, gpu_memory)
    for line in (describe(recipe, processes * nodes), *memory, f"Run folder: {run.path}"):
        print(f"# {line}")
    print(f"\n{tomli_w.dumps(recipe.to_table())}", end="")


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
    from etude.config.recipes import parse_overrides
    from etude.report.comparison import Comparison
    from etude.report.terminal import Display
    from etude.runs.sweep import SweepFolder
    from etude.sweep import running as workflow
    from etude.sweep.grid import read_grid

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
