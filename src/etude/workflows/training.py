"""Starts or resumes a training run: checks what can be checked, loads the rest, and hands over to the loop."""

import gc
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from etude.core.errors import EtudeError
from etude.core.protocols import Stateful
from etude.core.randomness import derive_seed
from etude.core.records import Problem
from etude.learner.learner import Learner
from etude.models.hardware import choose_device, choose_dtype
from etude.models.identity import model_fingerprint
from etude.models.loading import denoises, load_policy, reopened
from etude.models.policy import Policy
from etude.report.terminal import Display, TrainingDisplay
from etude.runs.run import RunFolder
from etude.tasks.overlap import fingerprint, overlap
from etude.workflows import heldout
from etude.workflows.loop import Loop, Progress
from etude.workflows.pairing import local_episodes
from etude.workflows.recipe import Recipe
from etude.workflows.saving import Saver


def plan(recipe: Recipe, run: RunFolder, download: bool = True) -> Recipe:
    """The recipe, fitted to its model. It refuses whatever can be seen to fail before weights are loaded."""
    for stage in (*(recipe.stages or {}).values(), recipe):
        stage.task.check()
        stage.curriculum.check()
    choose_device(recipe.model.device)
    model = reopened(recipe.model, run.starting_model(recipe.model.name))
    if download or model.scratch or model.adapt_block_size or Path(model.name).is_absolute():
        recipe = recipe.suited_to(denoises(model))
        run.check(recipe.to_table())
    return recipe


def describe(recipe: Recipe) -> str:
    model = recipe.model
    device = choose_device(model.device)
    dtype = str(choose_dtype(model.dtype, device)).removeprefix("torch.")
    trained = f"LoRA of rank {model.lora.rank}" if model.lora else "all weights"
    return (
        f"{recipe.objective.name} on {recipe.task.name}: {recipe.steps} steps of {recipe.prompts_per_step} prompts x "
        f"{recipe.group_size} completions. {model.name or 'A new model'}, {trained}, on {device} in {dtype}."
    )


def train(recipe: Recipe, run: RunFolder, quiet: bool = False) -> None:
    try:
        _train(plan(recipe, run), run, recipe.model.name, quiet)
    except torch.OutOfMemoryError as error:
        raise EtudeError(
            "The device ran out of memory. Lower micro_batch_tokens or sampler_batch, or set "
            f"model.activation_checkpointing=true. {run.remedy()}"
        ) from error


def _train(recipe: Recipe, run: RunFolder, model: str, quiet: bool) -> None:
    """Trains `model` through whichever of the recipe's stages are unfinished, and then by the recipe itself."""
    display = TrainingDisplay(recipe.steps, quiet)
    with run.claim(recipe.to_table()):
        problems, held_out = _load_problems(recipe, display)
        coordinator = recipe.curriculum.start(problems, recipe.seed, recipe.group_size)
        data = {"the training rows": fingerprint(problems), "the held-out rows": fingerprint(held_out)}
        if recipe.stages and not run.has_begun:
            model = _train_stages(recipe.stages, run, model, quiet)
        start = run.adopt_start(model)
        if start == model and Path(model).is_absolute() and (recipe.model.lora or recipe.objective.needs_reference):
            data["the starting model"] = model_fingerprint(start)  # checkpoints do not hold it
        run.check_data(data)

        display.note(describe(recipe.model_copy(update={"model": reopened(recipe.model, start)})))
        saved_step = run.resumable_step(recipe.checkpoint_every)
        checkpoint = None if saved_step is None else run.checkpoints.path(saved_step)
        policy, reference = _load_weights(recipe, start, checkpoint)
        if recipe.model.share_prompts and not policy.network.shares_prompts and not recipe.objective.estimator.denoises:
            display.note("Prompts cannot be shared exactly in this architecture, so its rows are computed separately.")

        progress = Progress()
        learner = Learner(policy, recipe.optimizer, recipe.micro_batch_tokens, reference)
        parts: dict[str, Stateful] = {"progress": progress, "draws": coordinator}
        saver = Saver(run, policy, learner.optimizer, parts, recipe.keep_checkpoints)
        episodes = local_episodes(recipe.task, policy, recipe.sampling, recipe.blocks, recipe.sampler_batch)
        if saved_step is not None:
            saver.restore(saved_step)
            display.note(f"Resuming {run.path} after step {saved_step}.")
        run.begin(recipe.to_table(), data)
        run.rewind(progress.step, progress.evaluated_step)

        loop = Loop(recipe, problems, held_out, progress, coordinator, episodes, learner, run, saver, display)
        with display:
            display.start(progress.step)
            loop.interruption.run(loop.train())


def _train_stages(stages: Mapping[str, Recipe], run: RunFolder, model: str, quiet: bool) -> str:
    """Returns the model that they lead to."""
    run.mark({})
    for name, following in itertools.zip_longest(stages, list(stages)[1:]):
        folder = run.stage(name)
        if following and run.stage(following).has_begun:
            folder.check(stages[name].to_table(), is_final=True)
        else:
            _train(stages[name], folder, model, quiet)
            gc.collect()  # frees that stage's model before the next loads
        model = str(folder.path)
    return model


def _load_problems(recipe: Recipe, display: Display) -> tuple[Sequence[Problem], Sequence[Problem]]:
    """The training problems, and the held-out ones that the run evaluates."""
    problems = recipe.task.problems("train")
    if not problems:
        raise EtudeError(f"The task {recipe.task.name} has no training rows. Give some with task.train.")
    if recipe.objective.supervised and (bare := next((each for each in problems if each.solution is None), None)):
        row = bare.id if bare.confidential else f"{dict(bare.row)!r:.200}"
        raise EtudeError(f"{recipe.objective.name} needs a worked solution for every row, and this has none: {row}")
    if not recipe.eval:
        return problems, []
    held_out = recipe.task.problems("test")
    if not held_out:
        display.note("The task has no held-out rows, so the run is not evaluated. Give some with task.test.")
    elif leaked := overlap(problems, held_out):
        display.warn(f"{len(leaked)} of the {len(held_out)} held-out problems are also in the training rows.")
    return problems, heldout.choose(held_out, recipe.eval.problems)


def _load_weights(recipe: Recipe, start: str, checkpoint: Path | None) -> tuple[Policy, list[Tensor] | None]:
    """The policy to go on from and, if the objective needs them, its trained weights as they were at step 0."""

    def load(name: str | Path) -> Policy:
        return load_policy(reopened(recipe.model, str(name)), derive_seed(recipe.seed, "weights"))

    if checkpoint is None:
        policy = load(start)
        return policy, policy.copy_weights() if recipe.objective.needs_reference else None
    reference = load(start).copy_weights() if recipe.objective.needs_reference else None
    return load(checkpoint), reference
