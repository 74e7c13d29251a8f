"""`etude serve`."""

import functools
from pathlib import Path
from typing import Annotated

import typer


def serve(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="The model to start with. A run's adapter needs its base here."),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings, such as model.device=cuda:1.")
    ] = None,
    run: Annotated[Path | None, typer.Option(help="The trainer's --out: the only source of new weights.")] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs ETUDE_SERVER_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
) -> None:
    """Sample rollouts for a trainer, by vLLM's routes. Prints its address when it is ready."""
    from etude.core.recipes import parse_overrides
    from etude.sampling.remote.settings import read_token

    settings = overrides or []
    if model and "=" in model and not Path(model).exists():
        settings, model = [model, *settings], None
    changes, token = parse_overrides(settings), read_token()

    from etude.workflows import serving

    serving.serve(model, run, changes, host=host, port=port, token=token, announce=functools.partial(print, flush=True))
