"""Allocates on a GPU as `torch.compile`'s own code does, past the dispatcher, which is much of a small op's time."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.tracing import is_traced

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
"""Takes the shape and the strides as plain tuples, and the dtype."""

# It is private, and allocates on the current device.
_on_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocator_for(device: torch.device) -> Allocator:
    """The device must be the current one whenever it is called."""
    return _on_gpu if _on_gpu and device.type == "cuda" else partial(_empty_strided, device)


def empty_like(x: Tensor) -> Tensor:
    """`torch.empty_like(x)`."""
    if _is_at_hand(x) and x.is_contiguous():
        return _on_gpu(tuple(x.shape), x.stride(), x.dtype)
    return torch.empty_like(x)


def new_empty(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`x.new_empty(shape, dtype=dtype)`."""
    if _is_at_hand(x) and shape:
        return _on_gpu(shape, _strides_for(shape[1:]), dtype)
    return x.new_empty(shape, dtype=dtype)


def _is_at_hand(x: Tensor) -> bool:
    """Whether it is on the current GPU, and neither a tracer nor a subclass expects to see the allocation."""
    return (
        not is_traced() and type(x) is Tensor and x.is_cuda and _on_gpu and x.get_device() == torch._C._cuda_getDevice()
    )


@lru_cache(256)
def _strides_for(row_shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in row_shape[axis:]) for axis in range(len(row_shape) + 1))


def _empty_strided(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
