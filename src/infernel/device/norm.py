"""What the kernels of an RMS norm share."""

import triton
import triton.language as tl

from infernel.device.pdl import FEW_ROWS, release_and_await
from infernel.device.strided import Rows, prefetch_rows


@triton.jit
def await_norm_inputs(
    weight: Rows, residual: Rows, row: tl.tensor, row_count: tl.tensor, WIDTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    """The GEMMs of a decode step push the weight and the residual out of L2, so those are fetched ahead."""
    if PDL:
        if row_count <= FEW_ROWS:
            prefetch_rows(weight, tl.zeros((1,), tl.int32), WIDTH)
            prefetch_rows(residual, tl.minimum(row, row_count - 1), WIDTH)
    release_and_await(PDL)
