"""Starts or resumes a training run: checks what can be checked, loads the rest, and hands over to the loop."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from etude.core.errors import EtudeError
from etude.core.protocols import Stateful
from etude.core.randomness import derive_seed
from etude.core.records import Problem
from etude.curricula.coordinator import Coordinator
from etude.episodes.single_turn import Episodes
from etude.learner.learner import Learner
from etude.models.hardware import choose_device, choose_dtype
from etude.models.loading import load_policy
from etude.models.policy import Policy
from etude.report.terminal import Display, TrainingDisplay
from etude.runs.run import RunFolder
from etude.sampling.local import local_sampler
from etude.tasks.overlap import fingerprint, overlap
from etude.workflows import heldout
from etude.workflows.loop import Loop, Progress
from etude.workflows.recipe import Recipe
from etude.workflows.saving import Saver


def check(recipe: Recipe, run: RunFolder) -> str:
    """Refuses what can be seen to fail without a download, and describes the plan."""
    run.check(recipe.to_table())
    recipe.task.check()
    device = choose_device(recipe.model.device)
    dtype = str(choose_dtype(recipe.model.dtype, device)).removeprefix("torch.")
    trained = f"LoRA of rank {recipe.model.lora.rank}" if recipe.model.lora else "all weights"
    return (
        f"{recipe.objective.name} on {recipe.task.name}: {recipe.steps} steps of {recipe.prompts_per_step} prompts x "
        f"{recipe.group_size} completions. {recipe.model.name}, {trained}, on {device} in {dtype}."
    )


def train(recipe: Recipe, run: RunFolder, quiet: bool = False) -> None:
    display = TrainingDisplay(recipe.steps, quiet)
    display.note(check(recipe, run))
    with run.claim(recipe.to_table()):
        problems, held_out = _load_problems(recipe, display)
        data = {"training": fingerprint(problems), "held-out": fingerprint(held_out)}
        run.check_data(data)
        start = run.adopt_start(recipe.model.name)
        saved_step = max(run.checkpoints.steps(), default=None)
        policy, reference = _load_weights(
            recipe, start, None if saved_step is None else run.checkpoints.path(saved_step)
        )
        if recipe.model.share_prompts and not policy.network.shares_prompts:
            display.note("Prompts cannot be shared exactly in this architecture, so its rows are computed separately.")

        progress = Progress()
        coordinator = Coordinator(recipe.curriculum.build(problems, recipe.seed))
        learner = Learner(policy, recipe.optimizer, recipe.micro_batch_tokens, reference)
        parts: dict[str, Stateful] = {"progress": progress, "draws": coordinator}
        saver = Saver(run, policy, learner.optimizer, parts, recipe.keep_checkpoints)
        episodes = Episodes(recipe.task, policy.codec, local_sampler(policy, recipe.sampler_batch))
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
        return load_policy(recipe.model.model_copy(update={"name": str(name)}), derive_seed(recipe.seed, "adapter"))

    if checkpoint is None:
        policy = load(start)
        return policy, policy.copy_weights() if recipe.objective.needs_reference else None
    reference = load(start).copy_weights() if recipe.objective.needs_reference else None
    return load(checkpoint), reference
