"""The trainer's side, against scripted servers that answer in the shapes of vLLM's source."""

import asyncio
import contextlib
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from etude.core.decoding import Decoding
from etude.core.distributed import SINGLE_PROCESS, ProcessGroup
from etude.core.errors import EtudeError
from etude.core.needs import Needs
from etude.core.protocols import Request
from etude.core.records import Finish
from etude.core.replay import Supports, support_of
from etude.inference.remote.pool import Pool
from etude.inference.remote.refit import NcclRefit, Receivers, checkpoint_weights, pause
from etude.inference.remote.sampler import RemoteSampler
from etude.inference.remote.settings import Servers
from tests import tiny

REQUEST = Request((0, 5), Decoding(max_tokens=2, temperature=0.7), 3)


class Scripted(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.heard, self.labels = [], []
        self.script = {}
        """For each path, the answers to give before the usual one."""

    def answer(self, path, body):
        self.heard.append((path, body))
        if self.script.get(path):
            return self.script[path].pop(0)
        if path == "/update_weight_version":
            self.labels.append(body["new_version"])
        usual = {"/version": {"version": "0.33.0"}, "/v1/models": {"data": [{"id": "base", "max_model_len": 256}]}}
        return self.completion() if path == "/v1/completions" else (200, usual.get(path, {}))

    def completion(self, **changes):
        ends = (self.labels[0], self.labels[-1])
        spans = [{"version": label, "start": start, "end": start + 1} for start, label in enumerate(ends)]
        choice = {"token_ids": [7, 8], "logprobs": {"token_logprobs": [-1.0, -2.0]}, "finish_reason": "length"}
        return 200, {"choices": [choice | {"weight_versions": spans} | changes]}

    def questions(self):
        return [body for path, body in self.heard if path == "/v1/completions"]


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, answer = self.server.answer(self.path, json.loads(body or "null"))
        with contextlib.suppress(ConnectionError):  # a trainer that has failed hangs up on its other requests
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = respond  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def servers():
    with Scripted() as first, Scripted() as second:
        for server in (first, second):
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield first, second
        first.shutdown()
        second.shutdown()


@pytest.fixture
def session(model, tmp_path):
    def session(servers, work=None, policy=None, training=REQUEST.decoding, **settings):
        async def run():
            table = Servers(addresses=[server.address for server in servers], **{"tolerance": 99, **settings})
            sampler = RemoteSampler(
                policy or tiny.policy(model()), table, tmp_path / "serving", lambda _: None, training
            )
            async with contextlib.aclosing(sampler):
                await sampler.refresh(4)
                for server in servers:
                    server.heard.clear()
                return await work(sampler)

        return asyncio.run(run())

    return session


@pytest.mark.parametrize("lora", [True, False])
def test_what_vllm_is_sent_and_how_its_answer_is_read(servers, session, model, tmp_path, lora):
    async def work(sampler):
        await sampler.refresh(5)
        return await sampler.sample(replace(REQUEST, episode=1))

    server = servers[0]
    generation = session([server], work, tiny.policy(model(), lora=lora))
    assert (generation.tokens, generation.logprobs, generation.finish) == ((7, 8), [-1.0, -2.0], Finish.MAX_TOKENS)
    assert generation.versions == [4, 5]
    path = str(tmp_path / "serving" / server.labels[-1])
    assert server.heard[:-1] == [
        ("/pause?mode=keep", None),
        ("/v1/load_lora_adapter", {"lora_name": "etude", "lora_path": path, "load_inplace": True})
        if lora
        else ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}),
        ("/reset_prefix_cache?reset_running_requests=true", None),
        ("/update_weight_version", {"new_version": server.labels[-1]}),
        ("/resume", None),
    ]
    asked = {"model": "etude" if lora else None, "prompt": [0, 5], "max_tokens": 2, "temperature": 0.7, "seed": 3}
    neutral = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    neutral |= {"frequency_penalty": 0, "watermarking": False, "ignore_eos": True, "stop_token_ids": [1, 2]}
    returned = {"logprobs": 0, "return_token_ids": True, "return_weight_versions": True}
    assert server.questions() == [asked | neutral | returned]


def test_the_tokens_that_truncation_kept_are_read_from_the_likeliest(servers, session):
    server, decoding = servers[0], Decoding(max_tokens=2, top_k=2, top_p=0.9)
    first = {"token_id:7": -1.0, "token_id:40": -1.2, "token_id:3": -1.2, "token_id:0": -9999.0}
    second = {"token_id:8": 0.0, "token_id:0": -9999.0, "token_id:1": -9999.0, "token_id:2": -9999.0}

    async def work(sampler):
        listed = {"token_logprobs": [-1.0, 0.0], "top_logprobs": [first, second]}
        unlisted = listed | {"top_logprobs": [first, None]}
        server.script["/v1/completions"] = [server.completion(logprobs=each) for each in (unlisted, listed)]
        return await sampler.sample(replace(REQUEST, decoding=decoding, needs=Needs(supports=True)))

    assert session([server], work).extras[Supports].each == (support_of([3, 7, 40]), support_of([8]))
    asked = {"top_k": 2, "top_p": 0.9, "logprobs": 4, "return_tokens_as_token_ids": True}
    assert server.questions()[-1].items() >= asked.items()


def test_a_server_that_cannot_list_the_kept_tokens_is_refused_at_start_up(servers, session):
    with pytest.raises(EtudeError, match=r"Set sampling\.top_k too"):
        session(servers[:1], training=Decoding(top_p=0.9))
    error = {"type": "BadRequestError", "message": "Requested sample logprobs of 40, which is greater than max allowed"}
    servers[1].script["/v1/completions"] = [(400, {"error": error})]
    with pytest.raises(EtudeError, match="--max-logprobs"):
        session(servers[1:], training=Decoding(top_k=20))


