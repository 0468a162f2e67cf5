"""`sgl_kernel.top_k`, which is plain PyTorch in the original too."""

import torch
from torch import Tensor

__all__ = ["fast_topk"]


def fast_topk(values: Tensor, topk: int, dim: int) -> tuple[Tensor, Tensor]:
    return torch.max(values, dim, keepdim=True) if topk == 1 else torch.topk(values, topk, dim)
