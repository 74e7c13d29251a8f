"""Runs this folder's tests of sampling, training, saving and resuming on the emulated accelerator."""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
FILES = ("test_updates.py",)


def test_an_accelerators_branches_on_the_emulated_device():
    command = [sys.executable, "-m", "pytest", "-x", f"--confcutdir={FOLDER}", *(FOLDER / name for name in FILES)]
    result = subprocess.run(command, env={**os.environ, "ETUDE_TEST_EMULATED": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
