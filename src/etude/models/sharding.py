"""Spreads a model's weights over the processes, with FSDP2. Each layer is gathered only while it runs."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pydantic import Field
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from etude.core.distributed import ProcessGroup
from etude.core.errors import EtudeError
from etude.core.settings import Settings
from etude.models import compat
from etude.models.causal.routers import freeze_routers
from etude.models.hardware import choose_device, choose_dtype
from etude.models.settings import ModelSettings

Result = TypeVar("Result")


class ParallelDims(Settings):
    """How several processes divide the model. One process ignores it, and a run may resume with another."""

    shard: bool | None = None
    """Give each process a slice of the model. By default, when all weights train. An adapter is never sliced."""
    replicas: int = Field(1, ge=1)
    """Keep this many sharded copies (HSDP), so that a layer is gathered among fewer processes, such as one node's."""
    tensor: int = Field(1, ge=1)
    """Divide each training pass among this many neighbouring processes, by attention heads and MLP columns."""
    experts: int = Field(1, ge=1)
    """Divide each layer's experts among this many processes, and send the tokens to them."""

    def check(self, processes: int) -> None:
        for key in ("tensor", "experts"):
            if processes > 1 and processes % (needed := self.replicas * getattr(self, key)):
                keys = [name for name in ("replicas", key) if getattr(self, name) > 1]
                product = " times ".join(f"parallel.{name}" for name in keys)
                raise EtudeError(f"{product} is {needed}, which does not divide {processes} processes.")


class Sharding:
    """The device meshes of one model, and FSDP2 on them.

    The processes are laid out as (replica, fsdp, tp) for most weights, and again as (replica, efsdp, ep) for experts.
    """

    def __init__(self, dims: ParallelDims, model: ModelSettings, ranks: ProcessGroup) -> None:
        dims.check(ranks.size)
        self.dims, self.ranks, self._model = dims, ranks, model
        device = choose_device(model.device)

        def meshes(outer: str, inner: str, size: int) -> tuple[DeviceMesh, DeviceMesh]:
            shape = (dims.replicas, ranks.size // (dims.replicas * size), size)
            mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", outer, inner))
            return mesh["replica", outer] if dims.replicas > 1 else mesh[outer], mesh[inner]

        self._mesh, self.tensor_mesh = meshes("fsdp", "tp", dims.tensor)
        self._expert_slices: DeviceMesh | None = None
        self.expert_mesh: DeviceMesh | None = None
        if dims.experts > 1:
            self._expert_slices, self.expert_mesh = meshes("efsdp", "ep", dims.experts)
        # A frozen base is held in the dtype of its matrix work already.
        dtype = None if model.lora else choose_dtype(model.dtype, device)
        self._precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        self._root: Any = None

    @property
    def layers_exchange(self) -> bool:
        """Whether a layer exchanges states as it runs, so that all processes must recompute the same layers."""
        return self.dims.tensor * self.dims.experts > 1

    def apply(self, module: nn.Module, layers: Iterable[nn.Module], experts: Sequence[nn.Module] = ()) -> None:
        """Slices `module`, which may still be on the meta device, so that no process need ever hold it whole."""
        # FSDP2 warns of what an in-place change to a layer's output would do. Nothing makes one.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        compat.silence_redistribution_advice()
        if self.expert_mesh and not experts:
            raise EtudeError("parallel.experts needs a mixture of experts that transformers can divide. Remove it.")
        if self.dims.tensor > 1 and not any(isinstance(weight, DTensor) for weight in module.parameters()):
            raise EtudeError("parallel.tensor needs an autoregressive model that transformers can divide. Remove it.")
        if self._model.freeze_router:
            freeze_routers(module)  # they stay whole, which keeps them in float32
        ignored = {weight for weight in module.parameters() if not weight.requires_grad}

        def slice_over(mesh: Any, unit: nn.Module, **options: Any) -> Any:
            place = functools.partial(_placement, slices=mesh.size(-1))
            return fully_shard(
                unit, mesh=mesh, shard_placement_fn=place, mp_policy=self._precision, ignored_params=ignored, **options
            )

        units = [slice_over(self._expert_slices, each) for each in experts]
        units += [slice_over(self._mesh, layer) for layer in layers]
        # The head runs in chunks after the body, as often as this process needs, so it stays gathered until then.
        self._root = slice_over(self._mesh, _Host(module), reshard_after_forward=False)
        if hasattr(self._root, "set_reduce_scatter_unused_params"):
            self._root.set_reduce_scatter_unused_params(True)  # an expert may get no token in one process
        elif not self._model.lora and _has_separate_experts(module):
            raise EtudeError("Sharding this model's experts needs torch 2.13. Upgrade it, or set parallel.shard=false.")
        for unit in (*units, self._root):
            unit.set_gradient_divide_factor(1.0)  # the learner divides the sum by the whole update's count
            unit.set_force_sum_reduction_for_comms(True)

    @torch.no_grad()
    def finish_loading(self, inspect: Callable[[], Result]) -> Result:
        """Runs a first pass, in which FSDP2 moves the shards once more. `inspect` may use the model during it."""
        if self._model.lora:  # FSDP2 settles the gradients' dtype now, from the weights that train
            self._root.requires_grad_(False)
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

    def equalise(self, weight: Tensor, gradient: Tensor) -> None:
        """Averages a gradient that each process of a tensor group has computed, or their copies would drift apart."""
        if self.dims.tensor > 1 and not {"tp", "ep"} & _slicing(weight).keys():
            dist.all_reduce(gradient.div_(self.dims.tensor), group=self.tensor_mesh.get_group())


def _placement(weight: nn.Parameter, slices: int) -> Shard:
    """By rows, unless they are divided already and too few are left: transformers cannot load an empty second cut."""
    rows, *columns = own_slice(weight).shape
    if rows == len(weight) or (slices - 1) * math.ceil(rows / slices) < rows:
        return Shard(0)
    if columns and not columns[0] % slices:
        return Shard(1)
    raise EtudeError(
        f"What parallel.tensor or parallel.experts leaves of a weight, {[rows, *columns]}, cannot be cut {slices} "
        "ways. Use a number of processes that is a power of two, or raise parallel.replicas."
    )


def _has_separate_experts(module: nn.Module) -> bool:
    return any(isinstance(getattr(block, "experts", None), nn.ModuleList) for block in module.modules())


class _Host(nn.Module):
    """Makes any use of a module a forward pass, which is what torch's wrappers act on."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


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
    """The inverse of `own_slice`. The part may be in the host's memory."""
    return compat.as_slice_of(model, part) if isinstance(model, DTensor) else part


def count_slices(weight: Tensor) -> int:
    """Into how many different slices a weight is cut. Any further processes hold copies of those."""
    return math.prod(_slicing(weight).values())


def _slicing(weight: Tensor) -> dict[str, int]:
    """The size of each mesh dimension along which a weight is cut."""
    if not isinstance(weight, DTensor):
        return {}
    dimensions = zip(weight.device_mesh.mesh_dim_names or (), weight.device_mesh.shape, weight.placements, strict=True)
    return {name: size for name, size, placement in dimensions if not placement.is_replicate()}
