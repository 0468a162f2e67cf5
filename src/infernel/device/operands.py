"""Reads tiles of a GEMM's operands. Here are what all formats share, and the dense one.

A format has a tuple of kernel arguments and a *loader*, `load(arguments, window, start, BLOCK_K)`. That returns the
window's rows over columns `start` to `start + BLOCK_K`, decoded and ready for `tl.dot`. Rows run along M or N, and
columns along K, however the format is stored. Past K the values are finite, and zero if dense.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.fp8 import Fp8Format, fp8_as_bytes, fp8_format, from_fp8
from infernel.device.pdl import prefetch
from infernel.device.strided import offsets_along, stride_argument
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

# The longest run of columns that is worth knowing to share a scale.
MAX_SPAN = 1024


class Window(NamedTuple):
    """Which rows a program reads. The kernel that calls a loader decides that, so they may be gathered."""

    matrix: Any
    """A place in a stack of matrices: the batch index, or the expert."""
    rows: Any
    is_row: Any
    first: Any
    """AWQ and QServe store neighbouring rows together, so theirs must be consecutive from this multiple of 32."""


@dataclass(frozen=True)
class Strides:
    matrix: int
    row: int
    column: int


@dataclass(frozen=True)
class Operand:
    """A matrix as a plan sees it."""

    load: Any
    arguments: Any
    """The format's named tuple."""
    rows: int
    k: int
    dtype: torch.dtype
    """What its loader returns."""
    stored_bits: int
    per_element: bool = False
    """Its loader makes an access for each element, so large tiles would not fit the registers."""
    k_major: bool = True
    """Whether each row is stored in one piece, as all are but GPTQ's and AWQ's."""


@dataclass(frozen=True)
class DenseLayout:
    k: int
    row_stride: int
    emulated_fp8: Fp8Format | None = None
    order_stride: int = 0


class Dense(NamedTuple):
    pointer: Any
    matrix_stride: int
    """It follows M, so it is not compiled in."""
    order: Any
    """The stored column for each column, or None."""
    column_stride: tl.constexpr | int
    layout: Any


def strides_of(tensor: Tensor, *, transposed: bool = False) -> Strides:
    """Of a weight. They are compiled in, so they are fixed here, and nothing that follows from them is replayed."""
    matrix, row, column = map(int, (0, *tensor.stride())[-3:])
    return Strides(matrix, column, row) if transposed else Strides(matrix, row, column)


def dense_operand(tensor: Tensor, target: Target, order: Tensor | None = None, *, is_weight: bool = False) -> Operand:
    """`[rows, K]` or a stack of them. fp8 that the GPU has no units for is widened to fp16, which is exact."""
    matrix_stride, row_stride, column_stride = (0, *tensor.stride())[-3:]
    rows, k = int(tensor.shape[-2]) if is_weight else tensor.shape[-2], int(tensor.shape[-1])
    stored = fp8_format(tensor.dtype, target)
    fp8 = None if stored and stored.in_hardware else stored
    layout = DenseLayout(k, int(row_stride), fp8, 0 if order is None else order.stride(0))
    column = tl.constexpr(column_stride) if is_weight else stride_argument(column_stride, row_stride)
    arguments = Dense(fp8_as_bytes(tensor) if fp8 else tensor, matrix_stride, order, column, layout)
    dtype = torch.float16 if fp8 else tensor.dtype
    return Operand(load_dense, arguments, rows, k, dtype, 8 * tensor.itemsize, per_element=order is not None)


def scratch_operand(rows: int, k: int, dtype: torch.dtype) -> Operand:
    arguments = Dense(Scratch(rows * k, dtype), 0, None, tl.constexpr(1), DenseLayout(k, k))
    return Operand(load_dense, arguments, rows, k, dtype, 8 * dtype.itemsize)


@triton.jit
def consecutive(matrix: tl.tensor, first: tl.tensor, row_count: tl.tensor, ROWS: tl.constexpr) -> Window:
    rows = first + tl.arange(0, ROWS)
    return Window(matrix, rows, rows < row_count, first)


@triton.jit
def with_rows(window: Window, rows: tl.tensor) -> Window:
    return Window(window.matrix, rows, window.is_row, window.first)


@triton.jit
def load_tile(
    pointer: tl.tensor,
    STRIDES: tl.constexpr,
    window: Window,
    first: tl.tensor,
    COLUMNS: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> tl.tensor:
    """COLUMNS stored columns from `first`, a multiple of COLUMNS, with zeros outside the matrix."""
    column = tl.arange(0, COLUMNS)
    mask = window.is_row[:, None]
    if COLUMN_COUNT % COLUMNS != 0:
        mask &= (first + column < COLUMN_COUNT)[None, :]
    # Only the last term changes from step to step.
    return tl.load(_pointers(pointer, STRIDES, window, column) + tl.cast(first, tl.int64) * STRIDES.column, mask, 0)


@triton.jit
def gather_tile(
    pointer: tl.tensor, STRIDES: tl.constexpr, window: Window, column: tl.tensor, is_column: tl.tensor
) -> tl.tensor:
    return tl.load(_pointers(pointer, STRIDES, window, column), window.is_row[:, None] & is_column[None, :], 0)


@triton.jit
def _pointers(pointer: tl.tensor, STRIDES: tl.constexpr, window: Window, column: tl.tensor) -> tl.tensor:
    row = tl.cast(window.matrix, tl.int64) * STRIDES.matrix + window.rows.to(tl.int64) * STRIDES.row
    return pointer + row[:, None] + (column.to(tl.int64) * STRIDES.column)[None, :]


@triton.jit
def dense_pointers(dense: Dense, window: Window, column: tl.tensor) -> tl.tensor:
    row = tl.cast(window.matrix, tl.int64) * dense.matrix_stride + window.rows.to(tl.int64) * dense.layout.row_stride
    return dense.pointer + row[:, None] + offsets_along(column, dense.column_stride)[None, :]


@triton.jit
def load_dense(dense: Dense, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = dense.layout
    column = tl.arange(0, BLOCK_K)
    mask = window.is_row[:, None]
    if LAYOUT.k % BLOCK_K != 0:
        mask &= (start + column < LAYOUT.k)[None, :]
    if dense.order is None:
        pointers = dense_pointers(dense, window, column) + offsets_along(start, dense.column_stride)
    else:
        stored = tl.load(dense.order + (start + column) * LAYOUT.order_stride, start + column < LAYOUT.k, 0)
        mask &= ((stored >= 0) & (stored < LAYOUT.k))[None, :]
        pointers = dense_pointers(dense, window, stored)
    tile = tl.load(pointers, mask, 0.0)
    return tile if LAYOUT.emulated_fp8 is None else from_fp8(tile, LAYOUT.emulated_fp8)


@triton.jit
def prefetch_dense(dense: Dense, window: Window, start: tl.tensor, LINES: tl.constexpr) -> None:
    """Brings LINES times 128 bytes of each row into L2, from column `start`."""
    PER_LINE: tl.constexpr = 1024 // dense.pointer.dtype.element_ty.primitive_bitwidth
    column = tl.minimum(start + tl.arange(0, LINES) * PER_LINE, dense.layout.k - 1)
    rows = tl.where(window.is_row, window.rows, window.first)
    prefetch(dense_pointers(dense, Window(window.matrix, rows, window.is_row, window.first), column))


@triton.jit
def split_halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The two 16-bit numbers in each word, along a new last axis. They stay in one register, so it costs nothing."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def split_bytes(words: tl.tensor) -> tl.tensor:
    """int8, in memory order along two new last axes."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    return tl.join(even, tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))
