"""Gated activations: SwiGLU and GeGLU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_choice, check_tensor, require, require_tensor
from infernel.runtime.op import define_op

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def gated_activation(
    x: Tensor, up: Tensor | None = None, *, activation: str = "silu", out: Tensor | None = None
) -> Tensor:
    """Computes `activation(gate) * up` in fp32, and rounds once.

    Args:
        x: `[..., 2 * width]`, the gate followed by `up`; or `[..., width]`, the gate alone, when `up` is given.
            fp16, bf16 or fp32.
        up: Like `x`.
        activation: `"silu"`, `"gelu"` (the erf form) or `"gelu_tanh"`.
        out: `[..., width]` in the dtype of `x`, and may be the gate or `up`. Allocated if absent.
    """
    if out is None:
        require_tensor("x", x)
        out = x.new_empty(gate_shape(x, up))
    _run(x, up, out, activation)
    return out


def gate_shape(x: Tensor, up: Tensor | None) -> tuple[int, ...]:
    if up is not None or not x.ndim:
        return x.shape
    require(x.shape[-1] % 2 == 0, "x", "have an even last dimension", x.shape[-1])
    return (*x.shape[:-1], x.shape[-1] // 2)


@dataclass
class GatedActivation(Call):
    x: Tensor
    up: Tensor | None
    out: Tensor
    activation: str

    variants = ("infernel.activation.gated_kernel:PORTABLE",)
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, FLOATS)
        require(self.x.ndim, "x", "have shape [..., width]", "a scalar")
        check_tensor("up", self.up, self.x.dtype, self.x.shape)
        check_tensor("out", self.out, self.x.dtype, gate_shape(self.x, self.up))
        check_choice("activation", self.activation, ACTIVATIONS)

    def reference(self, precision: torch.dtype) -> None:
        width = self.out.shape[-1]
        gate, up = self.x.split_with_sizes((width, width), -1) if self.up is None else (self.x, self.up)
        self.out.copy_(ACTIVATIONS[self.activation](gate.type(precision)).mul_(up.type(precision)))

    def is_empty(self) -> bool:
        return not self.out.numel()


_run = define_op("gated_activation", GatedActivation)
