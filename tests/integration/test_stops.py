"""Real signals to `etude train`, in a new process each time."""

import os
import signal
import subprocess
import sys
import time

from typer.testing import CliRunner

import etude
from etude.cli import app
from tests.outcomes import outcome

ETUDE = [sys.executable, "-m", "etude"]


def test_a_run_stopped_and_killed_again_and_again_ends_as_an_unbroken_one(recipe):
    """SIGKILL lands at several moments of a step; most of this tiny step is spent writing its checkpoint."""
    out, settings = recipe.parent / "run", ["steps=40", "checkpoint_every=2", "objective.kl=true"]
    stops = [
        (signal.SIGINT, 0),
        (signal.SIGKILL, 0),
        (signal.SIGTERM, 0.02),
        (signal.SIGKILL, 0.01),
        (signal.SIGKILL, 0.05),
    ]
    for number, (stop, delay) in enumerate(stops, 1):
        command = [*ETUDE, "train", recipe, *settings, "--out", out]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
            assert any(line.startswith(f"step {6 * number}/") for line in process.stderr)
            time.sleep(delay)
            os.killpg(process.pid, stop)  # as a terminal or a scheduler does
            rest = process.stderr.read()
        if stop != signal.SIGKILL:
            assert process.returncode == 128 + stop
            assert f"Saved step {len(etude.Run(out).metrics)}." in rest
            assert "Traceback" not in rest
    for folder in (out, recipe.parent / "unbroken"):
        assert CliRunner().invoke(app, ["train", str(recipe), *settings, "--out", str(folder)]).exit_code == 0
    assert outcome(out) == outcome(recipe.parent / "unbroken")
