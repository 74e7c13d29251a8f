import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.core.records import Completion
from etude.tasks.task import Task
from etude.verifiers.answers import MAX_ANSWER, MAX_COMPLETION, find_answer, find_fenced


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("<answer>7</answer><|im_end|><|mdm_mask|>", "7"),
        ("<answer>7<|mdm_mask|></answer>", "7"),
        ("<answer>6</answer> No, wait. <answer>7</answer>", "7"),
        ("<answer>7</answer> or rather <answer>6", "7"),
        ("I will use <answer> tags.</reasoning><answer>7</answer>", "7"),
        ("<answer>7</answer> </answer>", "7"),
        (r"\boxed{6}</reasoning><answer>7</answer> and \boxed{8}", "7"),
        (r"<reasoning>I forget to close this. <answer>\boxed{7}</answer>", "7"),
        (r"<answer>\boxed{7}, that is, \boxed{7}</answer>", "7"),
        (r"So $\boxed{\frac{1}{\sqrt{2}}}$. I hope that this helps, or at least amuses!", r"\frac{1}{\sqrt{2}}"),
        (r"\boxed{\left\{1\right.}", r"\left\{1\right."),
        (r"One box holds \boxed{6}, so with the spare there are \boxed{7}.", "7"),
        (r"\boxed{6}. That was a slip: it is \boxed{7}.", "7"),
        (r"<think>\boxed{6}</think>\fbox{7}", "7"),
        (r"<think>A draft: <answer>6</answer>.</think> It is \boxed{7}.", "7"),
        (r"<reasoning><answer>6</answer></reasoning>\boxed{7}", "7"),
        (r"[THINK]<answer>6</answer>[/THINK]\boxed{7}", "7"),
        (r"<|channel|>analysis<|message|><answer>6</answer><|end|><|channel|>final<|message|>\boxed{7}", "7"),
        (r"<answer>7</answer><reasoning>Not \boxed{6}.</reasoning>", "7"),
        (r"\boxed{3 + 4 = \boxed{7}}", "7"),
        (r"</reasoning><answer>\boxed{7}", "7"),
        (r"It is not 6 but \boxed{7}, 3 of them red.", "7"),
        (r"x = 3, y = \boxed{7}", "7"),
        (r"- \boxed{7} cm^2", "7"),
    ],
)
def test_the_final_answer_is_found(completion, answer):
    assert find_answer(completion) == answer


@pytest.mark.parametrize(
    "completion",
    [
        "",
        "It is 7.",
        "<answer></answer>",
        r"\boxed{7} <answer> </answer>",
        r"\boxed{}",
        "<answer>7",
        r"<reasoning>A first guess is \boxed{7}, but",
        r"<think>\boxed{7} and then",
        "<think>I could say <answer>7</answer>",
        r"<think>I am to use <reasoning> and </reasoning>. Perhaps \boxed{7}",
        r"<think>\boxed{7}</think>I do not know.",
        r"<reasoning>\boxed{7}</reasoning>",
        "<reasoning>I could say <answer>7</answer> but",
        r"\boxed{7} was wrong, so \boxed{1",
        r"\boxed{7}</reasoning><answer>8",
        r"<answer>\boxed{6}. On reflection \boxed{7}</answer>",
        r"\boxed{6} or \boxed{7}",
        r"$\boxed{6}$ \text{ or } $\boxed{7}$",
        "\\boxed{6}\n\\boxed{7}",
        r"\boxed{6}, \boxed{7}",
        r"\boxed{6} apples, or maybe \boxed{7} apples",
        r"\boxed{6}. Alternatively, it could be \boxed{7}",
        r"\boxed{7} or 6",
        r"\boxed{7} (or possibly 6)",
        r"\boxed{7} \text{ or } 6",
        r"<answer>\boxed{7}, 8, and 9.</answer>",
        r"<answer>5, 6, $\boxed{7}$</answer>",
        r"\boxed{7}/2",
        r"-\boxed{7}",
        r"It cannot be $\boxed{7}$.",
        r"either $6$ or $\boxed{7}$",
        pytest.param(f"<answer>{'7' * (MAX_ANSWER + 1)}</answer>", id="long answer"),
        pytest.param(" " * MAX_COMPLETION + "<answer>7</answer>", id="long completion"),
    ],
)
def test_prose_drafts_and_hedges_are_no_answer(completion):
    assert find_answer(completion) is None


