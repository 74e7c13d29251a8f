"""Refuses by name the choices that cannot work together, and warns of those that would do nothing."""

from collections.abc import Iterator, Sequence

from etude.blocks.named.fixed import Fixed
from etude.blocks.schedule import Schedule
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.records import Problem
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy
from etude.objectives.objective import Objective
from etude.tasks.task import Task

PROBLEMS_TRIED = 2000


def refuse_unless_diffusion(denoises: bool, decoding: Decoding, blocks: Schedule) -> None:
    keys = [f"sampling.{key}" for key in decoding.diffusion_keys()] + ["blocks"] * (blocks != Fixed())
    if keys and not denoises:
        raise EtudeError(f"{', '.join(keys)}: only a diffusion model uses this, and the model is autoregressive.")


def refuse_several_turns(task: Task, problems: Sequence[Problem]) -> None:
    """For a diffusion model. It tries problems from all over the split, since those of a mix differ."""
    for place in range(0, len(problems), 1 + len(problems) // PROBLEMS_TRIED):
        if task.environment(problems[place]).limits:
            raise EtudeError(f"The task {task.name} takes several turns, which a diffusion model cannot play.")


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
