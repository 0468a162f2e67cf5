"""Device functions that choose an 8-bit scale, apply it and store it."""

from dataclasses import dataclass

import triton
import triton.language as tl

from infernel.device.fp8 import Fp8Format, to_fp8
from infernel.device.strided import Rows, row_pointers
from infernel.runtime.formats import LARGEST_FLOAT, SMALLEST_POWER_OF_TWO_SCALE

LARGEST = tl.constexpr(LARGEST_FLOAT)
_SMALLEST = tl.constexpr(SMALLEST_POWER_OF_TWO_SCALE)
# Adding this to a small number rounds it to nearest even, and leaves the integer in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The options of `quantize`."""

    fp8: Fp8Format | None
    low: float
    high: float
    min_peak: float
    divides: bool
    truncate: bool
    power_of_two: bool
    has_fma: bool
    """Whether `tl.fma` rounds once."""


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not. Either side may be a number."""
    return tl.div_rn(tl.cast(dividend, tl.float32), tl.cast(divisor, tl.float32))


@triton.jit
def _divide_many(values: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`divide` for many values and one positive divisor: a product with its reciprocal, corrected by the remainder."""
    # A power of two keeps the reciprocal and the remainder clear of the subnormals.
    gain = tl.where(divisor < 2.0**-60, 2.0**64, tl.where(divisor > 2.0**60, 2.0**-64, 1.0))
    inverse = divide(1.0, divisor * gain)
    opposite = values * (gain * -1.0)
    estimate = opposite * (inverse * -1.0)
    excess = tl.fma(estimate, tl.broadcast_to(divisor * gain, values.shape), opposite)
    return tl.fma(excess, tl.broadcast_to(inverse * -1.0, values.shape), estimate)


@triton.jit
def reciprocal(scale: tl.tensor) -> tl.tensor:
    """Finite, so that it never turns a zero into NaN."""
    return tl.where(scale == 0, 0.0, tl.minimum(tl.maximum(divide(1.0, scale), -LARGEST), LARGEST))


@triton.jit
def scale_for(amax: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    scale = divide(tl.maximum(amax, SCHEME.min_peak), SCHEME.high)
    if SCHEME.power_of_two:
        bits = tl.maximum(scale, _SMALLEST).to(tl.int32, bitcast=True)
        scale = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def encode(values: tl.tensor, scale: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """int8, or fp8 as bytes."""
    if SCHEME.divides:
        divisor = tl.where(scale == 0, 1.0, scale)
        scaled = _divide_many(values, divisor) if SCHEME.has_fma else divide(values, divisor)
    else:
        scaled = values * reciprocal(scale)
    # The conversion to fp8 saturates by itself.
    if SCHEME.fp8 is None or SCHEME.low != -448 or SCHEME.high != 448:
        scaled = tl.minimum(tl.maximum(scaled, SCHEME.low), SCHEME.high)
    if SCHEME.fp8 is not None:
        return to_fp8(scaled, SCHEME.fp8)
    elif SCHEME.truncate:
        return scaled.to(tl.int32).to(tl.int8)
    else:
        return (scaled + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def store_scales(
    scales: Rows, row: tl.tensor, group: tl.tensor, scale: tl.tensor, is_row: tl.tensor, GROUP_COUNT: tl.constexpr
) -> None:
    """As fp32, or into int32 as exponent bytes, with zeros in the last word's spare bytes."""
    mask = is_row[:, None] & (group < GROUP_COUNT)[None, :]
    if scales.pointer.dtype.element_ty == tl.float32:
        tl.store(row_pointers(scales, row, group), scale, mask)
    else:
        place = row_pointers(scales, row, group // 4).to(tl.pointer_type(tl.uint8)) + (group % 4)[None, :]
        tl.store(place, (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8), mask)
        for spare in tl.static_range((GROUP_COUNT + 3) // 4 * 4 - GROUP_COUNT):
            tl.store(place + 1 + spare, 0, mask & (group == GROUP_COUNT - 1)[None, :])
