"""`etude train`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from etude.cli.options import AcceptChanges, Overrides
from etude.cli.placement import Nodes, Processes, Slurm, run_here, write_for_slurm
from etude.core.errors import EtudeError

if TYPE_CHECKING:
    from etude.runs.run import RunFolder
    from etude.workflows.recipe import Recipe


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
    from etude.core.recipes import override, parse_overrides, read_recipe
    from etude.runs.run import RunFolder
    from etude.workflows.recipe import Recipe

    table = override(read_recipe(recipe, Recipe), parse_overrides(overrides or []), Recipe)
    out = out or Path("runs", Path(recipe).stem)
    run = RunFolder(out, accept_changes)
    if dry_run:
        _print_plan(table, run, processes, nodes, gpu_memory)
    elif gpu_memory:
        raise EtudeError("--gpu-memory only plans. Add --dry-run.")
    elif slurm:
        has_gpus = _planned(table, run).model.device != "cpu"  # a mistake should not wait in the queue
        arguments = ["train", recipe, *(overrides or []), "--out", out, *["--accept-changes"] * accept_changes]
        write_for_slurm(slurm, arguments, processes, nodes, has_gpus)
    else:
        run_here(functools.partial(_train, table, run), processes, nodes)


def _train(table: dict[str, Any], run: "RunFolder") -> None:
    from etude.report.summary import summarise
    from etude.workflows import training
    from etude.workflows.recipe import Recipe

    if training.train(Recipe.resolve(table), run).is_leader:
        print(summarise(run))


def _planned(table: dict[str, Any], run: "RunFolder") -> "Recipe":
    from etude.workflows.recipe import Recipe
    from etude.workflows.training import plan

    return plan(Recipe.resolve(table), run, download=False)


def _print_plan(table: dict[str, Any], run: "RunFolder", processes: int, nodes: int, gpu_memory: float | None) -> None:
    import tomli_w

    from etude.workflows.memory import describe_memory
    from etude.workflows.training import describe

    recipe = _planned(table, run)
    memory = describe_memory(recipe, processes, nodes, gpu_memory)
    for line in (describe(recipe, processes * nodes), *memory, f"Run folder: {run.path}"):
        print(f"# {line}")
    print(f"\n{tomli_w.dumps(recipe.to_table())}", end="")
