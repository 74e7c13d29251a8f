"""Works out an evaluation from what the user gave and what a run stored: its settings and its checkpoints."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.config.components import by_label
from etude.config.overrides import override
from etude.config.recipes import read_recipe
from etude.core.errors import EtudeError
from etude.core.records import Problem
from etude.core.settings import flatten, several
from etude.core.threads import run_blocking
from etude.data.paths import anchor_path, anchor_reference, anchor_source
from etude.evaluation import suite
from etude.evaluation.settings import EvaluationSettings
from etude.inference.endpoint import base_address, is_address
from etude.inference.run_settings import model_table, run_of
from etude.rollout.compatibility import refuse_unless_diffusion
from etude.runs.checkpoints import is_checkpoint
from etude.runs.run import TRAINING_ROWS, RunFolder, locate_model
from etude.tasks.problems import fingerprint
from etude.tasks.task import Task

_ENDPOINT_MODEL_KEYS = ("name", "tool_format", "describe_tools")
"""The `model` settings that apply to a model behind an address."""


@dataclass(frozen=True)
class Evaluated:
    """The models to evaluate, and the run that they are checkpoints of, if any."""

    run: RunFolder | None
    models: Mapping[int | None, str]
    """Each checkpoint's step and folder. A model that is no run's has no step."""


def resolve(
    model: str | Path, config: str | Path | None, changes: Mapping[str, Any]
) -> tuple[EvaluationSettings, Evaluated]:
    """Lays the changes over the file's settings, and both over what a run says of its own model and task."""
    table = _merged(read_recipe(config, EvaluationSettings) if config else {}, changes)
    given = flatten(table)
    if "model.name" in given or "model" in given:
        raise EtudeError("The model is the first argument, so model.name would do nothing. Remove it.")
    if "lengths" in given and "sampling.max_tokens" in given:
        raise EtudeError("lengths and sampling.max_tokens both set the length. Keep one.")
    if "block_sizes" in given and "blocks" in table:
        raise EtudeError("block_sizes and blocks both set the blocks. Keep one.")

    if "endpoint" in table and not (is_address(model) and isinstance(table["endpoint"], Mapping)):
        raise EtudeError(
            "endpoint is a table of settings for a model given as an address, such as http://host:8000/v1."
        )

    defaults: dict[str, Any]
    if is_address(model):
        name, defaults = base_address(str(model)), {"model": {}, "sampling": {}, "blocks": {}, "endpoint": {}}
    else:
        defaults, name = model_table(model), str(anchor_source(model))
    run = RunFolder(name) if RunFolder(name).exists else run_of(name)
    defaults["model"]["name"] = str(run.path) if run else name
    if given.get("samples", 1) != 1:
        defaults["sampling"]["temperature"] = 1.0
    if defaults["sampling"].get("steps") and "sampling.steps" not in given:
        defaults["steps_at"] = defaults["sampling"]["max_tokens"]
    if "block_sizes" in given:
        del defaults["blocks"]
    task, tasks = table.get("task", {}), table.get("tasks", {})
    if "task" not in table and isinstance(table.get("data"), str | Path) and all(t is False for t in tasks.values()):
        table["tasks"] = _tasks_in(anchor_path(table["data"])) | tasks
    elif run and not tasks and isinstance(task, Mapping):
        table["task"] = stored_task(run, task)
    elif not tasks and "task" not in table:
        raise EtudeError(
            f"{model} is not a run, so it has no task of its own. If you meant one, check the path. "
            "Give either one task (task.name=gsm8k) or several (tasks=gsm8k,math or tasks=suite)."
        )
    # Task tables stay whole, since `override` would split a key with a dot in it.
    whole = {key: table.pop(key) for key in ("task", "tasks") if key in table}
    # A table that was emptied and then given keys no longer shows that, and must lose the run's keys too.
    emptied = {key: False for key, value in flatten(changes).items() if value is False and key not in given}
    settings = EvaluationSettings.parse(override(defaults, emptied | table) | whole)
    if settings.endpoint:
        settings = _with_served_model(settings)
    return settings, Evaluated(run, _models(name, run, settings.checkpoint))


def _with_served_model(settings: EvaluationSettings) -> EvaluationSettings:
    """The settings with the served model's name, which stands in for its weights when an evaluation resumes."""
    assert settings.endpoint
    model = settings.model
    if idle := [key for key in model.model_fields_set if key not in _ENDPOINT_MODEL_KEYS]:
        raise EtudeError(f"model.{idle[0]} would do nothing, since the server holds the model. Remove it.")
    if model.tool_format not in ("auto", "plain") or (model.tool_format == "auto" and not model.describe_tools):
        raise EtudeError("The server writes and reads tool calls in its own way, unless model.tool_format is plain.")
    for schedule in settings.schedules().values():
        refuse_unless_diffusion(False, settings.sampling, schedule)
    return settings.model_copy(update={"endpoint": run_blocking(settings.endpoint.with_model(model.name))})


