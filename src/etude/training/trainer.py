"""Starts or resumes a training run: checks what can be checked, loads the rest, and hands over to the loop."""

import gc
import itertools
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor

from etude.config.components import Component
from etude.core.distributed import ProcessGroup
from etude.core.errors import EtudeError
from etude.core.protocols import Sampler, Stateful
from etude.core.randomness import derive_seed
from etude.core.records import Problem
from etude.core.sequences import spread
from etude.core.wording import counted
from etude.curricula.coordinator import Coordinator
from etude.inference.remote.job import Job
from etude.launch.interruption import Interruption
from etude.launch.processes import join_process_group
from etude.learner.learner import Learner
from etude.learner.teachers import LocalTeacher, ServedTeacher, find_teacher
from etude.models.causal.linear_attention import slow_kernels_warning
from etude.models.hardware import choose_device, choose_dtype, is_out_of_memory
from etude.models.loading import denoises, has_uniform_noise, load_policy, reopened, with_saved_targets
from etude.models.policy import Policy
from etude.models.sharding import Sharding
from etude.models.source import model_fingerprint, pinned
from etude.report.history import periods_of
from etude.report.terminal import TrainingDisplay
from etude.rollout import heldout
from etude.rollout.compatibility import idle_warnings, refuse_before_loading
from etude.rollout.loading import NoSampler, make_builder, make_sampler
from etude.runs.checkpoints import OPTIMIZER
from etude.runs.run import HELD_OUT_ROWS, TRAINING_ROWS, Change, RunFolder, locate_model
from etude.runs.user_code import code_digests
from etude.tasks.problems import fingerprint, overlap
from etude.training.checkpointer import Checkpointer
from etude.training.logger import Mllog, RunLogger
from etude.training.loop import Loop
from etude.training.pipeline import Pipeline
from etude.training.planning import MemoryPlan, hardware_for, plan_memory
from etude.training.progress import Progress
from etude.training.recipe import Recipe


def plan(recipe: Recipe, run: RunFolder, download: bool = True) -> Recipe:
    """The recipe, fitted to its model. It refuses whatever can be seen to fail before weights are loaded."""
    on_cpu = choose_device(recipe.model.device).type == "cpu"
    for stage in (*(recipe.stages or {}).values(), recipe):
        stage.task.check()
        stage.curriculum.check()
        if stage.mllog:
            stage.mllog.check()
        is_for_cluster = stage.servers and stage.servers.vllm and stage.servers.vllm.nodes
        if stage.servers and (download or not is_for_cluster):  # such a job can be planned on any machine
            stage.servers.check(0 if on_cpu else stage.max_lag)
    model = reopened(recipe.model, run.starting_model(recipe.model.name))
    if download or model.scratch or model.adapt_block_size or Path(model.name).is_absolute():
        recipe = recipe.suited_to(denoises(model), has_uniform_noise(model))
        run.check(recipe)
    return recipe


def describe(recipe: Recipe, processes: int = 1) -> str:
    model = recipe.model
    device = choose_device(model.device)
    dtype = str(choose_dtype(model.dtype, device)).removeprefix("torch.")
    place = f"{processes} {device} processes" if processes > 1 else device
    trained = f"LoRA of rank {model.lora.rank}" if model.lora else "all weights"
    batch = f"{counted(recipe.prompts_per_step, 'prompt')} x {counted(recipe.group_size, 'completion')}"
    if grow := recipe.curriculum.grow:
        size = recipe.group_size
        batch = f"about {recipe.prompts_per_step * size:,} completions, in groups of {grow.start} to {size}"
    return (
        f"{recipe.objective.name} on {recipe.task.name}: {counted(recipe.steps, 'step')} of {batch}. "
        f"{model.name or 'A new model'}, {trained}, on {place} in {dtype}."
    )


def train(recipe: Recipe, run: RunFolder, quiet: bool = False) -> ProcessGroup:
    """Under torchrun, or `processes.launch`, every process calls this alike. Returns their process group."""
    ranks = join_process_group(recipe.model.device)
    try:
        Trainer(plan(recipe, run), run, ranks, quiet or not ranks.is_leader).train(recipe.model.name)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise EtudeError(
            "The device ran out of memory outside a training pass. Lower sampler_batch, and the run resumes; "
            "--dry-run shows what else takes memory."
        ) from error
    return ranks


