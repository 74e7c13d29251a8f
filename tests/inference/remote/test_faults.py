"""Servers that fail or refuse. Each is a proxy of a real `etude serve`, which a test can answer for."""

import asyncio
import contextlib
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

from etude.core.decoding import Decoding
from etude.core.distributed import SINGLE_PROCESS, ProcessGroup
from etude.core.errors import EtudeError
from etude.core.protocols import Request
from etude.inference.remote.client import DroppedError, Server
from etude.inference.remote.job import Job, uninterrupted
from etude.inference.remote.pool import Pool
from etude.inference.remote.refit import NcclRefit, Receivers, pause
from etude.inference.remote.sampler import RemoteSampler
from etude.inference.remote.settings import Servers
from etude.launch.interruption import Interrupted, Interruption
from tests import tiny
from tests.servers import served

REQUEST = Request((0, 5), Decoding(max_tokens=2, temperature=0.7), 3)
COMPLETE, LOAD = "/v1/completions", "/v1/load_lora_adapter"
HANG = None
VLLM = (200, {"version": "0.36.0"})


def refusal(status, message):
    return status, {"error": {"message": message, "type": "InternalServerError"}}


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, client):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.client = f"http://127.0.0.1:{self.server_port}", client
        self.heard, self.closing = [], threading.Event()
        self.script = {}
        """For each path, what to answer before the real server is asked again."""

    def answer(self, method, path, body):
        self.heard.append((path, body))
        if not self.script.get(path):
            response = self.client.request(method, path, json=body)
            return response.status_code, response.json()
        if (answer := self.script[path].pop(0)) is HANG:
            self.closing.wait()
        return answer or (500, {})

    def questions(self):
        return [body for path, body in self.heard if path == COMPLETE]


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, answer = self.server.answer(self.command, self.path, json.loads(body or "null"))
        with contextlib.suppress(ConnectionError):  # a trainer that has failed hangs up on its other requests
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = respond  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("run")


