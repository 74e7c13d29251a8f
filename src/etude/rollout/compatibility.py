"""Refuses a model, task, schedule and objective that cannot work together, and warns of choices that do nothing."""

from collections.abc import Iterable, Iterator, Sequence

from etude.blocks.named.fixed import Fixed
from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.needs import NO_NEEDS, Needs
from etude.core.records import Problem
from etude.core.sequences import spread
from etude.inference.diffusion.engine import check_decoding
from etude.models.diffusion.lexicon import ModelLexicon
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.loading import denoises
from etude.models.outline import weightless_policy
from etude.models.policy import Policy
from etude.models.settings import InferenceSettings
from etude.objectives.objective import Objective
from etude.rollout.conversation import EpisodeFormat
from etude.rollout.needs import refuse_unmet, teacher_prompt
from etude.tasks.task import Task

PROBLEMS_TRIED = 2000
"""The most problems that are read to find one of each domain."""


def default_plan(policy: Policy, decoding: Decoding) -> BlockPlan | None:
    """A diffusion model's own blocks, or None for an autoregressive one. Refuses a decoding that the model lacks."""
    if not isinstance(policy.network, DiffusionNetwork):
        return None
    check_decoding(policy.network, decoding)
    return BlockPlan(policy.network.block_size)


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
    tried = []
    for task, problems in tasks:
        for problem in _one_of_each_domain(problems):
            refuse_unmet(needs, task, environment := task.environment(problem))
            tried.append((problem, environment))

    policy = weightless_policy(model)
    default_plan(policy, decoding)
    for blocks in schedules:
        if type(blocks).__module__.startswith("etude.") and not blocks.embeds:  # a user's may embed unannounced
            blocks.build(ModelLexicon(policy), seed=0)
    for problem, environment in tried:
        episode_format = EpisodeFormat(policy.renderer, environment)
        if needs.teacher_prompt:
            teacher_prompt(problem, needs.teacher_prompt, episode_format, decoding.max_tokens)


def _one_of_each_domain(problems: Sequence[Problem]) -> Iterable[Problem]:
    return {problem.domain: problem for problem in spread(problems, PROBLEMS_TRIED)}.values()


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
        f"While the objective is {objective.name}, the schedule {blocks.name} changes nothing in training: "
        f"{objective.name} {cause}, and the model's attention has no blocks. It only sets how evaluation decodes."
    )
