"""The process that sends a run's logs to one tracker. It ends when its input closes, as it does if the run dies."""

import json
import secrets
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.core.settings import flatten
from etude.report.headline import share_of
from etude.report.trackers import Wandb, tracker_folder
from etude.runs import atomic
from etude.runs.logs import Record
from etude.runs.run import RunFolder

POLL_SECONDS = 2.0
_HELD_OUT = ("pass@", "pass^", "score", "rewards/", "length", "passes", "truncated", "verifier_errors", "metrics.")

Send = Callable[[int, dict[str, float]], None]


@contextmanager
def _tensorboard(run: RunFolder, folder: Path, identity: str) -> Iterator[Send]:
    from tensorboard.summary import Writer

    def send(step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    writer = Writer(str(folder))
    print(f"To watch: tensorboard --logdir {folder}")
    yield send
    writer.close()


@contextmanager
def _wandb(run: RunFolder, folder: Path, identity: str) -> Iterator[Send]:
    import wandb

    config = run.config()
    name = f"{run.path.parents[1].name}/{run.path.name}" if run.path.parent.name == "stages" else run.path.name
    own: Record = {"name": name} | {key: value for key, value in Wandb.parse(config.pop("trackers")["wandb"]) if value}
    # What wandb would record of this process, such as its console, command and load, says nothing about the run.
    settings = wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True)
    with wandb.init(id=identity, resume="allow", dir=folder, config=config, settings=settings, **own) as remote:
        # wandb's own counter must rise with every call, and an evaluation shares its step.
        remote.define_metric("*", step_metric="step")
        print(f"Weights & Biases: {f'offline, in {folder}' if remote.offline else remote.url}")
        yield lambda step, figures: remote.log({"step": step, **figures})


def _figures(log: str, record: Record) -> dict[str, float]:
    numbers = {key: value for key, value in flatten(record).items() if isinstance(value, int | float) and key != "step"}
    if log == "evals":
        own = {key: value for key, value in numbers.items() if key.startswith(_HELD_OUT)}
        own["broken"] = share_of("verifier_errors", [record])
        return {f"eval/{record['task']}/{key}": value for key, value in own.items()}
    return {key if "/" in key else f"train/{key}": value for key, value in numbers.items()}


def _new_lines(log: Path, offset: int) -> list[bytes]:
    if not log.exists():
        return []
    with log.open("rb") as file:
        file.seek(offset)
        return [line for line in file if line.endswith(b"\n")]


def feed(name: str, run: RunFolder) -> None:
    """Sends each line of the logs once: a step that is redone after a crash takes the line that it had before."""
    folder = tracker_folder(run, name)
    memory = folder / "sent.json"
    logs = {"metrics": run.metrics.path, "evals": run.evals.path}
    sent: Record = {"id": secrets.token_hex(8), **dict.fromkeys(logs, 0)}
    if memory.exists():
        sent = json.loads(memory.read_bytes())
    offsets, read, is_last = dict.fromkeys(logs, 0), dict.fromkeys(logs, 0), False
    with {"tensorboard": _tensorboard, "wandb": _wandb}[name](run, folder, sent["id"]) as send:
        while not is_last:
            is_last = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
            news = []
            for log, path in logs.items():
                lines = _new_lines(path, offsets[log])
                news += [(log, json.loads(line)) for line in lines[max(0, sent[log] - read[log]) :]]
                offsets[log] += sum(map(len, lines))
                read[log] += len(lines)
                sent[log] = max(sent[log], read[log])
            for log, record in sorted(news, key=lambda pair: pair[1]["step"]):
                send(record["step"], _figures(log, record))
            if news:
                atomic.write_text(memory, json.dumps(sent))


if __name__ == "__main__":
    feed(sys.argv[1], RunFolder(sys.argv[2]))