def test_passing_faults_are_retried_on_the_same_server(servers, session):
    first, second = servers

    async def work(sampler):
        short = first.completion(logprobs={"token_logprobs": [-1.0]})
        first.script["/v1/completions"] = [(503, {}), first.completion(finish_reason="abort"), short]
        return await sampler.sample(REQUEST)

    assert session(servers, work).tokens == (7, 8)
    assert (len(first.questions()), len(second.questions())) == (4, 0)


def test_retries_are_bounded_and_the_last_servers_end_names_every_fault(servers, session):
    async def work(sampler):
        for server in servers:
            server.script["/v1/completions"] = [(500, {"error": {"message": "engine dead", "type": "x"}})] * 9
        await sampler.sample(REQUEST)

    with pytest.raises(EtudeError, match=r"No server is left:(\n.*answered 500 \(engine dead\)){2}"):
        session(servers, work, retries=1)
    assert [len(server.questions()) for server in servers] == [2, 2]


def test_a_server_that_misses_a_refit_gets_no_more_requests(servers, session):
    async def work(sampler):
        servers[0].script["/v1/load_lora_adapter"] = [(500, {})]
        await sampler.refresh(5)
        await asyncio.gather(*(sampler.sample(replace(REQUEST, prompt=(token,))) for token in range(4)))

    session(servers, work, retries=0)
    assert [len(server.questions()) for server in servers] == [0, 4]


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
        ("/pause?mode=keep", (404, {"detail": "Not Found"}), "VLLM_SERVER_DEV_MODE=1"),
        ("/v1/load_lora_adapter", (401, {"error": "Unauthorized"}), "ETUDE_SERVER_TOKEN"),
        ("/v1/completions", (400, {"error": {"message": "too hot", "type": "BadRequestError"}}), "400: too hot"),
    ],
)
def test_an_unfit_server_is_refused_with_the_remedy(servers, session, path, answer, message):
    servers[0].script[path] = [answer]
    with pytest.raises(EtudeError, match=message):
        session(servers[:1], retries=0)


def test_a_server_that_refuses_the_weights_is_not_left_paused(servers, session):
    servers[0].script["/v1/load_lora_adapter"] = [(403, {"error": {"message": "another run's", "type": "x"}})]
    with pytest.raises(EtudeError, match="another run's"):
        session(servers[:1])
    assert [path for path, _ in servers[0].heard[-3:]] == ["/pause?mode=keep", "/v1/load_lora_adapter", "/resume"]


def test_vllm_is_refused_for_a_diffusion_model(servers, session):
    policy = tiny.policy(str(Path(__file__).parents[2] / "fixtures/checkpoints/llada"))
    with pytest.raises(EtudeError, match="cannot sample a diffusion model"):
        session(servers, policy=policy)


def test_each_server_joins_the_transfer_after_the_workers_before_it(servers):
    async def work():
        pool = Pool(Servers(addresses=[server.address for server in servers]), SINGLE_PROCESS, pytest.fail)
        receivers = Receivers(dict(zip(pool.live(), (4, 2), strict=True)), asyncio.get_running_loop())
        await asyncio.to_thread(receivers.init_weight_transfer_engine, {"rank_offset": 1, "world_size": 7})
        await pool.close()

    asyncio.run(work())
    assert [server.heard for server in servers] == [
        [("/init_weight_transfer_engine", {"init_info": {"rank_offset": offset, "world_size": 7}})] for offset in (1, 5)
    ]


@pytest.mark.parametrize(("processes", "error"), [(1, EtudeError), (2, ConnectionError)])
def test_a_failed_transfer_leads_to_a_save_only_if_no_other_process_must_join_it(model, processes, error):
    def send_weights():
        raise EtudeError("A server failed")

    policy = tiny.policy(model())
    policy.ranks = ProcessGroup(0, processes)
    with pytest.raises(error, match="A server failed"):
        asyncio.run(NcclRefit(policy, None)._on_thread(send_weights))


def test_a_transfer_sends_the_tensors_of_a_checkpoint_under_their_names(model, tmp_path):
    policy = tiny.nudge(tiny.policy(model("qwen3_moe"), lora=False, freeze_router=True))
    policy.save(tmp_path)
    sent = dict(checkpoint_weights(policy))
    assert sent.keys() != dict(policy.network.module.named_parameters()).keys()
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_addresses_are_read_as_users_write_them():
    listed = Servers(addresses="a:1, http://a:1/ https://b/v1,[::1]:2")
    assert listed.addresses == ("http://a:1", "https://b", "http://[::1]:2")
    assert Servers.parse(listed.to_table()) == listed


@pytest.mark.parametrize(
    "address", ["", "host", "host:port", "host:99999", "ftp://host:1", "http://me:pw@host:1", ":1"]
)
def test_a_faulty_address_is_refused(address):
    with pytest.raises(EtudeError, match="addresses"):
        Servers.parse({"addresses": address})


def test_a_server_that_the_leader_loses_is_dropped_by_every_process(servers):
    posted, barrier = {}, threading.Barrier(2, timeout=60)

    class Threads(ProcessGroup):
        def gather(self, value):
            posted[self.rank] = value
            barrier.wait()
            return [posted[0], posted[1]]

    async def process(rank):
        table = Servers(addresses=[server.address for server in servers], retries=0)
        pool = Pool(table, Threads(rank, 2), lambda _: None)
        await pool.lead(pause)
        await pool.close()
        return [server.address for server in pool.live()]

    async def both():
        return await asyncio.gather(process(0), process(1))

    servers[0].script["/pause?mode=keep"] = [(500, {})]
    assert asyncio.run(both()) == [[servers[1].address]] * 2
    assert [len(server.heard) for server in servers] == [1, 1]
