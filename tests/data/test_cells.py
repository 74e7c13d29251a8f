import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude.data.cells import cell, chat_in, structured

texts = st.text("a1 '\"\\\n,[]{}é", max_size=6) | st.sampled_from(["array([1], dtype=object)", "True False"])
messages = st.lists(st.fixed_dictionaries({"role": texts, "content": texts}), min_size=1, max_size=3)


def as_numpy_prints(items):
    return str(np.array(items, dtype=object))


@given(st.lists(texts, max_size=30) | st.lists(st.integers(), max_size=4) | st.lists(st.booleans()) | messages)
def test_a_list_is_read_back_from_json_python_or_numpy(items):
    assert [structured(write(items)) for write in (json.dumps, str, as_numpy_prints)] == [items] * 3


def test_arrays_inside_a_table_are_read_back():
    table = {"text": np.array(["a b", "c"], dtype=object), "n": np.array([1, 2], np.int32), "x": np.float64(0.5)}
    assert structured(str(table)) == {"text": ["a b", "c"], "n": [1, 2], "x": 0.5}
    assert cell({"reward_model": "{'ground_truth': '7'}"}, "reward_model.ground_truth") == "7"


@pytest.mark.parametrize(
    "text", ["[{'role': 'user', 'content': 'a[0] is cut", "[{'role': open('x')}]", "[{'role':" + "[" * 999]
)
def test_a_chat_that_cannot_be_read_is_refused(text):
    with pytest.raises(ValueError, match="cannot be read as a list"):
        chat_in(text)


@pytest.mark.parametrize(
    "text", ["[1, 2] is an interval", "[{'a': 1}]", "What is a 'role'?", "[{'role': 'admin'}]\nWhich role?"]
)
def test_text_stays_text(text):
    assert chat_in(text) == text


def test_a_chat_in_sharegpts_form_is_not_taken_for_text():
    chat = [{"from": "human", "value": "Hi."}]
    assert chat_in(str(chat)) == chat
