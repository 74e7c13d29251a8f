"""`etude generate`."""

import json
import sys
from typing import Annotated

import typer

from etude.cli.options import Checkpoint, Model, Overrides
from etude.core.wording import counted, printable


def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The user's message.", show_default=False)],
    overrides: Overrides = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help='Print {"ids", "text", "passes"}.')] = False,
    checkpoint: Checkpoint = None,
) -> None:
    """Print one completion, greedy unless sampling.temperature is set."""
    from etude.core.recipes import parse_overrides
    from etude.report.terminal import Display
    from etude.workflows import generation

    settings = parse_overrides(overrides or [])
    with Display() as display:
        watch = display.show if display.is_live else None
        completion = generation.generate(model, prompt, settings, raw=raw, checkpoint=checkpoint, watch=watch)
    if as_json:
        print(json.dumps({"ids": completion.ids, "text": completion.text, "passes": completion.passes}))
        return
    print(printable(completion.text))
    if completion.finish.truncated:
        print(f"Cut off after {counted(len(completion.ids), 'token')} ({completion.finish}).", file=sys.stderr)
