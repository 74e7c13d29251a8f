import json
import subprocess
import sys

import pytest

COMMAND = """
import atexit, sys, typer
from etude.cli.score import score
atexit.register(lambda: print("torch" in sys.modules, file=sys.stderr))
typer.run(score)
"""


@pytest.mark.parametrize("from_file", [True, False])
def test_a_line_for_each_case_and_a_count_of_broken_verdicts(tmp_path, from_file):
    task = {"name": "custom", "verifier": "number"}
    cases = [{"task": task, "row": {"answer": gold}, "completion": r"\boxed{4}"} for gold in ("4", "5", "unknown")]
    text = "".join(json.dumps(case) + "\n" for case in cases)
    (tmp_path / "cases").write_text(text)
    command = [sys.executable, "-c", COMMAND, tmp_path / "cases" if from_file else "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["correct"], line["score"], "error" in line) for line in lines] == [
        (True, 1, False),
        (False, 0, False),
        (False, 0, True),
    ]
    assert done.stderr.startswith("1 of 2 correct.\nThe verifier broke on 1 more")
    assert done.stderr.endswith("False\n")
