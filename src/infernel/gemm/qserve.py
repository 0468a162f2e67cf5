"""The W4A8 GEMM: int8 activations and 4-bit weights in QServe's format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.common import check_k, check_vector, matmul, result_for, scaled
from infernel.gemm.scaled import check_integer_k
from infernel.quant.groups import check_groups
from infernel.quant.packing import BYTES, QSERVE_TILE, check_tiled, unpack_qserve, unpack_qserve_groups
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require
from infernel.runtime.formats import group_size_of
from infernel.runtime.op import define_op


def qserve_matmul(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    *,
    x_sum: Tensor | None = None,
    weight_offset: Tensor | None = None,
    group_scales: Tensor | None = None,
    group_zeros: Tensor | None = None,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies int8 by 4-bit codes with exact sums, scales the result in fp32, and rounds once.

        w[n, k] = code[n, k]                                                      per channel
        w[n, k] = int8(code[n, k] * group_scales[g, n] + group_zeros[g, n])       per group, wrapping
        out[m, n] = sum(x[m] * w[n]) * weight_scale[n] * x_scale[m] - weight_offset[n] * x_sum[m]

    Args:
        x: int8 `[M, K]`.
        weight: int8 `[N, K / 2]`, from `packing.pack_qserve`. N and K are multiples of 32.
        x_scale: M elements. Like the next three it is fp16, bf16 or fp32.
        weight_scale: N elements.
        x_sum: The sum of each row of the activations before they were quantized. Given with `weight_offset`.
        weight_offset: Each channel's zero point times its scale.
        group_scales: Contiguous `[groups, N]` unsigned bytes, from `packing.pack_qserve_groups`. A group is a
            multiple of 32 columns. Given with `group_zeros`.
        group_zeros: Likewise: minus the zero point times the group's scale.
        group_size: With `group_scales`, as for `gptq_matmul`.
        dtype: The result's: fp16, bf16 or fp32. By default that of `out`, or bf16.
        out: `[M, N]`. Allocated if absent.
    """
    out = result_for(x, weight, dtype, out)
    _run(x, weight, x_scale, weight_scale, x_sum, weight_offset, group_scales, group_zeros, out, group_size)
    return out


@dataclass
class QserveMatmul(Call):
    x: Tensor
    weight: Tensor
    x_scale: Tensor
    weight_scale: Tensor
    x_sum: Tensor | None
    weight_offset: Tensor | None
    group_scales: Tensor | None
    group_zeros: Tensor | None
    out: Tensor
    group_size: int | None = None

    variants = (
        "infernel.gemm.sm90_gemm_kernel:HOPPER",
        "infernel.gemm.portable_kernel:DECODED",
        "infernel.gemm.portable_kernel:PORTABLE",
    )
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, torch.int8, ["M", "K"])
        check_k(self.x)
        check_integer_k(self.x)
        m, k = self.x.shape
        require(k % QSERVE_TILE == 0, "x", f"have a multiple of {QSERVE_TILE} columns", k)
        check_tensor("weight", self.weight, BYTES, ["N", k // 2])
        n = self.weight.shape[0]
        require(n % QSERVE_TILE == 0, "weight", f"have a multiple of {QSERVE_TILE} rows", n)
        check_tiled("weight", self.weight)
        check_vector("x_scale", self.x_scale, m, single=True)
        check_vector("weight_scale", self.weight_scale, n, single=True)
        check_vector("x_sum", self.x_sum, m)
        check_vector("weight_offset", self.weight_offset, n)
        for first, second in ("x_sum", "weight_offset"), ("group_scales", "group_zeros"):
            together = (getattr(self, first) is None) == (getattr(self, second) is None)
            require(together, f"{first} and {second}", "be given together", "only one")
        if self.group_scales is not None and self.group_zeros is not None:
            check_tensor("group_scales", self.group_scales, BYTES, ["groups", n])
            check_groups("group_scales", self.group_scales.shape[0], k, self.group_size)
            size = group_size_of(self.group_scales.shape[0], k, self.group_size)
            require(size % QSERVE_TILE == 0, "group_scales", f"have groups of a multiple of {QSERVE_TILE}", size)
            check_tensor("group_zeros", self.group_zeros, BYTES, self.group_scales.shape)
            check_tiled("group_scales", self.group_scales)
            check_tiled("group_zeros", self.group_zeros)
        else:
            require(self.group_size in (None, -1), "group_size", "be None or -1 without group_scales", self.group_size)
        check_tensor("out", self.out, FLOATS, [m, n])

    def reference(self, precision: torch.dtype) -> None:
        weight = unpack_qserve(self.weight)
        if self.group_scales is not None and self.group_zeros is not None:
            k = weight.shape[1]
            size = group_size_of(self.group_scales.shape[0], k, self.group_size)
            scales, zeros = (
                unpack_qserve_groups(values).view(torch.uint8).T.repeat_interleave(size, 1)[:, :k]
                for values in (self.group_scales, self.group_zeros)
            )
            weight = weight * scales + zeros
        acc = scaled(matmul(self.x, weight.view(torch.int8), precision), self.x_scale, self.weight_scale)
        if self.x_sum is not None and self.weight_offset is not None:
            acc -= self.x_sum.to(precision).flatten().outer(self.weight_offset.to(precision).flatten())
        self.out.copy_(acc)

    def is_empty(self) -> bool:
        return 0 in self.out.shape


_run = define_op("qserve_matmul", QserveMatmul)
