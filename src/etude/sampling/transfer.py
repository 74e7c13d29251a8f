"""Takes a step's few numbers to the device, without waiting for the work that is queued there."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def send(values: ArrayLike, device: torch.device) -> Tensor:
    """`torch.tensor(values, device=device)` would wait."""
    on_host = torch.tensor(values)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)
