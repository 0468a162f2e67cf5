"""Inverse transform sampling in two levels: first a chunk by its mass, then a token within it."""

import triton
import triton.language as tl


@triton.jit
def draw_index(weights: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The first index whose running sum exceeds `threshold`; else the last of positive weight; else -1."""
    SIZE: tl.constexpr = weights.shape[0]
    index = tl.arange(0, SIZE)
    # Ranks the three cases, so that one reduction decides.
    rank = tl.where(tl.cumsum(weights, 0) > threshold, index, 2 * SIZE - 1 - index)
    best = tl.min(tl.where(weights > 0, rank, 2 * SIZE))
    return tl.where(best < SIZE, best, 2 * SIZE - 1 - best)


@triton.jit
def draw_chunk(masses: tl.tensor, uniform: tl.tensor) -> tl.tuple:
    """The chunk, or 0 if all are empty, and the threshold for `draw_index` within it."""
    threshold = uniform * tl.sum(masses)
    chunk = tl.maximum(draw_index(masses, threshold), 0)
    return chunk, threshold - tl.sum(tl.where(tl.arange(0, masses.shape[0]) < chunk, masses, 0.0))
