import pytest

from etude.tasks.named.custom import Custom
from etude.tasks.problems import fingerprint, overlap


def rows(*prompts, answer="1"):
    return [{"prompt": prompt, "answer": answer} for prompt in prompts]


@pytest.mark.parametrize("as_train", [list, lambda problems: problems])
@pytest.mark.parametrize("as_test", [list, lambda problems: problems])
def test_overlap_is_by_prompt_whatever_the_answer_or_spacing(as_train, as_test):
    examples = [{"question": "q", "solution": "s"}]
    task = Custom(train=rows("a b", "c"), test=rows("d", "a  b", "c", answer="2"), examples=examples)
    test = task.problems("test")
    assert overlap(as_train(task.problems("train")), as_test(test)) == [test[1].id, test[2].id]
    assert overlap([], test) == overlap(test, []) == []


@pytest.mark.parametrize("kind", [list, lambda problems: problems])
def test_a_fingerprint_changes_with_any_row_prompt_or_the_order(kind):
    def of(table, **settings):
        return fingerprint(kind(Custom(train=table, **settings).problems("train")))

    assert of(rows("a", "b")) == of(rows("a", "b"))
    different = [
        of(rows("a", "b")),
        of(rows("b", "a")),
        of(rows("a", "c")),
        of(rows("a")),
        of(rows("a", "b", answer="2")),
        of(rows("a", "b"), template="{question}!"),
        of(rows("a", "b"), examples=[{"question": "q", "solution": "s"}]),
        of(rows("a", "b"), examples=[{"question": "q", "solution": "t"}]),
    ]
    assert len(set(different)) == len(different)
