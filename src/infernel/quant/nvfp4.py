"""NVFP4: 4-bit floats, with an e4m3 scale for every 16 and one fp32 scale for the tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.quant.absmax import E4M3
from infernel.quant.packing import (
    check_tiled,
    pack_nvfp4,
    swizzle_scales,
    swizzled_shape,
    unpack_nvfp4,
    unswizzle_scales,
)
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_scale, check_tensor, require, require_tensor
from infernel.runtime.formats import LARGEST_FLOAT
from infernel.runtime.op import define_op

BLOCK = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def quantize_nvfp4(
    x: Tensor, global_scale: Tensor | float, *, out: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns packed E2M1 codes and swizzled block scales. `x` is about `code * scale / global_scale`. In fp32:

        scale = e4m3(min(global_scale * (max(abs(block)) * (1 / 6)), 448))
        code = e2m1(x * (1 / (scale * (1 / global_scale))))       or 0 where the scale is 0

    Both conversions round to nearest even, and saturate.

    Args:
        x: `[rows, width]` in fp16, bf16 or fp32. The width is a multiple of 16.
        global_scale: A positive number or one-element tensor, usually `448 * 6 / max(abs(x))`. That is infinite for
            an `x` of zeros, which still gives zeros.
        out: uint8 `[rows, width / 2]`. Allocated if absent.
        scales: Contiguous e4m3 in the layout of `packing.swizzle_scales`; its padding is zeroed. Allocated if absent.
    """
    require_tensor("x", x)
    check_tensor("x", x, FLOATS, ["rows", "width"])
    rows, width = x.shape
    if out is None:
        out = x.new_empty((rows, width // 2), dtype=torch.uint8)
    if scales is None:
        scales = x.new_empty(swizzled_shape(rows, width // BLOCK), dtype=E4M3)
    _run(x, global_scale, out, scales)
    return out, scales


def check_nvfp4(name: str, codes: Tensor, scales_name: str, scales: Tensor) -> None:
    check_tensor(name, codes, torch.uint8, ["rows", "width / 2"])
    width = 2 * codes.shape[1]
    require(width % BLOCK == 0, name, f"hold a multiple of {BLOCK} codes in a row", width)
    check_tensor(scales_name, scales, E4M3, swizzled_shape(codes.shape[0], width // BLOCK))
    check_tiled(scales_name, scales)


def e2m1_values(packed: Tensor) -> Tensor:
    """uint8 `[rows, K / 2]` as fp32 `[rows, K]`."""
    magnitudes = torch.tensor(MAGNITUDES, dtype=torch.float32, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[unpack_nvfp4(packed).int()]


def decode_nvfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """`code * scale` in fp32, without the global scale."""
    rows, blocks = len(packed), 2 * packed.shape[1] // BLOCK
    values = e2m1_values(packed).view(rows, blocks, BLOCK)
    return (values * unswizzle_scales(scales, rows, blocks).float()[..., None]).flatten(1)


@dataclass
class QuantizeNvfp4(Call):
    x: Tensor
    global_scale: Tensor | float
    out: Tensor
    scales: Tensor

    variants = ("infernel.quant.nvfp4_kernel:PORTABLE",)
    writes = ("out", "scales")

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS, ["rows", "width"])
        rows, width = self.x.shape
        require(width % BLOCK == 0, "x", f"have a multiple of {BLOCK} columns", width)
        check_scale("global_scale", self.global_scale)
        is_positive = isinstance(self.global_scale, Tensor) or self.global_scale > 0
        require(is_positive, "global_scale", "be positive", self.global_scale)
        check_tensor("out", self.out, torch.uint8, [rows, width // 2])
        check_nvfp4("out", self.out, "scales", self.scales)

    def reference(self, precision: torch.dtype) -> None:
        gain = torch.as_tensor(self.global_scale, dtype=torch.float32, device=self.x.device).reshape(())
        gain = gain.clamp(max=LARGEST_FLOAT)
        blocks = self.x.float().unflatten(1, (self.x.shape[1] // BLOCK, BLOCK))
        scales = (gain * (blocks.abs().amax(2) * (1 / 6))).clamp_(max=448).to(E4M3)
        factor = torch.where(scales.float() == 0, 0, (scales.float() * gain.reciprocal()).reciprocal())
        values = (blocks * factor[..., None]).flatten(1)
        size, codes = values.abs(), 8 * values.signbit()
        for code in range(1, 8):
            middle = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
            codes += size > middle if code % 2 else size >= middle
        self.out.copy_(pack_nvfp4(codes))
        self.scales.copy_(swizzle_scales(scales))

    def is_empty(self) -> bool:
        return not self.x.numel()


_run = define_op("quantize_nvfp4", QuantizeNvfp4)
