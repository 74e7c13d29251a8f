"""A training run's folder."""

import os
import re
from pathlib import Path
from typing import ClassVar

from etude.core.errors import EtudeError
from etude.runs import atomic, lineage
from etude.runs.checkpoints import Checkpoints
from etude.runs.folder import Folder
from etude.runs.logs import Log


class RunFolder(Folder):
    kind: ClassVar[str] = "run"
    may_rise: ClassVar[tuple[str, ...]] = ("steps",)
    may_change: ClassVar[tuple[str, ...]] = (
        *("trackers", "parallel", "servers"),
        # The remedies for running out of memory or time, which would be of no use if they needed a new run.
        *("micro_batch_tokens", "sampler_batch", "model.activation_checkpointing", "task.timeout"),
    )

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self.metrics = Log(self.path / "metrics.jsonl")
        self.evals = Log(self.path / "evals.jsonl")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.start = self.path / "start"
        """The model of step 0, if it came from another run."""

    def rollouts(self, step: int) -> Log:
        return Log(self.path / "rollouts" / f"train-{step:06d}.jsonl")

    def eval_attempts(self, step: int) -> Log:
        return Log(self.path / "rollouts" / f"eval-{step:06d}.jsonl")

    def stage(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "stages" / name)

    def starting_model(self, model: str) -> str:
        """Where the model of step 0 can be read, given its name in the recipe."""
        return str(self.start) if self.has_begun and self.start.exists() else locate_model(model)

    def adopt_start(self, model: str) -> str:
        """The model of step 0. If it is another run's, a new run copies it in, and so never depends on that run."""
        if not self.has_begun:
            if self.start.exists():
                atomic.remove(self.start)
            if lineage.is_checkpoint(located := locate_model(model)):
                self.mark({})
                with atomic.replacing(self.start) as draft:
                    lineage.copy_model(Path(located), draft)
        return str(self.start) if self.start.exists() else model

    def resumable_step(self, checkpoint_every: int) -> int | None:
        """The latest checkpoint's step, or None if the run stopped before its first."""
        if steps := self.checkpoints.steps():
            self.checkpoints.check(steps[-1])
            return steps[-1]
        if any(record["step"] > checkpoint_every for record in self.metrics):
            raise EtudeError(f"{self.path} has lost its checkpoints, so it cannot resume. Choose another --out.")
        return None

    def rewind(self, step: int, evaluated_step: int) -> None:
        """Forgets what was logged after a checkpoint, since it is about to happen again."""
        atomic.sweep(self.checkpoints.folder)
        self.metrics.keep(lambda record: record["step"] <= step)
        self.evals.keep(lambda record: record["step"] <= evaluated_step)
        for file in self.path.glob("rollouts/*.jsonl"):
            name = re.fullmatch(r"(train|eval)-(\d+)", file.stem)
            if name and int(name[2]) > (step if name[1] == "train" else evaluated_step):
                file.unlink()

    def remedy(self) -> str:
        going_on = f"; to go on from its weights, also set model.name={self.path}" if self.checkpoints.steps() else "."
        return f"A run can only be given more steps. To start afresh, choose another --out{going_on}"


def locate_model(name: str, checkpoint: str | int | None = None) -> str:
    """A run stands for one of its checkpoints, by default the latest. Any other model stands for itself."""
    run = RunFolder(name)
    if not name or not run.exists:
        if checkpoint is not None:
            raise EtudeError(f"{name} is not a run, so it has no checkpoint '{checkpoint}'.")
        return name
    run.config()  # refuses a newer format
    return str(run.checkpoints.path(run.checkpoints.choose("latest" if checkpoint is None else checkpoint)))
