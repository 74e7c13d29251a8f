"""A GPU without data, for fit.py: tensors on it are fake, and only their bytes are counted.

It is the tests' emulated device under torch's `FakeTensorMode`, so the code takes an accelerator's branches, and the
host's tensors stay real. Kernels that exist only for CUDA have stand-ins, which allocate what their sources do.
"""

import contextlib
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

from etude.core.distributed import ProcessGroup
from etude.inference import model_runner, paged_attention
from etude.models import adapters, kernels, quantisation
from etude.models.causal import linear_attention
from etude.models.causal import loading as causal_loading
from etude.models.causal import network as causal_network
from etude.models.diffusion import loading as diffusion_loading

sys.path.append(str(Path(__file__).parents[1]))
from tests.gpu import emulated

emulated.install()
aten = torch.ops.aten
DEVICE = torch.device(emulated.NAME, 0)
UPLOADS = (aten._to_copy.default, aten.lift_fresh.default)
LARGEST_READ = 2**16
"""Elements. A copy to the host of up to this many reads as ones; a larger one stays without data."""


class Memory(TorchDispatchMode):
    """Sends the device's operations to fake tensors, and follows the bytes that their storages hold."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.sizes, self.held, self.peak = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):  # asked far more than any other
            return args[0].fake_device
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if DTensor in types or any(not issubclass(kind, FakeTensor) for kind in types):
            return NotImplemented  # it comes back here with the tensors inside
        target = getattr(kwargs.get("device"), "type", None)
        if not types and target != DEVICE.type and not any(map(_is_on_device, tree_leaves(args))):
            return func(*args, **kwargs)
        if active_fake_mode() not in (None, self.fake):  # DTensor is working out a shape
            return func(*args, **kwargs)
        if func is aten.detach_.default:
            return args[0]
        if torch.is_inference_mode_enabled():  # in which composite operations arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is aten._to_copy.default and target == "cpu" and args[0].numel() <= LARGEST_READ:
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        with self.fake:
            if func in UPLOADS and not types:  # which would stay real, as constants
                result = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device=DEVICE)
            else:
                result = func(*args, **kwargs)
        for tensor in filter(_is_on_device, tree_leaves(result)):
            self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._free, key)
        self.held += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.held)

    def _free(self, key):
        self.held -= self.sizes.pop(key)

    def take_peak(self):
        """The most that was held since the last call."""
        peak, self.peak = self.peak, self.held
        return peak


def _is_on_device(value):
    device = value.fake_device if isinstance(value, FakeTensor) else getattr(value, "device", None)
    return device is not None and device.type == DEVICE.type


class Alike(ProcessGroup):
    """The first of several processes that all do the same."""

    def gather(self, value):
        return [value] * self.size


class Kernel(torch.autograd.Function):
    """A fused kernel. It keeps its inputs, its output and `kept` more bytes. Each direction needs its `work` bytes."""

    @staticmethod
    def forward(ctx, shape, kept, work, *inputs):
        output, extra = inputs[0].new_empty(shape), inputs[0].new_empty(kept, dtype=torch.uint8)
        inputs[0].new_empty(work[0], dtype=torch.uint8)
        ctx.work = work[1]
        ctx.save_for_backward(output, extra, *inputs)
        return output

    @staticmethod
    def backward(ctx, gradient):
        _work = gradient.new_empty(ctx.work, dtype=torch.uint8)
        pairs = zip(ctx.saved_tensors[2:], ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(torch.empty_like(part) if is_needed else None for part, is_needed in pairs)


def _attention(query, key, value, attn_mask=None, *arguments, **options):
    """FlashAttention keeps a float32 for each query. Going back, it sums the queries' gradient in float32."""
    masks = [attn_mask] if isinstance(attn_mask, FakeTensor) else []
    rows, heads, queries, dim = query.shape
    work = (0, 4 * query.numel() + 2 * rows * heads * key.shape[2] * dim * key.itemsize)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))  # the layout of its output
    shape = (rows, queries, heads, value.shape[-1])
    return Kernel.apply(shape, 4 * rows * heads * queries, work, query, key, value, *masks).transpose(1, 2)


class _Norm(torch.autograd.Function):
    """CUDA's fused RMSNorm, which keeps only its input."""

    @staticmethod
    def forward(ctx, states, shape, weight, eps):
        ctx.save_for_backward(states, weight)
        return torch.empty_like(states, memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx, gradient):
        states, weight = ctx.saved_tensors
        return torch.empty_like(states), None, torch.empty_like(weight) if ctx.needs_input_grad[2] else None, None


def _delta_rule(self, query, key, value, g, beta, output_final_state=False, **options):
    """fla's rule: a state for each 64 tokens, and several tensors of the values' size, and more going back."""
    rows, tokens, heads, dim = value.shape
    states = value.nbytes * key.shape[-1] // 64
    work = (states + 3 * value.nbytes, 2 * states + 8 * value.nbytes)
    parts = (part.contiguous() for part in (query, key, value, g, beta))
    output = Kernel.apply(value.shape, 2 * 64 * rows * tokens * heads, work, *parts)
    return output, value.new_empty(rows, heads, key.shape[-1], dim, dtype=torch.float32) if output_final_state else None


