"""`etude eval`."""

import functools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from etude.cli.options import Model, Overrides
from etude.cli.placement import Nodes, Processes, Slurm, run_here, write_for_slurm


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
    processes: Processes = 1,
    nodes: Nodes = 1,
    slurm: Slurm = None,
) -> None:
    """Measure accuracy on task.name=NAME, tasks=A,B or tasks=suite. The same command resumes."""
    from etude.core.recipes import parse_overrides

    changes = parse_overrides(overrides or []) | ({"checkpoint": ",".join(checkpoint)} if checkpoint else {})
    if not slurm:
        return run_here(functools.partial(_evaluate, model, config, changes, out, retry, as_json), processes, nodes)

    from etude.workflows.evaluation.resolving import resolve

    settings, _ = resolve(model, config, changes)
    options = {"--out": out, "--config": config, "--checkpoint": ",".join(checkpoint or ())}
    flags = [f"{name}={value}" for name, value in options.items() if value] + ["--retry"] * retry + ["--json"] * as_json
    arguments = ["eval", model, *(overrides or []), *flags]
    return write_for_slurm(slurm, arguments, processes, nodes, has_gpus=settings.model.device != "cpu")


def _evaluate(
    model: str, config: Path | None, changes: dict[str, Any], out: Path | None, retry: bool, as_json: bool
) -> None:
    from etude.workflows.evaluation.resolving import resolve
    from etude.workflows.evaluation.running import carry_out
    from etude.workflows.processes import join_world

    settings, subject = resolve(model, config, changes)
    results = carry_out(settings, subject, out, retry=retry)
    if join_world(settings.model.device).is_leader:
        print(json.dumps(results.to_dict()) if as_json else results)
