"""`etude eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from etude.cli.options import Model, Overrides


def evaluate(
    model: Model,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Keeps the attempts.", show_default="a folder in evals/")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings.", show_default=False)] = None,
    checkpoint: Annotated[
        list[str] | None, typer.Option(help="Of a run: steps, best, latest or all, with commas.", show_default="latest")
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Redo the attempts on which the verifier broke.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")] = False,
) -> None:
    """Measure accuracy on task.name=NAME, tasks=A,B or tasks=suite. The same command resumes."""
    from etude.core.recipes import parse_overrides

    changes = parse_overrides(overrides or []) | ({"checkpoint": ",".join(checkpoint)} if checkpoint else {})

    from etude.workflows.evaluation import carry_out
    from etude.workflows.evaluation_settings import resolve

    results = carry_out(*resolve(model, config, changes), out, retry=retry)
    print(json.dumps(results.to_dict()) if as_json else results)
