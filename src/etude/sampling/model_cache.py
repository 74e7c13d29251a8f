"""The model's own cache, for architectures whose state is more than keys and values, as with linear attention."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etude.core.errors import EtudeError
from etude.core.records import Tokens
from etude.models.causal.network import CausalNetwork
from etude.models.causal.probe import agree


class ModelCache:
    """Rows are padded on the left, as transformers' `generate` pads them. They leave at any time but join in waves."""

    def __init__(self, network: CausalNetwork) -> None:
        self._network = network
        self._device = network.module.device
        self._takes_positions = "position_ids" in inspect.signature(network.module.forward).parameters
        self._is_recurrent = set(getattr(network.config, "layer_types", None) or ()) == {"linear_attention"}
        self._cache: Any = None
        self._mask = torch.empty(0, 0)

    @property
    def admits(self) -> bool:
        return self._cache is None

    def add(self, prompts: Sequence[Tokens]) -> Tensor:
        distinct = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, distinct))
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in distinct], device=self._device)
        paddings = torch.tensor([width - len(prompt) for prompt in distinct], device=self._device)
        self._mask = (torch.arange(width, device=self._device) >= paddings[:, None]).long()
        states = self._run(tokens)
        rows = [distinct[prompt] for prompt in prompts]
        self.keep(rows)
        return states[rows]

    def keep(self, rows: Sequence[int]) -> None:
        if not rows:
            self._cache = None
            return
        index = torch.tensor(rows, device=self._device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]

    def advance(self, tokens: Tensor) -> Tensor:
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def _run(self, tokens: Tensor) -> Tensor:
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._network.run_body(
            tokens,
            attention_mask=self._mask[:, -tokens.shape[1] :] if self._is_recurrent else self._mask,
            cache=self._cache,
            use_cache=True,
            **({"position_ids": positions} if self._takes_positions else {}),
        )
        self._cache = getattr(output, "cache", None)
        states: Tensor = output.last_hidden_state
        return states[:, -1]


@torch.inference_mode()
def check_model_cache(network: CausalNetwork) -> None:
    """Refuses an architecture in which padding, or a neighbour's leaving, changes a row."""
    refusal = f"etude cannot sample from {type(network.module).__name__}"
    probe = network.probe
    short = [probe[start : start + 2] for start in range(6, 16, 2)]
    batched = ModelCache(network)
    try:
        batched.add([probe[:6], *short])
        batched.keep(range(1, len(short) + 1))
        states = batched.advance(torch.tensor(probe[: len(short)], device=network.module.device))
        unpadded = ModelCache(network).add([(*prompt, token) for prompt, token in zip(short, probe, strict=False)])
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise EtudeError(f"{refusal}: its cache does not work in a batch ({error}).") from error
    if not agree(states, unpadded, network.module.dtype):
        raise EtudeError(f"{refusal}: padding changes its results.")
