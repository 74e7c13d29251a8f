"""Starts or resumes a training run: checks what can be checked, loads the rest, and hands over to the loop."""

import gc
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from etude.core.errors import EtudeError
from etude.core.protocols import Stateful
from etude.core.randomness import derive_seed
from etude.core.records import Problem
from etude.curricula.coordinator import Coordinator
from etude.learner.learner import Learner
from etude.models.hardware import choose_device, choose_dtype
from etude.models.loading import denoises, load_policy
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
    choose_device(recipe.model.device)
    model = recipe.model.reopened(run.starting_model(recipe.model.name))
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
    _train(plan(recipe, run), run, recipe.model.name, quiet)


def _train(recipe: Recipe, run: RunFolder, model: str, quiet: bool) -> None:
    """Trains `model` through whichever of the recipe's stages are unfinished, and then by the recipe itself."""
    display = TrainingDisplay(recipe.steps, quiet)
    with run.claim(recipe.to_table()):
        problems, held_out = _load_problems(recipe, display)
        data = {"training": fingerprint(problems), "held-out": fingerprint(held_out)}
        run.check_data(data)
        if recipe.stages and not run.has_begun:
            run.mark({})
            for name, stage in recipe.stages.items():
                _train(stage, run.stage(name), model, quiet)
                model = str(run.stage(name).path)
                gc.collect()  # frees that stage's model before the next loads

        display.note(describe(recipe.model_copy(update={"model": recipe.model.reopened(model)})))
        saved_step = max(run.checkpoints.steps(), default=None)
        checkpoint = None if saved_step is None else run.checkpoints.path(saved_step)
        policy, reference = _load_weights(recipe, run.adopt_start(model), checkpoint)
        if recipe.model.share_prompts and not policy.network.shares_prompts and not recipe.objective.estimator.denoises:
            display.note("Prompts cannot be shared exactly in this architecture, so its rows are computed separately.")

        progress = Progress()
        coordinator = Coordinator(recipe.curriculum.build(problems, recipe.seed))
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


def _load_problems(recipe: Recipe, display: Display) -> tuple[Sequence[Problem], Sequence[Problem]]:
    """The training problems, and the held-out ones that the run evaluates."""
    problems = recipe.task.problems("train")
    if not problems:
        raise EtudeError(f"The task {recipe.task.name} has no training rows. Give some with task.train.")
    if recipe.objective.supervised and problems[0].solution is None:
        raise EtudeError(f"{recipe.objective.name} needs worked solutions, and the rows of this task have none.")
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
        return load_policy(recipe.model.reopened(str(name)), derive_seed(recipe.seed, "weights"))

    if checkpoint is None:
        policy = load(start)
        return policy, policy.copy_weights() if recipe.objective.needs_reference else None
    reference = load(start).copy_weights() if recipe.objective.needs_reference else None
    return load(checkpoint), reference
