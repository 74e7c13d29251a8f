"""4x4 sudoku. The benchmark's rows are two CSV files of d1 (Zhao et al. 2025), which are not on the hub."""

import random
from collections.abc import Hashable, Iterator
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from etude.core.records import Row, Split, Verdict
from etude.tasks.problems import Problems
from etude.tasks.tagged import Generator, PuzzleTask, ask_for, split_of
from etude.verifiers import puzzles

_BENCHMARK_FILE = 500, "3102200002100320"  # its number of rows, and its first puzzle


class SudokuGenerator(Generator):
    blanks: Annotated[int, Field(ge=1, le=12)] = 8
    """How many of the 16 cells are blank. Every puzzle has one solution."""

    def draw(self, rng: random.Random, split: Split) -> tuple[Hashable, Row] | None:
        grid = rng.choice(puzzles.grids())
        if split_of(grid, one_in=5) != split:
            return None
        blanks = rng.sample(range(16), self.blanks)
        puzzle = "".join("0" if cell in blanks else digit for cell, digit in enumerate(grid))
        return (puzzle, {"Puzzle": puzzle, "Solution": grid}) if len(puzzles.solutions(puzzle)) == 1 else None


class Sudoku(PuzzleTask):
    name: str = "sudoku"
    columns: ClassVar[tuple[str, ...]] = ("Puzzle",)
    instruction: ClassVar[str] = ask_for("the 16 digits of the full grid, row by row,")
    partial_metric: ClassVar[str] = "partial"

    generate: SudokuGenerator = SudokuGenerator()
    """The problems that are made for a split that is given no rows."""

    def split_problems(self, split: Split) -> Problems:
        """Of d1's test file, the 256 puzzles that published results are measured on."""
        problems = super().split_problems(split)
        if split == "test" and problems and (len(problems), problems[0].row["Puzzle"]) == _BENCHMARK_FILE:
            return problems.take(np.random.RandomState(42).choice(500, 256, replace=False))
        return problems

    def check_row(self, row: Row) -> None:
        valid = puzzles.solutions(_grid(row["Puzzle"]))
        if row.get("Solution") and _grid(row["Solution"]) not in valid:
            raise ValueError(f"{row['Solution']!r:.80} does not solve the puzzle {row['Puzzle']}.")

    def question(self, row: Row) -> str:
        return (
            f"Complete this 4x4 sudoku, written row by row with 0 for a blank: {_grid(row['Puzzle'])}\n"
            "Each row, column and 2x2 box must hold the digits 1 to 4."
        )

    def solution(self, row: Row) -> str:
        puzzle = _grid(row["Puzzle"])
        solved = _grid(row.get("Solution") or puzzles.solutions(puzzle)[0])
        return self.written(solved, list(_steps(puzzle, solved)))

    def assess(self, completion: str, row: Row) -> Verdict:
        return puzzles.judge_sudoku(
            completion, _grid(row["Puzzle"]), _grid(row["Solution"]) if row.get("Solution") else None
        )


def _grid(value: object) -> str:
    """A grid that was stored as an integer has lost only leading zeros."""
    return f"{value:016d}" if isinstance(value, int) else str(value).strip()


def _steps(puzzle: str, solved: str) -> Iterator[str]:
    """Fills the blanks one by one, always one that has the fewest digits left to choose from."""
    grid = list(puzzle)

    def allowed(cell: int) -> list[str]:
        return sorted(set(puzzles.DIGITS) - {grid[peer] for peer in puzzles.PEERS[cell]})

    while blanks := [cell for cell, digit in enumerate(grid) if digit == "0"]:
        cell = min(blanks, key=lambda blank: len(allowed(blank)))
        digits, place = allowed(cell), f"Row {cell // 4 + 1}, column {cell % 4 + 1}"
        grid[cell] = solved[cell]
        if len(digits) == 1:
            yield f"{place} can only be {digits[0]}."
        else:
            yield f"{place} can be {' or '.join(digits)}; try {solved[cell]}."
