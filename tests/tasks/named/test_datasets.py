"""The named data sets, on rows written here in each one's layout."""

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
ONE_ROW = {name: row for name, (row, _) in ROWS.items()} | {
    "knights_and_knaves": {"quiz": SUM, "names": ["Ann"], "solution": [True]},
    "countdown": {"nums": [1, 2, 3, 4], "target": 10},
    "kodcode": {"question": SUM, "test": "assert f() == 4"},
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
    folder = tmp_path / "copy"
    folder.mkdir()
    (folder / "rows.jsonl").write_text(json.dumps(ONE_ROW[name]))
    files = [{"split": each, "path": "rows.jsonl"} for each in [*hub_splits, "unused"]]
    configs = json.dumps([{"config_name": config, "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    assert len(Task.parse({"name": name, split: folder}).problems(split)) == len(hub_splits)


@pytest.mark.parametrize(
    ("name", "files", "train", "test"),
    [
        ("gsm8k", "main/train main/test socratic/test", "main/train", "main/test"),
        ("hellaswag", "data/train-0 data/validation-0 data/test-0", "data/train-0", "data/validation-0"),
        ("hellaswag", "hellaswag_train hellaswag_val hellaswag_test", "hellaswag_train", "hellaswag_val"),
        ("hellaswag", "train test", "train", "test"),
        ("mmlu", "all/auxiliary_train-0 all/dev-0 all/test-0 law/test-0", "all/auxiliary_train-0", "all/test-0"),
        ("arc_c", "ARC-Challenge-Test ARC-Easy-Test", None, "ARC-Challenge-Test"),
        ("gpqa", "gpqa_main gpqa_diamond gpqa_extended", None, "gpqa_main"),
        ("aime", "data/train-0", None, "data/train-0"),
        ("aime", "train test", "train", "test"),
        ("knights_and_knaves", "3ppl/train 3ppl/test", "3ppl/train", "3ppl/test"),
        ("knights_and_knaves", "train/people3 test/people3", "train/people3", "test/people3"),
        ("countdown", "train test", "train", "test"),
        ("kodcode", "train test", "train", "test"),
    ],
)
def test_a_folder_gives_each_split_its_own_files_whole(tmp_path, name, files, train, test):
    for file in files.split():
        (path := tmp_path / f"{file}.jsonl").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(ONE_ROW[name] | {"file": file}))
    task = Task.parse({"name": name, "train": tmp_path if train else False, "test": tmp_path})
    assert [problem.row["file"] for problem in task.problems("test")] == [test]
    assert [problem.row["file"] for problem in task.problems("train")] == ([train] if train else [])


@pytest.mark.parametrize("name", ["countdown", "kodcode"])
def test_a_copy_of_a_one_split_data_set_is_cut_like_the_hubs(tmp_path, name):
    rows = [
        {"nums": [1, 2, n], "target": n + 3} if name == "countdown" else {"question": str(n), "test": "assert f\n" * 3}
        for n in range(2000)
    ]
    (file := tmp_path / "train-0.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def ids(split, **sources):
        return {problem.id for problem in Task.parse({"name": name, **sources}).problems(split)}

    train, test = (ids(split, train=tmp_path, test=tmp_path) for split in ("train", "test"))
    assert len(train | test) == len(train) + len(test) == len(rows)
    assert ids("test", test=tmp_path) == ids("test", train=file, test=file) == test
    assert len(ids("test", test=file)) == len(rows)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("math", {"problem": SUM, "answer": "4", "solution": 4}, "'solution' must be text"),
        ("mbpp", {"text": SUM, "test_list": ["assert f()"], "code": ["f = int"]}, "'code' must be text"),
        ("kodcode", {"question": SUM, "test": 1}, "'test' must be text"),
        ("humaneval", {"prompt": "a", "test": "a", "entry_point": "f", "canonical_solution": 1}, "must be text"),
        ("countdown", {"nums": [10**18, 1], "target": 1}, "more than 18 digits"),
    ],
)
def test_a_cell_that_is_read_only_later_is_checked_on_loading(load, name, row, message):
    with pytest.raises(EtudeError, match=f"line 1: .*{message}"):
        load(name, [row])


@pytest.mark.parametrize("steps", [7, [None, ["a"]], float("nan")])
def test_a_puzzle_has_a_solution_whatever_its_steps_hold(load, steps):
    task, (problem,) = load("knights_and_knaves", [ONE_ROW["knights_and_knaves"] | {"cot_repeat_steps": steps}])
    assert task.verify(problem, problem.solution).correct
