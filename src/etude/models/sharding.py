"""Spreads a model's weights over the processes, with FSDP2. Each layer is gathered only while it runs."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from etude.core.errors import EtudeError
from etude.core.settings import Settings
from etude.models import compat

Result = TypeVar("Result")


class Parallel(Settings):
    """How several processes divide the model. One process ignores it, and a run may resume with another."""

    shard: bool | None = None
    """Give each process a slice of the model. By default, when all weights train. An adapter is never sliced."""
    experts: int = Field(1, ge=1)
    """Divide each layer's experts among this many processes, and send the tokens to them."""


class Sharding:
    def __init__(self, device: torch.device, processes: int, expert_processes: int) -> None:
        if processes % expert_processes:
            raise EtudeError(f"parallel.experts is {expert_processes}, which does not divide {processes} processes.")
        self._mesh = init_device_mesh(device.type, (processes,))
        self.expert_mesh: DeviceMesh | None = None
        """`ep` holds different experts, and `efsdp` slices of the same ones. transformers also asks for a `tp`."""
        if expert_processes > 1:
            compat.silence_redistribution_advice()
            shape = (processes // expert_processes, expert_processes, 1)
            self.expert_mesh = init_device_mesh(device.type, shape, mesh_dim_names=("efsdp", "ep", "tp"))
        self._root: Any = None

    def apply(self, module: nn.Module, layers: Iterable[nn.Module], experts: Sequence[nn.Module] = ()) -> None:
        """Slices `module`, which may still be on the meta device, so that no process need ever hold it whole."""
        # FSDP2 warns of what an in-place change to a layer's output would do. Nothing makes one.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        units: list[Any] = []
        if self.expert_mesh:
            if not experts:
                raise EtudeError("parallel.experts needs a mixture of experts that transformers can divide. Remove it.")
            units += [fully_shard(each, mesh=self.expert_mesh["efsdp"]) for each in experts]
        units += [fully_shard(layer, mesh=self._mesh) for layer in layers]
        # The head runs in chunks after the body, as often as this process needs, so it stays gathered until then.
        self._root = fully_shard(_Host(module), mesh=self._mesh, reshard_after_forward=False)
        self._root.set_reduce_scatter_unused_params(True)  # an expert may get no token in one process
        for unit in (*units, self._root):
            unit.set_gradient_divide_factor(1.0)  # the learner divides the sum by the whole update's count
            unit.set_force_sum_reduction_for_comms(True)

    @torch.no_grad()
    def finish_loading(self, inspect: Callable[[], Result]) -> Result:
        """Runs a first pass, in which FSDP2 moves the shards once more. `inspect` may use the model during it."""
        result = self.run(inspect)
        self.release()
        return result

    def run(self, work: Callable[[], Result]) -> Result:
        """Does `work`, which passes through the layers. Every process must do as many such passes."""
        result: Result = self._root(work)
        return result

    def release(self) -> None:
        """Frees what stayed gathered after a pass that no backward pass follows."""
        self._root.reshard()


class _Host(nn.Module):
    """Makes any use of a module a forward pass, which is what torch's wrappers act on."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


def with_weights(module: nn.Module, weights: Mapping[str, Tensor], work: Callable[[], None]) -> None:
    """Does `work` while these tensors stand in for the module's own."""
    torch.func.functional_call(_Host(module), {f"module.{name}": each for name, each in weights.items()}, (work,))


def own_slice(tensor: Tensor) -> Tensor:
    """What this process holds of a tensor, on the same storage."""
    return data.to_local() if isinstance(data := tensor.detach(), DTensor) else data


def whole(tensor: Tensor) -> Tensor:
    return data.full_tensor() if isinstance(data := tensor.detach(), DTensor) else data


def sliced_like(model: Tensor, tensor: Tensor) -> Tensor:
    """A whole `tensor`, cut as `model` is, with no exchange between processes."""
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor


def placed_like(model: Tensor, part: Tensor) -> Tensor:
    """The inverse of `own_slice`."""
    if isinstance(model, DTensor):
        return DTensor.from_local(part, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
    return part


def split_by_slicing(weights: Iterable[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Those of which each process holds a slice, and those of which each holds a copy."""
    weights = list(weights)
    return [w for w in weights if isinstance(w, DTensor)], [w for w in weights if not isinstance(w, DTensor)]
