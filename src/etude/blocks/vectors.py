"""Prompts' embeddings, compared by direction."""

import numpy as np

from etude.core.blocks import Vector


def lengths(vectors: Vector) -> Vector:
    """Along the last axis, which is kept. Never 0, so that a zero vector has a cosine of 0 with any other."""
    norms: Vector = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return norms


def unit(vectors: Vector) -> Vector:
    return vectors / lengths(vectors)
