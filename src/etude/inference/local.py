"""Builds the in-process sampler for a policy."""

import functools

from etude.core.protocols import Sampler
from etude.inference.autoregressive import AutoregressiveEngine
from etude.inference.diffusion.engine import DenoisingEngine
from etude.inference.diffusion.runner import DenoisingRunner
from etude.inference.engine import LocalSampler
from etude.inference.model_runner import ModelRunner
from etude.inference.padded import PaddedEngine, check_padding
from etude.models.causal.network import CausalNetwork
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy, Snapshot


def local_sampler(policy: Policy, batch_size: int, cache_bytes: int | None = None) -> Sampler:
    """`cache_bytes` limits the paged cache. By default that is a share of the device's memory."""
    snapshot = Snapshot(policy)
    network = snapshot.network
    if isinstance(network, DiffusionNetwork):
        denoiser = DenoisingRunner(network, cache_bytes)
        return LocalSampler(snapshot, functools.partial(DenoisingEngine, denoiser, policy.renderer, batch_size))
    assert isinstance(network, CausalNetwork)
    if (runner := ModelRunner(network, cache_bytes)).start():
        return LocalSampler(snapshot, functools.partial(AutoregressiveEngine, runner, policy.renderer, batch_size))
    check_padding(network)
    return LocalSampler(snapshot, functools.partial(PaddedEngine, network, policy.renderer, batch_size))
