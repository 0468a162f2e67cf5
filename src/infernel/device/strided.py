"""Kernel arguments that carry a tensor with its strides, and the device functions that address them.

A stride that exceeds the tokens' own, as a head-major view's does, follows the token count. It is passed *loose*: at
run time, and in sixteenths of a `unit`, since Triton compiles anew for an integer that is 1 or a multiple of 16.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.pdl import line_columns, prefetch
from infernel.runtime.symbols import gcd


class Rows(NamedTuple):
    """A `[..., width]` tensor. The leading dimensions are merged where possible, and listed innermost first."""

    pointer: Any
    sizes: tuple[int, ...]
    """Leaves out the outermost size, which is the token count and must not reach the compile key."""
    strides: tuple[int, ...]
    """In multiples of `unit`, which tells the compiler the rows' alignment: by itself it knows only 1 and 16.
    Both are negated, so that no stride is 1: see `constants.check_nesting`. With a positive unit, these and
    the sizes are loose."""
    unit: tl.constexpr
    column_stride: tl.constexpr | int


class Heads(NamedTuple):
    """A `[tokens, heads, head_size]` tensor."""

    pointer: Any
    token_stride: int
    """In multiples of `unit`, as in `Rows`."""
    unit: tl.constexpr
    head_stride: tl.constexpr | int
    """Compiled in, or loose."""
    column_stride: tl.constexpr | int


class Vector(NamedTuple):
    pointer: Any
    stride: tl.constexpr


@dataclass(frozen=True)
class Walk:
    """Numbers the elements of two tensors of one shape, in the target's memory order, for `flat_offsets`."""

    sizes: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]


def _merge(dimensions: Iterable[tuple[int, ...]]) -> list[list[int]]:
    """The fewest `(size, *strides)` that address the same elements as these, innermost first."""
    merged: list[list[int]] = []
    for size, *steps in dimensions:
        if size == 1:
            continue
        if merged and steps == [merged[-1][0] * step for step in merged[-1][1:]]:
            merged[-1][0] *= size
        else:
            merged.append([size, *steps])
    return merged


def walk_of(shape: Sequence[int], source_strides: Sequence[int], target_strides: Sequence[int]) -> Walk:
    dimensions = sorted(zip(shape, source_strides, target_strides, strict=True), key=itemgetter(2))
    sizes, source, target = zip(*(_merge(dimensions) or [[1, 1, 1]]), strict=True)
    return Walk(sizes[:-1], source, target)


def _unit(*strides: int) -> int:
    unit = gcd(16, *strides)
    return 1 if unit == 16 else unit


def loose(value: int, unit: int = 1) -> int:
    return value * 16 // unit


def follows_tokens(stride: int, token_stride: int) -> bool:
    return 0 < token_stride < stride


def stride_argument(stride: int, token_stride: int, unit: int = 1) -> tl.constexpr | int:
    """For `offsets_along`."""
    return loose(stride, unit) if follows_tokens(stride, token_stride) else tl.constexpr(stride)


def matrix_strides(matrix: Tensor) -> tuple[int, tl.constexpr | int]:
    """Of `[tokens, width]`: the rows' stride as it is, and the columns' for `offsets_along`."""
    row, column = matrix.stride()
    return row, stride_argument(column, row)


def inner_strides(token_stride: int, *strides: int) -> tuple[int, list[tl.constexpr | int]]:
    """The unit that the tokens' stride shares with those that follow it, and each of `strides` as an argument."""
    unit = gcd(16, token_stride, *(stride for stride in strides if follows_tokens(stride, token_stride)))
    return unit, [stride_argument(stride, token_stride, unit) for stride in strides]


def _is_row_major(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1 and stride]
    return not any(follows_tokens(inner, outer) for outer, inner in pairwise([*strides, tensor.stride(-1)]))


