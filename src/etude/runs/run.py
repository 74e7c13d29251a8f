"""A training run's folder."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypedDict, cast

from etude.core.errors import EtudeError
from etude.core.settings import Settings
from etude.runs import atomic
from etude.runs.checkpoints import STATE, Checkpoints, copy_model, is_checkpoint
from etude.runs.folder import TASK_PACING, UNSET, Folder, changes
from etude.runs.logs import Log

TRAINING_ROWS, HELD_OUT_ROWS = "the training rows", "the held-out rows"
"""The keys under which the rows' fingerprints are stored."""
LEARNING_RATE = "optimizer.lr"
SCORING = ("task", "blocks")
"""The tables of a recipe whose code decides what a held-out attempt scores."""
ACCEPTING = "--accept-changes (from Python, accept_changes=True)"


class Change(TypedDict):
    """A line of a run's `changes.jsonl`."""

    step: int
    """The last step trained before the change."""
    name: str
    """A setting's key, or the name of a file of the user's code."""
    before: Any
    after: Any
    """The setting's value, or the file's digest."""
    affects_scores: bool
    """If so, evaluations at `step` and later cannot be compared with earlier ones, nor rewards after `step`."""


class RunFolder(Folder):
    kind: ClassVar[str] = "run"
    may_rise: ClassVar[tuple[str, ...]] = ("steps",)
    may_change: ClassVar[tuple[str, ...]] = (
        *("checkpoint_every", "keep_checkpoints", "eval.every", "trackers", "parallel", "servers"),
        *("objective.teacher.url", "objective.teacher.key_variable"),
        # The remedies for running out of memory or time, which would be of no use if they needed a new run.
        *(
            "micro_batch_tokens",
            "sampler_batch",
            "optimizer.offload",
            "model.activation_checkpointing",
            "model.share_prompts",
            "model.device",
        ),
        *(f"{task}.{key}" for task in ("task", "task.tasks.*") for key in TASK_PACING),
    )

    def __init__(self, path: str | os.PathLike[str], accepts_changes: bool = False) -> None:
        super().__init__(path)
        self.accepts_changes = accepts_changes
        """Whether it may resume with edited code or a new learning rate."""
        self.changes = Log(self.path / "changes.jsonl")
        """A `Change` for each such edit or new rate, in order."""
        self.metrics = Log(self.path / "metrics.jsonl")
        self.evals = Log(self.path / "evals.jsonl")
        self.pauses = Log(self.path / "pauses.jsonl")
        """The `seconds` that training waited after a `step`, for a `cause`: an evaluation or a checkpoint."""
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.start = self.path / "start"
        """The model of step 0, if it came from another run."""

    def rollouts(self, step: int) -> Log:
        return Log(self.path / "rollouts" / f"train-{step:06d}.jsonl")

    def eval_attempts(self, step: int) -> Log:
        return Log(self.path / "rollouts" / f"eval-{step:06d}.jsonl")

    def stage(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "stages" / name, self.accepts_changes)

    def starting_model(self, model: str) -> str:
        """Where the model of step 0 can be read, given its name in the recipe."""
        if self.has_begun and self.start.exists():
            return str(self.start)
        return str(self._facts().get("pinned_model") or locate_model(model))

    def teacher(self, name: str) -> str:
        """Where the teacher can be read, given its name in the recipe. A hub id keeps the commit that it began with."""
        return str(self._facts().get("pinned_teacher") or locate_model(name))

    def earlier_steps(self, model: str) -> int:
        """How many steps other runs had trained the model of step 0 for."""
        if self.has_begun or not is_checkpoint(located := locate_model(model)):
            return int(self._facts().get("earlier_steps", 0))
        state = json.loads(Path(located, STATE).read_bytes())
        return int(state["progress"]["step"] + RunFolder(Path(located).parent.parent)._facts().get("earlier_steps", 0))

    def adopt_start(self, model: str) -> str:
        """The model of step 0. If it is another run's, a new run copies it in, and so never depends on that run."""
        if not self.has_begun:
            if self.start.exists():
                atomic.remove(self.start)
            if is_checkpoint(located := locate_model(model)):
                self.mark({})
                with atomic.replacing(self.start) as draft:
                    copy_model(Path(located), draft)
        return str(self.start) if self.start.exists() else self._facts().get("pinned_model") or model

    def resumable_step(self) -> int | None:
        """The latest checkpoint's step, or None if the run stopped before its first."""
        if steps := self.checkpoints.steps():
            self.checkpoints.check(steps[-1])
            return steps[-1]
        if self.checkpoints.awaits_first:
            return None
        if self.has_begun and max((own["step"] for own in self.metrics), default=0) > self.config()["checkpoint_every"]:
            raise EtudeError(f"{self.path} has lost its checkpoints, so it cannot resume. Choose another --out.")
        return None

    def changes_at(self, step: int, recipe: Settings, code: Mapping[str, Mapping[str, str]]) -> list[Change]:
        """What would change if the run went on from `step`. `code` holds the digests for each table of the recipe."""
        found: dict[str, Change] = {}
        # A run that was begun before digests were kept takes its code as it is now.
        for table, stored in self._facts().get("code", {}).items():
            for name, (before, after) in edits(stored, code.get(table, {})).items():
                if name not in found or table in SCORING:
                    found[name] = Change(
                        step=step, name=name, before=before, after=after, affects_scores=table in SCORING
                    )
        if found and step and not self.accepts_changes:  # at step 0, the old code has taught the model nothing
            raise EtudeError(
                f"Since {self.path} was begun, {' and '.join(found)} changed. Undo the edit, or choose another --out. "
                f"To go on with the new code, add {ACCEPTING}."
            )
        if self.has_begun and (rates := changes(self.config(), recipe, self.path).get(LEARNING_RATE)):
            before, after = rates
            found[LEARNING_RATE] = Change(
                step=step, name=LEARNING_RATE, before=before, after=after, affects_scores=False
            )
        # Those made at a later checkpoint, which has since been removed, now take effect here.
        undone = [cast(Change, change | {"step": step}) for change in self.changes if change["step"] > step]
        return [*undone, *found.values()]

    def record(self, step: int, new: Sequence[Change]) -> None:
        """Logs changes made at `step`. If they affect scores, its evaluation is set aside, to be made again."""
        if any(change["affects_scores"] for change in new):
            for log in (self.evals, self.eval_attempts(step)):
                if old := [record for record in log if record.get("step", step) == step]:
                    Log(self.path / "superseded" / log.path.name).append(old)
        kept = [change for change in self.changes if change["step"] <= step]
        if step:
            kept += [dict(change) for change in new if change not in kept]  # a start that was killed may have logged it
        self.changes.write(kept)

    def rewind(self, step: int, evaluated_step: int) -> None:
        """Deletes what was logged after a checkpoint, since it is about to happen again."""
        atomic.delete_leftovers(self.checkpoints.folder)
        self.metrics.keep(lambda record: record["step"] <= step)
        self.evals.keep(lambda record: record["step"] <= evaluated_step)
        self.pauses.keep(lambda record: record["step"] <= (step or evaluated_step))  # step 0 may be yet to evaluate
        for file in self.path.glob("rollouts/*.jsonl"):
            name = re.fullmatch(r"(train|eval)-(\d+)", file.stem)
            if name and int(name[2]) > (step if name[1] == "train" else evaluated_step):
                file.unlink()

    def remedy(self, changed: Collection[str]) -> str:
        going_on = f"; to go on from its weights, also set model.name={self.path}" if self.checkpoints.steps() else "."
        return (
            f"A run can be given more steps, and with {ACCEPTING} another {LEARNING_RATE}. "
            f"To start afresh, choose another --out{going_on}"
        )

    def _refused(self, changed: Mapping[str, tuple[Any, Any]], is_final: bool) -> dict[str, tuple[Any, Any]]:
        refused = super()._refused(changed, is_final)
        rates = changed.get(LEARNING_RATE) if self.accepts_changes else None
        # A finished stage may inherit the run's new rate, but a new one of its own could not take effect.
        return {key: values for key, values in refused.items() if not (key.endswith(LEARNING_RATE) and values == rates)}


def locate_model(name: str, checkpoint: str | int | None = None) -> str:
    """For a run, the path of one of its checkpoints, by default the latest. Any other name is returned as it is."""
    run = RunFolder(name)
    if not name or not run.exists:
        if checkpoint is not None:
            raise EtudeError(f"{name} is not a run, so it has no checkpoint '{checkpoint}'.")
        return name
    run.config()  # refuses a newer format
    return str(run.checkpoints.path(run.checkpoints.choose("latest" if checkpoint is None else checkpoint)))


def edits(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Each file whose digest differs, with its digest then and now. Renaming a file is no edit."""
    return {
        name: (before.get(name, UNSET), digest)
        for name, digest in now.items()
        if (before[name] != digest if name in before else digest not in before.values())
    }
