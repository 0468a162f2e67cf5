"""Brings every dense GEMM op to one form, `Gemm`, so that a variant can serve several ops."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from infernel.device.gptq_operands import awq_operand, gptq_operand
from infernel.device.nvfp4_operands import NVFP4_GAIN, nvfp4_operand
from infernel.device.operands import Operand, dense_operand, load_dense
from infernel.device.qserve_operands import qserve_operand
from infernel.gemm.epilogue_device import Epilogue, epilogue_of
from infernel.gemm.heuristics import Problem, WeightKind
from infernel.gemm.mainloop_device import BlockScales, block_scales_of
from infernel.gemm.nvfp4 import Nvfp4Matmul
from infernel.gemm.qserve import QserveMatmul
from infernel.gemm.scaled import BlockScaledMatmul, ScaledMatmul
from infernel.gemm.tuning import GEMM
from infernel.gemm.weight_only import AwqMatmul, GptqMatmul
from infernel.quant.expand_kernel import expanded
from infernel.runtime.call import Call
from infernel.runtime.plan import Launch
from infernel.runtime.target import Target


@dataclass(frozen=True)
class Gemm:
    """`out = epilogue(x @ weight.T)`. M is a run-time value, while N and K are plain numbers."""

    x: Operand
    weight: Operand
    epilogue: Epilogue
    out: Tensor
    block_scales: BlockScales | None = None
    prologue: tuple[Launch, ...] = ()
    """It fills the operands that are scratch, so every plan starts with it."""

    @property
    def m(self) -> int:
        return self.x.rows

    @property
    def n(self) -> int:
        return self.weight.rows

    @property
    def k(self) -> int:
        return self.x.k

    def problem(self) -> Problem:
        return problem_of(self.out.shape[:-2].numel(), self.m, self.x, self.weight, self.block_scales)

    def with_dense_weight(self, target: Target) -> "Gemm":
        """A packed weight is decoded into scratch first."""
        if self.weight.load is load_dense:
            return self
        weight, launch = expanded(self.weight, target, is_weight=True)
        return replace(self, weight=weight, prologue=(*self.prologue, launch))

    def against_dense_weight(self, target: Target) -> str | None:
        """Why that would not pay, if so."""
        tuning = GEMM[target]
        limit = tuning.decode_per_element_above_m if self.weight.per_element else tuning.decode_above_m
        if self.weight.load is not load_dense and self.m <= limit:
            return f"x has at most {limit} rows, so weight is quicker to decode in registers"
        return None


def problem_of(batch: int, m: int, x: Operand, weight: Operand, block_scales: BlockScales | None) -> Problem:
    if weight.load is load_dense:
        kind = WeightKind.DENSE if block_scales is None else WeightKind.BLOCK_SCALED
    else:
        kind = WeightKind.PER_ELEMENT if weight.per_element else WeightKind.PACKED
    return Problem(
        batch=batch,
        m=m,
        n=weight.rows,
        k=x.k,
        x_bits=x.stored_bits,
        weight_bits=weight.stored_bits,
        mma_bits=8 * x.dtype.itemsize,
        kind=kind,
        k_major=weight.k_major,
        is_integer=not x.dtype.is_floating_point,
    )


def lower(call: Call, target: Target) -> Gemm:
    """Its `x` is always dense: every tile along N reads all of it, so it is decoded or gathered just once."""
    gemm = _LOWERINGS[type(call)](call, target)
    if gemm.x.load is load_dense and not gemm.x.per_element:
        return gemm
    x, launch = expanded(gemm.x, target, is_weight=False)
    return replace(gemm, x=x, prologue=(launch,))


def _scaled(call: ScaledMatmul, target: Target) -> Gemm:
    x, weight = dense_operand(call.x, target), dense_operand(call.weight, target, is_weight=True)
    return Gemm(x, weight, epilogue_of(x_scale=call.x_scale, weight_scale=call.weight_scale, bias=call.bias), call.out)


def _block_scaled(call: BlockScaledMatmul, target: Target) -> Gemm:
    x, weight = dense_operand(call.x, target), dense_operand(call.weight, target, is_weight=True)
    return Gemm(x, weight, epilogue_of(bias=call.bias), call.out, block_scales_of(call.x_scales, call.weight_scales))


def _nvfp4(call: Nvfp4Matmul, target: Target) -> Gemm:
    x = nvfp4_operand(call.x, call.x_scales, target)
    weight = nvfp4_operand(call.weight, call.weight_scales, target, is_weight=True)
    return Gemm(x, weight, epilogue_of(weight_scale=call.alpha, bias=call.bias, gain=NVFP4_GAIN), call.out)


def _gptq(call: GptqMatmul, target: Target) -> Gemm:
    options = call.bits, call.shuffled, call.zero_offset
    weight = gptq_operand(call.weight, call.scales, call.zeros, call.groups, *options, target, call.group_size)
    return Gemm(dense_operand(call.x, target, call.permutation), weight, epilogue_of(bias=call.bias), call.out)


def _awq(call: AwqMatmul, target: Target) -> Gemm:
    weight = awq_operand(call.weight, call.scales, call.zeros, target, call.group_size)
    return Gemm(dense_operand(call.x, target), weight, epilogue_of(bias=call.bias), call.out)


def _qserve(call: QserveMatmul, target: Target) -> Gemm:
    weight = qserve_operand(call.weight, call.group_scales, call.group_zeros, call.group_size)
    epilogue = epilogue_of(
        x_scale=call.x_scale, weight_scale=call.weight_scale, x_sum=call.x_sum, weight_offset=call.weight_offset
    )
    return Gemm(dense_operand(call.x, target), weight, epilogue, call.out)


_LOWERINGS: dict[type[Call], Callable[[Any, Target], Gemm]] = {
    ScaledMatmul: _scaled,
    BlockScaledMatmul: _block_scaled,
    Nvfp4Matmul: _nvfp4,
    GptqMatmul: _gptq,
    AwqMatmul: _awq,
    QserveMatmul: _qserve,
}
