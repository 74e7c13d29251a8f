"""`etude serve` in processes of its own, forked from one that has imported torch once."""

import contextlib
import multiprocessing
import os
from dataclasses import dataclass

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
