"""The optimiser's state on disk: a torch distributed checkpoint in safetensors, which any number of processes reads."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from etude.core.distributed import ProcessGroup
from etude.learner.optimizer import Optimizer, Reference
from etude.models.diffusion.feed_forward import as_stored

FILE_BYTES = 2**27
"""The writer holds two copies of a file in host memory."""
UNTOUCHED = "untouched"
"""Stands for the state of an optimiser that has yet to take a step, or a reference that has yet to move."""


def save_tensors(holder: Optimizer | Reference, folder: Path, ranks: ProcessGroup) -> None:
    ranks.on_leader(folder.mkdir)
    if not (tensors := holder.tensors()):
        ranks.on_leader((folder / UNTOUCHED).touch)
        return
    with _as_os_error():
        ends = itertools.accumulate(4 * tensor.numel() // ranks.size for tensor in tensors.values())
        files = {name: 1 + end // FILE_BYTES for name, end in zip(tensors, ends, strict=True)}
        writer = HuggingFaceStorageWriter(str(folder), fqn_to_index_mapping=files, save_distributed=True)
        save(tensors, storage_writer=writer, no_dist=ranks.size == 1)


def load_tensors(holder: Optimizer | Reference, folder: Path, ranks: ProcessGroup) -> None:
    if (folder / UNTOUCHED).exists():
        return
    holder.allocate()
    tensors = holder.tensors()
    with _as_os_error():
        reader = HuggingFaceStorageReader(str(folder))
        # The reader takes the files that it finds, and would leave zeros in place of a lost one's slices.
        found: dict[str, Any] = reader.read_metadata().state_dict_metadata
        for name, stored in found.items():
            if sum(chunk.sizes.numel() for chunk in stored.chunks) < stored.size.numel():
                raise OSError(f"part of {name} is missing")
        load(as_stored(tensors, found), storage_reader=reader, no_dist=ranks.size == 1)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:  # raised in every process, and not an `Exception`
        cause, _ = next(iter(error.failures.values()))
        raise OSError(str(cause)) from cause
