import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.errors import EtudeError
from etude.verifiers.numbers import is_correct

RIGHT = {
    "18": [
        *[
            "18",
            "18.",
            "18.00",
            "+18",
            "018",
            "$18",
            r"\$18.00",
            "$18$",
            r"\(18\)",
            "**18**",
            "€18",
            "18 USD",
            "x = 18",
        ],
        *[r"18 \text{ dollars}", r"\text{18}", r"\textbf{18}", "18 km/h", r"18\,\mathrm{cm}^2", r"18^\circ C", "18m"],
        *["36/2", r"\dfrac{36}{2}", "1.8e1", "She makes $18 a day.", "The answer is 18", "Answer: 18", "1.5 dozen"],
        *["#### 18", '"18"', "\uff11\uff18", r"\color{red}{18}", r"\color{red} 18", "18 over the week", "left over 18"],
    ],
    "70000": ["70,000", "70{,}000", r"70,\!000", r"70\,000", r"\$70,000.00", "70 thousand", r"7 \times 10^4"],
    "1,450,000": ["1450000", "1.45 million"],
    "-10": ["-10", "\N{MINUS SIGN}10", "-$10", "$-10", r"-\frac{20}{2}", r"\frac{-20}{2}", "-10°F"],
    "1.5": ["3/2", "1 1/2", r"1\frac12", "1½", "150%"],
    "2": ["2:00 pm"],
}
WRONG = {
    "18": [
        *[
            "17",
            "180",
            "1.8",
            "-18",
            "18.01",
            "18/5",
            "5/18",
            "18/0",
            "1,8",
            "1 8",
            "18,000",
            "18 19",
            "18, 19",
            "18-19",
        ],
        *["18 or 19", r"18 \text{ or more}", "18 or twenty", "not 18", "at least 18", "<18", "18+", "18 and a half"],
        *[r"\sqrt{18}", "18^2", "18!", r"18\pi", "18x", "18k", "18 million", "18%", "1+1=18", "negative 18", "18:30"],
        *["sqrt(18)", "18*x", "18/x", "18 is wrong", "number", "", "18e999", "1" * 5000],
        *["over 18", "Under $18", "up to 18"],
    ],
    "-10": ["10", "--10"],
    "70": ["70,000"],
}


@pytest.mark.parametrize(("table", "verdict"), [(RIGHT, True), (WRONG, False)], ids=["right", "wrong"])
@pytest.mark.parametrize("frame", ["<answer>\n{}\n</answer>", r"So it is \boxed{{{}}}. Any questions?"])
def test_one_number_is_read_however_it_is_dressed(table, verdict, frame):
    cases = [(gold, answer) for gold, answers in table.items() for answer in answers]
    assert [case for case in cases if is_correct(frame.format(case[1]), f"Work.\n#### {case[0]}") != verdict] == []


def test_a_scale_is_a_unit_only_if_the_question_asks_in_it():
    assert is_correct(r"\boxed{18\%}", "18", "What percentage is left?")
    assert not is_correct(r"\boxed{18\%}", "18", "After 10% off, or 10 percent, what is the price?")
    assert is_correct(r"\boxed{3 dozen}", "3", "How many dozens of eggs?")


def test_one_value_written_twice_is_no_hedge():
    assert is_correct(r"It is 3/4 or \boxed{0.75}", "0.75")


@pytest.mark.parametrize("gold", ["", "#### many", "3 and 4"])
def test_an_unreadable_gold_is_an_error(gold):
    with pytest.raises(EtudeError, match="not one number"):
        is_correct("", gold)


@given(st.integers(-(10**30), 10**30))
def test_integers_are_exact_at_any_size(number):
    assert is_correct(rf"\boxed{{{number:,}}}", str(number))
    assert not is_correct(rf"\boxed{{{number + 1:,}}}", str(number))


@pytest.mark.parametrize(
    ("question", "gold", "right", "undone"),
    [
        ("What is 1,440 / 12?", "120", "120.0", "1440/12"),
        ("What is 7.5 divided by 3?", "2.5", "5/2", r"\frac{7.5}{3}"),
        ("Write 0.75 as a fraction.", "3/4", r"\frac34", "0.750"),
        ("What is 3 * 10^4?", "30000", "30,000", r"3 \times 10^4"),
    ],
)
def test_the_questions_own_numbers_are_no_result(question, gold, right, undone):
    assert is_correct(f"<answer>{right}</answer>", gold, question)
    assert not is_correct(f"<answer>{undone}</answer>", gold, question)
