"""Training, evaluating and sampling, as they are called from Python."""

import os
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from etude.config.overrides import override
from etude.config.recipes import read_recipe
from etude.core.records import Prompt, Row
from etude.core.settings import flatten
from etude.data.paths import anchor_reference
from etude.evaluation import running
from etude.evaluation.resolving import resolve
from etude.inference.run_settings import RUNS
from etude.launch.processes import join_process_group
from etude.report.page import write_report
from etude.report.summary import summarise
from etude.rollout import generation
from etude.runs.run import RunFolder
from etude.tasks.named.custom import Custom
from etude.tasks.task import Task
from etude.training import exporting, trainer
from etude.training.recipe import Recipe
from etude.verifiers.calls import Reward


class Run:
    """A run's folder, finished or still going. Opening it runs none of its code."""

    path: Path
    config: dict[str, Any]
    """The resolved recipe."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(path)
        self.path = self._folder.path
        self.config = self._folder.config()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record per step."""
        return list(self._folder.metrics)

    @property
    def evals(self) -> list[dict[str, Any]]:
        """One record per evaluation and task."""
        return list(self._folder.evals)

    def summary(self) -> str:
        """Held-out accuracy before and after, with example answers."""
        return summarise(self._folder)

    def report(self, out: str | Path | None = None) -> Path:
        """Writes one HTML page of the run's curves and rollouts, by default in its folder. Returns its path."""
        return write_report([self.path], out)

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """See `etude.generate`."""
        return generate(self.path, prompt, **options)

    def export(
        self, out: str | Path, *, checkpoint: str | int | None = None, dtype: str = "float32", adapter: bool = False
    ) -> Path:
        """Writes a model that transformers loads, or with `adapter` one that peft loads. Returns its folder."""
        exporting.export(self.path, Path(out), checkpoint=checkpoint, dtype=dtype, adapter=adapter)
        return Path(out)


def train(
    recipe: str | Path | None = None,
    *,
    rows: Iterable[Row] | str | Path | None = None,
    test_rows: Iterable[Row] | str | Path | Literal[False] | None = None,
    reward: Reward | str | Sequence[Reward | str] | None = None,
    reward_weights: Sequence[float] | None = None,
    out: str | Path | None = None,
    accept_changes: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Trains a model, or resumes the run in `out`.

    Args:
        recipe: A TOML file or a shipped recipe's name.
        rows: Training rows with a `prompt` column, or a file of them.
        test_rows: Held-out rows. By default a share of `rows` is held out, and with `False` none.
        reward: A function of `(completion, row)`, one written for TRL, or a built-in verifier's name; or a list.
        reward_weights: A weight for each entry of `reward`. By default all are 1.
        out: The run's folder. By default a new one under `runs/`.
        accept_changes: Resume although your code or `optimizer.lr` has changed. The run records the change.
        quiet: Show no progress.
        settings: Any of a recipe's keys, such as `model="…"`, `steps=20` or `sampling={"max_tokens": 64}`.
    """
    table = read_recipe(recipe, Recipe) if recipe else {}
    is_named_here = any(flatten(settings).get(key) for key in ("task", "task.name"))
    if rows is not None and reward is not None and not is_named_here and not _takes_any_rows(table.get("task", {})):
        del table["task"]  # its settings are for the rows and the verifier that these replace
    table = override(table, settings, Recipe)
    given = {"train": rows, "test": test_rows, "verifier": reward, "reward_weights": reward_weights}
    if own := {key: value for key, value in given.items() if value is not None}:
        table["task"] = _task_with(table.get("task", {}), own)
    resolved = Recipe.resolve(table)
    out = out or _new_folder(RUNS, resolved.model.device)
    trainer.train(resolved, RunFolder(out, accept_changes), quiet)
    return Run(out)


def evaluate(
    model: str | Path,
    /,
    *,
    config: str | Path | None = None,
    out: str | Path | None = None,
    retry: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> running.Results:
    """Evaluates a hub id, a folder or a run, or resumes the evaluation in `out`.

    Args:
        config: A TOML file of settings.
        out: The evaluation's folder. By default a new one under `evals/`.
        retry: Redo the attempts on which the verifier broke.
        quiet: Show no progress.
        settings: Such as `task="gsm8k"`, `tasks="suite"`, `checkpoint=[0, "best"]` or `sampling={"max_tokens": 64}`.
    """
    resolved, subject = resolve(model, config, settings)
    out = out or _new_folder(running.EVALS, resolved.model.device)
    return running.run_evaluation(resolved, subject, out, retry=retry, quiet=quiet)


def generate(
    model: str | Path, prompt: Prompt, *, raw: bool = False, checkpoint: str | int | None = None, **settings: Any
) -> str:
    """One completion, greedy unless `sampling={"temperature": …}` says otherwise.

    Args:
        model: A hub id, a folder or a run.
        prompt: Text or chat messages.
        raw: Use no chat template.
        checkpoint: Of a run: `latest`, `best` or a step.
    """
    return generation.generate(model, prompt, settings, raw=raw, checkpoint=checkpoint)[0]


def _task_with(task: Any, own: Mapping[str, Any]) -> Any:
    if isinstance(task, Task):
        return type(task).parse({key: getattr(task, key) for key in task.model_fields_set} | dict(own), "task.")
    return {"name": "custom", **task, **own} if isinstance(task, Mapping) else {"name": task, **own}


def _takes_any_rows(task: Any) -> bool:
    name = task.get("name", "custom") if isinstance(task, Mapping) else task
    return issubclass(Task.find(str(anchor_reference(name))), Custom)


def _new_folder(parent: Path, device: str) -> Path:
    """A name that no other call gets, and the same in every process of this one."""
    return parent / join_process_group(device).on_leader(
        lambda: f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    )
