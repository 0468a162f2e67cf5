"""Binary search, for the sequence or the expert that a row belongs to."""

import triton
import triton.language as tl


@triton.jit
def last_at_most(pointer: tl.tensor, stride: tl.tensor, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """For each value, the index of the last of `count` ascending entries that does not exceed it; 0 if none."""
    index = tl.zeros(value.shape, tl.int32)
    while count > 1:
        half = count // 2
        index = tl.where(tl.load(pointer + (index + half).to(tl.int64) * stride) <= value, index + half, index)
        count -= half
    return index
