"""Weights & Biases and TensorBoard. Each follows a run's logs from a process of its own, so none can stop the run."""

import importlib.util
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from etude.core.settings import Settings
from etude.report.terminal import Display
from etude.runs.run import RunFolder

PATIENCE = 60.0
"""Seconds that the end of a run waits for a tracker to send the rest."""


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
    command = [sys.executable, "-P", "-u", "-m", "etude.report.feeder", name, str(run.path)]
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
