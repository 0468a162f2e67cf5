"""Weights in AWQ's format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.quant.groups import check_groups, decode_groups
from infernel.quant.packing import unpack_awq
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require_tensor
from infernel.runtime.op import define_op


def dequantize_awq(
    weight: Tensor, scales: Tensor, zeros: Tensor, *, group_size: int | None = None, out: Tensor | None = None
) -> Tensor:
    """Computes `(code - zero) * scale`, rounded once. To multiply by the result, `awq_matmul` is quicker.

    Args:
        weight: int32 `[K, N / 8]`, from `packing.pack_awq`.
        scales: `[groups, N]` in fp16, bf16 or fp32.
        zeros: int32 `[groups, N / 8]`, packed likewise.
        group_size: As for `gptq_matmul`.
        out: `[K, N]` in the dtype of `scales`. Allocated if absent.
    """
    if out is None:
        require_tensor("weight", weight)
        require_tensor("scales", scales)
        out = scales.new_empty((*weight.shape[:1], *scales.shape[-1:]))
    _run(weight, scales, zeros, out, group_size)
    return out


def check_awq(weight: Tensor, scales: Tensor, zeros: Tensor, group_size: int | None) -> None:
    check_tensor("weight", weight, torch.int32, ["K", "N / 8"])
    check_tensor("scales", scales, FLOATS, ["groups", 8 * weight.shape[1]])
    check_groups("scales", len(scales), len(weight), group_size)
    check_tensor("zeros", zeros, torch.int32, [len(scales), weight.shape[1]])


@dataclass
class DequantizeAwq(Call):
    weight: Tensor
    scales: Tensor
    zeros: Tensor
    out: Tensor
    group_size: int | None = None

    variants = ("infernel.quant.expand_kernel:PORTABLE",)
    writes = ("out",)
    unbounded = ("weight", "zeros")

    def check(self) -> None:
        check_awq(self.weight, self.scales, self.zeros, self.group_size)
        check_tensor("out", self.out, self.scales.dtype, [self.weight.shape[0], self.scales.shape[1]])

    def reference(self, precision: torch.dtype) -> None:
        self.out.copy_(decode_groups(unpack_awq(self.weight), unpack_awq(self.zeros), self.scales, self.group_size))

    def is_empty(self) -> bool:
        return 0 in self.out.shape


_run = define_op("dequantize_awq", DequantizeAwq)
