"""The fp8 codec as device functions. Kernels see fp8 as bytes, since not every GPU has the types."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.runtime.checks import FP8
from infernel.runtime.plan import Reinterpreted
from infernel.runtime.target import Feature, Target


@dataclass(frozen=True)
class Fp8Format:
    mantissa_bits: int
    exponent_bias: int
    largest: float
    in_hardware: bool
    is_fnuz: bool = False
    """gfx942's e4m3. The code that would be a negative zero is its only NaN."""


def fp8_format(dtype: torch.dtype, target: Target) -> Fp8Format | None:
    if dtype not in FP8:
        return None
    if dtype == torch.float8_e4m3fnuz:
        return Fp8Format(3, 8, torch.finfo(dtype).max, in_hardware=False, is_fnuz=True)
    mantissa_bits, exponent_bias = (3, 7) if dtype == torch.float8_e4m3fn else (2, 15)
    return Fp8Format(mantissa_bits, exponent_bias, torch.finfo(dtype).max, target.has(Feature.FP8))


def fp8_as_bytes(tensor: Tensor) -> Tensor | Reinterpreted:
    return Reinterpreted(tensor, torch.uint8) if tensor.dtype in FP8 else tensor


@triton.jit
def to_fp8(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """fp32 to bytes: saturating, to nearest even."""
    if FORMAT.in_hardware:
        return x.to(tl.float8e4nv if FORMAT.mantissa_bits == 3 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
        size = tl.minimum(tl.abs(x), FORMAT.largest)
        bits = size.to(tl.int32, bitcast=True)
        rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
        normal = rounded - ((127 - FORMAT.exponent_bias) << FORMAT.mantissa_bits)
        # Adding a power of two whose last place is the smallest subnormal makes the adder do the rounding.
        subnormal = (size + 2.0 ** (DROPPED + 1 - FORMAT.exponent_bias)).to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(size < 2.0 ** (1 - FORMAT.exponent_bias), subnormal, normal)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        if FORMAT.is_fnuz:
            return tl.where(x != x, 0x80, tl.where(code == 0, 0, code | sign)).to(tl.uint8)
        else:
            return tl.where(x != x, 0x7F, code | sign).to(tl.uint8)


@triton.jit
def encode_fp8(x: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return to_fp8(tl.div_rn(x.to(tl.float32), scale), FORMAT)


@triton.jit
def from_fp8(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Bytes to fp16, which holds every value of every format."""
    if FORMAT.in_hardware:
        return codes.to(tl.float8e4nv if FORMAT.mantissa_bits == 3 else tl.float8e5, bitcast=True).to(tl.float16)
    elif FORMAT.mantissa_bits == 2:
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        wide = codes.to(tl.uint16)
        size = wide & 0x7F
        is_nan = wide == 0x80 if FORMAT.is_fnuz else size == 0x7F
        bits = tl.where(is_nan, 0x7E00, size << 7) | ((wide & 0x80) << 8)
        # The factor makes up for the two exponent biases.
        return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 2.0 ** (15 - FORMAT.exponent_bias)
