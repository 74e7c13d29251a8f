"""The rule for 4x4 sudoku: any complete grid that keeps the clues. A grid is 16 digits, row by row, 0 for a blank."""

import functools
import re

from etude.core.errors import EtudeError
from etude.core.records import Verdict
from etude.tasks.verifiers.answers import find_answer
from etude.tasks.verifiers.notation import plain

DIGITS = "1234"
PEERS = [
    [other for other in range(16) if other // 4 == cell // 4 or other % 4 == cell % 4 or other & 10 == cell & 10]
    for cell in range(16)
]
"""The cells in each cell's row, column and box. A cell's bits 8 and 2 say which box it is in."""


@functools.cache
def grids() -> list[str]:
    """All 288 solved grids."""
    found = [""]
    for cell in range(16):
        earlier = [peer for peer in PEERS[cell] if peer < cell]
        found = [grid + digit for grid in found for digit in DIGITS if all(grid[peer] != digit for peer in earlier)]
    return found


def solutions(puzzle: str) -> list[str]:
    """Every grid that keeps the clues. Raises if there is none."""
    if not re.fullmatch("[0-4]{16}", puzzle):
        raise EtudeError(f"The puzzle {puzzle[:80]!r} is not 16 digits from 0 to 4.")
    if not (found := frozenset.intersection(*map(_grids_with, range(16), puzzle))):
        raise EtudeError(f"The puzzle {puzzle} has no solution.")
    return sorted(found)


def judge(completion: str, puzzle: str, stored: str | None = None) -> Verdict:
    """`partial` is the best share of blanks over all solutions, and 0 for anything but 16 digits that keep the clues.

    `blanks_right`, of `blanks`, counts as the Block-R1 benchmark does: against the `stored` solution, clues unchecked.
    """
    valid, grid = solutions(puzzle), plain(find_answer(completion) or "").replace(" ", "")
    blanks = [cell for cell, digit in enumerate(puzzle) if digit == "0"]

    def count_right(digits: str, solution: str) -> int:
        return sum(digits[cell : cell + 1] == solution[cell] for cell in blanks)

    keeps_clues = re.fullmatch(puzzle.replace("0", "[0-9]"), grid)
    best = max(count_right(grid, solution) for solution in valid) if keeps_clues else 0
    right = count_right(re.sub(r"\D", "", grid), stored or valid[0])
    correct, total = grid in valid, max(len(blanks), 1)
    metrics = {"partial": best / total, "per_cell": right / total, "blanks_right": right, "blanks": len(blanks)}
    return Verdict(correct, float(correct), metrics)


@functools.cache
def _grids_with(cell: int, digit: str) -> frozenset[str]:
    return frozenset(grid for grid in grids() if digit in ("0", grid[cell]))
