"""Joins a block schedule to a model, and to what a run has learnt for it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from etude.blocks.named.fixed import Fixed
from etude.blocks.planner import Planner
from etude.blocks.schedule import Schedule
from etude.core.errors import EtudeError
from etude.core.records import Problem
from etude.models.diffusion.lexicon import ModelLexicon
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy
from etude.objectives.objective import Objective
from etude.runs.lineage import is_checkpoint
from etude.runs.run import RunFolder

_FREE = ("size", "b1")
"""Settings that a learnt state does not depend on."""


def build_planner(blocks: Schedule, policy: Policy, seed: int = 0) -> Planner:
    return blocks.build(ModelLexicon(policy), seed)


def learnt_planner(blocks: Schedule, policy: Policy, model: str, warn: Callable[[str], None]) -> Planner:
    """A planner with what it had learnt by the checkpoint `model`."""
    planner = build_planner(blocks, policy)
    if not planner.state_dict():
        return planner
    run = RunFolder(Path(model).parent.parent)
    trained = run.config().get("blocks", {}) if is_checkpoint(model) and run.exists else {}
    if trained.get("name") != blocks.name:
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
