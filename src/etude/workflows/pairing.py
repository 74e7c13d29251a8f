"""Fits settings to the kind of model, and refuses by name those that cannot work with it."""

from etude.blocks.named.fixed import Fixed
from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.protocols import Sampler
from etude.episodes.episodes import Episodes
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy
from etude.sampling.diffusion.engine import check_decoding
from etude.sampling.local import local_sampler
from etude.tasks.task import Task
from etude.workflows.planning import build_planner


def refuse_unless_diffusion(denoises: bool, decoding: Decoding, blocks: Schedule) -> None:
    keys = [f"sampling.{key}" for key in decoding.diffusion_keys()] + ["blocks"] * (blocks != Fixed())
    if keys and not denoises:
        raise EtudeError(f"{', '.join(keys)}: only a diffusion model uses this, and the model is autoregressive.")


def local_episodes(
    task: Task, policy: Policy, decoding: Decoding, blocks: Schedule, batch_size: int, seed: int = 0
) -> Episodes:
    return episodes_by(local_sampler(policy, batch_size), task, policy, decoding, blocks, seed)


def episodes_by(
    sampler: Sampler, task: Task, policy: Policy, decoding: Decoding, blocks: Schedule, seed: int
) -> Episodes:
    own_blocks = None
    if isinstance(policy.network, DiffusionNetwork):
        check_decoding(policy.network, decoding)
        own_blocks = BlockPlan(policy.network.block_size)
    planner = build_planner(blocks, policy, seed)
    return Episodes(task, policy.codec, sampler, planner, own_blocks)
