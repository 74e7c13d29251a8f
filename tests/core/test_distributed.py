import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from etude.core.distributed import ProcessGroup


class Twins(ProcessGroup):
    def gather(self, value):
        return [value, value]


def test_processes_meet_while_verifiers_fill_the_pool_of_threads():
    release = threading.Event()

    async def meet():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        verifier = loop.run_in_executor(None, release.wait, 10)
        try:
            return await Twins(size=2).gather_async(asyncio.sleep(0, "groups")), verifier.done()
        finally:
            release.set()

    assert asyncio.run(meet()) == (["groups", "groups"], False)
