"""Joins a loaded model to its sampler, its task and its block schedule."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from etude.blocks.named.fixed import Fixed
from etude.blocks.planner import Planner
from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.needs import NO_NEEDS, Needs
from etude.core.protocols import Sampler
from etude.core.records import Problem
from etude.inference.diffusion.engine import check_decoding
from etude.inference.run_settings import run_of
from etude.models.diffusion.lexicon import ModelLexicon
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.loading import denoises
from etude.models.outline import weightless_policy
from etude.models.policy import Policy
from etude.models.settings import InferenceSettings
from etude.objectives.objective import Objective
from etude.rollout.builder import RolloutBuilder, teacher_prompt
from etude.rollout.conversation import EpisodeFormat
from etude.tasks.task import Task

_FREE = ("size", "b1")
"""Settings that a learnt state does not depend on."""


def episodes_by(
    sampler: Sampler, task: Task, policy: Policy, decoding: Decoding, blocks: Schedule, seed: int
) -> RolloutBuilder:
    own = own_blocks(policy, decoding)
    return RolloutBuilder(task, policy.renderer, sampler, blocks.build(ModelLexicon(policy), seed), own)


def own_blocks(policy: Policy, decoding: Decoding) -> BlockPlan | None:
    """Those of a diffusion model, which is refused if it cannot decode in that way."""
    if not isinstance(policy.network, DiffusionNetwork):
        return None
    check_decoding(policy.network, decoding)
    return BlockPlan(policy.network.block_size)


def learnt_planner(blocks: Schedule, policy: Policy, model: str, warn: Callable[[str], None]) -> Planner:
    """A planner with what it had learnt by the checkpoint `model`."""
    planner = blocks.build(ModelLexicon(policy), 0)
    if not planner.state_dict():
        return planner
    run = run_of(model)
    if not run or (trained := run.config().get("blocks", {})).get("name") != blocks.name:
        warn(f"{blocks.name} has learnt nothing here: {model} is not a checkpoint of a run that trained with it.")
        return planner
    table = blocks.to_table()
    if changed := sorted(key for key in {*table, *trained} - {*_FREE} if table.get(key) != trained.get(key)):
        raise EtudeError(f"blocks.{changed[0]} differs from what {run.path} learnt its sizes with. Remove it.")
    step = next(step for step in run.checkpoints.steps() if run.checkpoints.path(step).samefile(model))
    try:
        planner.load_state_dict(run.checkpoints.state(step)["blocks"])
    except (KeyError, TypeError, ValueError) as error:
        raise run.checkpoints.damaged(step, error) from error
    return planner


# Refuses by name the choices that cannot work together, and warns of those that would do nothing.

PROBLEMS_TRIED = 2000


def refuse_unless_diffusion(denoises: bool, decoding: Decoding, blocks: Schedule) -> None:
    keys = [f"sampling.{key}" for key in decoding.diffusion_keys()] + ["blocks"] * (blocks != Fixed())
    if keys and not denoises:
        raise EtudeError(f"{', '.join(keys)}: only a diffusion model uses this, and the model is autoregressive.")


def refuse_before_loading(
    model: InferenceSettings,
    decoding: Decoding,
    schedules: Iterable[Schedule],
    tasks: Iterable[tuple[Task, Sequence[Problem]]] = (),
    needs: Needs = NO_NEEDS,
) -> None:
    """Tries the other choices on the model's architecture and tokenizer, without reading or downloading its weights."""
    is_diffusion, schedules = denoises(model), list(schedules)
    for blocks in schedules:
        refuse_unless_diffusion(is_diffusion, decoding, blocks)
    tried = [(task, problem) for task, problems in tasks for problem in _one_of_each_domain(problems)]
    environments = [(task, task.environment(problem)) for task, problem in tried]
    for task, environment in environments:
        if is_diffusion and environment.limits:
            raise EtudeError(f"The task {task.name} takes several turns, which a diffusion model cannot play.")

    policy = weightless_policy(model)
    own_blocks(policy, decoding)
    for blocks in schedules:
        if type(blocks).__module__.startswith("etude.") and not blocks.embeds:  # a user's may embed unannounced
            blocks.build(ModelLexicon(policy), seed=0)
    for _, environment in environments:
        EpisodeFormat(policy.renderer, environment)
    if needs.teacher_prompt:
        for _, problem in tried:
            teacher_prompt(problem, needs.teacher_prompt, policy.renderer, decoding.max_tokens)


def _one_of_each_domain(problems: Sequence[Problem]) -> Iterable[Problem]:
    """From all over the split, since the parts of a mix differ."""
    spread = (problems[place] for place in range(0, len(problems), 1 + len(problems) // PROBLEMS_TRIED))
    return {problem.domain: problem for problem in spread}.values()


def idle_warnings(
    blocks: Schedule, objective: Objective, policy: Policy, problems: Sequence[Problem], length: int
) -> Iterator[str]:
    """The reasons why a schedule will change nothing in training."""
    if warning := blocks.warning(problems, length):
        yield warning
    if isinstance(blocks, Fixed) and isinstance(policy.network, DiffusionNetwork):
        is_one_block = (blocks.size or policy.network.block_size) >= length
        if is_one_block and objective.estimator.has_teacher and not objective.needs.teacher_prompt:
            yield (
                f"{objective.name} will learn nothing: its teacher is shown later blocks, and the canvas is one block. "
                f"Set blocks.size below {length}, or give objective.estimator.teacher_prompt."
            )
    is_bidirectional = isinstance(policy.network, DiffusionNetwork) and not policy.network.block_causal
    if not is_bidirectional or not blocks.only_sets_sizes or blocks == Fixed():
        return
    if objective.needs.left_to_right:
        cause = "decodes left to right"
    elif objective.supervised and not isinstance(blocks, Fixed):
        cause = "decodes nothing"
    else:
        return
    yield (
        f"The schedule {blocks.name} changes nothing in training: {objective.name} {cause}, and the model's attention "
        "has no blocks. It only sets how evaluation decodes."
    )
