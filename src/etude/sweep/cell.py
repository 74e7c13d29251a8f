"""One cell of a sweep: `etude train`, and then `etude eval`."""

import gc
import os
import sys
import traceback
from collections.abc import Mapping

from etude.config.overrides import override
from etude.core.errors import EtudeError, without_secrets
from etude.evaluation import running as evaluation
from etude.evaluation.resolving import resolve
from etude.runs.sweep import Outcome, SweepFolder
from etude.sweep.grid import Job, Table, settings_digest
from etude.tasks.task import Task
from etude.training import trainer
from etude.training.recipe import Recipe


def fault_in(job: Job) -> str | None:
    """What is wrong with its settings, as far as can be seen without its model and rows."""
    try:
        recipe, model, changes = _plan(job)
        resolve(model, None, changes | {"checkpoint": []} if recipe else changes)
    except EtudeError as error:
        return str(error)
    return None


def device_of(job: Job) -> str:
    """The `model.device` that it runs on."""
    recipe, model, changes = _plan(job)
    if recipe:
        return recipe.model.device
    settings, _ = resolve(model, None, changes)
    return "cpu" if settings.endpoint else settings.model.device


def run_cell(job: Job, folder: SweepFolder) -> Outcome:
    """For a process of its own, whose output it sends to the cell's log."""
    path = folder.cell_path(job.cell)
    path.mkdir(parents=True, exist_ok=True)
    with folder.log(job.cell).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(log.fileno(), stream.fileno())
    try:
        recipe, model, changes = _plan(job)
        if recipe:
            trainer.train(recipe, run := folder.run(job.cell))
            model = str(run.path)
            gc.collect()  # frees the trained model before a checkpoint loads
        # Named after its settings and code, so that the same run can be evaluated in another way later.
        evaluated = job.settings.get("evaluate", {}) if recipe else job.settings
        out = path / f"evaluation-{settings_digest({**evaluated, **job.code})[:8]}"
        settings, models = resolve(model, None, changes)
        if folder.format == 1 and "steps_at" not in changes:  # Its first cells took the run's passes at every length.
            settings = settings.model_copy(update={"steps_at": None})
        results = evaluation.run_evaluation(settings, models, out, retry=True)
    except (EtudeError, OSError) as error:
        print(without_secrets(f"error: {error}"), file=sys.stderr)
        return Outcome("failed", error=str(error))
    except Exception as error:
        sys.stderr.write(without_secrets(traceback.format_exc()))
        return Outcome("failed", error=f"{type(error).__name__}: {error}")
    print(results, file=sys.stderr)
    return Outcome("done", results.rows, out.name)


def _plan(job: Job) -> tuple[Recipe | None, str, Table]:
    """The recipe if the cell trains, the model that it names, and the settings of the evaluation."""
    table = dict(job.settings)
    trains, changes = table.pop("train", True), table.pop("evaluate", {})
    if not isinstance(trains, bool) or not isinstance(changes, Mapping):
        raise EtudeError("train is true or false, and evaluate is a table of the settings of `etude eval`.")
    if not trains:
        model = table.pop("model", {})
        model = dict(model) if isinstance(model, Mapping) else {"name": model}
        if not isinstance(name := model.pop("name", None), str):
            raise EtudeError("With train=false, model.name must say what to evaluate.")
        return None, name, override(table | ({"model": model} if model else {}), changes)

    recipe = Recipe.resolve(table)
    machine = {"model": {"device": recipe.model.device, "dtype": recipe.model.dtype}}
    settings = override({**machine, "seed": recipe.seed, "sampler_batch": recipe.sampler_batch}, changes)
    # The grid's own schedule and task, since code that a run names is never taken from it.
    if changes.keys().isdisjoint(("blocks", "block_sizes")):
        settings["blocks"] = recipe.blocks
    if changes.keys().isdisjoint(("tasks", "data")):
        own = override({"task": table["task"]}, {key: changes[key] for key in changes.keys() & {"task"}})
        settings["task"] = Task.parse(own["task"], "evaluate.task.")
    return recipe, "untrained", settings
