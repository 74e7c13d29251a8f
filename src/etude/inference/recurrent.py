"""Hands a hybrid model's convolutions and linear attention their states, from the slots of a `KVCache`."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, LinearAttentionLayer

from etude.inference.kv_cache import Pool


class RecurrentStates(Cache):
    """transformers' cache for one pass. A new sequence's states are zeros, which these layers take as no past."""

    def __init__(self, pool: Pool, slots: Tensor, layers: int) -> None:
        self._layers = [_Layer(pool, slots, layer) for layer in range(layers)]
        super().__init__(layers=[*self._layers])

    def save(self) -> None:
        """Call it after the pass. A layer may have changed its convolution's state in place."""
        for layer in self._layers:
            for index, state in layer.conv_states.items():
                layer.stored_convolutions.write(index, state)

    def spoil(self) -> bool:
        """Sets the recurrent states to NaN, to see whether a pass reads them. Returns whether there are any."""
        stored = [layer.recurrent_states for layer in self._layers if layer.recurrent_states.has(0)]
        for states in stored:
            states.write(0, states[0] * torch.nan)
        return bool(stored)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states  # the pass's layout stores them

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0  # positions are given to the model, which need not count


class _Stored:
    """One kind of state of one layer. It is read when it is used, so that a batch's states are not all held twice."""

    def __init__(self, pool: Pool, slots: Tensor, name: str) -> None:
        self._pool, self._slots, self._name = pool, slots, name

    def has(self, index: int) -> bool:
        """False only in the runner's first pass, which shows what states the model has."""
        return self._pool.get((self._name, index)) is not None

    def __getitem__(self, index: int) -> Tensor | None:
        stored = self._pool.get((self._name, index))
        return None if stored is None else stored.index_select(0, self._slots)

    def write(self, index: int, state: Tensor) -> None:
        stored = self._pool.tensor((self._name, index), state.shape[1:], state.dtype, state.device)
        stored.index_copy_(0, self._slots, state.to(stored.dtype))


class _Layer(LinearAttentionLayer):
    record_past = False

    def __init__(self, pool: Pool, slots: Tensor, layer: int) -> None:
        self.stored_convolutions = _Stored(pool, slots, f"convolution {layer}")
        self.recurrent_states: Any = _Stored(pool, slots, f"recurrence {layer}")
        self.has_previous_state = {0: self.stored_convolutions.has(0)}
        self.conv_states: dict[int, Any] = {0: self.stored_convolutions[0]} if self.has_previous_state[0] else {}

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **kwargs: Any
    ) -> Tensor:
        if not self.has_previous_state[state_idx]:
            size = conv_kernel_size or conv_states.shape[-1]
            self.conv_states[state_idx] = conv_states.new_zeros(*conv_states.shape[:-1], size)
        past = self.conv_states[state_idx]
        whole = torch.cat([past, conv_states], dim=-1)
        past.copy_(whole[..., -past.shape[-1] :])
        return whole

    def update_recurrent_state(
        self, recurrent_states: Tensor | list[Tensor], state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        if not isinstance(recurrent_states, Tensor):  # the probe then keeps this model off the pages
            raise TypeError("A slot holds one tensor for each state.")
        self.recurrent_states.write(state_idx, recurrent_states)
        return recurrent_states

    def increase_count(self, state_idx: int) -> None:
        """Nothing reads the count."""
