import asyncio
import gc
import weakref

from etude.core.decoding import Decoding
from etude.core.protocols import Request
from etude.models.loading import load_policy
from etude.models.settings import InferenceSettings
from etude.sampling.remote import wire
from etude.sampling.remote.worker import Worker

LONG = wire.Completion(prompt=[0, 5], max_tokens=200, temperature=0)


def with_worker(model, work):
    async def session():
        worker = Worker(lambda folder, _: load_policy(InferenceSettings(name=folder, device="cpu", dtype="float32")), 4)
        await worker.load(model(), "tiny")
        await work(worker)

    asyncio.run(session())


def test_replaced_weights_are_freed_at_once(model):
    async def work(worker):
        await worker.complete(wire.Completion(prompt=[0, 5]))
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
            body = wire.question(request, None, (1, 2), None) | {"etude": wire.extension(request, ended)}
            await worker.complete(wire.Completion(**body))
            return {key for key, memory in worker._held[1]._memories.items() if memory.state is not None}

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
