"""Facts about quantized formats that references and kernels share."""

import torch

SMALLEST_POWER_OF_TWO_SCALE = 1e-10
LARGEST_FLOAT = torch.finfo(torch.float32).max


def group_size_of(count: int, depth: int, stated: int | None) -> int:
    """The rows along K that share a scale: at most K."""
    if stated is None:
        return depth // count
    return depth if stated == -1 else min(stated, depth)
