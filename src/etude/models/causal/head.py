"""Runs a causal LM's own head on given hidden states.

Architectures scale, cap, normalise or trim their logits inside `forward`, each in its own way. Calling that `forward`
with the body left out gets all of them right without a table of cases.
"""

import copy
from typing import Any

from torch import Tensor, nn


class _BodyOutput:
    def __init__(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> None:
        self.last_hidden_state = inputs_embeds

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None  # caches, attentions, router logits


def without_body(module: nn.Module, body_name: str) -> nn.Module:
    """A twin of `module`, on the same weights, whose body and its wrappers return their `inputs_embeds`."""
    twin = copy.copy(module)
    if body_name:
        name, _, rest = body_name.partition(".")
        child = without_body(module.get_submodule(name), rest)
        child.forward = _BodyOutput
        twin._modules = {**module._modules, name: child}
    return twin
