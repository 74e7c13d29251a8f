"""Arguments that several commands take."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a model's folder or a run.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as sampling.max_tokens=64.", show_default=False),
]
AcceptChanges = Annotated[
    bool, typer.Option("--accept-changes", help="Resume although your code or optimizer.lr has changed.")
]
Checkpoint = Annotated[str | None, typer.Option(help="Of a run: latest, best or a step.", show_default="latest")]