@pytest.fixture(scope="module")
def backend(model, run):
    with served(model(), run) as server, httpx2.Client(base_url=server.address, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def servers(backend):
    with Proxy(backend) as first, Proxy(backend) as second:
        for server in (first, second):
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield first, second
        for server in (first, second):
            server.closing.set()
            server.shutdown()


@pytest.fixture
def session(model, run):
    async def play(servers, work=None, policy=None, job=None, **settings):
        table = Servers(addresses=[server.address for server in servers], **{"tolerance": 1e-3, **settings})
        job = Job(run, model(), print, session.warnings.append, **job or {})
        async with contextlib.aclosing(RemoteSampler(policy or tiny.policy(model()), table, job, 8)) as sampler:
            await sampler.refresh(4)
            for server in servers:
                server.heard.clear()
            return work and await work(sampler)

    def session(*arguments, **options):
        return asyncio.run(play(*arguments, **options))

    session.play, session.warnings = play, []
    return session


def pool_of(servers, ranks=SINGLE_PROCESS):
    settings = Servers(addresses=[server.address for server in servers], retries=0)
    return Pool([Server(address, None, settings, print) for address in settings.addresses], ranks, uninterrupted)


async def spread(sampler):
    return await asyncio.gather(*(sampler.sample(replace(REQUEST, prompt=(token,))) for token in range(4)))


@pytest.mark.parametrize(("lora", "route"), [(True, LOAD), (False, "/collective_rpc")])
def test_a_server_that_accepts_weights_and_ignores_them_is_refused(servers, session, model, lora, route):
    policy = tiny.policy(model(), lora=lora)
    before = policy.copy_weights()
    session(servers[:1], policy=policy)  # which leaves it with the right weights, so that only a change can tell
    servers[0].script[route] = [(200, {})] * 2
    with pytest.raises(EtudeError, match="without applying"):
        session(servers[:1], policy=policy)
    assert all(now.equal(then) for now, then in zip(policy.copy_weights(), before, strict=True))


def test_passing_faults_are_retried_on_the_same_server(servers, session, monkeypatch):
    monkeypatch.setattr("etude.data.http.FIRST_PAUSE", 0.01)

    async def work(sampler):
        servers[0].script[COMPLETE] = [(503, {}), (200, {"choices": [{"finish_reason": "abort"}]}), (200, {})]
        return await sampler.sample(REQUEST)

    assert set(session(servers, work).versions) == {4}
    assert [len(server.questions()) for server in servers] == [4, 0]


def test_retries_are_bounded_and_the_last_servers_end_names_every_fault(servers, session):
    async def work(sampler):
        for server in servers:
            server.script[COMPLETE] = [refusal(500, "engine dead")] * 9
        await sampler.sample(REQUEST)

    with pytest.raises(EtudeError, match=r"No server is left:(\n.*answered 500 \(engine dead\)){2}"):
        session(servers, work, retries=1)
    assert [len(server.questions()) for server in servers] == [2, 2]


def test_a_server_that_misses_a_refit_gets_no_requests_until_it_rejoins_at_the_next(servers, session):
    async def work(sampler):
        servers[0].script[LOAD] = [refusal(500, "out of memory")]
        await sampler.refresh(5)
        await spread(sampler)
        assert [len(server.questions()) for server in servers] == [0, 4]
        await sampler.refresh(6)
        for server in servers:
            server.heard.clear()
        assert {version for each in await spread(sampler) for version in each.versions} == {6}
        assert [len(server.questions()) for server in servers] == [2, 2]

    session(servers, work)
    assert "out of memory" in session.warnings[0]
    assert session.warnings[1:] == [f"The server {servers[0].address} has rejoined."]


def test_a_server_does_not_rejoin_from_another_run_or_with_another_model(servers, session):
    first = servers[0]

    async def work(sampler):
        first.script[LOAD] = [refusal(500, "out of memory")]
        await sampler.refresh(5)
        first.script["/weight_info"] = [(200, {"weight_version": "0123abcd-7"})]
        first.heard.clear()
        await sampler.refresh(6)
        assert first.heard == [("/weight_info", None)]

        answer = first.client.post(COMPLETE, json={"prompt": [0], "max_tokens": 1}).json()
        answer["choices"][0]["logprobs"]["token_logprobs"] = [-50.0]
        first.script[COMPLETE] = [(200, answer)] * 4
        await sampler.refresh(7)
        first.heard.clear()
        await spread(sampler)
        assert first.heard == []

    session(servers, work)
    assert "differ from the learner's" in session.warnings[-1]


@pytest.mark.parametrize("unanswered", [2, 1])
def test_a_frozen_engine_is_noticed_though_its_front_end_is_healthy(servers, unanswered):
    """One lost answer is no proof, since the trainer itself may have stood still while it was asking."""
    first = servers[0]
    first.script = {"/version": [HANG], "/is_paused": [HANG] * unanswered + [(200, {})] * 9}

    async def work():
        server = Server(first.address, None, Servers(addresses=first.address, silence=4), print)
        asking = asyncio.create_task(server.identify())
        while not server.fault and first.heard.count(("/is_paused", None)) < 3:
            await asyncio.sleep(0.01)
        if server.fault:
            with pytest.raises(DroppedError):
                await asking
        asking.cancel()
        await server.close()
        return server.fault or ""

    assert ("no sign of life" in asyncio.run(work())) == (unanswered == 2)


def test_groups_spread_over_the_servers_and_an_episode_stays_on_its_own(servers, session):
    async def work(sampler):
        openings = [replace(REQUEST, prompt=(5 + episode // 3,), episode=episode) for episode in range(6)]
        await asyncio.gather(*map(sampler.sample, openings))
        for opening in reversed(openings):
            await sampler.sample(replace(opening, prompt=(*opening.prompt, 7, 8)))

    session(servers, work)
    assert [[body["prompt"][0] for body in server.questions()] for server in servers] == [[5] * 6, [6] * 6]


@pytest.mark.parametrize(
    ("path", "answer", "message"),
    [
        ("/version", (200, {"version": "0.20.0"}), "Upgrade it to 0.33"),
        ("/version", (200, "a web page"), "its answer to /version is unusable"),
        (LOAD, (401, {"error": "Unauthorized"}), "ETUDE_SERVER_TOKEN"),
        (LOAD, refusal(500, "the update did not load 21 parameters"), "21 parameters.*--language-model-only"),
        (COMPLETE, refusal(400, "Requested sample logprobs of 40"), "of 40.*--max-logprobs"),
    ],
)
def test_an_unfit_server_is_refused_with_the_remedy_and_not_left_paused(servers, session, path, answer, message):
    servers[0].script[path] = [answer]
    with pytest.raises(EtudeError, match=message):
        session(servers[:1], retries=0)
    assert servers[0].client.get("/is_paused").json() == {"is_paused": False}


def test_vllm_is_refused_for_what_it_cannot_do(servers, session):
    servers[0].script["/version"] = [VLLM] * 2
    policy = tiny.policy(str(Path(__file__).parents[2] / "fixtures/checkpoints/llada"))
    with pytest.raises(EtudeError, match="cannot sample a diffusion model"):
        session(servers[:1], policy=policy)
    with pytest.raises(EtudeError, match=r"Set sampling\.top_k too"):
        session(servers[:1], job={"training": Decoding(top_p=0.9)})


@pytest.mark.parametrize("path", ["/health", LOAD])
def test_a_signal_ends_the_wait_for_a_server(servers, session, path):
    server, interruption = servers[0], Interruption(quiet=True)
    server.script[path] = [HANG] * 99

    def signal_when_waiting():
        while not any(heard == path for heard, _ in server.heard):
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    threading.Thread(target=signal_when_waiting, daemon=True).start()
    with pytest.raises(Interrupted):
        interruption.run(session.play([server], job={"cancellable": interruption.cancellable}, timeout=30))
    assert not any("dropped" in warning for warning in session.warnings)
    assert server.client.get("/is_paused").json() == {"is_paused": False}


def test_each_server_joins_the_transfer_after_the_workers_before_it(servers):
    async def work():
        pool = pool_of(servers)
        receivers = Receivers(dict(zip(pool.live(), (4, 2), strict=True)), asyncio.get_running_loop())
        await asyncio.to_thread(receivers.init_weight_transfer_engine, {"rank_offset": 1, "world_size": 7})
        await pool.close()

    for server in servers:
        server.script["/init_weight_transfer_engine"] = [(200, {})]
    asyncio.run(work())
    assert [server.heard for server in servers] == [
        [("/init_weight_transfer_engine", {"init_info": {"rank_offset": offset, "world_size": 7}})] for offset in (1, 5)
    ]


@pytest.mark.parametrize(
    ("answer", "processes", "error", "message"),
    [
        (refusal(500, "a worker died"), 1, EtudeError, "a worker died"),
        (refusal(500, "a worker died"), 2, ConnectionError, "a worker died"),  # which saves nothing, and so cannot wait
        (HANG, 1, EtudeError, "servers.timeout"),
    ],
)
def test_a_broadcast_that_never_returns_is_given_up(servers, model, answer, processes, error, message):
    policy, stuck = tiny.policy(model()), threading.Event()
    policy.ranks = ProcessGroup(0, processes)
    servers[0].script["/update_weights"], servers[1].script["/update_weights"] = [HANG], [answer]

    async def work():
        pool = pool_of(servers)
        refit = NcclRefit(policy, pool, 0.2 if answer is HANG else 60)
        refit._receivers = Receivers(dict.fromkeys(pool.live(), 1), asyncio.get_running_loop())

        def send_weights():  # as vLLM's engine does it
            ThreadPoolExecutor(1).submit(refit._receivers.update_weights, {})
            stuck.wait()

        await refit._transfer(send_weights)

    with pytest.raises(error, match=message):
        asyncio.run(work())
    stuck.set()


def test_a_refused_broadcast_gives_its_remedy_and_leaves_no_server_paused(servers, model):
    server = servers[0]
    server.script["/finish_weight_update"] = [refusal(500, "the update did not load 21 parameters")]

    async def work():
        pool = pool_of([server])
        refit = NcclRefit(tiny.policy(model()), pool, 60)
        refit._receivers = Receivers(dict.fromkeys(pool.live(), 1), asyncio.get_running_loop())
        refit._engine = SimpleNamespace(send_weights=refit._receivers.finish_weight_update, shutdown=lambda: None)
        await refit.send("label")

    with pytest.raises(EtudeError, match="--language-model-only"):
        asyncio.run(work())
    assert server.client.get("/is_paused").json() == {"is_paused": False}


def test_a_server_that_the_leader_loses_is_dropped_by_every_process(servers):
    posted, barrier = {}, threading.Barrier(2, timeout=60)

    class Threads(ProcessGroup):
        def gather(self, value):
            posted[self.rank] = value
            barrier.wait()
            values = [posted[0], posted[1]]
            barrier.wait()
            return values

    async def process(rank):
        pool = pool_of(servers, Threads(rank, 2))
        await pool.lead(pause)
        await pool.close()
        return [server.address for server in pool.live()]

    async def both():
        return await asyncio.gather(process(0), process(1))

    servers[0].script["/pause?mode=keep"], servers[1].script["/pause?mode=keep"] = [(500, {})], [(200, {})]
    assert asyncio.run(both()) == [[servers[1].address]] * 2
    assert [len(server.heard) for server in servers] == [1, 1]
