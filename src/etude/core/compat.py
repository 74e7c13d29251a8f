"""The private names of Python itself that etude relies on. Those of torch and transformers are in `models/compat.py`.

Two kinds of use cannot be here. `verifiers/symbolic.py` subclasses latex2sympy's parser, which only its workers may
import, and whose version is pinned. Scripts that run inside a sandbox cannot import etude.
"""

import asyncio
import contextlib
from collections.abc import Iterator


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@contextlib.contextmanager
def outside_event_loop() -> Iterator[None]:
    """Hides this thread's running loop, so that the code inside can call `asyncio.run`."""
    loop = running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
