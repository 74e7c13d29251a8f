"""Ways to see, without a GPU, whether a pass would wait for one, and whether it would replay as a graph."""

import warnings
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from etude.inference import graphs


class HostReads(TorchFunctionMode):
    """The calls that would wait for a GPU: reading values, shapes that depend on them, and blocking uploads."""

    READS = "tolist item cpu numpy __bool__ __int__ __float__ __index__ nonzero unique bincount new_tensor".split()  # noqa: SIM905

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        is_indexed = any(isinstance(each, list) or getattr(each, "dtype", None) is torch.bool for each in indices)
        if name in self.READS or is_indexed or (name in ("tensor", "as_tensor") and "device" in (kwargs or {})):
            self.calls.append(name)
        return func(*args, **kwargs or {})


@contextmanager
def synchronisations(device):
    if device.type == "cpu":
        with HostReads() as reads:
            yield reads.calls
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Recording(TorchDispatchMode):
    """Does what a CUDA graph does: the same operations again, on the same memory, and none of the Python between."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self._has_just_run = True  # unlike a capture, recording does the work

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in () if self._has_just_run else self.operations:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        self._has_just_run = False


def captures(monkeypatch, device):
    """A list that gains each graph that is captured. Away from CUDA, a `Recording` stands in for the graph."""
    made, on_cuda = [], graphs.Graphs._capture

    def capture(self, function, inputs):
        if device.type == "cuda":
            made.append(on_cuda(self, function, inputs))
        else:
            with Recording() as recording:
                made.append(graphs._Graph(recording.replay, inputs, function(*inputs)))
        return made[-1]

    monkeypatch.setattr(graphs.Graphs, "_capture", capture)
    return made
