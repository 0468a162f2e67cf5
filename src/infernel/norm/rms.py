"""RMS norm: plain, with a residual, gated, and Gemma's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require
from infernel.runtime.op import define_op


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Normalises each row by its root mean square, in fp32, and rounds once.

        z = x + residual
        out = z / sqrt(mean(z * z) + eps) * (weight_offset + weight) * silu(gate)

    Args:
        x: `[..., width]`, fp16, bf16 or fp32.
        weight: `[width]`, in any of those dtypes, or `None` for a weight of 1.
        eps: Added to the mean square.
        residual: Like `x`. It is overwritten with `z`; the norm uses `z` before that rounding.
        weight_offset: 1 for Gemma.
        gate: Like `x`, for the norm after a gated delta rule. If absent, its factor is left out.
        out: Like `x`, and may be `x`. Allocated if absent.
    """
    return _run(x, x if weight is None else weight, residual, out, eps, weight_offset, weight is not None, gate)


@dataclass
class RmsNorm(Call):
    x: Tensor
    weight: Tensor
    residual: Tensor | None
    out: Tensor
    eps: float
    weight_offset: float
    has_weight: bool = True
    """If not, `weight` is any tensor and is not read: the released schema requires one."""
    gate: Tensor | None = None

    variants = ("infernel.norm.rms_kernel:PORTABLE",)
    writes = ("residual", "out")

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS)
        require(self.x.ndim, "x", "have shape [..., width]", "a scalar")
        if self.has_weight:
            check_tensor("weight", self.weight, FLOATS, self.x.shape[-1:])
        else:
            require(not self.weight_offset, "weight_offset", "be 0 with no weight", self.weight_offset)
        check_tensor("residual", self.residual, self.x.dtype, self.x.shape)
        check_tensor("gate", self.gate, self.x.dtype, self.x.shape)
        check_tensor("out", self.out, self.x.dtype, self.x.shape)
        require(self.eps >= 0, "eps", "be 0 or more", self.eps)

    def reference(self, precision: torch.dtype) -> None:
        z = self.x.type(precision)
        if self.residual is not None:
            z = z + self.residual.type(precision)
            self.residual.copy_(z)
        weight = self.weight.type(precision) if self.has_weight else None
        if weight is not None and self.weight_offset:
            weight = weight + self.weight_offset
        z = torch.rms_norm(z, z.shape[-1:], weight, self.eps)
        self.out.copy_(z if self.gate is None else z * torch.nn.functional.silu(self.gate.type(precision)))

    def is_empty(self) -> bool:
        return not self.x.numel()


_run = define_op("rms_norm", RmsNorm, out_like="x")
