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
def visible_blocks(length: tl.tensor, head: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """The first strided block, the number of those before the local blocks, and the first local block."""
    first = (P.stride - (P.first_shift + head * P.head_step) % P.stride) % P.stride
    first_local = tl.maximum(tl.cdiv(length, P.block_size) - P.local_blocks, 0)
    return first, (first_local - first + P.stride - 1) // P.stride, first_local


@triton.jit
def count_visible_before(position: tl.tensor, blocks: tl.tuple, P: tl.constexpr) -> tl.tensor:
    first, strided, first_local = blocks
    block = position // P.block_size
    whole = (block - first + P.stride - 1) // P.stride * P.block_size
    partial = tl.where(block % P.stride == first, position % P.block_size, 0)
    return tl.where(block < first_local, whole + partial, position + (strided - first_local) * P.block_size)


@triton.jit
def position_of_visible(index: tl.tensor, blocks: tl.tuple, P: tl.constexpr) -> tl.tensor:
    first, strided, first_local = blocks
    rank = index // P.block_size
    skipped = tl.where(rank < strided, first + rank * (P.stride - 1), first_local - strided)
    return index + skipped * P.block_size
