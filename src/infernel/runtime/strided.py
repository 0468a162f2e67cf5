"""Kernel arguments that carry a tensor with its strides, and the device functions that address them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Rows(NamedTuple):
    """A `[..., width]` tensor. The leading dimensions are merged where possible, and listed innermost first."""

    pointer: Any
    sizes: tuple[int, ...]
    """Leaves out the outermost size, which is the token count and must not reach the compile key."""
    strides: tuple[int, ...]
    """In multiples of `unit`, which tells the compiler the rows' alignment: by itself it knows only 1 and 16.
    Both are negated, so that no stride is 1: see `constants.check_nesting`."""
    unit: tl.constexpr
    column_stride: tl.constexpr


class Heads(NamedTuple):
    """A `[tokens, heads, head_size]` tensor."""

    pointer: Any
    token_stride: int
    """In multiples of `unit`, as in `Rows`."""
    unit: tl.constexpr
    head_stride: tl.constexpr
    column_stride: tl.constexpr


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
    unit = math.gcd(16, *strides)
    return 1 if unit == 16 else unit


def rows_of(tensor: Tensor | None, pointer: Any = None) -> Rows | None:
    """`pointer` stands in for the tensor's own, to reach its elements as another dtype of their size."""
    if tensor is None:
        return None
    levels = _merge(zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True)) or [[1, tensor.shape[-1]]]
    sizes, strides = zip(*levels, strict=True)
    unit = -_unit(*strides)
    steps = tuple(stride // unit for stride in strides)
    pointer = tensor if pointer is None else pointer
    return Rows(pointer, sizes[:-1], steps, tl.constexpr(unit), tl.constexpr(tensor.stride(-1)))


def heads_of(tensor: Tensor | None) -> Heads | None:
    """A `[tokens, heads]` tensor counts as having heads of size 1."""
    if tensor is None:
        return None
    token_stride, head_stride, column_stride = (*tensor.stride(), 1)[:3]
    unit = _unit(token_stride)
    return Heads(tensor, token_stride // unit, *map(tl.constexpr, (unit, head_stride, column_stride)))


def vector_of(tensor: Tensor | None) -> Vector | None:
    return None if tensor is None else Vector(tensor, tl.constexpr(tensor.stride(0)))


@triton.jit
def flat_offsets(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offsets of elements numbered through some dimensions, innermost first. `sizes` lacks the outermost."""
    offset = tl.zeros(index.shape, tl.int64)
    for level in tl.static_range(len(sizes)):
        offset += (index % sizes[level]).to(tl.int64) * strides[level]
        index = index // sizes[level]
    return offset + index.to(tl.int64) * strides[len(sizes)]


@triton.jit
def row_pointers(rows: Rows, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `[row, column]`, for two vectors of indices."""
    offset = flat_offsets(row, rows.sizes, rows.strides) * rows.unit
    return rows.pointer + offset[:, None] + (column.to(tl.int64) * rows.column_stride)[None, :]


@triton.jit
def head_pointers(heads: Heads, token: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `[token, head, column]`, with a row for each pair in the vectors `token` and `head`."""
    offset = token.to(tl.int64) * heads.token_stride * heads.unit + head.to(tl.int64) * heads.head_stride
    return heads.pointer + offset[:, None] + (column.to(tl.int64) * heads.column_stride)[None, :]


@triton.jit
def matrix_pointers(matrix: Heads, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `[row, column]` of a matrix that was passed with `heads_of`, for indices that broadcast together."""
    offset = tl.cast(row, tl.int64) * matrix.token_stride * matrix.unit
    return matrix.pointer + offset + tl.cast(column, tl.int64) * matrix.head_stride


@triton.jit
def load_at(vector: Vector, index: tl.tensor, mask: tl.tensor, other: tl.constexpr = 0) -> tl.tensor:
    return tl.load(vector.pointer + index.to(tl.int64) * vector.stride, mask, other)


@triton.jit
def store_at(vector: Vector, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(vector.pointer + index.to(tl.int64) * vector.stride, values, mask)
