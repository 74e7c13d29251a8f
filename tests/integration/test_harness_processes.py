"""A harness that rewrites its history trains alike in one process, in two, and against a server."""

from functools import partial

import etude
from tests.distributed import jobs
from tests.distributed.comparing import assert_same
from tests.rollout.test_harness import forgetting
from tests.servers import served


def train(out, model, **settings):
    task = {"name": "agent", "harness": forgetting, "train": jobs.ROWS, "test": jobs.HELD_OUT}
    settings |= {"steps": 2, "prompts_per_step": 3, "group_size": 2, "sampling.max_tokens": 6, "objective": "gspo"}
    table = {"name": model, "device": "cpu", "dtype": "float32"}
    return etude.train(out=out, quiet=True, model=table, task=task, optimizer={"lr": 0.01, "eps": 1e-3}, **settings)


def test_segments_pass_between_processes_and_come_from_servers(model, tmp_path):
    with served(model(), tmp_path) as server:
        on_server = partial(train, tmp_path / "served", model(), servers={"addresses": [server.address]})
        jobs.run_in(2, partial(train, tmp_path / "two", model()), on_server)
    alone = train(tmp_path / "one", model())
    assert alone.metrics[0]["agent/segments"] == 3
    for name in ("two", "served"):
        assert_same(etude.Run(tmp_path / name), alone)
