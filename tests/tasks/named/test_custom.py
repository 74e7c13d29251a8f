import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from etude.core.errors import EtudeError
from etude.data.paths import RecipeText
from etude.tasks.named.custom import Custom
from etude.tasks.problems import overlap
from etude.tasks.task import Task

CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "2 + 2?"}]


def sums(count):
    return [{"prompt": f"{number} + 1?", "answer": number + 1} for number in range(count)]


def judge(task, completion):
    return task.judge(task.problems("train")[0], completion)


def test_the_smallest_recipe(tmp_path):
    (tmp_path / "my.csv").write_text("prompt,answer\nHalf of 1?,0.5\n")
    task = Task.parse({"name": "custom", "train": RecipeText("my.csv", tmp_path), "verifier": "math"})
    task.check()
    assert task.problems("train")[0].prompt == "Half of 1?\n\nPut your final answer in \\boxed{}."
    assert judge(task, r"\boxed{\frac12}").score == 1
    assert not task.problems("test")
    assert Task.parse(task.to_table()).to_table() == task.to_table()


@pytest.mark.parametrize(
    ("verifier", "answer", "right", "wrong"),
    [
        ("math", "x^2 - 1", r"\boxed{(x-1)(x+1)}", r"\boxed{x^2}"),
        ("math", r"Halve it: \boxed{3}.", r"\boxed{3}", "It is 3"),
        ("math", 1e-05, r"\boxed{0.00001}", r"\boxed{1}"),
        ("number", "Add them.\n#### 1,200", "<answer>$1200</answer>", r"\boxed{1200 or 3}"),
        ("number", 0, r"\boxed{0}", ""),
        ("exact", "007", "<answer> 007 </answer>", "<answer>7</answer>"),
        ("exact", "Paris", "Paris\n", "Paris or Rome"),
        ("exact", "Le\xa0Cafe\u0301", "<answer>Le Café</answer>", "<answer>le café</answer>"),
        ("choice", "b", "The answer is (B).", "The answer is A or B."),
        ("choice", 2, "<answer>2</answer>", "<answer>3</answer>"),
    ],
)
def test_built_in_verifiers(verifier, answer, right, wrong):
    task = Custom(train=[{"prompt": "?", "answer": answer}], verifier=verifier)
    assert (judge(task, right).correct, judge(task, wrong).correct, judge(task, wrong).error) == (True, False, None)


def test_listed_choices_are_shown_and_lettered():
    task = Custom(train=[{"prompt": "Pick.", "choices": ["red", "blue"], "answer": "B"}], verifier="choice")
    assert task.problems("train")[0].prompt.startswith("Pick.\n\nA. red\nB. blue\n\n")
    assert judge(task, "The answer is B. blue").correct


def test_the_format_reward_pays_for_any_clear_answer():
    task = Custom(train=sums(1), format_reward=0.25)
    assert [judge(task, text).score for text in (r"\boxed{1}", r"\boxed{2}", "1, I think")] == [1.25, 0.25, 0]


def test_columns_can_be_mapped():
    row = {"q": "?", "meta": {"gold": "4"}, "work": [{"role": "assistant", "content": "So 4."}]}
    task = Custom(train=[row], prompt_column="q", answer_column="meta.gold", solution_column="work")
    assert task.problems("train")[0].solution == "So 4."
    assert judge(task, r"\boxed{4}").correct


def test_rows_in_the_layout_of_verl(tmp_path):
    row = {"data_source": "x", "prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "4"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    task = Custom(train=tmp_path / "a.parquet")
    assert task.problems("train")[0].prompt == CHAT
    assert judge(task, r"\boxed{4}").correct


@pytest.mark.parametrize("prompt", [CHAT, json.dumps(CHAT)])
def test_a_template_and_system_prompt_rewrite_a_chat(prompt):
    task = Custom(train=[{"prompt": prompt, "answer": 4}], template="Q: {question}", system="Be terse.")
    assert [message["content"] for message in task.problems("train")[0].prompt] == ["Be terse.", "Q: 2 + 2?"]


def test_a_template_can_stand_in_for_the_prompt_column():
    task = Custom(train=[{"a": 2, "b": 3, "answer": 5}], template="{a} + {b}?")
    assert task.problems("train")[0].prompt == "2 + 3?"


@pytest.mark.parametrize(
    "given", [list, iter, datasets.Dataset.from_list, lambda rows: datasets.Dataset.from_list(rows).to_pandas()]
)
def test_rows_from_python_stay_out_of_the_recipe(given):
    task = Custom(train=given(sums(3)), verifier=lambda completion, row: completion == str(row["answer"]))
    assert [problem.row for problem in task.problems("train")] == sums(3)
    assert judge(task, "1").correct
    assert "+ 1?" not in json.dumps(task.to_table())


def test_held_out_rows_never_share_a_prompt_with_training():
    table = sums(100) + [{**row, "answer": 0} for row in sums(100)]
    task = Custom(train=table)
    train, test = task.problems("train"), task.problems("test")
    assert (len(train), len(test), overlap(train, test)) == (180, 20, [])
    other = Custom(train=table[::-1], template="Say: {question}")
    assert {problem.id for problem in other.problems("test")} == {problem.id for problem in test}


@pytest.mark.parametrize(
    ("count", "settings", "held"),
    [(9, {}, 0), (10, {}, 1), (50, {"max_holdout": 2}, 2), (50, {"holdout": False}, 0), (50, {"test": False}, 0)],
)
def test_how_many_rows_are_held_out(count, settings, held):
    task = Custom.parse({"train": sums(count), **settings})
    assert (len(task.problems("train")), len(task.problems("test"))) == (count - held, held)


@pytest.mark.parametrize(
    ("verifier", "row", "message"),
    [
        ("math", {"question": "?", "answer": "1"}, r"no column 'prompt'.*task\.prompt_column"),
        ("math", {"prompt": "?", "answer": ""}, "'answer' is empty"),
        ("math", {"prompt": "?", "answer": ["1"]}, "must be text or a number"),
        ("math", {"prompt": 3, "answer": "1"}, "must be text or a list"),
        ("math", {"prompt": [{"role": "user"}], "answer": "1"}, "must be text or a list"),
        ("math", {"prompt": CHAT[:1], "answer": "4"}, "must have a user message"),
        ("math", {"prompt": "\ud800", "answer": "1"}, "surrogate"),
        ("number", {"prompt": "?", "answer": "three or 4"}, "not one number"),
        ("choice", {"prompt": "?", "answer": 0, "choices": ["a", "b"]}, "not one of the labels A, B"),
    ],
)
def test_a_bad_row_is_named(tmp_path, verifier, row, message):
    (tmp_path / "a.jsonl").write_text('{"prompt": "?", "answer": "1"}\n' + json.dumps(row))
    with pytest.raises(EtudeError, match=rf"a\.jsonl, line 2: .*{message}"):
        Custom(train=tmp_path / "a.jsonl", verifier=verifier).problems("train")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"verifier": "maths"}, "Did you mean 'math'"),
        ({"correct_at": 0.5}, "correct_at would do nothing"),
        ({"verifier": "a.py:f", "format_reward": 1}, "format_reward would do nothing"),
        ({"test": "a/b", "holdout": 0.2}, "holdout would do nothing"),
        ({}, r"needs rows\. Set task\.train"),
    ],
)
def test_faulty_settings_are_refused(table, message):
    with pytest.raises(EtudeError, match=message):
        Custom.parse(table).check()


