"""The GEMM with which each fused op begins."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.scaled import BLOCK, BlockScaledMatmul, ScaledMatmul
from infernel.gemm.weight_only import GptqMatmul
from infernel.runtime.call import Call
from infernel.runtime.checks import FP8, check_presence, check_tensor, require, require_tensor
from infernel.runtime.view import Allocate, scratch_tensor

_OUR_NAMES = {"x_scales": "x_scale", "weight_scales": "weight_scale", "scales": "weight_scale", "zeros": "weight_zeros"}


def outputs_of(x: Tensor, weight: Tensor) -> int:
    """N."""
    require_tensor("x", x)
    require_tensor("weight", weight)
    check_tensor("x", x, None, ["M", "K"])
    is_packed = weight.dtype == torch.int32
    check_tensor("weight", weight, None, ["K / 8", "N"] if is_packed else ["N", "K"])
    return weight.shape[is_packed]


@dataclass
class Projection(Call):
    """The subclass has the fields of the op that follows."""

    x: Tensor
    weight: Tensor
    x_scale: Tensor | None
    weight_scale: Tensor | None
    weight_zeros: Tensor | None
    bias: Tensor | None
    group_size: int | None

    unbounded = ("weight", "weight_zeros")

    @property
    def n(self) -> int:
        return outputs_of(self.x, self.weight)

    @abstractmethod
    def steps(self, allocate: Allocate) -> tuple[Call, Call]:
        """The GEMM, and the call that takes its result. Intermediates come from `allocate`."""

    def gemm(self, out: Tensor) -> Call:
        x, weight, x_scale, scale = self.x, self.weight, self.x_scale, self.weight_scale
        if weight.dtype == torch.int32:
            assert scale is not None
            assert self.weight_zeros is not None
            return GptqMatmul(
                x, weight, scale, self.weight_zeros, self.bias, None, None, out, 4, True, 0, self.group_size
            )
        if self.group_size is None:
            return ScaledMatmul(x, weight, x_scale, scale, self.bias, out)
        assert x_scale is not None
        assert scale is not None
        return BlockScaledMatmul(x, weight, x_scale, scale, self.bias, out)

    def check_format(self) -> None:
        dtype, is_packed = self.weight.dtype, self.weight.dtype == torch.int32
        has_blocks = not is_packed and self.group_size is not None
        fits = not has_blocks or (dtype in FP8 and self.group_size == BLOCK)
        require(fits, "group_size", f"be None, or {BLOCK} for fp8 with block scales", self.group_size)
        if is_packed:
            needed = {"weight_scale": True, "weight_zeros": True, "x_scale": False}
        elif has_blocks:
            needed = {"weight_zeros": False, "x_scale": True, "weight_scale": True}
        else:
            needed = {"weight_zeros": False}
        for name, is_needed in needed.items():
            check_presence(name, getattr(self, name), is_needed, dtype)

    def check_steps(self) -> None:
        self.check_format()
        try:
            for step in self.steps(scratch_tensor):
                step.check()
        except (TypeError, ValueError) as error:
            name, _, rest = str(error).partition(" ")
            raise type(error)(f"{_OUR_NAMES.get(name, name)} {rest}") from None

    def reference(self, precision: torch.dtype) -> None:
        for step in self.steps(lambda shape, dtype: self.x.new_empty(shape, dtype=dtype)):
            step.reference(precision)

    def is_empty(self) -> bool:
        return not self.x.shape[0]
