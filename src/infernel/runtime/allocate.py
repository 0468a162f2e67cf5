"""Allocates on a GPU as `torch.compile`'s own code does, past the dispatcher, which is much of a small op's time."""

import math
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from infernel.runtime.source import Source
from infernel.runtime.tracing import is_traced

# It is private, allocates on the current device, and does not fill with NaN as deterministic mode asks.
_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_is_deterministic = torch._C._get_deterministic_algorithms


def allocator_in(source: Source, device: torch.device) -> str:
    """An expression for a function of a shape, strides and a dtype. No tracer sees what that allocates."""
    plain = source.name_of(partial(_empty_strided, device))
    if device.type != "cuda" or not _on_current_gpu:
        return plain
    needs_plain = f"{source.name_of(_is_deterministic)}()"
    if torch.cuda.device_count() > 1:
        needs_plain += f" or {source.name_of(torch._C._cuda_getDevice)}() != {source.name_of(device.index)}"
    return f"({plain} if {needs_plain} else {source.name_of(_on_current_gpu)})"


def new_empty(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`x.new_empty(shape, dtype=dtype)`."""
    may_skip = not is_traced() and type(x) is Tensor and x.is_cuda and shape and not _is_deterministic()
    if may_skip and _on_current_gpu and x.get_device() == torch._C._cuda_getDevice():
        return _on_current_gpu(shape, contiguous_strides(shape[1:]), dtype)
    return x.new_empty(shape, dtype=dtype)


@lru_cache(256)
def contiguous_strides(row_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Of a tensor with any number of such rows."""
    return tuple(math.prod(max(size, 1) for size in row_shape[axis:]) for axis in range(len(row_shape) + 1))


def _empty_strided(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)
