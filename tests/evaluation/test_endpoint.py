"""`etude eval ADDRESS`, against a chat server on the loopback interface that follows a script."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from typer.testing import CliRunner

import etude
from etude import EtudeError
from etude.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"
SHOP = {"name": "agent", "tools": f"{EXAMPLES}/own_tools.py:TOOLS", "test": f"{EXAMPLES}/own_tools.jsonl"}


def shopper(request):
    """Looks at the basket and the price of apples, and is right only if the basket holds apples."""
    replies = [message for message in request["messages"] if message["role"] == "assistant"]
    calls = [("basket", "{}"), ("price", '{"item": "apple"}')]
    if replies:
        basket, price = "\n".join(message["content"] for message in request["messages"][2:]).split("\n")
        if "tools" in request:
            assert [message["tool_call_id"] for message in request["messages"][2:]] == ["id-basket", "id-price"]
        return {"content": f"\\boxed{{{sum(json.loads(basket).values()) * int(price)}}}"}
    if "tools" not in request:
        assert "```price\n<apple|bread|cheese>\n```" in request["messages"][0]["content"]
        return {"content": "```basket\n```\n```price\napple\n```"}
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {"content": None, "tool_calls": [{"id": f"id-{own['name']}", "function": own} for own in functions]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], request))
        completion = {"choices": [{"message": self.server.reply(request)}], "usage": {"completion_tokens": 5}}
        self.answer(*self.server.fault(request) or (200, completion))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ETUDE_SERVER_TOKEN", raising=False)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.models, made.seen, made.fault = ["shopper"], [], lambda request: None
        made.reply = shopper
        made.address = f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        yield made
        made.shutdown()


def evaluate(server, **settings):
    return etude.evaluate(server.address, out="out", quiet=True, **{"task": SHOP} | settings)


@pytest.mark.parametrize("tool_format", ["auto", "plain"])
def test_a_served_model_plays_episodes_and_the_same_command_resumes(server, monkeypatch, tool_format):
    monkeypatch.setenv("ETUDE_SERVER_TOKEN", "sesame")
    command = ["eval", server.address, "samples=4", "sampling.top_p=0.95", f"model.tool_format={tool_format}"]
    command += [*(f"task.{key}={value}" for key, value in SHOP.items()), "endpoint.body.min_p=0.1"]
    first, again = (CliRunner().invoke(app, command, catch_exceptions=False) for _ in range(2))

    assert first.stdout == again.stdout
    assert f"model: {server.address}/v1 (shopper)" in first.stdout
    [row] = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["results"]
    assert (row["pass@4"], row["pass^4"], row["metrics"]["turns"], row["length"]) == (1 / 3, 1 / 3, 3, 10)
    assert len({request["seed"] for *_, request in server.seen}) == len(server.seen) == 3 * 4 * 2
    assert {
        (path, key, request["model"], request["top_p"], request["min_p"]) for path, key, request in server.seen
    } == {("/v1/chat/completions", "Bearer sesame", "shopper", 0.95, 0.1)}
    assert not any(b"sesame" in file.read_bytes() for file in Path().rglob("*.*") if file.is_file())


def test_another_model_at_the_same_address_does_not_join_the_attempts(server):
    evaluate(server)
    server.models = ["another"]
    with pytest.raises(EtudeError, match=r"endpoint\.model"):
        evaluate(server)


def test_a_passing_fault_is_retried_and_a_full_context_ends_one_episode(server):
    faults = [(429, {})]

    def fault(request):
        is_long = len(request["messages"]) > 1 and "Ben" in request["messages"][0]["content"]
        return (400, {"error": "This model's maximum context length is 9"}) if is_long else faults and faults.pop()

    server.fault = fault
    attempts = evaluate(server).attempts()
    assert [(own["finish"], own["correct"]) for own in attempts] == [
        ("stop", True),
        ("context_full", False),
        ("stop", False),
    ]


def test_a_length_that_the_server_refuses_gives_no_score_but_a_prompt_that_is_too_long_fails(server):
    too_long = (400, {"error": "max_tokens=9000 cannot be greater than max_model_len=8192"})
    server.fault = lambda request: request["max_tokens"] > 8192 and too_long
    with pytest.raises(EtudeError, match=r"sampling\.max_tokens.*8192"):
        evaluate(server, sampling={"max_tokens": 9000})
    server.fault = lambda request: (400, {"error": "This model's maximum context length is 9"})
    assert {own["finish"] for own in evaluate(server, sampling={"max_tokens": 9000}).attempts()} == {"prompt_too_long"}


def test_a_later_turn_gets_the_room_that_is_left(server):
    no_room = (400, {"error": "This model's maximum context length is 600"})
    server.fault = lambda request: len(request["messages"]) > 1 and request["max_tokens"] and no_room
    evaluation = evaluate(server)
    assert {own["finish"] for own in evaluation.attempts()} == {"stop"}
    assert evaluation.rows[0]["pass@1"] == 1 / 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [((401, {}), "ETUDE_SERVER_TOKEN"), ((503, "asleep"), "answered 503"), ((200, []), "not a chat completion")],
)
def test_a_lasting_fault_stops_the_evaluation_and_scores_nothing(server, fault, message):
    server.fault = lambda request: fault
    with pytest.raises(EtudeError, match=message):
        evaluate(server, endpoint={"retries": 0})
    server.fault = lambda request: None
    assert evaluate(server).rows[0]["pass@1"] == 1 / 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"Set endpoint\.model"),
        ({"model.dtype": "float32"}, "would do nothing"),
        ({"model.tool_format": "hermes"}, "its own way"),
        ({"sampling.steps": 4}, "only a diffusion model"),
    ],
)
def test_what_cannot_work_is_refused_before_any_attempt(server, settings, message):
    server.models = ["one", "two"]
    with pytest.raises(EtudeError, match=message):
        evaluate(server, **settings)
    assert not server.seen


def test_a_chat_is_sent_in_openais_form_with_its_tools_and_a_begun_reply_is_continued(server):
    tool = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
    prompt = [
        {"role": "user", "content": [{"type": "text", "text": "2 + 2?"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "\\boxed{"},
    ]
    server.reply = lambda request: {"content": "4}"}
    task = {"name": "custom", "test": [{"prompt": prompt, "tools": [tool], "answer": "4"}]}
    [attempt] = evaluate(server, task=task).attempts()
    [(*_, request)] = server.seen
    [call] = request["messages"][1]["tool_calls"]
    assert (call["function"]["arguments"], request["messages"][2]["tool_call_id"]) == ('{"a": 2}', call["id"])
    assert (request["tools"], request["continue_final_message"]) == ([tool], True)
    assert (attempt["completion"], attempt["correct"]) == ("\\boxed{4}", True)


def test_a_call_that_the_server_read_in_unfinished_reasoning_does_not_run(server):
    server.reply = lambda request: {**shopper(request), "content": "<think>Perhaps"}
    assert {len(attempt["transcript"]) for attempt in evaluate(server).attempts()} == {1}


def test_a_server_is_sent_what_an_environment_adds_to_the_prompt(server):
    class Greeting:
        def reset(self, name, **columns):
            return f" I am {name}."

        def get_reward(self):
            return 1

    server.reply = lambda request: {"content": "Hello."}
    results = evaluate(server, task={"name": "agent", "world": Greeting, "test": [{"prompt": "Hi.", "name": "Ada"}]})
    assert server.seen[0][2]["messages"] == [{"role": "user", "content": "Hi. I am Ada."}]
    assert [(own["prompt"], own["reward"]) for own in results.attempts()] == [("Hi. I am Ada.", 1)]


def test_a_served_model_is_evaluated_through_a_harness(server):
    def reader(request):
        _, notes, page = request["messages"][0]["content"].split("\n")
        return {"content": "".join(filter(str.isdigit, notes + page)) or "?"}

    server.reply = reader
    task = {"name": "agent", "harness": f"{EXAMPLES}/own_harness.py:run", "test": f"{EXAMPLES}/own_harness.jsonl"}
    attempts = list(evaluate(server, task=task).attempts())
    assert [(own["correct"], own["length"], own["metrics"]["turns"]) for own in attempts] == [(True, 15, 3)] * 3
