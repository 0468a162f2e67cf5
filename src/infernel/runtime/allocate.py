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
_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocator_for(device: torch.device) -> Allocator:
    """No tracer sees what it allocates."""
    plain = partial(_empty_strided, device)
    if device.type != "cuda" or not _on_current_gpu:
        return plain
    if torch.cuda.device_count() == 1:
        return _on_current_gpu
    index = device.index
    return lambda shape, strides, dtype: (_on_current_gpu if _is_current(index) else plain)(shape, strides, dtype)


def new_empty(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`x.new_empty(shape, dtype=dtype)`."""
    if not is_traced() and type(x) is Tensor and x.is_cuda and shape and _is_current(x.get_device()):
        return _on_current_gpu(shape, contiguous_strides(shape[1:]), dtype)
    return x.new_empty(shape, dtype=dtype)


@lru_cache(256)
def contiguous_strides(row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of a tensor with any number of such rows."""
    return tuple(math.prod(max(size, 1) for size in row_shape[axis:]) for axis in range(len(row_shape) + 1))


def _is_current(index: int) -> bool:
    return _on_current_gpu is not None and index == torch._C._cuda_getDevice()


def _empty_strided(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
