import asyncio
import gc
import threading
import weakref

from etude.core.decoding import Decoding
from etude.core.protocols import Request
from etude.inference.remote import wire
from etude.inference.remote.worker import Worker
from etude.models.loading import load_policy
from etude.models.settings import InferenceSettings

LONG = wire.CompletionRequest(prompt=[0, 5], max_tokens=200, temperature=0)


class WholeModels:
    def __init__(self):
        self.opening, self.may_open = threading.Event(), threading.Event()
        self.may_open.set()

    def swap(self, folder, present):
        return False

    def open(self, folder):
        self.opening.set()
        assert self.may_open.wait(30)
        return load_policy(InferenceSettings(name=folder, device="cpu", dtype="float32"))


def with_worker(model, work, weights=None):
    async def session():
        worker = Worker(weights or WholeModels(), 4)
        await worker.load(model(), "tiny")
        await work(worker)

    asyncio.run(session())


def test_replaced_weights_are_freed_at_once(model):
    async def work(worker):
        await worker.complete(wire.CompletionRequest(prompt=[0, 5]))
        old = weakref.ref(next(worker.policy.network.module.parameters()))
        await worker.load(model(), "tiny")
        assert old() is None

    gc.disable()
    try:
        with_worker(model, work)
    finally:
        gc.enable()


def test_an_episodes_cache_is_kept_until_a_later_request_says_that_it_ended(model):
    async def work(worker):
        async def turn(prompt, episode, ended=()):
            request = Request(prompt, Decoding(max_tokens=2), 0, episode=episode)
            body = wire.request_body(request, None, (1, 2), None) | {"etude": wire.extension(request, ended)}
            await worker.complete(wire.CompletionRequest(**body))
            return set(worker._held[1]._episodes)

        assert await turn((0, 5), 7) == {7}
        assert await turn((0, 6), 8) == {7, 8}
        assert await turn((0, 9), None, ended=[7]) == {8}

    with_worker(model, work)


def test_pausing_aborts_a_running_completion_or_waits_for_it(model):
    async def work(worker):
        for mode, reasons in (("abort", {"abort"}), ("wait", {"stop", "length"})):
            running = asyncio.create_task(worker.complete(LONG))
            while not worker._running:
                await asyncio.sleep(0)
            await worker.pause(mode)
            assert (await running)["finish_reason"] in reasons
            worker.resume()

    with_worker(model, work)


def test_loading_leaves_the_event_loop_free_and_never_runs_beside_sampling(model):
    weights = WholeModels()

    async def work(worker):
        weights.opening.clear()
        weights.may_open.clear()
        worker.relabel("old")
        earlier = asyncio.create_task(worker.complete(LONG))
        while not worker._running:
            await asyncio.sleep(0)
        loading = asyncio.create_task(worker.load(model(), "new"))
        assert await asyncio.to_thread(weights.opening.wait, 30)
        assert not worker._running
        later = asyncio.create_task(worker.complete(wire.CompletionRequest(prompt=[0, 5], max_tokens=1)))
        assert not (await asyncio.wait([later], timeout=0.1))[0]
        weights.may_open.set()
        await loading
        worker.relabel("new")
        assert [(await each)["weight_versions"][0]["version"] for each in (earlier, later)] == ["old", "new"]

    with_worker(model, work, weights)
