"""Two costs that only a CPU has: the system's page faults, and its matrix library's repacking of weights."""

import ctypes
import platform

import torch
from torch import Tensor, nn

LARGEST_PACKED_MODEL = 2**31
"""Bytes. A packed copy doubles what the frozen weights take, which a larger model cannot spare."""

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Has glibc reuse the activations' memory, where it would give it back and fault it in again on every pass."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


class _PackedLinear(nn.Linear):
    packed: Tensor

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.packed, self.bias, "none", [], "")
        return output


def pack_for_decoding(layers: list[nn.Linear]) -> None:
    """Lays frozen bfloat16 weights out as oneDNN reads them. It otherwise does so anew for every token."""
    layers = [layer for layer in layers if layer.weight.is_cpu and layer.weight.dtype is torch.bfloat16]
    is_supported = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if is_supported and sum(layer.weight.nbytes for layer in layers) <= LARGEST_PACKED_MODEL:
        for layer in layers:
            layer.__class__ = _PackedLinear
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 32)
