"""`etude report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Runs, evaluations or sweeps, or a folder of them.", show_default=False),
    ],
    out: Annotated[Path | None, typer.Option(help="The page.", show_default="RUN/report.html")] = None,
) -> None:
    """Write one HTML page that shows whether a run is learning, its curves and its rollouts."""
    from etude.report.page import write_report

    print(write_report(runs, out))
