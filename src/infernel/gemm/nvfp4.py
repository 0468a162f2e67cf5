"""The GEMM of NVFP4 operands."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.common import check_k, check_vector, matmul, result_for, with_bias
from infernel.quant.nvfp4 import check_nvfp4, decode_nvfp4
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor
from infernel.runtime.op import define_op


def nvfp4_matmul(
    x: Tensor,
    weight: Tensor,
    x_scales: Tensor,
    weight_scales: Tensor,
    alpha: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies two results of `quantize_nvfp4`, with sums in fp32, and rounds once.

        out[m, n] = alpha * sum(decoded(x[m]) * decoded(weight[n])) + bias[n]

    It is emulated on every GPU: `code * block scale` is decoded to fp16, which is exact.

    Args:
        x: uint8 `[M, K / 2]`. K is a multiple of 16.
        weight: uint8 `[N, K / 2]`.
        x_scales: The swizzled e4m3 block scales of `x`. Their padding may hold anything.
        weight_scales: Those of `weight`.
        alpha: One element: the reciprocal of the product of the two global scales.
        bias: N elements.
        dtype: The result's: fp16, bf16 or fp32. By default that of `out`, or bf16.
        out: `[M, N]`. Allocated if absent.
    """
    out = result_for(x, weight, dtype, out)
    _run(x, weight, x_scales, weight_scales, alpha, bias, out)
    return out


@dataclass
class Nvfp4Matmul(Call):
    x: Tensor
    weight: Tensor
    x_scales: Tensor
    weight_scales: Tensor
    alpha: Tensor
    bias: Tensor | None
    out: Tensor

    variants = (
        "infernel.gemm.sm90_nvfp4_small_m_kernel:HOPPER_SMALL_M",
        "infernel.gemm.sm90_gemm_kernel:HOPPER",
        "infernel.gemm.portable_kernel:DECODED",
        "infernel.gemm.portable_kernel:PORTABLE",
    )
    writes = ("out",)

    def check(self) -> None:
        check_nvfp4("x", self.x, "x_scales", self.x_scales)
        check_k(self.x)
        check_tensor("weight", self.weight, torch.uint8, ["N", self.x.shape[1]])
        check_nvfp4("weight", self.weight, "weight_scales", self.weight_scales)
        check_vector("alpha", self.alpha, 1)
        check_vector("bias", self.bias, self.weight.shape[0])
        check_tensor("out", self.out, FLOATS, [self.x.shape[0], self.weight.shape[0]])

    def reference(self, precision: torch.dtype) -> None:
        acc = matmul(decode_nvfp4(self.x, self.x_scales), decode_nvfp4(self.weight, self.weight_scales), precision)
        self.out.copy_(with_bias(acc * self.alpha.flatten(), self.bias))

    def is_empty(self) -> bool:
        return 0 in self.out.shape


_run = define_op("nvfp4_matmul", Nvfp4Matmul)
