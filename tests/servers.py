"""Servers on loopback: `etude serve` in processes forked from one that has imported torch, and apps on a thread."""

import contextlib
import multiprocessing
import os
import socket
import threading
from dataclasses import dataclass

import uvicorn

from etude.inference.serving import serve

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["etude.inference.serving", "transformers.models.llama.modeling_llama"])


@dataclass
class Served:
    address: str
    process: multiprocessing.Process

    def kill(self):
        self.process.kill()
        self.process.join()

    def signal(self, number):
        os.kill(self.process.pid, number)


@contextlib.contextmanager
def served(model, run, token=None, port=0, **settings):
    ours, theirs = FORKS.Pipe()
    options = {"host": "127.0.0.1", "port": port, "token": token, "announce": theirs.send}
    overrides = {"model.device": "cpu", "model.dtype": "float32", **settings}
    server = Served("", FORKS.Process(target=serve, args=(model, run, overrides), kwargs=options))
    server.process.start()
    theirs.close()
    try:
        server.address = ours.recv()
        yield server
    finally:
        server.kill()
        ours.close()


@contextlib.contextmanager
def served_app(app):
    """The address of an ASGI app."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
