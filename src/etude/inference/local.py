"""Builds the in-process sampler for a policy."""

import functools

from etude.core.protocols import Sampler
from etude.inference.autoregressive import AutoregressiveEngine
from etude.inference.diffusion.engine import DenoisingEngine
from etude.inference.model_cache import check_model_cache
from etude.inference.scheduler import Scheduler
from etude.models.causal.network import CausalNetwork
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy, Snapshot


def local_sampler(policy: Policy, batch_size: int) -> Sampler:
    snapshot = Snapshot(policy)
    network = snapshot.network
    if isinstance(network, DiffusionNetwork):
        return Scheduler(snapshot, functools.partial(DenoisingEngine, network, policy.renderer, batch_size))
    assert isinstance(network, CausalNetwork)
    if not network.shares_prompts:
        check_model_cache(network)
    return Scheduler(snapshot, functools.partial(AutoregressiveEngine, network, policy.renderer, batch_size))
