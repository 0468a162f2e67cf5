"""Finds elements that share an address."""

import numpy as np
from torch import Tensor


def overlaps_itself(tensor: Tensor, within_a_row: bool = False) -> bool:
    if tensor.is_contiguous():
        return False
    pairs = [*zip(tensor.stride(), tensor.shape, strict=True)][within_a_row:]
    dimensions = sorted((stride, size) for stride, size in pairs if size > 1)
    span = count = 1
    tangled = 0
    for place, (stride, size) in enumerate(dimensions, 1):
        tangled = place if stride < span else tangled
        span, count = span + stride * (size - 1), count * size
        if count > span:
            return True
    if not tangled:
        return False
    # A dimension that steps within those before it may yet fall into their gaps.
    offsets = sum(
        np.ix_(*(np.arange(int(size)) * int(stride) for stride, size in dimensions[:tangled])), np.zeros(1, int)
    )
    return len(np.unique(offsets)) < offsets.size