def _packed(tensor):
    return tensor.new_empty(int(tensor.numel() * quantisation.BYTES_PER_WEIGHT), 1, dtype=torch.uint8, device=DEVICE)


class _Product4bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, shape):
        ctx.shape = shape
        return F.linear(rows, rows.new_empty(shape))

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ gradient.new_empty(ctx.shape), None


class _Linear4bit(nn.Linear):
    """bitsandbytes' layer expands its weight for each product."""

    def __init__(self, inputs, outputs, *arguments, **options):
        super().__init__(inputs, outputs, bias=False, device="meta")

    def forward(self, rows):
        return _Product4bit.apply(rows, (self.out_features, self.in_features))


BITSANDBYTES = SimpleNamespace(
    nn=SimpleNamespace(Linear4bit=_Linear4bit, Params4bit=lambda weight, **_: nn.Parameter(_packed(weight), False)),
    functional=SimpleNamespace(
        quantize_4bit=lambda tensor, **_: (_packed(tensor), (tensor.shape, tensor.dtype)),
        dequantize_4bit=lambda packed, state: packed.new_empty(state[0], dtype=state[1]),
    ),
)


def _from_pretrained(folder, dtype, distributed_config=None, **options):
    with DEVICE, no_init_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    model.tie_weights()
    if distributed_config:
        model.config.distributed_config = distributed_config
        model.maybe_distribute_model(model)
    return model, {"missing_keys": [], "mismatched_keys": []}


def _convert(module, convert, recurse=True):
    """What `Module.to` does. torch's own would swap the tensors, which fake ones do not allow."""
    for layer in module.modules():
        for name, old in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
            with torch.no_grad():
                new = convert(old)
            if new is not old:
                setattr(layer, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
    return module


def _attach(*arguments, attach=adapters.attach):
    with DEVICE:  # peft would draw the first weights on the host
        return attach(*arguments)


def _balanced(dispatch):
    """transformers reads how many tokens go to each process's experts. Here all get as many."""

    def dispatch_evenly(self, states, chosen, weights):
        size, rows = self.ep_mesh.size(), -(-len(states) // self.tp_mesh.size()) * chosen.shape[1]
        counts = [rows // size + (rank < rows % size) for rank in range(size)]
        with patch.object(FakeTensor, "tolist", lambda tensor: [counts, counts]):
            return dispatch(self, states, chosen, weights)

    return dispatch_evenly


def _read_weights(module, *arguments):
    return [(name, torch.empty(1, device=DEVICE).expand(each.shape)) for name, each in module.state_dict().items()]


@contextlib.contextmanager
def fake_gpus(processes):
    """Yields the first GPU's `Memory` and its process group."""
    memory, resize = Memory(), torch.UntypedStorage.resize_

    def counted_resize(storage, size):  # by which FSDP2 frees a gathered layer
        resize(storage, size)
        if id(storage) in memory.sizes:
            memory.count(storage)
        return storage

    stand_ins = [
        (torch.UntypedStorage, "resize_", counted_resize),
        (FakeTensor, "is_cuda", property(_is_on_device)),
        (F, "scaled_dot_product_attention", _attention),
        (F, "rms_norm", _Norm.apply),
        (paged_attention, "_suits_flash", lambda *parts: True),
        (paged_attention, "varlen_attn", lambda query, *others, **options: torch.empty_like(query)),
        (model_runner, "agree", lambda *results: True),
        (kernels, "causal_lower_right", lambda *lengths: SimpleNamespace()),
        (nn.Module, "_apply", _convert),
        (adapters, "attach", _attach),
        (FakeTensor, "tolist", lambda tensor: torch.ones(tensor.shape, dtype=tensor.dtype).tolist()),
        (causal_network.CausalNetwork, "_check_body_and_head", lambda network: network.config.vocab_size),
        (model_runner.ModelRunner, "_expected", lambda runner: None),
        (kernels, "_has_flash", lambda *parts: True),
        (linear_attention._ByDevice, "__call__", _delta_rule),
        (quantisation, "bitsandbytes", lambda: BITSANDBYTES),
        (causal_loading, "bitsandbytes", lambda: BITSANDBYTES),
        (AutoModelForCausalLM, "from_pretrained", _from_pretrained),
        (diffusion_loading, "_weight_files", lambda name: []),
        (diffusion_loading.weights, "read", _read_weights),
        (causal_network, "agree", lambda *results: True),
    ]
    if experts := sys.modules.get("transformers.distributed.expert_parallel"):  # which older releases lack
        stand_ins.append((experts.AllToAllEP, "_dispatch_tokens", _balanced(experts.AllToAllEP._dispatch_tokens)))
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.enter_context(patch.object(owner, name, stand_in))
        if processes > 1:
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=processes)
            stack.callback(dist.destroy_process_group)
        yield stack.enter_context(memory), Alike(0, processes)