def rows_of(tensor: Tensor | None, pointer: Any = None) -> Rows | None:
    """`pointer` stands in for the tensor's own, to reach its elements as another dtype of their size."""
    if tensor is None:
        return None
    levels = _merge(zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True)) or [[1, tensor.shape[-1]]]
    sizes, strides = zip(*levels, strict=True)
    pointer = tensor if pointer is None else pointer
    if not _is_row_major(tensor):
        unit, (column_stride,) = inner_strides(gcd(*strides), tensor.stride(-1))
        steps = tuple(loose(stride, unit) for stride in strides)
        return Rows(pointer, tuple(map(loose, sizes[:-1])), steps, tl.constexpr(unit), column_stride)
    unit = -_unit(*strides)
    steps = tuple(stride // unit for stride in strides)
    return Rows(pointer, sizes[:-1], steps, tl.constexpr(unit), tl.constexpr(tensor.stride(-1)))


def walk_arguments(tensors: Sequence[Tensor], pointers: Sequence[Any]) -> tuple[Any, Any, Walk]:
    """A source and a target for `walk_pointers`. They go row by row if their walk would follow the token count."""
    source, target = tensors
    walk = walk_of(source.shape, source.stride(), target.stride())
    if not walk.sizes or all(map(_is_row_major, tensors)):
        return pointers[0], pointers[1], walk
    return rows_of(source, pointers[0]), rows_of(target, pointers[1]), Walk((source.shape[-1],), (), ())


def heads_of(tensor: Tensor | None) -> Heads | None:
    """A `[tokens, heads]` tensor counts as having heads of size 1."""
    if tensor is None:
        return None
    token_stride, *strides = (*tensor.stride(), 1)[:3]
    unit, (head_stride, column_stride) = inner_strides(token_stride, *strides)
    unit = unit if follows_tokens(max(strides), token_stride) else _unit(token_stride)
    return Heads(tensor, token_stride // unit, tl.constexpr(unit), head_stride, column_stride)


def vector_of(tensor: Tensor | None) -> Vector | None:
    return None if tensor is None else Vector(tensor, tl.constexpr(tensor.stride(0)))


@triton.jit
def offsets_along(index: tl.tensor, stride: tl.tensor, unit: tl.constexpr = 1) -> tl.tensor:
    """`index * stride` in 64 bits, for a stride that is compiled in or loose."""
    if isinstance(stride, tl.tensor):
        return tl.cast(index, tl.int64) * (stride >> 4) * unit
    else:
        return tl.cast(index, tl.int64) * stride


@triton.jit
def flat_offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offsets of elements numbered through some dimensions, innermost first. `sizes` lacks the outermost."""
    offset = tl.zeros(index.shape, tl.int64)
    for level in tl.static_range(len(sizes)):
        offset += (index % sizes[level]).to(tl.int64) * strides[level]
        index = index // sizes[level]
    return offset + index.to(tl.int64) * strides[len(sizes)]


@triton.jit
def _row_offsets(rows: Rows, row: tl.tensor) -> tl.tensor:
    if rows.unit > 0:
        return flat_offsets(row, [size >> 4 for size in rows.sizes], [step >> 4 for step in rows.strides]) * rows.unit
    else:
        return flat_offsets(row, rows.sizes, rows.strides) * rows.unit


@triton.jit
def walk_pointers(x: tl.tensor, index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Pointers to numbered elements of a tensor from `walk_arguments`, given its part of the walk."""
    if isinstance(x, tl.tensor):
        return x + flat_offsets(index, sizes, strides)
    else:
        return x.pointer + _row_offsets(x, index // sizes[0]) + offsets_along(index % sizes[0], x.column_stride, x.unit)


@triton.jit
def row_pointers(rows: Rows, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `[row, column]`, for two vectors of indices."""
    offset = _row_offsets(rows, row)
    return rows.pointer + offset[:, None] + offsets_along(column, rows.column_stride, rows.unit)[None, :]


@triton.jit
def prefetch_rows(rows: Rows, row: tl.tensor, WIDTH: tl.constexpr) -> None:
    if rows is not None:
        prefetch(row_pointers(rows, row, line_columns(rows.pointer, WIDTH)))


@triton.jit
def head_pointers(heads: Heads, token: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `[token, head, column]`, with a row for each pair in the vectors `token` and `head`."""
    offset = token.to(tl.int64) * heads.token_stride * heads.unit + offsets_along(head, heads.head_stride, heads.unit)
    return heads.pointer + offset[:, None] + offsets_along(column, heads.column_stride, heads.unit)[None, :]


@triton.jit
def matrix_pointers(matrix: Heads, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `[row, column]` of a matrix that was passed with `heads_of`, for indices that broadcast together."""
    offset = tl.cast(row, tl.int64) * matrix.token_stride * matrix.unit
    return matrix.pointer + offset + offsets_along(column, matrix.head_stride, matrix.unit)


@triton.jit
def load_at(vector: Vector, index: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0) -> tl.tensor:
    return tl.load(vector.pointer + index.to(tl.int64) * vector.stride, mask, other)


@triton.jit
def store_at(vector: Vector, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(vector.pointer + index.to(tl.int64) * vector.stride, values, mask)
