"""Joins a loaded model to its sampler, its task and its block schedule."""

from collections.abc import Callable

from etude.blocks.planner import Planner
from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Sampler
from etude.episodes.episodes import Episodes
from etude.models.diffusion.lexicon import ModelLexicon
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy
from etude.sampling.diffusion.engine import check_decoding
from etude.tasks.task import Task
from etude.workflows.opening import run_of

_FREE = ("size", "b1")
"""Settings that a learnt state does not depend on."""


def episodes_by(
    sampler: Sampler, task: Task, policy: Policy, decoding: Decoding, blocks: Schedule, seed: int
) -> Episodes:
    own = own_blocks(policy, decoding)
    return Episodes(task, policy.codec, sampler, blocks.build(ModelLexicon(policy), seed), own)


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
