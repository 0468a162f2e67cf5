"""Facts about number formats that references and kernels share."""

import torch
from torch import Tensor

SMALLEST_POWER_OF_TWO_SCALE = 1e-10
LARGEST_FLOAT = torch.finfo(torch.float32).max
MXFP4_BLOCK = 32


def group_size_of(count: int, depth: int, stated: int | None) -> int:
    """The rows along K that share a scale: at most K."""
    if stated is None:
        return depth // count
    return depth if stated == -1 else min(stated, depth)


def round_in_range(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` rounded to `dtype`, except outside its normal range."""
    size, limits = values.abs(), torch.finfo(dtype)
    return values.to(dtype).to(values.dtype).where((size >= limits.tiny) & (size <= limits.max), values)
