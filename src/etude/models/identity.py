"""Tells whether a model's name still stands for the same model."""

import functools
import hashlib
from pathlib import Path

from etude.models.source import pinned, reading, split_revision, unstack

_PARTS = ("*.safetensors", "*config.json", "tokenizer*", "vocab.*", "merges.txt", "*.jinja")


def model_fingerprint(name: str) -> str:
    """Covers the weights and tokenizer of a model and of any adapters on it. A hub id counts by its revision."""
    with reading(name):
        base, stack = unstack(name)
        layers = [base, *(adapter.name for adapter in stack)]
        parts = [_contents(Path(own)) if Path(own).is_dir() else split_revision(pinned(own))[1] for own in layers]
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _contents(folder: Path) -> str:
    files = {file for part in _PARTS for file in folder.glob(part) if file.is_file() and file.stem != "optimizer"}
    return " ".join(_digest(file, file.stat().st_ctime_ns) for file in sorted(files))


@functools.cache
def _digest(file: Path, changed_at: int) -> str:
    """Remembered, since every checkpoint of a run may rest on one large base."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
