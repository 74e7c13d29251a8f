"""The countdown, sudoku and knights rules."""

import pytest

from etude.core.errors import EtudeError
from etude.verifiers import puzzles


def block(answer):
    return f"<answer>\n{answer}\n</answer>"


@pytest.mark.parametrize(
    "answer",
    [
        *["(8+4)/2", "(4 + 8) ÷ 2 = 6", r"\boxed{\frac{8+4}{2}}", r"$\left(8+4\right)\div 2$", "[8+4]/2", "`8-4+2`"],
        *["8 \N{MINUS SIGN} 4/2", r"\boxed{8-\dfrac42}", "**8 - 4 + 2**", "2-4+8.", r"\boxed{8-4+2} = 6", "6 = 8-4+2"],
        r"$8-4+2 = \boxed{6}$",
    ],
)
def test_countdown_takes_any_spelling(answer):
    assert puzzles.solves_countdown(block(answer), [8, 4, 2], 6)


@pytest.mark.parametrize(
    "answer",
    [
        *["", "6", "4+2", "8-2", "8+4+2", "8-4//2", "8-4**2", "8-4+2+0", "8-4+2+2-2", "-4+8+2", "8+-4+2", "8-4+2.0"],
        *["8-4+2 = 7", "8+4+2 = 6", "(8-4+2", "(8-4+2]", "8-4+2 or 8-4/2", "8-4+2x", "8-4%2", "8-(4)(2)", "8-4+\u0662"],
        *["7 = 8-4+2", "8-4+2 = 66", "6 = 8-4+2 = 7", r"\boxed{6}", r"8+4+2 = \boxed{6}"],
        *["__import__('os')", "(" * 500 + "8-4+2" + ")" * 500, r"\frac", r"\boxed{8-4+2} or \boxed{8+4+2}"],
    ],
    ids=lambda answer: answer[:30],
)
def test_countdown_refuses_the_rest(answer):
    assert not puzzles.solves_countdown(block(answer), [8, 4, 2], 6)


def test_countdown_is_exact():
    assert puzzles.solves_countdown(block(r"8/(3-8/3)"), [3, 3, 8, 8], 24)
    assert puzzles.solves_countdown(block("3 \N{MULTIPLICATION SIGN} 3 \\cdot 8 \\times 8"), [3, 3, 8, 8], 576)
    assert puzzles.solves_countdown(block("3 x 8"), [3, 8], 24)
    assert not puzzles.solves_countdown(block("8/(3-3)"), [3, 3, 8], 0)


PUZZLE, STORED, OTHER = "0034341200434321", "1234341221434321", "2134341212434321"


@pytest.mark.parametrize(
    ("answer", "correct", "partial", "blanks_right"),
    [
        (STORED, True, 1, 4),
        (OTHER, True, 1, 0),
        ("1 2 3 4\n3 4 1 2\n2 1 4 3\n4 3 2 1", True, 1, 4),
        (f"```text\n{STORED}\n```", True, 1, 4),
        (rf"\boxed{{{STORED}}}", True, 1, 4),
        ("2134341211434321", False, 0.75, 1),
        ("1211111121111111", False, 0, 4),
        (STORED + "1", False, 0, 4),
        (STORED[:-1], False, 0, 4),
        (f"{STORED} or {OTHER}", False, 0, 4),
        (PUZZLE, False, 0, 0),
    ],
)
def test_sudoku(answer, correct, partial, blanks_right):
    verdict = puzzles.judge_sudoku(block(answer), PUZZLE, STORED)
    assert verdict.correct == correct
    assert verdict.metrics == {
        "partial": partial,
        "per_cell": blanks_right / 4,
        "blanks_right": blanks_right,
        "blanks": 4,
    }


def test_there_are_288_grids():
    assert len(puzzles.solutions("0" * 16)) == 288


@pytest.mark.parametrize("puzzle", ["123", "1100000000000000"])
def test_an_impossible_sudoku_is_an_error(puzzle):
    with pytest.raises(EtudeError, match=puzzle):
        puzzles.judge_sudoku(block(STORED), puzzle)


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ("(1) Ann is a knight (2) Anna is a knight (3) Bo is a knave", 3),
        ("- **bo**: *KNAVE*\n- __Anna__: knight\n- Ann - Knight", 3),
        ("Ann and Anna are knights, and Bo is a knave.", 3),
        ("Knights: Ann, Anna\nKnaves: Bo", 3),
        ("The knights are Ann and Anna; the knave is Bo.", 3),
        ("The knights and knaves: Ann is a knight, Anna is a knight, Bo is a knave", 3),
        ("| Ann | knight |\n| Anna | knight |\n| Bo | knave |", 3),
        (r"\boxed{\text{Ann is a knight, Anna is a knight, Bo is a knave}}", 3),
        ("Ann is a knight, Anna is a knight, Bo is a knave. So Bo is a knave.", 3),
        ("Ann is a knight, not a knave. Anna is a knight. Bo is a knave.", 3),
        ("Ann is a knight, Anna is a knight, Bo is a knight", 2),
        ("Anna is a knight, Bo is a knave", 2),
        ("(1) Ann\n(2) Anna is a knight\n(3) Bo is a knave", 2),
        ("Ann is a knight, Anna is a knight, Bo is a knave, Bo is a knight", 2),
        ("Ann is a knight or a knave, Anna is a knight, Bo is a knave", 2),
        ("Ann is not a knight, Anna is a knight, Bo is a knave", 2),
        ("Ann is a knight, Anna is a knight, Bo isn't a knave", 2),
        ("Ann is a knight, Anna is a knight, Bo is a knave or not", 2),
        ("Ann or Anna is a knight, Bo is a knave", 1),
        ("Ann is a knight/knave, Anna is a knight/knave, Bo is a knight/knave", 0),
        ("NAME is a knight", 0),
    ],
)
def test_knights(answer, right):
    verdict = puzzles.judge_knights(block(answer), ["Ann", "Anna", "Bo"], [True, True, False])
    assert (verdict.correct, verdict.metrics["per_person"]) == (right == 3, right / 3)
