"""Quantization to fp8 with one scale for a whole tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.quant.absmax import E4M3, E4M3S, RANGES, divide, reciprocal
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_scale, check_tensor, require_tensor
from infernel.runtime.op import define_op


def quantize_per_tensor(
    x: Tensor, scale: Tensor | None = None, *, update_scale: bool = False, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns e4m3 codes and their one scale. In fp32:

        scale = max(scale, max(abs(x)) / high)     if it is absent (counting as 0), or with `update_scale`
        codes = round(clamp(x * (1 / scale), -high, high))

    `high` is 448, or 240 for fnuz. A scale of 0 gives codes of 0.

    Args:
        x: Any shape, in fp16, bf16 or fp32.
        scale: One fp32 element.
        update_scale: Raise `scale`, in place, as far as `x` needs.
        out: The shape of `x`, in `torch.float8_e4m3fn` or `torch.float8_e4m3fnuz`. Allocated in the first if absent.
    """
    require_tensor("x", x)
    if out is None:
        out = torch.empty_like(x, dtype=E4M3)
    if scale is None:
        scale, update_scale = x.new_zeros(1, dtype=torch.float32), True
    _run(x, scale, out, update_scale)
    return out, scale


@dataclass
class QuantizePerTensor(Call):
    x: Tensor
    scale: Tensor
    out: Tensor
    update_scale: bool

    variants = ("infernel.quant.per_tensor_kernel:PORTABLE",)
    writes = ("scale", "out")

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS)
        check_tensor("scale", self.scale, torch.float32)
        check_scale("scale", self.scale)
        check_tensor("out", self.out, E4M3S, self.x.shape)

    def reference(self, precision: torch.dtype) -> None:
        x, (low, high) = self.x.float(), RANGES[self.out.dtype]
        if self.update_scale and x.numel():
            self.scale.clamp_(min=divide(x.abs().max(), high))
        self.out.copy_((x * reciprocal(self.scale.reshape(()))).clamp_(low, high))

    def is_empty(self) -> bool:
        return not self.x.numel()


_run = define_op("quantize_per_tensor", QuantizePerTensor)
