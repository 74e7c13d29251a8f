"""Every test here runs on the CPU and, under the `gpu` mark, on CUDA. `make gpu` does without the fixtures above."""

import functools

import pytest
import torch

from tests import tiny

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

# Wide enough for CUDA's fused kernels and grouped products.
WIDER = {"hidden_size": 64, "head_dim": 32}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: tiny.save_model(tmp_path_factory.mktemp(kind), kind, **WIDER))


@pytest.fixture
def load(saved, device):
    """A policy with random weights, on the device."""
    return lambda kind, **settings: tiny.policy(saved(kind), device=str(device), **settings)
