"""A gold or a list in a cell is read as it was meant, or its row is refused by file and line when the task loads."""

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from etude.core.errors import EtudeError
from etude.tasks.task import Task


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
