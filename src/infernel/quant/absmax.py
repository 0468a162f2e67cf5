"""Quantization to 8 bits, with a scale for each row or for each group of a row."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require, require_integer, require_tensor
from infernel.runtime.formats import LARGEST_FLOAT, SMALLEST_POWER_OF_TWO_SCALE
from infernel.runtime.op import define_op
from infernel.runtime.plan import ceil_div

E4M3, E4M3_FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
E4M3S = (E4M3, E4M3_FNUZ)
RANGES = {E4M3: (-448.0, 448.0), E4M3_FNUZ: (-240.0, 240.0), torch.int8: (-128.0, 127.0)}


def quantize(
    x: Tensor,
    dtype: torch.dtype = E4M3,
    group_size: int | None = None,
    *,
    power_of_two: bool = False,
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns 8-bit codes and their scales, such that `x` is about `codes * scale`. In fp32:

        scale = max(abs(x)) / high
        codes = round(clamp(x * (1 / scale), low, high))     with a scale for each row
        codes = round(clamp(x / scale, low, high))           with `group_size`

    `low` and `high` are the ends of the range of `dtype`, and rounding is to nearest even. A scale of 0 gives codes
    of 0. A group that holds NaN or infinity has an unspecified result.

    Args:
        x: `[..., width]`, fp16, bf16 or fp32.
        dtype: `torch.float8_e4m3fn`, `torch.float8_e4m3fnuz` or `torch.int8`.
        group_size: How many neighbours share a scale: any divisor of the width. By default, the whole row.
        power_of_two: Round `max(scale, 1e-10)` up to a power of two (ue8m0).
        out: The shape of `x`, in `dtype`. Allocated if absent.
        scales: fp32 `[..., groups]` with any strides, so it may be column-major. With `power_of_two` it may be int32
            `[..., ceil(groups / 4)]`, which takes a biased exponent in each byte. Allocated as fp32 if absent.
    """
    require_tensor("x", x)
    out, scales = allocate(x, x.shape, dtype, group_size, out, scales)
    run_quantize(x, out, scales, group_size, power_of_two, 0.0, *RANGES[dtype], False)
    return out, scales


def allocate(
    x: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    group_size: int | None,
    out: Tensor | None,
    scales: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The codes and scales of values of this shape, unless the caller brought them."""
    require(dtype in RANGES, "dtype", "be torch.float8_e4m3fn, torch.float8_e4m3fnuz or torch.int8", dtype)
    require(len(shape), "x", "have shape [..., width]", "a scalar")
    if out is None:
        out = x.new_empty(shape, dtype=dtype)
    require_tensor("out", out)
    check_tensor("out", out, dtype)
    if scales is None:
        scales = x.new_empty((*shape[:-1], group_count(shape[-1], group_size)), dtype=torch.float32)
    return out, scales


def group_count(width: int, group_size: int | None) -> int:
    if group_size is None:
        return 1
    if type(group_size) is not int:
        require_integer("group_size", group_size)
    require(group_size > 0 and width % group_size == 0, "group_size", f"divide the width {width}", group_size)
    return width // group_size


def divide(dividend: Tensor, divisor: float) -> Tensor:
    """Rounds correctly. On a GPU PyTorch divides by a number by multiplying with its reciprocal."""
    return dividend / dividend.new_full((), divisor)


def reciprocal(scale: Tensor) -> Tensor:
    """Finite, so that it never turns a zero into NaN."""
    return torch.where(scale == 0, 0, scale.reciprocal().clamp(-LARGEST_FLOAT, LARGEST_FLOAT))


@dataclass
class Quantize(Call):
    x: Tensor
    out: Tensor
    scales: Tensor
    group_size: int | None
    power_of_two: bool
    min_peak: float
    low: float
    high: float
    truncate: bool

    variants: ClassVar[tuple[str, ...]] = ("infernel.quant.absmax_kernel:PORTABLE",)
    writes: ClassVar[tuple[str, ...]] = ("out", "scales")

    def shape(self) -> tuple[int, ...]:
        """That of `values`."""
        return self.x.shape

    def values(self, precision: torch.dtype) -> Tensor:
        """What is quantized. The fused ops compute it."""
        return self.x

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS)
        require(self.x.ndim and self.x.shape[-1], "x", "have shape [..., width], not 0 wide", list(self.x.shape))
        *rows, width = self.shape()
        check_tensor("out", self.out, RANGES, [*rows, width])
        check_tensor("scales", self.scales, (torch.float32, torch.int32) if self.power_of_two else torch.float32)
        groups = group_count(width, self.group_size)
        columns = ceil_div(groups, 4) if self.scales.dtype == torch.int32 else groups
        check_tensor("scales", self.scales, None, [*rows, columns])
        require(self.min_peak >= 0, "min_peak", "be 0 or more", self.min_peak)
        lowest, highest = RANGES[self.out.dtype]
        fits = lowest <= self.low <= 0 < self.high <= highest
        require(fits, "limits", f"lie around 0, within {lowest} to {highest}", (self.low, self.high))
        require(not self.truncate or self.out.dtype == torch.int8, "truncate", "be False for fp8", self.truncate)

    def reference(self, precision: torch.dtype) -> None:
        width = self.out.shape[-1]
        size = self.group_size or width
        groups = self.values(precision).float().unflatten(-1, (width // size, size))
        scale = divide(groups.abs().amax(-1).clamp_(min=self.min_peak), self.high)
        if self.power_of_two:
            exponent = (scale.clamp(min=SMALLEST_POWER_OF_TWO_SCALE).view(torch.int32) + 0x7FFFFF) >> 23
            scale = (exponent << 23).view(torch.float32)
        if self.group_size is None:
            scaled = groups * reciprocal(scale)[..., None]
        else:
            scaled = groups / scale.where(scale != 0, 1)[..., None]
        scaled = scaled.flatten(-2).clamp_(self.low, self.high)
        self.out.copy_(scaled.round_() if self.out.dtype == torch.int8 and not self.truncate else scaled)
        if self.scales.dtype == torch.int32:
            padded = exponent.new_zeros(*exponent.shape[:-1], 4 * self.scales.shape[-1], dtype=torch.uint8)
            padded[..., : width // size] = exponent
            scale = padded.view(torch.int32)
        self.scales.copy_(scale)

    def is_empty(self) -> bool:
        return not self.out.numel()


run_quantize = define_op("quantize", Quantize)
