"""The rounding of an intermediate that an op's contract names."""

import triton
import triton.language as tl


@triton.jit
def round_in_range(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 `values` rounded to DTYPE, except outside the normal range of fp16."""
    rounded = values.to(DTYPE).to(tl.float32)
    if tl.float16 == DTYPE:
        rounded = tl.where((tl.abs(values) >= 2.0**-14) & (tl.abs(values) <= 65504.0), rounded, values)
    return rounded
