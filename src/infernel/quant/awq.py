"""Weights in AWQ's format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.quant.packing import unpack_awq
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require, require_tensor
from infernel.runtime.gpu import Gpu
from infernel.runtime.op import define_op
from infernel.runtime.plan import Plan


def dequantize_awq(weight: Tensor, scales: Tensor, zeros: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `(code - zero) * scale`, rounded once. To multiply by the result, `awq_matmul` is quicker.

    Args:
        weight: int32 `[K, N / 8]`, from `packing.pack_awq`.
        scales: `[groups, N]` in fp16, bf16 or fp32. The groups split K evenly.
        zeros: int32 `[groups, N / 8]`, packed likewise.
        out: `[K, N]` in the dtype of `scales`. Allocated if absent.
    """
    if out is None:
        require_tensor("weight", weight)
        require_tensor("scales", scales)
        out = scales.new_empty((*weight.shape[:1], *scales.shape[-1:]))
    _run(weight, scales, zeros, out)
    return out


def check_awq(weight: Tensor, scales: Tensor, zeros: Tensor) -> None:
    check_tensor("weight", weight, torch.int32, ["K", "N / 8"])
    check_tensor("scales", scales, FLOATS, ["groups", 8 * weight.shape[1]])
    check_groups("scales", scales, len(weight))
    check_tensor("zeros", zeros, torch.int32, [len(scales), weight.shape[1]])


def check_groups(name: str, scales: Tensor, depth: int) -> None:
    splits = 0 < len(scales) <= depth and depth % len(scales) == 0
    require(splits, name, f"have a number of groups that divides K = {depth}", len(scales))


def decode_groups(codes: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    """`(code - zero) * scale` in the dtype of `scales`, for groups of consecutive rows."""
    grouped = codes.to(scales.dtype).unflatten(0, (len(scales), len(codes) // len(scales)))
    return ((grouped - zeros.to(scales.dtype)[:, None]) * scales[:, None]).flatten(0, 1)


@dataclass
class DequantizeAwq(Call):
    weight: Tensor
    scales: Tensor
    zeros: Tensor
    out: Tensor

    writes = ("out",)
    unbounded = ("weight", "zeros")

    def check(self) -> None:
        check_awq(self.weight, self.scales, self.zeros)
        check_tensor("out", self.out, self.scales.dtype, [len(self.weight), self.scales.shape[1]])

    def reference(self, precision: torch.dtype) -> None:
        self.out.copy_(decode_groups(unpack_awq(self.weight), unpack_awq(self.zeros), self.scales))

    def plan(self, gpu: Gpu) -> Plan:
        from infernel.quant.expand_kernel import plan

        return plan(self, gpu)


_run = define_op("dequantize_awq", DequantizeAwq)
