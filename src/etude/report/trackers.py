"""Weights & Biases and TensorBoard. Each follows a run's logs from a process of its own, so none can stop the run."""

import importlib.util
import json
import secrets
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from etude.core.settings import Settings, flatten
from etude.report.headline import share_of
from etude.report.terminal import Display
from etude.runs import atomic
from etude.runs.logs import Record
from etude.runs.run import RunFolder

PATIENCE = 60.0
"""Seconds that the end of a run waits for a tracker to send the rest."""
POLL_SECONDS = 2.0
_HELD_OUT = ("pass@", "pass^", "score", "rewards/", "length", "passes", "truncated", "verifier_errors", "metrics.")

Send = Callable[[int, dict[str, float]], None]


class Wandb(Settings):
    """What is not set here is left to wandb's own settings and environment variables."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    """By default, the run's folder."""
    group: str | None = None
    tags: tuple[str, ...] = ()
    mode: Literal["online", "offline"] | None = None


class Trackers(Settings):
    """They are sent the recipe and the figures, and never a rollout. They can be changed when a run resumes."""

    wandb: Wandb | None = None
    tensorboard: bool = False
    """Write event files under the run's `trackers/tensorboard`."""

    @contextmanager
    def following(self, run: RunFolder, display: Display) -> Iterator[None]:
        """For a run that has begun, since the trackers read their settings from its folder."""
        with ExitStack() as stack:
            for name in (name for name, wanted in self if wanted):
                if importlib.util.find_spec(name):
                    stack.enter_context(_feeding(name, run, display))
                else:
                    display.warn(f"The run goes on without {name}. Install the extra: pip install 'etude[{name}]'.")
            yield


def tracker_folder(run: RunFolder, name: str) -> Path:
    return run.path / "trackers" / name


@contextmanager
def _feeding(name: str, run: RunFolder, display: Display) -> Iterator[None]:
    """Runs `feed` in another process while the block runs, and shows what it prints."""

    def give_up(cause: object) -> None:
        display.warn(f"{name} stopped, which does not affect the run: {cause} The same command sends it the rest.")

    def relay(feeder: subprocess.Popen[bytes]) -> None:
        assert feeder.stdout
        with feeder.stdout:
            for line in feeder.stdout:
                display.note(line.decode(errors="replace").rstrip())
        if feeder.wait():
            give_up(f"see {log}.")

    log = tracker_folder(run, name) / "errors.log"
    # -P: a `wandb` folder where the user works must not shadow the package. The session keeps Ctrl-C from the feeder.
    command = [sys.executable, "-P", "-u", "-m", "etude.report.trackers", name, str(run.path)]
    feeder = None
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as errors:
            pipe = subprocess.PIPE
            feeder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True)
    except OSError as error:
        give_up(f"{error}.")
    if feeder is None:
        yield
        return
    watcher = threading.Thread(target=relay, args=(feeder,), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        assert feeder.stdin
        feeder.stdin.close()
        try:
            feeder.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            feeder.kill()
        watcher.join(1)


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
    """The feeder process: sends a run's logs to one tracker until its input closes, as it does if the run dies.

    Each line is sent once: a step that is redone after a crash takes the line that it had before.
    """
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