class Trainer:
    """Sets up one run, or one of its stages, and runs its `Loop`."""

    def __init__(self, recipe: Recipe, run: RunFolder, ranks: ProcessGroup, quiet: bool) -> None:
        self.recipe, self.run, self.ranks, self.quiet = recipe, run, ranks, quiet
        self.display = TrainingDisplay(recipe.steps, quiet)

    def train(self, model: str) -> None:
        """Trains `model` through the recipe's unfinished stages, and then by the recipe itself."""
        recipe, run, ranks, display = self.recipe, self.run, self.ranks, self.display
        if recipe.servers and recipe.blocks.embeds and recipe.is_sharded and ranks.size > 1:
            raise EtudeError(
                f"The schedule {recipe.blocks.name} reads the model's embeddings, which no process holds whole when a "
                "sharded model samples on servers. Set parallel.shard=false, or remove servers."
            )
        with ExitStack() as stack:
            ranks.on_leader(lambda: stack.enter_context(run.claim(recipe)))
            self.recipe = run.as_begun(recipe)
            loop = self._begin(model)
            stack.enter_context(display)
            ranks.on_leader(lambda: stack.enter_context(self.recipe.trackers.following(run, display)))
            display.start(loop.progress.step, periods_of(run)[-1].steps)
            loop.pipeline.interruption.run(loop.train())

    def _begin(self, model: str) -> Loop:
        """Checks the data and the code against the run's folder, loads the loop, and then records the start there."""
        recipe, run, ranks = self.recipe, self.run, self.ranks
        problems, held_out = self._load_problems()
        coordinator = recipe.curriculum.start(problems, recipe.seed, recipe.group_size)
        data = {TRAINING_ROWS: fingerprint(problems), HELD_OUT_ROWS: fingerprint(held_out)}
        if any(other != data for other in ranks.gather(data)):
            raise EtudeError("The processes read different rows. Give every machine the same files.")
        if not run.has_begun:
            self._refuse_pairings(run.starting_model(model), problems)
        if recipe.stages and not run.has_begun:
            model = self._train_stages(recipe.stages, model)

        logger = RunLogger(run, ranks, self.display, Mllog(recipe, run, ranks, len(problems), len(held_out)))
        start = ranks.on_leader(lambda: pinned(run.adopt_start(model)))
        earlier_steps = ranks.on_leader(lambda: run.earlier_steps(model))
        if earlier_steps:  # the model comes from another run, whose first prompts would otherwise be repeated
            seed = derive_seed(recipe.seed, "draws after", earlier_steps)
            coordinator = recipe.curriculum.start(problems, seed, recipe.group_size)
        facts = {"earlier_steps": earlier_steps, "pinned_model": "" if Path(start).is_absolute() else start}
        if start not in ("", str(run.start)) and (recipe.model.lora or recipe.objective.needs_reference):
            data["the starting model"] = ranks.on_leader(lambda: model_fingerprint(start))  # checkpoints do not hold it
        teacher = None
        if settings := recipe.objective.teacher:
            location = ranks.on_leader(lambda: settings.name and pinned(run.teacher(settings.name)))
            teacher = find_teacher(settings, location, reopened(recipe.model, start), recipe.sampling.temperature)
            facts["pinned_teacher"] = "" if Path(location).is_absolute() else location
            data["the teacher"] = ranks.on_leader(teacher.fingerprint)
        run.check_data(data)
        ranks.on_leader(lambda: run.note_move(recipe))
        saved_step = ranks.on_leader(run.resumable_step)
        components = {key: value for key, value in recipe if isinstance(value, Component)}
        code = ranks.on_leader(lambda: {key: code_digests(component) for key, component in components.items()})
        changes = ranks.on_leader(lambda: run.changes_at(saved_step or 0, recipe, code))

        self.display.note(describe(recipe.model_copy(update={"model": reopened(recipe.model, start)}), ranks.size))
        loop = self._load_loop(start, saved_step, problems, held_out, coordinator, logger, teacher)
        if changes and saved_step is not None:
            self._record_changes(loop, changes)
        ranks.on_leader(lambda: run.begin(recipe.to_table(), data, code=code, **facts))
        ranks.on_leader(lambda: run.rewind(loop.progress.step, loop.progress.evaluated_step))
        return loop

    def _load_problems(self) -> tuple[Sequence[Problem], Sequence[Problem]]:
        """The training problems, and the held-out ones that the run evaluates."""
        recipe, task = self.recipe, self.recipe.task
        problems = task.problems("train")
        if not problems:
            raise EtudeError(f"The task {task.name} has no training rows. Give some with task.train.")
        if not recipe.objective.supervised:
            for problem in spread(problems, 100):
                task.check_judged(problem)
        elif unsolved := next((problem for problem in problems if not task.transcript(problem)), None):
            row = unsolved.id if unsolved.confidential else f"{dict(unsolved.row)!r:.200}"
            raise EtudeError(f"{recipe.objective.name} needs a worked solution for every row, and this has none: {row}")
        if not recipe.eval:
            return problems, []
        held_out = task.problems("test")
        if not held_out and recipe.eval.target:
            raise EtudeError("eval.target needs held-out rows to be measured on. Give some with task.test.")
        if not held_out:
            self.display.note("The task has no held-out rows, so the run is not evaluated. Give some with task.test.")
        elif leaked := overlap(problems, held_out):
            self.display.warn(f"{len(leaked)} of the {len(held_out)} held-out problems are also in the training rows.")
        return problems, heldout.choose(held_out, recipe.eval.problems)

    def _refuse_pairings(self, start: str, problems: Sequence[Problem]) -> None:
        """Checks the later stages too, so that a mistake in one shows before the first is trained."""
        recipe = self.recipe
        for stage in (*list((recipe.stages or {}).values())[1:], recipe):
            tasks = [(stage.task, problems if stage.task == recipe.task else stage.task.problems("train"))]
            model = reopened(stage.model, start)
            refuse_before_loading(model, stage.sampling, [stage.blocks], tasks, stage.objective.needs)
            if recipe.stages:
                resumes = any(self.run.stage(name).checkpoints.steps() for name in recipe.stages)
                self._plan_memory(stage, start, tasks[0][1], resumes)
                if teacher := stage.objective.teacher:
                    find_teacher(teacher, locate_model(teacher.name), model, stage.sampling.temperature)

    def _train_stages(self, stages: Mapping[str, Recipe], model: str) -> str:
        """Returns the last stage's model."""
        self.ranks.on_leader(lambda: self.run.mark({}))
        for name, following in itertools.zip_longest(stages, list(stages)[1:]):
            folder = self.run.stage(name)
            if following and self.run.stage(following).has_begun:
                folder.check(stages[name], is_final=True)
            else:
                Trainer(stages[name], folder, self.ranks, self.quiet).train(model)
                gc.collect()  # frees that stage's model before the next loads
            model = str(folder.path)
        return model

    def _load_loop(
        self,
        start: str,
        saved_step: int | None,
        problems: Sequence[Problem],
        held_out: Sequence[Problem],
        coordinator: Coordinator,
        logger: RunLogger,
        teacher: LocalTeacher | ServedTeacher | None,
    ) -> Loop:
        """The loop as it was at the run's latest checkpoint, or at step 0. Writes nothing."""
        run, ranks, display = self.run, self.ranks, self.display
        memory = self._plan_memory(self.recipe, start, problems, resumes=bool(saved_step))
        display.note(str(memory))
        if not memory.is_roomy:
            display.warn("The memory may run out if rows grow that long.")
        recipe = memory.recipe
        policy, reference = self._load_weights(recipe, start, saved_step)
        memory.apply_to(policy)
        if saved_step and run.format == 1 and recipe.model.tool_format == "auto":
            self._check_former_tool_format(policy.renderer.tool_format, problems)
        if recipe.model.share_prompts and not policy.network.shares_prompts and not recipe.objective.estimator.denoises:
            display.note("Prompts cannot be shared exactly in this architecture, so its rows are computed separately.")
        if warning := slow_kernels_warning(policy.network.module, policy.device):
            display.warn(warning)

        versions_kept = recipe.max_lag if recipe.objective.needs_past_weights else 0
        budget = recipe.micro_batch_tokens
        scorer = teacher.load(budget, display.warn) if teacher else None
        learner = Learner(policy, recipe.optimizer, budget, reference, versions_kept, display.warn, scorer)
        interruption = Interruption(quiet=not ranks.is_leader)
        job = Job(
            run.path,
            start,
            display.note,
            display.warn,
            interruption.cancellable,
            training=recipe.sampling,
            replays_routing=recipe.model.replay_routing,
            lag=recipe.max_lag,
            pending_bytes=learner.optimizer.pending_bytes,
        )
        sampler: Sampler = NoSampler()
        if memory.has_sampler:
            sampler = make_sampler(policy, recipe.sampler_batch, recipe.servers, job, memory.cache_limit)
        builder = make_builder(policy, sampler, recipe.sampling, recipe.blocks, recipe.seed)
        for warning in idle_warnings(recipe.blocks, recipe.objective, policy, problems, recipe.sampling.max_tokens):
            display.warn(warning)

        progress = Progress()
        parts: dict[str, Stateful] = {"progress": progress, "draws": coordinator, "blocks": builder.planner}
        moving = {"reference": learner.reference} if recipe.objective.reference_sync else {}
        checkpointer = Checkpointer(
            run, ranks, policy, {OPTIMIZER: learner.optimizer, **moving}, parts, recipe.keep_checkpoints
        )
        if saved_step is not None:
            checkpointer.restore(saved_step)
            display.note(f"Resuming {run.path} after step {saved_step}.")
        pipeline = Pipeline(recipe, problems, coordinator, builder, ranks, interruption)
        return Loop(recipe, held_out, progress, pipeline, learner, checkpointer, logger, saved_step)

    def _plan_memory(self, recipe: Recipe, start: str, problems: Sequence[Problem], resumes: bool) -> MemoryPlan:
        """For the process with the least room, so that all choose alike."""
        ranks, machine = self.ranks, socket.gethostname()
        own = hardware_for(recipe, ranks.size, ranks.gather(machine).count(machine))
        return plan_memory(recipe, min(ranks.gather(own), key=lambda each: each.room), problems, start, resumes)

    def _load_weights(self, recipe: Recipe, start: str, saved_step: int | None) -> tuple[Policy, list[Tensor] | None]:
        """The policy to go on from and, if the objective needs them, its trained weights as they were at step 0."""
        model, ranks = recipe.model, self.ranks
        if saved_step is not None:
            model = with_saved_targets(model, str(self.run.checkpoints.path(saved_step)))

        def load(name: str | Path) -> Policy:
            sharding = None
            if ranks.size > 1 and recipe.is_sharded:
                sharding = Sharding(recipe.parallel, recipe.model, ranks)
            return load_policy(reopened(model, str(name)), derive_seed(recipe.seed, "weights"), ranks, sharding)

        if saved_step is None:
            policy = load(start)
            return policy, policy.copy_weights() if recipe.objective.needs_reference else None
        reference = load(start).copy_weights() if recipe.objective.needs_reference else None
        return load(self.run.checkpoints.path(saved_step)), reference

    def _check_former_tool_format(self, chosen: str, problems: Sequence[Problem]) -> None:
        """In a run of format 1, `auto` chose among three tool formats. A model must not go on in another."""
        if chosen in ("plain", "hermes", "qwen3_xml"):
            return
        environments, path = map(self.recipe.task.environment, problems[:: 1 + len(problems) // 100]), self.run.path
        if any(environment.tools and environment.limits for environment in environments):
            raise EtudeError(
                f"{path} was begun before model.tool_format=auto chose {chosen} for this model, so it cannot resume. "
                f"To go on from its weights, choose another --out, and set model.name={path} model.tool_format=plain."
            )

    def _record_changes(self, loop: Loop, changes: Sequence[Change]) -> None:
        """Called before the new settings and digests are stored, so that a start killed here finds them again."""
        progress = loop.progress
        self.ranks.on_leader(lambda: self.run.record(progress.step, changes))
        self.display.note(f"Changed after step {progress.step}: {', '.join(change['name'] for change in changes)}.")
        if any(change["affects_scores"] for change in changes):
            best_step = progress.best_step
            progress.forget_scores()
            loop.checkpointer.save(progress.step, best_step)
