import functools
import subprocess
import sys

import pytest

import etude
from etude.launch.processes import join_process_group, launch

DYING_REWARD = """
import os, pathlib, signal

def vowels(completion, row):
    if os.environ.get("RANK") == "1" and any(pathlib.Path("run").glob("checkpoints/step-000002")):
        os.kill(os.getppid(), signal.SIGKILL)  # this is the rank's reward worker
    return completion.count("a") / 2
"""


def test_a_killed_process_ends_the_run_with_its_error_and_the_run_resumes(recipe):
    (recipe.parent / "reward.py").write_text(DYING_REWARD)
    command = [sys.executable, "-m", "etude", "train", recipe, "model.lora=false", "--out", "run", "--processes", "2"]
    ended = subprocess.run(command, cwd=recipe.parent, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 2
    assert "error: Process 1 was ended by SIGKILL" in ended.stderr
    assert "Traceback" not in ended.stderr
    assert ended.stderr.count("step 1/6") == 1

    run = etude.train(recipe, out=recipe.parent / "run", quiet=True, **{"model.lora": False})
    assert [step["step"] for step in run.metrics] == [1, 2, 3, 4, 5, 6]


def fail_in_one(error):
    ranks = join_process_group("cpu")
    if ranks.rank == 1:
        raise error
    ranks.gather("never answered")


def test_a_fault_in_one_process_ends_both_with_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)fail_in_one.*ZeroDivisionError: only here"):
        launch(functools.partial(fail_in_one, ZeroDivisionError("only here")), 2)
