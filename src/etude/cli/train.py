"""`etude train`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from etude.cli.options import Overrides
from etude.cli.placement import Nodes, Processes, Slurm, run_here, write_for_slurm


def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a name from `etude list`.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder.", show_default="runs/RECIPE")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the recipe, and print it in full with the memory that it needs.")
    ] = False,
    processes: Processes = 1,
    nodes: Nodes = 1,
    slurm: Slurm = None,
) -> None:
    """Train a model. The same command on the same folder resumes."""
    from etude.core.recipes import override, parse_overrides, read_recipe
    from etude.core.settings import flatten

    table = override(read_recipe(recipe), parse_overrides(overrides or []))
    out = out or Path("runs", Path(recipe).stem)
    if dry_run:
        print(_plan(table, out, processes * nodes), end="")
    elif slurm:
        _plan(table, out, processes * nodes)  # a mistake should not wait in the queue
        has_gpus = flatten(table).get("model.device") != "cpu"
        write_for_slurm(slurm, ["train", recipe, *(overrides or []), "--out", out], processes, nodes, has_gpus)
    else:
        run_here(functools.partial(_train, table, out), processes, nodes)


def _train(table: dict[str, Any], out: Path) -> None:
    from etude.report.summary import summarise
    from etude.runs.run import RunFolder
    from etude.workflows import training
    from etude.workflows.recipe import Recipe

    if training.train(Recipe.resolve(table), run := RunFolder(out)).is_leader:
        print(summarise(run))


def _plan(table: dict[str, Any], out: Path, processes: int) -> str:
    import tomli_w

    from etude.runs.run import RunFolder
    from etude.workflows import training
    from etude.workflows.recipe import Recipe

    recipe = training.plan(Recipe.resolve(table), run := RunFolder(out), download=False)
    lines = [training.describe(recipe, processes), f"Run folder: {run.path}"]
    return "".join(f"# {line}\n" for line in lines) + f"\n{tomli_w.dumps(recipe.to_table())}"
