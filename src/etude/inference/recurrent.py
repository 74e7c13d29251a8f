"""Hands a hybrid model's convolutions and linear attention their states, from the slots of a `KVCache`."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from etude.inference.kv_cache import Pool


class RecurrentStates(Cache):
    """transformers' cache for one pass. A new sequence's states are zeros, which these layers take as no past.

    A recurrent state is read and written layer by layer, so that the batch's states are never all held twice.
    """

    def __init__(self, pool: Pool, slots: Tensor) -> None:
        super().__init__(layers=[])
        self._pool, self._slots = pool, slots
        self._convolutions: dict[tuple[int, int], Tensor] = {}

    def save(self) -> None:
        """Call it after the pass. A layer may have changed its convolution's state in place."""
        for layer, state in self._convolutions.items():
            self._write(("convolution", *layer), state)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        if (layer_idx, state_idx) not in self._convolutions:
            if (state := self._read(("convolution", layer_idx, state_idx))) is None:
                return None
            self._convolutions[layer_idx, state_idx] = state
        return self._convolutions[layer_idx, state_idx]

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Tensor:
        if (past := self.get_conv_state(layer_idx, state_idx)) is None:
            past = conv_states.new_zeros(*conv_states.shape[:-1], kwargs["conv_kernel_size"])
        whole = torch.cat([past, conv_states], dim=-1)
        self._convolutions[layer_idx, state_idx] = whole[..., -past.shape[-1] :].clone()
        return whole

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._read(("recurrence", layer_idx, state_idx))

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        self._write(("recurrence", layer_idx, state_idx), recurrent_states)
        return recurrent_states

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states  # the pass's layout stores them

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return layer_idx is not None and self._pool.get(("convolution", layer_idx, state_idx or 0)) is not None

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Positions are given to the model, which need not count."""

    def _read(self, name: tuple[str, int, int]) -> Tensor | None:
        """None only in the runner's first pass, which shows what states the model has."""
        stored = self._pool.get(name)
        return None if stored is None else stored.index_select(0, self._slots)

    def _write(self, name: tuple[str, int, int], state: Tensor) -> None:
        stored = self._pool.tensor(name, state.shape[1:], state.dtype, state.device)
        stored.index_copy_(0, self._slots, state.to(stored.dtype))
