"""The model being trained: a network, its text format, and the weights that may change."""

import copy
import functools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.core.views import View
from etude.models.codec import TokenizerCodec
from etude.models.cpu import pack_for_decoding
from etude.models.network import Network
from etude.models.readout import Scores, read_out
from etude.models.source import ADAPTATION_FILE


class Policy:
    def __init__(
        self,
        network: Network,
        codec: TokenizerCodec,
        adapter: PeftModel | None,
        dtype: torch.dtype,
        adapted_block_size: int | None = None,
    ) -> None:
        self.network = network
        self.codec = codec
        self.adapter = adapter
        self.dtype = dtype
        """Of matrix work. Trained weights are float32 whatever it is."""
        self._adapted_block_size = adapted_block_size
        self.device = next(network.module.parameters()).device
        self.trained = {name: weight for name, weight in network.module.named_parameters() if weight.requires_grad}

    def score(self, views: Sequence[View]) -> list[Scores]:
        """Scores views in one pass, under the weights that the policy holds now."""
        # An adapter casts its own weights, and its base is held in `dtype` already.
        casts_weights = self.adapter is None and self.dtype is not torch.float32
        with torch.autocast(self.device.type, torch.bfloat16, enabled=casts_weights):
            return read_out(self.network, self.network.read(views), views, frozen_head=self.adapter is not None)

    def checkpoint_activations(self, share: float = 1.0) -> None:
        """Has the first layers recomputed. By the time the backward pass reaches them, the others' memory is free."""
        layers = list(self.network.layers())
        # transformers' own switch acts only in training mode, which would turn dropout on.
        for layer in layers[: math.ceil(share * len(layers))]:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def copy_weights(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.trained.values()]

    @contextmanager
    def holding(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Puts weights from `copy_weights` in place of the trained ones for a while."""
        own = [weight.data for weight in self.trained.values()]
        try:
            self._hold(weights)
            yield
        finally:
            self._hold(own)

    def save(self, folder: Path) -> None:
        """Writes a folder that transformers, or for an adapter peft, opens."""
        self.codec.save(folder)
        if self.adapter is None:
            self.network.save(folder)
        else:
            self.adapter.save_pretrained(str(folder), save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # an empty model card
            if self._adapted_block_size:
                (folder / ADAPTATION_FILE).write_text(json.dumps({"block_size": self._adapted_block_size}))

    def _hold(self, weights: Sequence[Tensor]) -> None:
        for weight, data in zip(self.trained.values(), weights, strict=True):
            weight.data = data


class Snapshot:
    """A policy's network as a sampler reads it. Frozen weights are shared; trained ones are copies, in `dtype`."""

    def __init__(self, policy: Policy) -> None:
        self._sources = list(policy.trained.values())
        self._copies = [nn.Parameter(weight.detach().to(policy.dtype, copy=True), False) for weight in self._sources]
        module = policy.network.module
        kept = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        copied = dict(zip(map(id, self._sources), self._copies, strict=True))
        self.network = copy.deepcopy(policy.network, kept | copied)
        linear = (layer for layer in self.network.module.modules() if type(layer) is nn.Linear)
        frozen = {id(weight) for weight in module.parameters() if not weight.requires_grad}
        pack_for_decoding([layer for layer in linear if id(layer.weight) in frozen])

    @torch.no_grad()
    def refresh(self) -> None:
        for target, source in zip(self._copies, self._sources, strict=True):
            target.copy_(source)
