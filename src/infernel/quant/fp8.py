"""The fp8 codec, and the op that applies it to a whole tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, FP8, check_scale, check_tensor, require, require_tensor
from infernel.runtime.op import define_op


def convert_fp8(x: Tensor, dtype: torch.dtype, scale: Tensor | float = 1.0, *, out: Tensor | None = None) -> Tensor:
    """Encodes to fp8 or decodes from it.

        encode: float32(x) / scale, clamped to the format's range, rounded to nearest even
        decode: float32(x) * scale, rounded once

    Infinities encode to the largest value, and NaN stays NaN.

    Args:
        x: Any shape.
        dtype: The result's. One of it and the dtype of `x` is `torch.float8_e4m3fn`, `torch.float8_e4m3fnuz`
            or `torch.float8_e5m2`, and the other is fp16, bf16 or fp32.
        scale: A number, or a one-element tensor that the kernel reads. To encode, it must not be 0.
        out: The shape of `x`, in `dtype`. Allocated if absent.
    """
    if out is None:
        require_tensor("x", x)
        out = torch.empty_like(x, dtype=dtype)
    require_tensor("out", out)
    check_tensor("out", out, dtype)
    _run(x, scale, out)
    return out


def encode_fp8(x: Tensor, scale: Tensor | float, dtype: torch.dtype) -> Tensor:
    # On a GPU PyTorch divides by a number by multiplying with its reciprocal, which rounds differently.
    divisor = torch.as_tensor(scale, dtype=torch.float32, device=x.device).reshape(())
    limit = torch.finfo(dtype).max
    return (x.float() / divisor).clamp_(-limit, limit).to(dtype)


def decode_fp8(codes: Tensor, scale: Tensor | float) -> Tensor:
    return codes.float() * (scale.float().reshape(()) if isinstance(scale, Tensor) else scale)


@dataclass
class ConvertFp8(Call):
    x: Tensor
    scale: Tensor | float
    out: Tensor

    variants = ("infernel.quant.fp8_kernel:PORTABLE",)
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS + FP8)
        check_tensor("out", self.out, FLOATS if self.x.dtype in FP8 else FP8, self.x.shape)
        check_scale("scale", self.scale)
        require(self.x.dtype in FP8 or isinstance(self.scale, Tensor) or self.scale, "scale", "not be 0 to encode", 0)

    def reference(self, precision: torch.dtype) -> None:
        decodes = self.x.dtype in FP8
        self.out.copy_(decode_fp8(self.x, self.scale) if decodes else encode_fp8(self.x, self.scale, self.out.dtype))

    def is_empty(self) -> bool:
        return not self.x.numel()


_run = define_op("convert_fp8", ConvertFp8)
