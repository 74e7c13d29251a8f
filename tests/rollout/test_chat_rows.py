"""Rows of chat messages as people bring them, from the file to the model's tokens."""

import asyncio
import json
import re

import datasets
import pandas
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import etude
from etude.blocks.named.fixed import Fixed
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.records import Finish
from etude.rollout.builder import RolloutBuilder
from etude.rollout.conversation import EpisodeFormat
from etude.runs.attempts import attempt_record
from etude.tasks.task import Task
from tests.rollout import scripted, templates


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def schema(name, key):
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "Which."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def call(arguments):
    return {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}


TOOLS = [schema("weather", "city"), schema("clock", "zone")]
AS_OPENAI = [
    said("developer", "Be brief."),
    said("user", [{"type": "text", "text": "Rain "}, {"type": "text", "text": "in Oslo?"}]),
    said("assistant", None, tool_calls=[call('{"city": "Oslo"}')]),
    said("tool", "3 mm", tool_call_id="call_1"),
]
AS_TRANSFORMERS = [
    said("system", "Be brief."),
    said("user", "Rain in Oslo?"),
    said("assistant", "", tool_calls=[call({"city": "Oslo"})]),
    said("tool", "3 mm", tool_call_id="call_1"),
]
CHAT = [said("user", "Hi."), said("assistant", "Hello."), said("user", "2 + 2?"), said("assistant", "Four.")]


def prepare(renderer, rows, replies=(), **settings):
    task = Task.parse({"name": "custom", "train": rows, **settings})
    script = scripted.Script(EpisodeFormat(renderer), replies)
    return RolloutBuilder(renderer, script, Fixed().build(renderer, 0), None), task, task.problems("train")[0]


def attempt(renderer, rows, reply="?", **settings):
    builder, task, problem = prepare(renderer, rows, [reply], **settings)
    return asyncio.run(builder.attempt(task, problem, Decoding(), [0]))[0]


def demonstrate(renderer, rows, **settings):
    builder, task, problem = prepare(renderer, rows, **settings)
    return builder.demonstrate(task, problem, Decoding())


def taught(tokenizer, rollout):
    return tokenizer.decode([token for token, own in zip(rollout.tokens, rollout.trained, strict=True) if own])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gptoss", "olmo3_instruct"])
@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)], ids=["list", "text"])
def test_a_prompt_in_openais_form_with_tools_is_what_transformers_renders(name, tools):
    tokenizer, renderer = templates.model(name)
    rollout = attempt(renderer, [{"prompt": AS_OPENAI, "tools": tools, "answer": "3"}])
    expected = tokenizer.apply_chat_template(
        AS_TRANSFORMERS, TOOLS, chat_template=renderer._template.source, add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.decode(rollout.prompt) == expected


def brought(rows, way, folder):
    """The rows as they come from `datasets` or pandas."""
    table = datasets.Dataset.from_list(rows, on_mixed_types="use_json" if "JSON features" in way else None)
    table.to_parquet(parquet := folder / "rows.parquet")
    table.to_json(lines := folder / "rows.jsonl")
    if way == "frame":
        return pandas.read_parquet(parquet)
    return parquet if way.startswith("parquet") else lines if way == "to_json" else table


def find(words: list[str], near: dict) -> str:
    """Finds."""


@pytest.mark.parametrize(
    "way", ["dataset", "parquet", "to_json", "frame", "dataset with JSON features", "parquet with JSON features"]
)
@pytest.mark.parametrize("name", ["custom", "agent"])
def test_a_table_teaches_the_calls_and_shows_the_tools_that_were_put_into_it(tmp_path, name, way):
    def row(arguments, **properties):
        worked = [said("assistant", None, tool_calls=[call(arguments)]), said("tool", "?"), said("assistant", "No.")]
        tool = {"name": "find", "description": "Finds.", "parameters": {"type": "object", "properties": properties}}
        if name == "agent":
            return {"prompt": "Rain?", "answer": "3", "transcript": worked}
        return {"messages": [said("user", "Rain?"), *worked], "tools": [tool]}

    def read(source):
        task = Task.parse({"name": name, "train": source, **({"tools": find} if name == "agent" else {})})
        return [(own.prompt, task.transcript(own), task.shown_tools(own)) for own in task.problems("train")]

    text = {"type": "string"}
    rows = [
        row({"words": ["a", "b"], "near": {"city": "Oslo"}}, unit=text, zone={"nullable": True, "default": None}),
        row({"day": "Monday", "near": {"sea": "North"}}, unit=text | {"default": "mm"}, default=text),
    ]
    assert read(brought(rows, way, tmp_path)) == read(rows)


def test_a_null_argument_that_no_table_added_is_taught():
    tokenizer, renderer = templates.model("qwen2_5")
    rows = [{"messages": [said("user", "Rain?"), said("assistant", None, tool_calls=[call({"city": None})])]}]
    assert '{"city": null}' in taught(tokenizer, demonstrate(renderer, rows))


PARALLEL = said("assistant", None, tool_calls=[call({"city": city}) | {"id": city[0]} for city in ("Oslo", "Lima")])


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("qwen2_5", ["Oslo", "Lima", "COLD", "WARM"]),
        ("phi3", ["Oslo", "Lima", "COLD", "WARM"]),
        ("llama3_1", ["Oslo", "COLD", "Lima", "WARM"]),
        ("gptoss", ["Oslo", "COLD", "Lima", "WARM"]),
    ],
)
def test_a_prompt_keeps_parallel_calls_and_pairs_them_with_their_results(name, order):
    results = [said("tool", "WARM", tool_call_id="L"), said("tool", "COLD", tool_call_id="O")]
    renderer = templates.model(name)[1]
    rollout = attempt(renderer, [{"prompt": [said("user", "Rain?"), PARALLEL, *results], "answer": "3"}])
    assert re.findall("|".join(order), renderer.decode(rollout.prompt)) == order


