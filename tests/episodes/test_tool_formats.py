import enum
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from etude.core.environment import Call, Reply, Tool
from etude.episodes.tool_formats import FORMATS, UNREADABLE
from etude.tasks.functions import FunctionTool
from etude.tasks.swe.tools import tool

TEXT = {"type": "string"}
KINDS = {"path": TEXT, "line": {"type": "integer"}, "span": {"anyOf": [{"type": "array"}, {"type": "null"}]}}
TOOLS = [
    Tool("run", "Runs it.", {"properties": {"command": TEXT, "timeout": {"type": "number"}}}, fence="bash"),
    Tool("edit", "Edits it.", {"properties": KINDS, "required": ["path", "line"]}),
]
PIECES = ["<tool_call>", "</tool_call>", "<function=run>", "</function>", "<parameter=command>", "</parameter>"]
PIECES += ["```", "```bash", "\n", '{"name": "run"', ', "arguments": ', "}", "[", "NaN", "</think>", "ls"]

values = st.text(" \n\t`<>&\"'{}\\aé1", max_size=20)
calls = st.one_of(
    st.builds(lambda command: Call("run", {"command": command}), values),
    st.builds(lambda path, line: Call("edit", {"path": path, "line": line, "span": [1, -1]}), values, st.integers()),
)


def read(name, text):
    return FORMATS[name](TOOLS).read(text)


@pytest.mark.parametrize("name", FORMATS)
@given(reply=st.builds(Reply, st.sampled_from(["", "Let me look."]), st.lists(calls, min_size=1, max_size=3)))
def test_what_is_written_is_read_back(name, reply):
    assert read(name, FORMATS[name](TOOLS).write(reply)) == reply


@pytest.mark.parametrize("name", FORMATS)
@given(text=st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_a_reply(name, text):
    reply = read(name, text)
    assert text.startswith(reply.text)
    assert reply.calls or reply.text == text


@pytest.mark.parametrize("tag", ["<parameter=timeout>", "<parameter=command>", "</parameter>", "<function=edit>"])
def test_a_line_of_an_xml_value_may_be_a_tag(tag):
    reply = Reply("", [Call("run", {"command": f"cat >a <<EOF\n{tag}\nEOF", "timeout": 2})])
    assert read("qwen3_xml", FORMATS["qwen3_xml"](TOOLS).write(reply)) == reply


@pytest.mark.parametrize("name", FORMATS)
def test_the_end_of_a_thought_is_only_text_in_an_argument(name):
    reply = Reply("", [Call("run", {"command": "grep '</think>' a"})])
    assert read(name, FORMATS[name](TOOLS).write(reply)) == reply


@pytest.mark.parametrize("name", FORMATS)
def test_a_deeply_nested_argument_can_pass_between_processes(name):
    text = FORMATS[name](TOOLS).write(Reply("", [Call("edit", {"path": "a", "span": [7]})]))
    reply = read(name, text.replace("[7]", "[" * 600 + "]" * 600))
    assert len(pickle.loads(pickle.dumps(reply)).calls) == 1


def test_xml_values_are_raw_and_converted_by_the_schema():
    values = {"path": "\n  12 < 13\n", "line": "twelve", "span": "[1, 2]", "extra": "null"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    reply = read("qwen3_xml", f"Now.\n\n<tool_call>\n<function=edit>\n{body}</function>\n</tool_call>")
    assert reply == Reply("Now.", [Call("edit", {**values, "span": [1, 2]})])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", '<tool_call>\n{"name": "run", "arguments": {"command": "ls"}}', [Call("run", {"command": "ls"})]),
        ("hermes", '<tool_call>{"name": "run", "arguments": "{\\"timeout\\": 2}"}', [Call("run", {"timeout": 2})]),
        ("hermes", '<tool_call>\n{"name": "run", "arguments": {"command": "rm -r a', [UNREADABLE]),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"timeout": NaN}}', [UNREADABLE]),
        pytest.param("hermes", "<tool_call>" + "[" * 100_000, [UNREADABLE], id="deep"),
        ("hermes", '<think>Perhaps <tool_call>{"name": "run"}</tool_call></think>No.', []),
        ("qwen3_xml", "<tool_call>\n<function=run>\n<parameter=command>\nrm -r a", [UNREADABLE]),
        ("qwen3_xml", "<tool_call><function=run></function>\n<function=edit></function>", [UNREADABLE]),
        (
            "qwen3_xml",
            "<tool_call><function=run><parameter=command>grep '<parameter=timeout>'</parameter></function>",
            [Call("run", {"command": "grep '<parameter=timeout>'"})],
        ),
        ("qwen3_xml", "<tool_call><function=run><function=edit><parameter=path>a</parameter></function>", [UNREADABLE]),
        ("qwen3_xml", "<tool_call><function=run><parameter=a></parameter>\n<function=edit></function>", [UNREADABLE]),
        ("plain", "```bash\nrm -r a", []),
        ("plain", "```python\nprint(1)\n```\n```run\nls\n```", [Call("run", {"command": "ls"})]),
    ],
)
def test_odd_and_unfinished_calls(name, text, expected):
    assert list(read(name, text).calls) == expected


def test_the_plain_format_shows_how_each_tool_is_called():
    instructions = FORMATS["plain"](TOOLS).instructions()
    assert "Runs it.\n```bash\n<command>\n```" in instructions
    assert '```edit\n{"path": "<path>", "line": <integer>, "span": <array>}' in instructions


def test_the_plain_format_shows_every_argument_of_the_repair_tools_with_its_type():
    shown = FORMATS["plain"]([tool(name) for name in ("execute_bash", "task_tracker", "str_replace_editor")])
    instructions = shown.instructions()
    assert '```bash\n{"command": "<command>", "is_input": "<true|false>", "timeout": <number>' in instructions
    assert '"task_list": [{"id": "<id>", "title": "<title>", "status": "<todo|in_progress|done>"' in instructions
    assert '"insert_line": <integer>, "view_range": [<integer>, ...]' in instructions


def test_the_plain_format_shows_the_types_of_a_users_functions():
    class Tree(BaseModel):
        colour: enum.StrEnum("Colour", ["red", "black"])
        children: list["Tree"]

    def plant(tree: Tree):
        """Plants it."""

    def wait(seconds: int):
        """Waits."""

    instructions = FORMATS["plain"]([FunctionTool(own).tool for own in (plant, wait)]).instructions()
    assert '```plant\n{"colour": "<red|black>", "children": [<object>, ...]}\n```' in instructions
    assert "```wait\n<integer>\n```" in instructions