def _merged(table: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new choice of tasks replaces the file's, and keeps the file's settings for those that remain."""
    changes, before = dict(changes), _task_table(table.get("tasks", {}))
    if "tasks" in changes:
        chosen = _task_table(changes.pop("tasks"))
        before = {label: before.get(label) or task if task == {} else task for label, task in chosen.items()}
    return override({**table, "tasks": before}, changes, EvaluationSettings)


def _task_table(tasks: Any) -> dict[str, Any]:
    """Names with commas, or a list of names and tables, as a table from each task's label to its settings."""
    if isinstance(tasks, Mapping):
        return dict(tasks)
    return {
        label: {} if task == label else {"name": task} if isinstance(task, str) else task
        for label, task in by_label(several(tasks)).items()
    }


def _tasks_in(data: Path) -> dict[str, Any]:
    names = dict.fromkeys([*suite.SUITE, *Task.names()])
    if not (found := {name: True for name in names if (data / name).is_dir()}):
        raise EtudeError(f"data: {data} has no subfolder named after a task, such as {data / 'gsm8k'}.")
    return found


def _models(name: str, run: RunFolder | None, choices: tuple[str, ...]) -> dict[int | None, str]:
    if run is None:
        return {None: locate_model(name, choices[0] if choices else None)}
    kept = {step: str(run.checkpoints.path(step)) for step in run.checkpoints.steps()}
    if is_checkpoint(name):
        if choices:
            raise EtudeError(f"{name} is one checkpoint already. To choose among them, give the run, {run.path}.")
        return {step: path for step, path in kept.items() if Path(path).samefile(name)}
    steps: set[int] = set()
    for choice in choices or ["latest"]:
        steps.update(kept if choice == "all" else [0 if choice == "0" else run.checkpoints.choose(choice)])
    model = run.config()["model"]
    if 0 in steps - kept.keys() and not run.start.exists() and (model.get("scratch") or model.get("adapt_block_size")):
        raise EtudeError(f"{run.path} made its own model, and has not kept it as it was at step 0.")
    start = run.starting_model(model["name"])
    return {step: kept.get(step, start) for step in sorted(steps)}


# The task that a run stored. A run may be anyone's, so what could act on this machine must be given again.

_TEXT = (
    *("train", "test", "dataset", "template", "system", "examples"),
    *("prompt_column", "answer_column", "solution_column"),
)
"""In any other setting, present or future, a colon is taken to name code or an address."""
_PRIVILEGES = ("unconfined", "key_variable", ".python", "harness.files")
_PROGRAMS = ("mcp", "taskset", "env")
"""All that these hold chooses what is run, with or without a colon."""
_JUDGES = ("verifier", "sandbox", "rubric", "science_judge")
"""These act only when a task judges. Any other may when its rows are read, as a server of tools does to list them."""


def stored_task(run: RunFolder, given: Mapping[str, Any]) -> Any:
    """The run's task with the user's `task.*` settings laid over it, or else the other task that they name."""
    stored = _as_table(run.config().get("task", {}))
    changes = flatten(given, "task.") if given else {}
    changes |= {key: anchor_reference(value) for key, value in changes.items() if key.endswith(".name")}
    unsafe = dict(_unsafe_settings(stored))
    if "task.name" in changes and changes["task.name"] != unsafe.get("task.name"):
        return given
    task = override({"task": stored}, changes)["task"]
    unconfirmed = [
        (key, value) for key, value in _unsafe_settings(task) if key in unsafe and changes.get(key) is not value
    ]
    if unconfirmed:
        listed = "".join(f"  {key}={value}\n" for key, value in unconfirmed)
        raise EtudeError(
            f"The task of {run.path} has settings that are never taken from a run, since they name code, an address or "
            f"Python objects, or lift the sandbox:\n{listed}"
            "Give each of them again if you trust it, or choose a task with task.name."
        )
    return task


def training_rows(run: RunFolder, evaluated: Iterable[Task]) -> Sequence[Problem] | None:
    """The very rows that the run trained on, if they can be had without running its code."""
    stored = _as_table(run.config().get("task", {}))
    candidates = [task for task in evaluated if task.name == stored.get("name")]
    if not any(_unsafe_settings(stored, but=_JUDGES)):
        with suppress(EtudeError):
            candidates.insert(0, Task.parse(stored))
    for task in candidates:
        with suppress(EtudeError):
            problems = task.problems("train")
            run.check_data({TRAINING_ROWS: fingerprint(problems)})
            return problems
    return None


def _unsafe_settings(
    task: Mapping[str, Any], prefix: str = "task.", but: Sequence[str] = ()
) -> Iterator[tuple[str, Any]]:
    """The settings that name code, an address or a Python object, lift the sandbox or read a key."""
    for key, value in task.items():
        if key in but:
            continue
        if key == "tasks" and isinstance(value, Mapping | list):  # a mix, in which a part's label may be its name
            for label, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _unsafe_settings({"name": label, **_as_table(part)}, f"{prefix}tasks.{label}.", but)
            continue
        for setting, leaf in flatten({key: value}, prefix).items():
            is_text = key in _TEXT or (key == "rubric" and setting.startswith(f"{prefix}rubric.criteria."))
            is_reference = not is_text and ":" in str(leaf)
            is_privilege = (key in _PROGRAMS or setting.endswith(_PRIVILEGES)) and leaf not in (False, [], {})
            if is_reference or is_privilege or str(leaf).startswith("<Python object"):
                yield setting, leaf


def _as_table(task: Any) -> Mapping[str, Any]:
    return task if isinstance(task, Mapping) else {"name": task}
