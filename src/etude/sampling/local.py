"""Builds the in-process sampler for a policy."""

import functools

from etude.core.protocols import Sampler
from etude.models.causal.network import CausalNetwork
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy, Snapshot
from etude.sampling.autoregressive import AutoregressiveEngine
from etude.sampling.batcher import Batcher
from etude.sampling.diffusion.engine import DenoisingEngine
from etude.sampling.model_cache import check_model_cache


def local_sampler(policy: Policy, batch_size: int) -> Sampler:
    snapshot = Snapshot(policy)
    network = snapshot.network
    if isinstance(network, DiffusionNetwork):
        return Batcher(snapshot, functools.partial(DenoisingEngine, network, policy.codec, batch_size))
    assert isinstance(network, CausalNetwork)
    if not network.shares_prompts:
        check_model_cache(network)
    return Batcher(snapshot, functools.partial(AutoregressiveEngine, network, policy.codec, batch_size))
