"""Takes a step's few numbers to the device, without waiting for the work that is queued there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def send(values: Sequence[Any], device: torch.device) -> Tensor:
    """`torch.tensor(values, device=device)` would wait."""
    is_cuda = device.type == "cuda"
    return torch.tensor(values, pin_memory=is_cuda).to(device, non_blocking=is_cuda)
