"""Block sparsity as a renumbering: the visible keys are counted 0, 1, 2, ..., so a dense loop skips the others."""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Pattern:
    block_size: int
    local_blocks: int
    stride: int
    first_shift: int
    head_step: int


@triton.jit
def visible_blocks(length: tl.tensor, head: tl.tensor, PATTERN: tl.constexpr) -> tl.tuple:
    """The first strided block, the number of those before the local blocks, and the first local block."""
    first = (PATTERN.stride - (PATTERN.first_shift + head * PATTERN.head_step) % PATTERN.stride) % PATTERN.stride
    first_local = tl.maximum(tl.cdiv(length, PATTERN.block_size) - PATTERN.local_blocks, 0)
    return first, (first_local - first + PATTERN.stride - 1) // PATTERN.stride, first_local


@triton.jit
def count_visible_before(position: tl.tensor, blocks: tl.tuple, PATTERN: tl.constexpr) -> tl.tensor:
    first, strided, first_local = blocks
    block = position // PATTERN.block_size
    whole = (block - first + PATTERN.stride - 1) // PATTERN.stride * PATTERN.block_size
    partial = tl.where(block % PATTERN.stride == first, position % PATTERN.block_size, 0)
    return tl.where(block < first_local, whole + partial, position + (strided - first_local) * PATTERN.block_size)


@triton.jit
def position_of_visible(index: tl.tensor, blocks: tl.tuple, PATTERN: tl.constexpr) -> tl.tensor:
    first, strided, first_local = blocks
    rank = index // PATTERN.block_size
    skipped = tl.where(rank < strided, first + rank * (PATTERN.stride - 1), first_local - strided)
    return index + skipped * PATTERN.block_size
