import enum
import functools
import json
import pickle
from typing import Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from etude.core.environment import Call, Reply, Tool
from etude.core.records import Completion
from etude.envs.swe.tools import tool
from etude.envs.tools import FunctionTool
from etude.rollout.tool_formats import FORMATS, UNREADABLE, WrittenFormat
from tests.rollout import templates

TEXT = {"type": "string"}
KINDS = {"path": TEXT, "line": {"type": "integer"}, "span": {"anyOf": [{"type": "array"}, {"type": "null"}]}}
TOOLS = [
    Tool("run", "Runs it.", {"properties": {"command": TEXT, "timeout": {"type": "number"}}}, fence="bash"),
    Tool("edit", "Edits it.", {"properties": KINDS, "required": ["path", "line"]}),
]
TEMPLATES = {"glm": "glm4moe", "llama": "llama3_1", "mistral": "mistral_medium_3_5", "harmony": "gptoss"}
"""Of the formats that only a template writes."""
ONE_CALL = ("llama", "harmony")
PIECES = ["<tool_call>", "</tool_call>", "<function=run>", "</function>", "<parameter=command>", "</parameter>"]
PIECES += ["```", "```bash", "\n", '{"name": "run"', ', "arguments": ', "}", "[", "NaN", "<think>", "</think>", "ls"]
PIECES += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "[TOOL_CALLS]", "run", "[ARGS]", "{", '"', "\\"]
PIECES += [" to=functions.", "<|message|>", "<|end|><|start|>assistant", "<|python_tag|>"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|message|>", " to=functions.edit"]

values = st.lists(st.sampled_from([*" \n\t`<>&\"'{}\\aé1", *TAGS]), max_size=12).map("".join)
calls = st.one_of(
    st.builds(lambda command: Call("run", {"command": command}), values),
    st.builds(lambda path, line: Call("edit", {"path": path, "line": line, "span": [1, -1]}), values, st.integers()),
)
RUN = Call("run", {"command": "ls"})


def read(name, text, tools=TOOLS):
    return FORMATS[name](tools).read(text)


@functools.cache
def renderer(name):
    return templates.renderer(templates.tokenizer(templates.source(TEMPLATES[name])))


def write(name, reply, tools=TOOLS):
    if issubclass(FORMATS[name], WrittenFormat):
        return FORMATS[name](tools).write(reply)
    return renderer(name).as_written(reply.message())


@pytest.mark.parametrize("name", FORMATS)
@given(text=st.sampled_from(["", "Let me look."]), made=st.lists(calls, min_size=1, max_size=3))
def test_what_is_written_is_read_back(name, text, made):
    made = made[:1] if name in ONE_CALL else made
    reply = read(name, write(name, Reply(text, made)))
    assert list(reply.calls) == made
    assert reply.text.removeprefix("\n<think></think>").strip() == ("" if name == "llama" else text)


@pytest.mark.parametrize("name", FORMATS)
@given(call=calls, share=st.floats(0, 1))
def test_a_call_that_was_cut_off_runs_whole_or_not_at_all(name, call, share):
    text = write(name, Reply("", [call]))
    cut = text[: int(share * len(text))]
    if name != "plain" or "```" not in str(call.arguments):  # half of a longer fence is a fence
        assert list(read(name, cut).calls) in ([], [UNREADABLE], [call])


@pytest.mark.parametrize("name", FORMATS)
@given(text=st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_a_reply(name, text):
    reply = read(name, text)
    assert text.startswith(reply.text) or name == "harmony"
    assert reply.calls or reply.text == text
    json.dumps([call.arguments for call in reply.calls], allow_nan=False)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "harmony"])
@pytest.mark.parametrize(
    ("opened", "text", "count"),
    [
        (False, "<think>Perhaps\nCALL", 0),
        (False, "[THINK]Perhaps\nCALL", 0),
        (True, "CALL", 0),
        (False, "<think>\nCALL\n</think>No.", 0),
        (False, "<think>a</think>\n<think>\nCALL", 0),
        (True, "\nCALL\n</think>CALL", 1),
        (False, "<think>\nCALL\n</think>\n\nCALL", 1),
    ],
)
def test_a_call_in_the_reasoning_is_a_draft(name, opened, text, count):
    call = write(name, Reply("", [RUN])).removeprefix("\n<think></think>\n")
    assert list(read(name, Completion(text.replace("CALL", call), starts_in_reasoning=opened)).calls) == [RUN] * count


