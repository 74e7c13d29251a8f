"""An accelerator whose memory is the host's, so that the code's branches for a GPU run without one.

Its tensors are ordinary ones on torch's spare device type, and each operation runs the CPU's kernel on the same bytes.
Like a GPU it refuses to mix devices and has a limited memory.
Installing it changes what `auto` means for good, so it belongs in a process of its own.
"""

import functools
import sys
import threading
import weakref
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "emulated"
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
COPIES = (aten.copy_.default, aten._to_copy.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default, aten.index_put.default)
GENERIC = (*COPIES, aten.convolution.default, aten.convolution_backward.default, aten._grouped_mm.default)
"""These have kernels for any device, which would take the place of the CPU's."""
CPU_LACKS = {aten.histc.default: lambda values, *bins: values.float().histc(*bins).to(values.dtype)}
PRODUCTS = "linear matmul mm bmm addmm baddbmm einsum conv1d scaled_dot_product_attention"
AUTOCAST = [getattr(aten, name).default for name in PRODUCTS.split()]
READS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.bincount.default)

capacity = 80 * 2**30
allocated = peak = 0
host_reads = []
"""The operations for which a GPU's host would have waited."""
unselected_threads = set()
"""The names of those that used the device without selecting it, and would have used the first of several GPUs."""
_thread = threading.local()
_libraries = []
_lock = threading.RLock()


def _count(change):
    global allocated, peak
    with _lock:
        if change > 0 and allocated + change > capacity:
            raise torch.OutOfMemoryError(f"The {NAME} device is out of memory: it was asked for {change} bytes.")
        allocated += change
        peak = max(peak, allocated)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == NAME else value
    if isinstance(value, torch.UntypedStorage):
        return getattr(value, "host", value)
    if not (isinstance(value, torch.Tensor) and value.device.type == NAME):
        return value
    storage = value.untyped_storage().host
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def _point(tensor, host):
    """Makes a tensor of the device a view of the same bytes as `host`."""
    own = host.untyped_storage()
    storage = getattr(own, "twin", lambda: None)()
    if storage is None or (storage.data_ptr(), storage.nbytes()) != (own.data_ptr(), own.nbytes()):
        _count(own.nbytes())
        storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), tensor.device, own.nbytes())
        storage.host, own.twin = own, weakref.ref(storage)
        weakref.finalize(storage, _count, -own.nbytes())
    place = (storage, host.storage_offset(), host.shape, host.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, tensor, *place)


def _on_device(value):
    is_tensor = isinstance(value, torch.Tensor)
    return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value) if is_tensor else value


def _run(operation, *args, **kwargs):
    if operation.is_view:  # the CPU's kernel only describes it
        return operation.redispatch(CPU, *args, **kwargs)
    if "out" in kwargs:  # Python has unwrapped the numbers that torch had made tensors of
        are_tensors = (isinstance(each.type, torch.TensorType) for each in operation._schema.arguments)
        args = [
            torch.tensor(each) if is_tensor and not torch.is_tensor(each) else each
            for each, is_tensor in zip(args, are_tensors, strict=False)
        ]
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    strays = [each for each in tensors if each.is_cpu and each.ndim]
    if operation in INDEXING:
        strays = [each for each in strays if not any(each is index for index in args[1]) or args[0].is_cpu]
    if strays and operation not in COPIES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got one on the CPU.")
    if not hasattr(_thread, "has_selected") and torch._C._current_graph_task_id() < 0:  # autograd selects for itself
        unselected_threads.add(threading.current_thread().name)
    hosts = {id(each): _on_host(each) for each in tensors}
    given = tree_map(lambda each: hosts[id(each)] if id(each) in hosts else _on_host(each), (args, kwargs))
    given[1].pop("pin_memory", None)
    with torch.autocast("cpu", enabled=False):
        result = CPU_LACKS.get(operation, operation)(*given[0], **given[1])
    leaves = operation is aten._to_copy.default and kwargs.get("device", tensors[0].device).type != NAME
    if leaves or operation in READS or (operation is aten.copy_.default and args[0].is_cpu):
        host_reads.append(str(operation))
    if leaves:
        return result
    originals = {id(hosts[id(each)]): each for each in tensors}

    def back(value):
        if id(value) not in originals or not operation._schema.is_mutable:
            return _on_device(value)
        original = originals[id(value)]
        return original if original is value else _point(original, value)  # it may have been resized

    return tree_map(back, result)


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    """For `copy.deepcopy`. The device has no allocator that torch could ask."""
    if storage.device.type != NAME:
        return clone(storage)
    return _on_device(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()


def _in_low_precision(operation, *args, **kwargs):
    def cast(each):
        return each.to(torch.get_autocast_dtype(NAME)) if getattr(each, "dtype", None) is torch.float32 else each

    with torch.autocast(NAME, enabled=False):
        return operation(*tree_map(cast, args), **tree_map(cast, kwargs))


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(NAME, sys.modules[__name__])
    _libraries.extend([every := torch.library.Library("_", "IMPL"), own := torch.library.Library("aten", "IMPL")])
    every.fallback(_run, "PrivateUse1")
    for operation in GENERIC:
        own.impl(operation, functools.partial(_run, operation), "PrivateUse1")
    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operation in AUTOCAST:
        own.impl(operation, functools.partial(_in_low_precision, operation), "AutocastPrivateUse1")
    torch.UntypedStorage.clone = _clone_storage
    torch.accelerator.set_device_index = lambda index: setattr(_thread, "has_selected", True)


# What torch asks of a device's module.


def is_available():
    return True


is_initialized = is_available


def device_count():
    return 1


def current_device():
    return 0


def mem_get_info(device=None):
    return capacity - allocated, capacity


def memory_reserved(device=None):
    return allocated


def is_bf16_supported(including_emulation=True):
    return True


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


class Stream(torch.cpu.Stream):
    """Work is done when it is asked for, so there is never any to wait for."""

    def synchronize(self):
        pass


Event = torch.cpu.Event


def current_stream(device=None):
    return Stream()


def stream(stream):
    return nullcontext()


def get_rng_state(device=None):
    """It draws from the CPU's generator, and has no state of its own."""


def set_rng_state(*state_and_device):
    pass


manual_seed_all = set_rng_state


def _is_in_bad_fork():
    return False
