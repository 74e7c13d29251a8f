"""Every test here runs on the CPU and, under the `gpu` mark, on CUDA. `make gpu` does without the fixtures above.

With ETUDE_TEST_EMULATED set they run on the emulated accelerator instead, as `test_emulated.py` has some of them do.
"""

import functools
import os

import pytest
import torch

from tests import tiny
from tests.gpu import emulated

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
if os.environ.get("ETUDE_TEST_EMULATED"):
    emulated.install()
    DEVICES = [emulated.NAME]

# Wide enough for CUDA's fused kernels and grouped products.
WIDER = {"hidden_size": 64, "head_dim": 32}


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return functools.cache(lambda kind: tiny.save_model(tmp_path_factory.mktemp(kind), kind, **WIDER))


@pytest.fixture
def load(saved, device):
    """A policy with random weights, on the device."""
    return lambda kind, **settings: tiny.policy(saved(kind), device=str(device), **settings)
