"""A model as a block schedule sees it."""

from dataclasses import dataclass

import torch

from etude.core.blocks import Vector
from etude.core.records import Tokens
from etude.models.diffusion.network import DiffusionNetwork
from etude.models.policy import Policy


@dataclass(frozen=True)
class ModelLexicon:
    policy: Policy

    def token(self, text: str) -> int | None:
        spelt, stop = map(self.policy.renderer.encode_answer, (text, ""))
        return spelt[0] if len(spelt) == len(stop) + 1 and self.decode(spelt) == text else None

    def tokens_ending(self, text: str) -> frozenset[int]:
        every = range(self.policy.network.vocabulary)
        return frozenset(token for token in every if self.decode((token,)).endswith(text))

    def decode(self, tokens: Tokens) -> str:
        return self.policy.renderer.decode(tokens)

    @torch.no_grad()
    def embed(self, tokens: Tokens) -> Vector:
        network = self.policy.unsharded
        assert isinstance(network, DiffusionNetwork)
        embeddings = network.module.model.embed_tokens(torch.tensor(tokens, device=network.device))
        mean: Vector = embeddings.float().mean(0).cpu().double().numpy()
        return mean
