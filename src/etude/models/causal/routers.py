"""Two ways to have a mixture's sampler and trainer choose the same experts: frozen routers, and replayed choices."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from etude.core.errors import EtudeError
from etude.core.records import Tokens
from etude.core.replay import Experts

ROUTERS = ("gate", "router")


def _routers(module: nn.Module) -> list[nn.Module]:
    mixtures = (block for block in module.modules() if hasattr(block, "experts"))
    return [child for block in mixtures for name, child in block.named_children() if name in ROUTERS]


def freeze_routers(module: nn.Module) -> None:
    """They get no gradient, and compute in float32 whatever the rest does. A shared expert's gate still trains."""
    if not (routers := _routers(module)):
        raise EtudeError(f"model.freeze_router would do nothing: etude finds no router in {type(module).__name__}.")
    for router in routers:
        router.float().requires_grad_(False)
        router.forward = functools.partial(_in_float32, router)


def _in_float32(router: nn.Module, states: Tensor, *arguments: Any, **options: Any) -> Any:
    with torch.autocast(states.device.type, enabled=False):
        return type(router).forward(router, states.float(), *arguments, **options)


def routed_layers(layers: Iterable[nn.Module]) -> list[int]:
    """The numbers of those that have a router."""
    return [number for number, layer in enumerate(layers) if _routers(layer)]


def hook_routers(layers: Iterable[nn.Module]) -> int:
    """Makes each layer take a `choices` argument that overrides its router. Returns the number of routers.

    As an argument, the choices are still at hand when the backward pass computes a layer again.
    """
    routed = [(layer, router) for layer in layers for router in _routers(layer)[:1] if hasattr(router, "weight")]
    for index, (layer, router) in enumerate(routed):
        layer.forward = functools.partial(_hooked_forward, layer.forward, router, index)
    return len(routed)


class Choices:
    """The experts chosen in one pass: those that are given, and the routers' own elsewhere."""

    def __init__(self, routers: int, given: Tensor | None) -> None:
        """`given` is [rows, tokens, routers * chosen], and -1 where the router is to choose."""
        self._routers = routers
        self._given = None if given is None else given.flatten(0, 1).unflatten(1, (routers, -1))
        self._made: dict[int, Tensor] = {}

    def choose(self, router: int, own: Tensor) -> Tensor:
        """The experts to use, where a router would choose its `own`. Both are [tokens, chosen]."""
        if self._given is not None:
            own = torch.where(self._given[:, router] < 0, own, self._given[:, router])
        self._made[router] = own
        return own

    def made(self) -> Tensor:
        """[tokens, routers * chosen]"""
        if len(self._made) < self._routers:
            raise EtudeError("model.replay_routing needs routers that choose by top-k, and this model's do not.")
        return torch.cat(list(self._made.values()), dim=1).short()


class _TopK(TorchFunctionMode):
    """Replaces the result of a router's top-k. The weights, and so the gradient, still come from its own formula."""

    def __init__(self, choose: Callable[[Tensor], Tensor], experts: int) -> None:
        super().__init__()
        self._choose, self._experts = choose, experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, Tensor.topk) and args[0].shape[1:] == (self._experts,):  # not a choice of groups
            chosen = self._choose(result.indices)
            return type(result)((args[0].gather(1, chosen), chosen))
        return result


def _hooked_forward(
    forward: Callable[..., Any],
    router: Any,
    index: int,
    *arguments: Any,
    choices: Choices | None = None,
    **options: Any,
) -> Any:
    if choices is None:
        return forward(*arguments, **options)
    own = router.forward

    def choose(*arguments: Any, **options: Any) -> Any:
        with _TopK(functools.partial(choices.choose, index), len(router.weight)):
            return own(*arguments, **options)

    router.forward = choose
    try:
        return forward(*arguments, **options)
    finally:
        router.forward = own


def as_bytes(experts: Tensor) -> Experts:
    """From [tokens, routers * chosen]."""
    return tuple(token.tobytes() for token in experts.cpu().numpy())


class RoutedTokens:
    """Numbers each pair of a token and its experts, so that sequences share only what was also routed alike."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, bytes], int] = {}

    def number(self, prompt: Tokens, rest: Tokens, experts: Experts) -> tuple[Tokens, Tokens]:
        pairs = zip(prompt + rest, itertools.chain(experts, itertools.repeat(b"")), strict=False)
        numbers = tuple(self._numbers.setdefault(pair, len(self._numbers)) for pair in pairs)
        return numbers[: len(prompt)], numbers[len(prompt) :]

    def resolve(self, numbers: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens that a tensor of numbers stands for, and the experts that `Choices` is to be given."""
        tokens, experts = zip(*self._numbers, strict=True)
        free = b"\xff" * max(map(len, experts))
        table = np.frombuffer(bytearray().join(each or free for each in experts), np.int16)
        given = torch.from_numpy(table).view(len(tokens), -1).to(numbers.device)[numbers] if free else None
        return numbers.new_tensor(tokens)[numbers], given
