import json
from collections import Counter

import pytest

from etude import EtudeError
from etude.tasks.problems import overlap
from etude.tasks.task import Task
from tests.sandbox.fixtures import sandbox  # noqa: F401


def chat(text):
    return [{"role": "user", "content": f"Think first.\n{text}"}]


WORKED = "Half of 24 is $\\boxed{12}$."
CODE = "```python\ndef one():\n    return {}\n```"
# By domain: a row with the columns that Block-R1's loader leaves it, a right answer and a wrong one.
RELEASED = {
    "gsm8k": ({"question": "6 times 7?", "answer": "42", "prompt": chat("6 times 7?")}, "42", "4"),
    "math": ({"problem": "24/2?", "solution": WORKED, "answer": WORKED, "prompt": chat("24/2?")}, "\\boxed{12}", "H"),
    "countdown": ({"target": 6, "numbers": [1, 2, 3], "prompt": chat("Make 6.")}, "1+2+3", "6"),
    "sudoku": (
        {"puzzle": "0234341221434321", "solution": "1234341221434321", "prompt": chat("Fill it.")},
        "1234341221434321",
        "2234341221434321",
    ),
    "knights_and_knaves": (
        {"prompt": "Think first.\n\nAnn says that Bo lies.", "answer": "(1) Ann is a knight\n(2) Bo is a knave"},
        "Ann is a knight. Bo is a knave.",
        "(",
    ),
    "kodcode": (
        {"question": "Return 1.", "test": "def test_it():\n    assert one() == 1\n", "prompt": chat("Return 1.")},
        CODE.format(1),
        CODE.format(2),
    ),
}


def released(domain, **changes):
    return {**RELEASED[domain][0], "br1_domain": domain, "br1_best_block_size": 16, **changes}


@pytest.fixture
def load(tmp_path):
    def load(*rows, **settings):
        (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (tmp_path / "META.json").write_text("{}")
        return Task.parse({"name": "block_r1", "train": tmp_path, **settings})

    return load


@pytest.mark.parametrize("domain", RELEASED)
def test_a_released_row_keeps_its_prompt_and_size_and_is_judged_by_its_whole_answer(domain, load, request):
    if domain == "kodcode":
        request.getfixturevalue("sandbox")
    row, right, wrong = RELEASED[domain]
    task = load(released(domain))
    [problem] = task.problems("train")
    assert (problem.domain, problem.prompt, problem.row["br1_best_block_size"]) == (domain, row["prompt"], 16)
    verdicts = [task.judge(problem, f"<answer>\n{answer}\n</answer>") for answer in (right, wrong)]
    assert [(verdict.correct, verdict.error) for verdict in verdicts] == [(True, None), (False, None)]
    assert "Think first" not in load(released(domain), stored_prompts=False).problems("train")[0].prompt


def test_held_out_rows_are_the_domains_own_and_overlap_is_found_under_other_wording(load):
    held_out = [{"nums": [1, 2, 3], "target": 6}, {"nums": [1, 2, 3], "target": 7}]
    task = load(released("countdown"), tasks={"countdown": {"test": held_out}})
    assert (len(task.problems("test")), len(overlap(task.problems("train"), task.problems("test")))) == (2, 1)


def test_domains_can_be_balanced(load):
    rows = [released("countdown"), *(released("gsm8k", answer=str(answer)) for answer in range(3))]
    weighted = {"weights": {"countdown": 2, "gsm8k": 1}, "tasks": {"gsm8k": {"test": False}}}
    for settings, counts in (({}, [1, 3]), ({"equal_size": True}, [1, 1]), (weighted, [6, 3])):
        assert list(Counter(each.domain for each in load(*rows, **settings).problems("train")).values()) == counts


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (released("gsm8k", answer=None), "no column 'answer'"),
        (released("knights_and_knaves", answer="nobody"), "no column 'quiz'"),
        (released("gsm8k", br1_domain=None), "no 'br1_domain'"),
        (released("gsm8k", br1_domain="mine.py:Mine"), "no built-in task"),
        (released("gsm8k", br1_domain="block_r1"), "cannot read rows"),
        (released("gsm8k", prompt=[3]), "the prompt must be"),
    ],
)
def test_a_row_that_cannot_be_judged_is_refused_by_its_line(row, message, load):
    with pytest.raises(EtudeError, match=rf"train.jsonl, line 3: .*{message}"):
        load(released("gsm8k"), released("math"), row).problems("train")
