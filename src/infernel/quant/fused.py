"""A norm or an activation, and the quantization of its result, in one pass over memory."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.activation.gated import ACTIVATIONS, gate_shape
from infernel.quant.absmax import E4M3, RANGES, Quantize, allocate
from infernel.runtime.checks import FLOATS, check_choice, check_tensor, require, require_tensor
from infernel.runtime.op import define_op


def rms_norm_and_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    dtype: torch.dtype = E4M3,
    group_size: int | None = None,
    power_of_two: bool = False,
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize(rms_norm(x, ...), ...)` with no rounding in between. The arguments are those of the two ops.

    `residual` is overwritten with `x + residual`.
    """
    require_tensor("x", x)
    out, scales = allocate(x, x.shape, dtype, group_size, out, scales)
    _run_norm(
        x, out, scales, group_size, power_of_two, 0.0, *RANGES[dtype], False, weight, residual, eps, weight_offset
    )
    return out, scales


def gated_activation_and_quantize(
    x: Tensor,
    up: Tensor | None = None,
    *,
    activation: str = "silu",
    dtype: torch.dtype = E4M3,
    group_size: int | None = None,
    power_of_two: bool = False,
    out: Tensor | None = None,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize(gated_activation(x, ...), ...)` with no rounding in between. The arguments are those of the two ops."""
    require_tensor("x", x)
    out, scales = allocate(x, gate_shape(x, up), dtype, group_size, out, scales)
    _run_gated(x, out, scales, group_size, power_of_two, 0.0, *RANGES[dtype], False, up, activation)
    return out, scales


@dataclass
class RmsNormAndQuantize(Quantize):
    weight: Tensor
    residual: Tensor | None
    eps: float
    weight_offset: float

    variants = ("infernel.quant.absmax_kernel:PORTABLE_AFTER_NORM",)
    writes = ("out", "scales", "residual")

    def check(self) -> None:
        super().check()
        check_tensor("weight", self.weight, FLOATS, self.x.shape[-1:])
        check_tensor("residual", self.residual, self.x.dtype, self.x.shape)
        require(self.eps >= 0, "eps", "be 0 or more", self.eps)

    def values(self, precision: torch.dtype) -> Tensor:
        z = self.x.to(precision)
        if self.residual is not None:
            self.residual.copy_(z := z + self.residual)
        return torch.rms_norm(z, self.weight.shape, self.weight.to(precision) + self.weight_offset, self.eps)


@dataclass
class GatedActivationAndQuantize(Quantize):
    up: Tensor | None
    activation: str

    variants = ("infernel.quant.absmax_kernel:PORTABLE_AFTER_ACTIVATION",)

    def shape(self) -> tuple[int, ...]:
        return gate_shape(self.x, self.up)

    def check(self) -> None:
        super().check()
        check_tensor("up", self.up, self.x.dtype, self.x.shape)
        check_choice("activation", self.activation, ACTIVATIONS)

    def values(self, precision: torch.dtype) -> Tensor:
        gate, up = self.x.chunk(2, -1) if self.up is None else (self.x, self.up)
        return ACTIVATIONS[self.activation](gate.to(precision)) * up


_run_norm = define_op("rms_norm_and_quantize", RmsNormAndQuantize)
_run_gated = define_op("gated_activation_and_quantize", GatedActivationAndQuantize)
