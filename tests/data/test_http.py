import asyncio

import httpx2
import pytest

from etude.data import http


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(http.asyncio, "sleep", sleep)
    return taken


def ask(answers, retries, also_retried=()):
    async def send():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return httpx2.Response(answer[0], text=answer[1])

    return asyncio.run(http.with_retries("/path", send, httpx2.Response.json, retries, also_retried))


@pytest.mark.parametrize("fault", [httpx2.ConnectError("no"), (408, ""), (429, ""), (503, ""), (200, "<html>")])
def test_a_passing_fault_is_retried(pauses, fault):
    assert ask([fault, (200, "7")], retries=1) == 7


def test_a_refusal_is_retried_only_if_that_is_asked_for(pauses):
    refusal = (404, '{"error": {"type": "NotFound", "message": "no adapter"}}')
    with pytest.raises(http.RejectedError, match=r"/path answered 404 \(no adapter\)"):
        ask([refusal, (200, "7")], retries=1)
    assert ask([refusal, (200, "7")], retries=1, also_retried=[404]) == 7


def test_pauses_double_up_to_a_minute_and_the_last_fault_is_named(pauses):
    with pytest.raises(http.HttpError, match=r"answered 502 \(last\)"):
        ask([(500, "")] * 9 + [(502, "last")], retries=9)
    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]