class Size(BaseModel):
    width: int


Storey = enum.StrEnum("Storey", {"first": "1", "second": "2"})


@pytest.mark.parametrize("name", ["qwen3_xml", "glm", "plain"])
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Size | None, {"width": 4}),
        (Size | None, None),
        (list[Size] | None, [{"width": 4}]),
        (str | None, None),
        (str | None, "007"),
        (str, "null"),
        (int | None, None),
        (bool | None, False),
        (list[str] | str, ["a"]),
        (Storey, "1"),
        (Literal[1, "all"] | None, "all"),
        (Literal[1, 2], 2),
        (Any, {"a": [1]}),
    ],
)
def test_raw_text_is_read_as_the_type_that_a_function_takes(name, kind, value):
    def use(given):
        """Uses it."""

    use.__annotations__["given"] = kind
    tools, call = [FunctionTool(use).tool], Call("use", {"given": value})
    text = write(name, Reply("", [call]), tools)
    assert '"given"' not in text
    assert list(read(name, text, tools).calls) == [call]


@given(st.permutations(["path", "line", "span", "other"]), st.integers(0, 2), st.sampled_from(["", " ", "\n"]))
def test_an_argument_never_swallows_the_next(keys, unclosed, gap):
    ends = [gap + "</parameter>" * (place != unclosed) for place in range(4)]
    body = gap.join(f"<parameter={key}>{gap}1{end}" for key, end in zip(keys, ends, strict=True))
    assert read("qwen3_xml", f"<tool_call><function=edit>{body}</function></tool_call>").calls == [UNREADABLE]


@pytest.mark.parametrize("tag", ["<parameter=timeout>", "<parameter=command>", "</parameter>", "<function=edit>"])
def test_a_line_of_an_xml_value_may_be_a_tag(tag):
    reply = Reply("", [Call("run", {"command": f"cat >a <<EOF\n{tag}\nEOF", "timeout": 2})])
    assert read("qwen3_xml", FORMATS["qwen3_xml"](TOOLS).write(reply)) == reply


@pytest.mark.parametrize("name", FORMATS)
def test_the_end_of_a_thought_is_only_text_in_an_argument(name):
    call = Call("run", {"command": "grep '</think>' a"})
    assert read(name, write(name, Reply("", [call]))).calls == [call]


@pytest.mark.parametrize("name", FORMATS)
def test_a_deeply_nested_argument_can_pass_between_processes(name):
    text = write(name, Reply("", [Call("edit", {"path": "a", "span": [7]})]))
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
        ("qwen3_xml", "<tool_call><function=run><parameter=command>\nls\n</function></tool_call>" * 2, [RUN, RUN]),
        (
            "qwen3_xml",
            "<tool_call><function=run><parameter=command>a</tool_call>"
            "<tool_call><function=run><parameter=command>ls</parameter></function></tool_call>",
            [UNREADABLE],
        ),
        ("glm", "<tool_call>run</tool_call>", [Call("run", {})]),
        (
            "glm",
            "<tool_call>edit<arg_key>path</arg_key><arg_value>a"
            "<arg_key>line</arg_key><arg_value>1</arg_value></tool_call>",
            [UNREADABLE],
        ),
        ("llama", '{"name": "Ada", "born": 1815}', []),
        ("llama", '<|python_tag|>{"type": "function", "name": "run", "parameters": {"command": "ls"}}', [RUN]),
        ("llama", '{"name": "run", "parameters": {}}; {"name": "edit", "parameters": {}}', [UNREADABLE]),
        ("mistral", '[TOOL_CALLS] [{"name": "run", "arguments": {"command": "ls"}}, 7]\n\nSo.', [RUN, UNREADABLE]),
        ("mistral", '[TOOL_CALLS]run[CALL_ID]a1b2c3d4e[ARGS]{"command": "ls"}', [RUN]),
        ("harmony", '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"command":"ls"}', [RUN]),
        ("harmony", '<|channel|>analysis<|message|>Send to=functions.run<|message|>{"command":"ls"}', []),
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
