import pytest

from etude.verifiers.choices import find_choice

TEXTS = ["red light", "vitamin C", "A and C", "2.5", "rust", "ice", "salt", "sand", "iron", "tin"]
OPTIONS = dict(zip("ABCDEFGHIJ", TEXTS, strict=True))

CHOSEN = {
    "A": [
        "A",
        "a",
        "(A)",
        "[A]",
        "**A**",
        "A.",
        "A) red light",
        "A red light",
        "Option A",
        "A is correct",
        "**A. Red light**",
    ],
    "B": [
        *[
            "The answer is [B]",
            "the answer is b.",
            "I think the answer is B",
            "Answer: B",
            "**Answer:** (B)",
            r"\boxed{B}",
        ],
        *[r"The answer is $\boxed{\text{(B)}}$", "B. vitamin C", "The answer is B (vitamin C).", "B: a vitamin"],
        *["The correct option is **B**, as I said.", "The answer is B because a fruit has it.", "The answer is: B"],
        *["The answer is B. The final answer is B.", "The answer is option B", "\nB\n"],
        *["The answer is B, not A.", r"The best option is the one on fruit. The answer is \boxed{B}"],
    ],
    "C": ["C. A and C"],
    "I": ["I", "The answer is I.", "(I) iron", "I think the answer is [I]"],
    None: [
        *["", "K", "[X]", "The answer is [X]", "AB", "A B", "A, B", "A/B", "A or B", "a or b", "(A) and (B)", "A\nB"],
        *["The answer is [A] or [B]", "The answer is B or A", "The answer is B, or maybe not", "The answer is not A"],
        *["I cannot tell", "I don't know", "I'm unsure", "A plant needs light", "The answer is a gas", "B is wrong"],
        *["The answer is A. The answer is B.", r"\boxed{A} or \boxed{B}", r"\boxed{A} or B", "B. rust", "Not B"],
        *["A. red light\nB. vitamin C", "The answer is I think unclear", "B, or I", "A-D", "a, b, c, d"],
        *["A or the answer is B", "The answer is B. vitamin C or A. red light", r"The answer is A, or \boxed{B}"],
        *[r"The answer is C. The answer is \boxed{B}", r"\boxed{B}, C", "The answer is B? No."],
    ],
}


@pytest.mark.parametrize("label", CHOSEN)
def test_a_block_names_one_label(label):
    found = {
        text: find_choice(f"The answer is J.</reasoning><answer>{text}</answer>", OPTIONS) for text in CHOSEN[label]
    }
    assert {text: choice for text, choice in found.items() if choice != label} == {}


@pytest.mark.parametrize(
    ("completion", "label"),
    [
        ("A. looks odd. So the answer is (B).<|eot_id|>", "B"),
        ("First the answer is A. On reflection the answer is B", "B"),
        ("The answer is B.</reasoning>", None),
        (r"A is out, which leaves \boxed{B}. Good luck!", "B"),
        (r"\boxed{A} was a slip. The answer is B.", "B"),
        ("B", "B"),
        ("B. That one is about fruit, and the next", None),
        ("Option B is about fruit and", None),
        ("<reasoning>The answer is B", None),
        ("The answer is B. But wait, let me check the", None),
        ("The answer is A or the answer is B", None),
    ],
)
def test_without_a_block_only_a_closing_statement_counts(completion, label):
    assert find_choice(completion, OPTIONS) == label


@pytest.mark.parametrize(
    ("answer", "label"),
    [("2", "2"), ("The answer is [2]", "2"), ("(2) 3 moons", "2"), ("B", None), ("2 or 3", None), ("2.5", None)],
)
def test_labels_can_be_digits(answer, label):
    assert find_choice(f"<answer>{answer}</answer>", {"1": "none", "2": "3 moons", "3": "many"}) == label
