"""`sgl_kernel.utils`: helpers for callers of the raw ops. No call here needs them."""

import torch
from torch import Tensor

from infernel.runtime.target import Feature, describe_gpu

__all__ = ["get_cuda_stream", "is_hopper_arch", "maybe_contiguous"]


def get_cuda_stream() -> int:
    """The current stream's handle, or 0 without a GPU."""
    return torch.cuda.current_stream().cuda_stream if torch.cuda.is_available() else 0


def is_hopper_arch() -> bool:
    """Of the current GPU."""
    return torch.cuda.is_available() and describe_gpu(torch.device("cuda", torch.cuda.current_device())).has(
        Feature.WGMMA
    )


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    """`x` with a dense last dimension. It is copied only if it lacks one."""
    if x is None or x.stride(-1) == 1:
        return x
    return x.contiguous()
