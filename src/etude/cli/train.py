"""`etude train`."""

from pathlib import Path
from typing import Annotated

import typer

from etude.cli.options import Overrides


def train(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file, or a name from `etude list`.")],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder.", show_default="runs/RECIPE")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the recipe and print it in full.")] = False,
) -> None:
    """Train a model. The same command on the same folder resumes."""
    from etude.core.recipes import override, parse_overrides, read_recipe

    table = override(read_recipe(recipe), parse_overrides(overrides or []))

    import tomli_w

    from etude.report.summary import summarise
    from etude.runs.run import RunFolder
    from etude.workflows import training
    from etude.workflows.recipe import Recipe

    resolved = Recipe.resolve(table)
    run = RunFolder(out or Path("runs", Path(recipe).stem))
    if dry_run:
        resolved = training.plan(resolved, run, download=False)
        print(
            f"# {training.describe(resolved)}\n# Run folder: {run.path}\n\n{tomli_w.dumps(resolved.to_table())}",
            end="",
        )
    else:
        training.train(resolved, run)
        print(summarise(run))
