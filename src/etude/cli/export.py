"""`etude export`."""

from pathlib import Path
from typing import Annotated

import typer

from etude.cli.options import Checkpoint


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or an adapter to merge.", show_default=False)],
    out: Annotated[Path, typer.Option(help="A new folder for the model.", show_default=False)],
    checkpoint: Checkpoint = None,
    dtype: Annotated[str, typer.Option(help="bfloat16 halves the size, but rounds small updates away.")] = "float32",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter alone, for peft.")] = False,
) -> None:
    """Write a run's model, with its tokenizer, as a folder that transformers loads."""
    from etude.workflows import exporting

    source = exporting.export(run, out, checkpoint=checkpoint, dtype=dtype, adapter=adapter)
    print(f"Exported {source} to {out}")
