"""countdown, sudoku and knights_and_knaves: their own problems, and the layouts of others'."""

import itertools
import re

import pytest

from etude.core.errors import EtudeError
from etude.data import sources
from etude.tasks.task import Task
from etude.verifiers import puzzles

SIZES = {"train": 200, "test": 60}


def generated(name, **settings):
    return Task.parse({"name": name, "generate": SIZES | settings})


def anonymous(row):
    return re.sub("|".join(row["names"]), lambda name: str(row["names"].index(name[0])), row["quiz"])


@pytest.mark.parametrize(
    ("name", "difficulty", "size", "family"),
    [
        (
            "countdown",
            {"numbers": 2, "largest": 30},
            lambda row: len(row["nums"]),
            lambda row: str(sorted(row["nums"])),
        ),
        ("countdown", {"numbers": 5}, lambda row: len(row["nums"]), lambda row: str(sorted(row["nums"]))),
        ("sudoku", {"blanks": 3}, lambda row: row["Puzzle"].count("0"), lambda row: row["Solution"]),
        ("sudoku", {"blanks": 11}, lambda row: row["Puzzle"].count("0"), lambda row: row["Solution"]),
        ("knights_and_knaves", {"people": 2}, lambda row: len(row["names"]), anonymous),
        ("knights_and_knaves", {"people": 6}, lambda row: len(row["names"]), anonymous),
    ],
)
def test_problems_are_solved_distinct_and_held_out(name, difficulty, size, family):
    task = generated(name, **difficulty)
    splits = {split: list(task.problems(split)) for split in SIZES}
    for split, problems in splits.items():
        assert len({problem.prompt for problem in problems}) == SIZES[split]
        assert {size(problem.row) for problem in problems} == {next(iter(difficulty.values()))}
        assert all(task.verify(problem, problem.solution).correct for problem in problems)
        assert all(problem.solution.startswith("<reasoning>") for problem in problems)
    other_run = generated(name, **difficulty, seed=1).problems("train")
    trained = {family(problem.row) for problem in [*splits["train"], *other_run]}
    assert not trained & {family(problem.row) for problem in splits["test"]}
    assert list(other_run) != splits["train"] == list(Task.parse(task.to_table()).problems("train"))


def test_a_generated_sudoku_has_one_solution():
    assert all(len(puzzles.solutions(problem.row["Puzzle"])) == 1 for problem in generated("sudoku").problems("test"))


def test_a_generated_quiz_has_its_solution_and_no_other():
    def is_true(claim, knights):
        truths = [knights[name] == (role == "knight") for name, role in re.findall(r"(\w+) is a (\w+)", claim)]
        if "only if" in claim:
            return truths[0] == truths[1]
        return truths[0] <= truths[1] if claim.startswith("If") else any(truths) if " or " in claim else all(truths)

    for problem in generated("knights_and_knaves", people=4).problems("test"):
        claims = re.findall(r'(\w+) says, "(.*?)"', problem.row["quiz"])
        worlds = (dict(zip(problem.row["names"], roles, strict=True)) for roles in itertools.product([0, 1], repeat=4))
        fitting = [world for world in worlds if all(world[name] == is_true(claim, world) for name, claim in claims)]
        assert [list(world.values()) for world in fitting] == [problem.row["solution"]]


def test_generation_ends_when_the_problems_run_out():
    assert 0 < len(generated("countdown", numbers=2, largest=5).problems("train")) < SIZES["train"]


def test_solutions_can_be_the_answer_alone():
    problem = Task.parse({"name": "countdown", "generate": True, "worked": False}).problems("test")[0]
    assert problem.solution == f"<answer>\n{problem.row['expression']}\n</answer>"


def test_an_idle_generator_is_refused():
    with pytest.raises(EtudeError, match="generate would do nothing"):
        Task.parse({"name": "sudoku", "train": [], "test": [], "generate": {"blanks": 3}})


def test_countdown_splits_the_hubs_rows_of_three_numbers(monkeypatch):
    rows = [{"nums": list(nums), "target": sum(nums)} for nums in itertools.product(range(1, 50), range(1, 50), (1, 2))]
    rows.append({"nums": [1, 2, 3, 4], "target": 10})
    monkeypatch.setattr(sources, "read", lambda *_: (("hub", row) for row in rows))
    task = Task.parse("countdown")
    train, test = ([tuple(sorted(problem.row["nums"])) for problem in task.problems(split)] for split in SIZES)
    assert len(train) + len(test) == len(rows) - 1
    assert not set(train) & set(test)


def test_countdown_reads_d1s_layout():
    task = Task.parse({"name": "countdown", "test": [{"input": "7,2,3", "output": "11"}]})
    (problem,) = task.problems("test")
    assert task.verify(problem, problem.solution).correct


def test_sudoku_keeps_leading_zeros_and_names_a_wrong_solution(tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text("Puzzle,Solution\n0034341200434321,1234341221434321\n")
    assert "0034341200434321" in Task.parse({"name": "sudoku", "test": file}).problems("test")[0].prompt
    file.write_text("Puzzle,Solution\n0034341200434321,1111341221434321\n")
    with pytest.raises(EtudeError, match=r"line 2: .* does not solve"):
        Task.parse({"name": "sudoku", "test": file}).problems("test")
