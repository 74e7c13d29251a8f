import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from etude.cli import app

COMMAND = """
import atexit, sys, typer
from etude.cli.results import score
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
    assert done.stderr.startswith("1 of 2 correct.\nThe verifier broke on 1 more (33.3%)")
    assert done.stderr.endswith("False\n")


@pytest.mark.parametrize(
    ("scores", "settings", "correct", "summary"),
    [
        ([0.5, 1], {}, [False, True], "1 of 2 correct."),
        ([1, 3], {}, [None, None], "A mean reward of 2 on 2 completions."),
        ([1, 3], {"correct_at": 3}, [False, True], "1 of 2 correct."),
    ],
)
def test_a_completion_is_called_correct_only_if_the_reward_says_so(tmp_path, scores, settings, correct, summary):
    (tmp_path / "reward.py").write_text("def given(completion, row):\n    return float(completion)\n")
    task = {"name": "custom", "verifier": f"{tmp_path}/reward.py:given", **settings}
    cases = (json.dumps({"task": task, "row": {}, "completion": str(score)}) for score in scores)
    (tmp_path / "cases.jsonl").write_text("\n".join(cases))
    result = CliRunner().invoke(app, ["score", str(tmp_path / "cases.jsonl"), "--jobs", "1"])
    assert [json.loads(line)["correct"] for line in result.stdout.splitlines()] == correct
    assert result.stderr.startswith(summary)


def test_ctrl_c_does_not_wait_for_a_reward_that_hangs(tmp_path):
    source = "import os, time\ndef hang(completion, row):\n    os.kill(os.getppid(), 2)\n    time.sleep(999)\n"
    (tmp_path / "reward.py").write_text(source)
    task = {"name": "custom", "verifier": f"{tmp_path}/reward.py:hang", "timeout": 999}
    case = json.dumps({"task": task, "row": {}, "completion": ""})
    done = subprocess.run([sys.executable, "-c", COMMAND, "-"], input=case, capture_output=True, text=True, timeout=99)
    assert (done.returncode, done.stdout) == (130, "")


def test_a_function_for_trl_gets_the_prompt_that_the_row_makes(tmp_path):
    (tmp_path / "reward.py").write_text(
        "def asked(prompts, **columns):\n    return ['Why?' in own for own in prompts]\n"
    )
    rows = [("gsm8k", {"question": "Why?", "answer": "4"}), ("gsm8k", {"answer": "4"}), ("custom", {"prompt": 7})]
    verifier = f"{tmp_path}/reward.py:asked"
    cases = (
        json.dumps({"task": {"name": name, "verifier": verifier}, "row": row, "completion": ""}) for name, row in rows
    )
    result = CliRunner().invoke(app, ["score", "-", "--jobs", "1"], input="\n".join(cases))
    whole, bare, bad = map(json.loads, result.stdout.splitlines())
    assert (whole["score"], bare["score"], "error" in bare) == (1, 0, False)
    assert "line 3: the prompt must be text" in bad["error"]
