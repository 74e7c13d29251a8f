"""`etude generate`, `etude serve` and `etude export`."""

import functools
import json
import sys
from pathlib import Path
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
    from etude.config.recipes import parse_overrides
    from etude.report.terminal import Display
    from etude.rollout import generation

    settings = parse_overrides(overrides or [])
    with Display() as display:
        watch = display.show if display.is_live else None
        text, sampled = generation.generate(model, prompt, settings, raw=raw, checkpoint=checkpoint, watch=watch)
    if as_json:
        print(json.dumps({"ids": sampled.tokens, "text": text, "passes": sampled.passes}))
        return
    print(printable(text))
    if sampled.finish.truncated:
        print(f"Cut off after {counted(len(sampled.tokens), 'token')} ({sampled.finish}).", file=sys.stderr)


def serve(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="The model to start with. A run's adapter needs its base here."),
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Settings, such as model.device=cuda:1.")
    ] = None,
    run: Annotated[Path | None, typer.Option(help="The --out of train or eval: the only source of weights.")] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs ETUDE_SERVER_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
) -> None:
    """Sample for `etude train` or `etude eval`, by vLLM's routes. Prints its address when it is ready."""
    from etude.config.recipes import parse_overrides
    from etude.inference.remote.settings import read_token

    settings = overrides or []
    if model and "=" in model and not Path(model).exists():
        settings, model = [model, *settings], None
    changes, token = parse_overrides(settings), read_token()

    from etude.inference import serving

    serving.serve(model, run, changes, host=host, port=port, token=token, announce=functools.partial(print, flush=True))


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or an adapter to merge.", show_default=False)],
    out: Annotated[Path, typer.Option(help="A new folder for the model.", show_default=False)],
    checkpoint: Checkpoint = None,
    dtype: Annotated[str, typer.Option(help="bfloat16 halves the size, but rounds small updates away.")] = "float32",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter alone, for peft.")] = False,
) -> None:
    """Write a run's model, with its tokenizer, as a folder that transformers loads."""
    from etude.training import exporting

    source = exporting.export(run, out, checkpoint=checkpoint, dtype=dtype, adapter=adapter)
    print(f"Exported {source} to {out}")
