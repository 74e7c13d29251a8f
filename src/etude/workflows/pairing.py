"""Fits settings to the kind of model, and refuses by name those that cannot work with it."""

from etude.blocks.named.fixed import Fixed
from etude.blocks.schedule import Schedule
from etude.core.blocks import BlockPlan
from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.episodes.single_turn import Episodes
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy
from etude.sampling.diffusion.engine import check_decoding
from etude.sampling.local import local_sampler
from etude.tasks.task import Task


def refuse_unless_diffusion(denoises: bool, decoding: Decoding, blocks: Schedule) -> None:
    keys = [f"sampling.{key}" for key in decoding.diffusion_keys()] + ["blocks"] * (blocks != Fixed())
    if keys and not denoises:
        raise EtudeError(f"{', '.join(keys)}: only a diffusion model uses this, and the model is autoregressive.")


def local_episodes(task: Task, policy: Policy, decoding: Decoding, blocks: Schedule, batch_size: int) -> Episodes:
    own_blocks = None
    if isinstance(policy.network, DiffusionNetwork):
        check_decoding(policy.network, decoding)
        own_blocks = BlockPlan(policy.network.block_size)
    return Episodes(task, policy.codec, local_sampler(policy, batch_size), blocks, own_blocks)
