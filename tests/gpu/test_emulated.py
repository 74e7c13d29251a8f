"""Runs this folder's tests of sampling, training, saving and resuming on the emulated accelerator."""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
TESTS = [FOLDER / name for name in ("test_updates.py", "test_runs.py", "test_fit.py")]
CHOSEN = "not test_updates or gemma2-True or qwen3_5_moe_text-True or block-causal"
"""The device is slow, so of the updates only one of each kind."""


def test_an_accelerators_branches_on_the_emulated_device():
    command = [sys.executable, "-m", "pytest", "-x", f"--confcutdir={FOLDER}", "-k", CHOSEN, *TESTS]
    result = subprocess.run(command, env={**os.environ, "ETUDE_TEST_EMULATED": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