# A gold or a list in a cell is read as it was meant, or its row is refused by file and line when the task loads.


def load(tmp_path, question, gold, name="custom"):
    file = tmp_path / "rows.csv"
    file.write_text(f'{"prompt" if name == "custom" else "problem"},answer\nOne?,1\n"{question}","{gold}"\n')
    task = Task.parse({"name": name, "train": file, "test": False})
    return task, task.problems("train")[1]


@pytest.mark.parametrize(
    "gold", ["3,5", "-0,125", "1.234,5", "3,5 kg", "7 250", "#N/A", "NaN", "n/a", "(12.50)", "#VALUE!", "3 +", "C++"]
)
def test_an_unreadable_or_ambiguous_gold_is_refused(tmp_path, gold):
    with pytest.raises(EtudeError, match=r"rows.csv, line 3: The gold answer"):
        load(tmp_path, "How much?", gold)


def test_a_named_task_refuses_an_unreadable_gold_in_the_users_file(tmp_path):
    with pytest.raises(EtudeError, match=r"rows.csv, line 3: The gold answer"):
        load(tmp_path, "How much?", "7 250", "math")


@pytest.mark.parametrize(
    ("question", "gold", "answer"),
    [
        ("How much?", "3,500", "3500"),
        ("How much?", "\uff13\uff0e\uff15", "3.5"),
        ("Which?", "3, 5", "5,3"),
        ("Give both, separated by a comma.", "3,5", "5, 3"),
    ],
)
def test_a_gold_that_can_mean_one_thing_is_read(tmp_path, question, gold, answer):
    task, problem = load(tmp_path, question, gold)
    assert task.verify(problem, rf"\boxed{{{answer}}}").correct


@pytest.mark.parametrize("source", ["parquet", "pandas", "datasets"])
def test_a_float32_is_the_decimal_that_it_was_written_as(tmp_path, source):
    nested = pyarrow.array([{"all": [0.7]}], pyarrow.struct({"all": pyarrow.list_(pyarrow.float32())}))
    table = pyarrow.table({"prompt": ["1/10?"], "answer": pyarrow.array([0.1], pyarrow.float32()), "more": nested})
    pyarrow.parquet.write_table(table, file := tmp_path / "rows.parquet")
    rows = {"parquet": file, "pandas": pandas.read_parquet(file), "datasets": datasets.Dataset(table)}[source]
    task = Task.parse({"name": "custom", "train": rows, "test": False, "verifier": "number"})
    (problem,) = task.problems("train")
    assert task.verify(problem, r"\boxed{0.1}").correct
    assert source == "pandas" or problem.row["more"] == {"all": [0.7]}


@pytest.mark.parametrize("through_parquet", [False, True])
def test_lists_in_a_csv_file_from_pandas_are_read_as_lists(tmp_path, through_parquet):
    chat = [{"role": "system", "content": "Don't guess."}, {"role": "user", "content": 'Is "x"\nred?'}]
    rows = {"prompt": [chat, chat], "question": ["Pick.", "Again."], "choices": [["red", "it's"]] * 2, "answer": "B"}
    frame = pandas.DataFrame(rows | {"solution": [[{"role": "assistant", "content": "B"}]] * 2})
    if through_parquet:
        frame.to_parquet(tmp_path / "rows.parquet")
        frame = pandas.read_parquet(tmp_path / "rows.parquet")
    frame.to_csv(file := tmp_path / "rows.csv", index=False)
    settings = {"name": "custom", "train": file, "test": False, "verifier": "choice"}
    problem = Task.parse(settings).problems("train")[0]
    assert (problem.prompt, problem.solution) == (chat, "B")
    problem = Task.parse(settings | {"prompt_column": "question"}).problems("train")[0]
    assert problem.prompt.startswith("Pick.\n\nA. red\nB. it's\n\n")
