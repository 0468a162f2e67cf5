"""A kernel argument for tensors whose strides follow the sequence length, and so must stay out of the compile key."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.strided import inner_strides, loose, offsets_along
from infernel.runtime.symbols import gcd


class Axes(NamedTuple):
    pointer: Any
    strides: tuple[int, ...]
    """All loose: see `device.strided`."""
    unit: tl.constexpr
    """What the compiler may know of their alignment."""
    column_stride: tl.constexpr | int


def axes_of(tensor: Tensor) -> Axes:
    """For a tensor that is read or written in whole rows: the rows' alignment and own stride are compiled in."""
    strides = tensor.stride()[:-1]
    unit, (column_stride,) = inner_strides(gcd(*strides), tensor.stride(-1))
    return Axes(tensor, tuple(loose(stride, unit) for stride in strides), tl.constexpr(unit), column_stride)


def loose_axes_of(tensor: Tensor | None) -> Axes | None:
    """For a tensor that is read or written an element at a time: nothing is compiled in."""
    if tensor is None:
        return None
    return Axes(tensor, tuple(map(loose, tensor.stride())), tl.constexpr(1), tl.constexpr(0))


@triton.jit
def stride_of(axes: Axes, AXIS: tl.constexpr) -> tl.tensor:
    return (axes.strides[AXIS] >> 4).to(tl.int64) * axes.unit


@triton.jit
def pointer_at(axes: Axes, indices: tl.tuple) -> tl.tensor:
    """Indexes the leading axes, by scalars or tensors that broadcast together."""
    pointer = axes.pointer
    for axis in tl.static_range(len(indices)):
        pointer = pointer + indices[axis] * stride_of(axes, axis)
    return pointer


@triton.jit
def rows_at(axes: Axes, indices: tl.tuple, column: tl.tensor) -> tl.tensor:
    """Pointers to `[*indices, column]`, where at least one index is a vector with an entry for each row."""
    return pointer_at(axes, indices)[:, None] + offsets_along(column, axes.column_stride, axes.unit)[None, :]
