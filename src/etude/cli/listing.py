"""`etude list` and `etude settings`."""

import json
from typing import Annotated

import typer


def list_names(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Name the shipped recipes and components."""
    from etude.config.components import members_in
    from etude.config.recipes import shipped_recipes

    names = {
        "recipes": shipped_recipes(),
        "tasks": sorted(members_in("etude.tasks.named")),
        "objectives": sorted(members_in("etude.objectives.named")),
        "blocks": sorted(members_in("etude.blocks.named")),
        "curricula": sorted(members_in("etude.curricula.named")),
    }
    lines = (f"{kind + ':':<12}{', '.join(members)}" for kind, members in names.items())
    print(json.dumps(names) if as_json else "\n".join(lines))


def list_settings() -> None:
    """Print every setting, with its default and meaning."""
    from etude.cli.reference import settings_reference

    print(settings_reference(), end="")
