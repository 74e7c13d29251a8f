"""The maths and multiple-choice data sets, on rows written here in each one's layout."""

import json
import random

import pytest

from etude.core.errors import EtudeError
from etude.tasks.task import Task

SUM = "What is 2 + 2?"
ARC = {"question": SUM, "choices": {"label": ["1", "2", "3"], "text": ["5", "4", "3"]}, "answerKey": "2"}
GPQA = {"Question": SUM, "Correct Answer": "4"} | {f"Incorrect Answer {n}": str(n) for n in (1, 2, 3)}
ROWS = {
    "gsm8k": ({"question": SUM, "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}, "4"),
    "math": ({"problem": SUM, "solution": r"Half is \boxed{2}, so $\boxed 4$."}, "4"),
    "dapo_math": ({"prompt": SUM, "solution": "4"}, "4"),
    "aime": ({"problem": SUM, "answer": "004"}, "4"),
    "brumo": ({"problem": SUM, "answer": r"\frac{8}{2}"}, "4"),
    "s1k": ({"question": SUM, "solution": "4", "thinking_trajectories": ["Add."], "attempt": r"It is \boxed{4}."}, "4"),
    "hellaswag": ({"ctx": f"[header] {SUM} [title] Add.", "endings": ["[step] 3", "[step] 4"], "label": "1"}, "B"),
    "mmlu": ({"question": SUM, "choices": ["4", "5", "6", "7"], "answer": 0}, "A"),
    "mmlu_pro": ({"question": SUM, "options": list("0123567894"), "answer": "J"}, "J"),
    "arc_e": (ARC, "2"),
    "arc_c": (ARC, "2"),
    "gpqa": (GPQA, "B"),
}


@pytest.fixture
def load(tmp_path):
    def load(name, rows, split="test", **settings):
        file = tmp_path / "rows.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        task = Task.parse({"name": name, split: file, **settings})
        return task, task.problems(split)

    return load


@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_asked_and_judged(load, name):
    row, answer = ROWS[name]
    task, (problem,) = load(name, [row], format_reward=0.25)
    assert SUM in problem.prompt
    assert not any(marker in f"{problem.prompt}{problem.solution}" for marker in ("[step]", "<<", "####"))
    assert (problem.domain, problem.confidential) == (name, name == "gpqa")
    completions = [f"<answer>{answer}</answer>", rf"\boxed{{{answer}}}", "<answer>9</answer>", ""]
    assert [task.verify(problem, completion).score for completion in completions] == [1.25, 1, 0.25, 0]
    assert not task.verify(problem, problem.prompt).correct
    assert problem.solution is None or task.verify(problem, problem.solution).correct


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gsm8k", {"answer": "#### four"}, "not one number"),
        ("math", {"solution": "No box."}, "needs an 'answer'"),
        ("aime", {"answer": None}, "'answer' is empty"),
        ("dapo_math", {"prompt": [{"role": "user", "content": SUM}]}, "must be text"),
        ("s1k", {"thinking_trajectories": []}, "thinking_trajectories"),
        ("hellaswag", {"label": ""}, "'label' is empty"),
        ("mmlu", {"answer": 4}, "not one of the labels"),
        ("mmlu", {"choices": "4, 5"}, "must be a list"),
        ("arc_c", {"answerKey": "B"}, "not one of the labels"),
    ],
)
def test_a_bad_row_is_named(load, name, change, cause):
    row = ROWS[name][0]
    with pytest.raises(EtudeError, match=f"rows.jsonl, line 2: .*{cause}"):
        load(name, [row, row | change])


def test_math_leaves_out_training_rows_with_an_empty_box(load):
    _, problems = load("math", [ROWS["math"][0], {"problem": "?", "solution": r"\boxed{}"}], "train")
    assert len(problems) == 1


def test_gpqa_shuffles_options_by_row_number(load):
    task, problems = load("gpqa", [GPQA] * 8)
    for number, problem in enumerate(problems):
        order = ["4", "1", "2", "3"]
        random.Random(number).shuffle(order)
        assert "A. {}\nB. {}\nC. {}\nD. {}".format(*order) in problem.prompt
        assert task.verify(problem, f"<answer>{'ABCD'[order.index('4')]}</answer>").correct


@pytest.mark.parametrize(
    ("name", "split", "config", "hub_splits"),
    [
        ("gsm8k", "test", "main", ["test"]),
        ("mmlu", "train", "all", ["auxiliary_train"]),
        ("hellaswag", "test", "default", ["validation"]),
        ("arc_c", "train", "ARC-Challenge", ["train"]),
        ("gpqa", "test", "gpqa_main", ["train"]),
        ("knights_and_knaves", "test", "test", [f"{people}ppl" for people in range(2, 9)]),
    ],
)
def test_a_copy_in_the_hubs_layout_loads_through_datasets(tmp_path, monkeypatch, name, split, config, hub_splits):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    row = ROWS[name][0] if name in ROWS else {"quiz": SUM, "names": ["Ann"], "solution": [True]}
    folder = tmp_path / "copy"
    folder.mkdir()
    (folder / "rows.jsonl").write_text(json.dumps(row))
    files = [{"split": each, "path": "rows.jsonl"} for each in [*hub_splits, "unused"]]
    configs = json.dumps([{"config_name": config, "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    assert len(Task.parse({"name": name, split: folder}).problems(split)) == len(hub_splits)
