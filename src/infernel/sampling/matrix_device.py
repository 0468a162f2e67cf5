"""Addresses a matrix that was passed with `heads_of`."""

import triton
import triton.language as tl

from infernel.runtime.strided import Heads


@triton.jit
def matrix_pointers(matrix: Heads, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `[row, column]`, for int64 rows and columns that broadcast together."""
    return matrix.pointer + row * matrix.token_stride * matrix.unit + tl.cast(column, tl.int64) * matrix.head_stride
