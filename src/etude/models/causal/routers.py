"""The routers of a mixture of experts, held still so that the sampler and the trainer choose the same experts."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.errors import EtudeError

ROUTERS = ("gate", "router")


def freeze_routers(module: nn.Module) -> None:
    """They get no gradient, and compute in float32 whatever the rest does. A shared expert's gate still trains."""
    mixtures = (block for block in module.modules() if hasattr(block, "experts"))
    routers = [child for block in mixtures for name, child in block.named_children() if name in ROUTERS]
    if not routers:
        raise EtudeError(f"model.freeze_router would do nothing: etude finds no router in {type(module).__name__}.")
    for router in routers:
        router.float().requires_grad_(False)
        router.forward = functools.partial(_in_float32, router)


def _in_float32(router: nn.Module, states: Tensor, *arguments: Any, **options: Any) -> Any:
    with torch.autocast(states.device.type, enabled=False):
        return type(router).forward(router, states.float(), *arguments, **options)
