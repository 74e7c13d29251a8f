"""`etude list` and `etude settings`."""

import json
from typing import Annotated

import typer


def list_names(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Name the shipped recipes and components."""
    from etude.core.recipes import shipped_recipes
    from etude.core.settings import modules_in

    names = {
        "recipes": shipped_recipes(),
        "tasks": modules_in("etude.tasks.named"),
        "objectives": modules_in("etude.objectives.named"),
        "blocks": modules_in("etude.blocks.named"),
        "curricula": modules_in("etude.curricula.named"),
    }
    lines = (f"{kind + ':':<12}{', '.join(members)}" for kind, members in names.items())
    print(json.dumps(names) if as_json else "\n".join(lines))


def list_settings() -> None:
    """Print every setting, with its default and meaning."""
    from etude.workflows.reference import settings_reference

    print(settings_reference(), end="")