def test_parallel_calls_are_not_taught_as_one():
    with pytest.raises(EtudeError, match="writes one call in a reply"):
        demonstrate(templates.model("gptoss")[1], [{"messages": [said("user", "Rain?"), PARALLEL]}])


def test_a_template_without_tools_is_shown_them_in_the_plain_format():
    renderer = templates.model("phi3")[1]
    prompt = renderer.decode(attempt(renderer, [{"prompt": AS_OPENAI, "tools": TOOLS, "answer": "3"}]).prompt)
    assert all(part in prompt for part in ("Be brief.", "```clock\n<zone>\n```", "```weather\nOslo\n```", "3 mm"))


def test_the_calls_of_a_single_turn_are_its_answer():
    reply = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    rows = [{"prompt": "Rain?", "tools": TOOLS}]
    rollout = attempt(templates.model("qwen2_5")[1], rows, reply, verifier=lambda completion, row: completion == reply)
    assert (rollout.finish, rollout.verdict.correct) == (Finish.STOP, True)


@pytest.mark.parametrize(
    ("tools", "settings"), [(["hammer"], {}), ("[a hammer]", {}), (TOOLS, {"template": "{tools} {question}"})]
)
def test_a_tools_column_that_serves_another_purpose_is_not_listed(tools, settings):
    renderer = templates.model("qwen2_5")[1]
    rollout = attempt(renderer, [{"prompt": "Rain?", "tools": tools, "answer": "3"}], **settings)
    assert "<tools>" not in renderer.decode(rollout.prompt)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [said("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])]}, "only text"),
        ({"prompt": [said("user", None)]}, "neither content nor tool calls"),
        ({"prompt": [*CHAT[:1], said("assistant", None, tool_calls=[call("[1]")])]}, "a tool call must be"),
        ({"prompt": AS_OPENAI[:3]}, "ends with tool calls"),
        ({"prompt": "?", "tools": [TOOLS[0], "clock"]}, "a tool must be a schema"),
        ({"messages": [*CHAT, CHAT[-1]]}, "two messages in a row"),
    ],
)
def test_a_chat_that_cannot_be_used_is_refused_by_its_row(row, message):
    with pytest.raises(EtudeError, match=f"row 1.*{message}"):
        Task.parse({"name": "custom", "train": [{**row, "answer": "3"}]}).problems("train")


def test_a_begun_reply_is_continued_and_judged_whole():
    tokenizer, renderer = templates.model("qwen2_5")
    rows = [{"prompt": [CHAT[2], said("assistant", "It is \\boxed{")], "answer": "4", "solution": "It is \\boxed{4}"}]
    rollout = attempt(renderer, rows, "4}")
    assert tokenizer.decode(rollout.prompt).endswith("<|im_start|>assistant\nIt is \\boxed{")
    assert (rollout.text, rollout.verdict.correct) == ("It is \\boxed{4}", True)
    assert demonstrate(renderer, rows).tokens == rollout.tokens


def test_the_space_after_a_begun_reply_is_kept():
    backend = Tokenizer(models.BPE({piece: place for place, piece in enumerate("\u258112?")}, [], unk_token="?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    renderer = templates.renderer(
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, eos_token="</s>")
    )
    rows = [{"prompt": [said("user", "?"), said("assistant", "1")], "answer": "12"}]
    assert [attempt(renderer, rows, reply).text for reply in ((0, 2), (2,))] == ["1 2", "12"]