@pytest.mark.parametrize(
    ("completion", "code"),
    [
        ("```python\ndraft\n```\nBetter:\n```py\nfinal\n```", "final"),
        ("```Python3\r\nfinal\r\n```\r\n", "final"),
        ("```python\nfinal\n```\nIt prints:\n```\n7\n```", "final"),
        ("```python\nfinal\n```\n```bash\npytest\n```", "final"),
        ("```\nfinal\n```", "final"),
        ("<answer>```python\nfinal```</answer>\n```python\nafter\n```", "final"),
        ("```python\ndraft\n```<answer>final</answer>", "final"),
        ("1. Code:\n   ```python\n   if x:\n       y\n   ```", "if x:\n    y"),
        ("```python\nfence = '```' + x\n```", "fence = '```' + x"),
        ("```python\ndraft\n```\n```python\ncut off", None),
        ("<reasoning>```python\ndraft\n```", None),
        ("```python\n```", None),
        ("def f(): pass", None),
    ],
)
def test_the_last_fence_is_the_code(completion, code):
    found = find_fenced(completion)
    assert (found and found.strip()) == code


@given(st.lists(st.sampled_from(["<answer>", "</answer>", r"\boxed{", "}", "<reasoning>", "```", "or", "5", "\n"])))
def test_nothing_before_the_last_block_matters(pieces):
    assert find_answer("".join(pieces) + "<answer>7</answer>") == "7"


# A task, a row, a right answer that shows its own end, and one that does not.
RIGHT_ANSWERS = [
    ({"name": "custom", "verifier": "math"}, {"answer": "7"}, r"\boxed{7}", None),
    ({"name": "custom", "verifier": "number"}, {"answer": "7"}, "<answer>7</answer>", None),
    ({"name": "custom", "verifier": "exact"}, {"answer": "elm"}, "<answer>elm</answer>", "elm"),
    ({"name": "custom", "verifier": "choice"}, {"answer": "B"}, "The answer is B. That is", "The answer is B"),
    ("mmlu", {"question": "?", "choices": ["x", "y"], "answer": 1}, "<answer>B</answer>", "B"),
    ("gsm8k", {"answer": "#### 7"}, "<answer>7</answer>", None),
    ("countdown", {"nums": [1, 2, 4], "target": 7}, "<answer>1+2+4</answer>", None),
    ("sudoku", {"Puzzle": "0321124334122134"}, "<answer>4321124334122134</answer>", None),
    ("knights_and_knaves", {"names": ["Al"], "solution": [True]}, "<answer>Al is a knight</answer>", None),
    ("guru", {"data_source": "simulation__barc", "reward_model": {"ground_truth": [[1]]}}, "```\n[[1]]\n```", None),
    ("checksum", {"digits": "8132"}, None, "5|8|6"),
]


@pytest.mark.parametrize(("task", "row", "marked", "unmarked"), RIGHT_ANSWERS)
def test_no_task_pays_for_a_draft_or_for_unmarked_text_that_was_cut_off(task, row, marked, unmarked):
    def score(text, **facts):
        return Task.parse(task).grade(Completion(text, **facts), row).score

    for answer in filter(None, (marked, unmarked)):
        assert score(answer) == 1
        assert score(answer, ended=False) == (answer == marked)
        assert score(f"Is it 3?</think>{answer}", starts_in_reasoning=True) == 1
        assert score(answer, starts_in_reasoning=True) == 0
        assert score(f"<think>{answer}") == 0
        assert score(f"<think>{answer}</think>") == 0