@pytest.mark.parametrize("settings", [{}, {"prompt_column": "chat", "solution_column": "chat"}])
def test_every_reply_of_a_conversation_is_taught(settings):
    tokenizer, renderer = templates.model("qwen2_5")
    examples = [{"question": "1 + 1?", "solution": "Two."}]
    rows = [{settings.get("prompt_column", "messages"): CHAT}]
    rollout = demonstrate(renderer, rows, examples=examples, template="{question}", **settings)
    whole = tokenizer.apply_chat_template([said("user", "1 + 1?"), said("assistant", "Two."), *CHAT], tokenize=False)
    assert tokenizer.decode(rollout.prompt + rollout.tokens) == whole.rstrip()
    assert taught(tokenizer, rollout) == "Hello.<|im_end|>Four.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "olmo3_instruct"])
def test_a_conversation_with_tools_is_taught_as_the_template_writes_it(name):
    tokenizer, renderer = templates.model(name)
    rollout = demonstrate(renderer, [{"messages": [*AS_OPENAI, said("assistant", "Yes.")], "tools": TOOLS}])
    whole = tokenizer.apply_chat_template([*AS_TRANSFORMERS, said("assistant", "Yes.")], TOOLS, tokenize=False)
    assert tokenizer.decode(rollout.prompt + rollout.tokens) == whole.rstrip()
    assert "Oslo" in taught(tokenizer, rollout)
    assert "3 mm" not in taught(tokenizer, rollout)


def test_an_agent_is_offered_the_tools_of_its_row_and_makes_the_calls_itself():
    def weather(city: str):
        """Tells it."""

    def search(words: str):
        """Finds them."""

    def agent(tools):
        row = {"messages": [*AS_OPENAI, said("assistant", "Yes.")], "tools": tools}
        return Task.parse({"name": "agent", "train": [row], "tools": [weather, search]})

    task = agent(TOOLS[:1])
    [problem] = task.problems("train")
    assert [tool.name for tool in task.environment(problem).tools] == ["weather"]
    assert problem.prompt[-1] == AS_TRANSFORMERS[1]
    assert task.transcript(problem) == [*AS_TRANSFORMERS[2:], said("assistant", "Yes.")]
    with pytest.raises(EtudeError, match=r"row 1.*'clock'"):
        agent(TOOLS).problems("train")


def test_a_conversation_with_an_answer_is_asked_without_its_last_reply():
    renderer = templates.model("qwen2_5")[1]
    rollout = attempt(renderer, [{"messages": CHAT, "answer": "4"}], "\\boxed{4}")
    assert rollout.prompt == renderer.encode_prompt(CHAT[:-1])
    assert rollout.verdict.correct


def test_conversations_without_answers_serve_sft_alone(model, tmp_path):
    rows = [{"messages": [said("user", f"say {number}"), said("assistant", "no way")]} for number in range(20)]
    settings = {"rows": rows, "steps": 1, "prompts_per_step": 2, "quiet": True}
    run = etude.train(model=model(), objective="sft", out=tmp_path / "sft", **settings)
    assert [row["step"] for row in run.metrics] == [1]
    with pytest.raises(EtudeError, match="no column 'answer'"):
        etude.train(model=model(), out=tmp_path / "rl", **settings)


@pytest.mark.parametrize("prompt", ["word " * 2_000_000, [said("user", "word " * 50)] * 40_000], ids=["text", "chat"])
def test_a_huge_prompt_is_neither_tokenised_whole_nor_stored(prompt, monkeypatch):
    tokenizer, lengths = scripted.tokenizer(), []
    renderer, encode = templates.renderer(tokenizer, context=512), tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more))
    builder, task, problem = prepare(renderer, [{"prompt": prompt, "answer": "1"}])
    [rollout] = asyncio.run(builder.attempt(task, problem, Decoding(), [0]))
    assert (rollout.finish, rollout.prompt) == (Finish.PROMPT_TOO_LONG, ())
    assert sum(lengths) < 10_000
    assert len(json.dumps(attempt_record(problem, 0, rollout, renderer))) < 3000


def test_a_prompt_of_few_long_tokens_is_read_to_its_end():
    tokenizer = scripted.tokenizer()
    tokenizer.add_tokens(["=" * 100])
    text = "=" * 100 * 400 + "end"
    assert templates.renderer(tokenizer, context=512).encode_prompt(text, raw=True) == tuple(tokenizer.encode(text))
