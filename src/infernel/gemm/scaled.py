"""GEMMs of 8-bit and 16-bit operands."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.common import check_k, check_vector, matmul, partners_of, result_for, scaled, with_bias
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, FP8, check_tensor, require
from infernel.runtime.op import define_op
from infernel.runtime.plan import ceil_div

BLOCK = 128
# From here on a sum of int8 products could overflow 32 bits.
MAX_INTEGER_K = 2**17


def scaled_matmul(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies int8, fp8 or 16-bit matrices, scales the result in fp32, and rounds once.

        out[m, n] = sum(x[m] * weight[n]) * weight_scale[n] * x_scale[m] + bias[n]

    int8 sums are exact. fp8 sums are in fp32, but Hopper's tensor cores keep only about 14 bits of it.

    Args:
        x: `[M, K]` or `[batch, M, K]`, in int8 or fp8. Or fp16 or bf16, for a batch-invariant GEMM.
        weight: `[N, K]` or `[batch, N, K]`, in the dtype of `x`. e4m3fn and e5m2 may be mixed.
        x_scale: M elements, or one, or None. Like the next two it is a float tensor, and is shared by a batch.
        weight_scale: N elements, or one, or None.
        bias: N elements.
        dtype: The result's: fp16, bf16 or fp32. By default that of `out`, of a 16-bit `x`, or else bf16.
        out: `[M, N]` or `[batch, M, N]`. Allocated if absent.
    """
    out = result_for(x, weight, dtype, out)
    _run_scaled(x, weight, x_scale, weight_scale, bias, out)
    return out


def block_scaled_matmul(
    x: Tensor,
    weight: Tensor,
    x_scales: Tensor,
    weight_scales: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies fp8 matrices that have a scale for each 128 of K, adds the blocks up in fp32, and rounds once.

        out[m, n] = sum(x_scales[m, c] * weight_scales[n // 128, c] * sum(x[m, block c] * weight[n, block c])) + bias[n]

    Args:
        x: `[M, K]`, in fp8.
        weight: `[N, K]`, in a dtype that `scaled_matmul` takes with it. The last block may be short along both N and K.
        x_scales: fp32 `[M, ceil(K / 128)]`. Column-major is quickest.
        weight_scales: fp32 `[ceil(N / 128), ceil(K / 128)]`.
        bias: N elements.
        dtype: The result's: fp16, bf16 or fp32. By default that of `out`, or bf16.
        out: `[M, N]`. Allocated if absent.
    """
    out = result_for(x, weight, dtype, out)
    _run_block_scaled(x, weight, x_scales, weight_scales, bias, out)
    return out


def check_integer_k(x: Tensor) -> None:
    require(x.shape[-1] < MAX_INTEGER_K, "x", f"have fewer than {MAX_INTEGER_K} columns", x.shape[-1])


@dataclass
class ScaledMatmul(Call):
    x: Tensor
    weight: Tensor
    x_scale: Tensor | None
    weight_scale: Tensor | None
    bias: Tensor | None
    out: Tensor

    variants = (
        "infernel.gemm.sm90_gemm_kernel:HOPPER",
        "infernel.gemm.sm90_tiled_kernel:HOPPER_TILED",
        "infernel.gemm.portable_kernel:PORTABLE",
    )
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, (torch.int8, *FP8, torch.bfloat16, torch.float16))
        require(self.x.ndim in (2, 3), "x", "have shape [M, K] or [batch, M, K]", list(self.x.shape))
        check_k(self.x)
        *batch, m, k = self.x.shape
        check_tensor("weight", self.weight, partners_of(self.x.dtype), [*batch, "N", k])
        if self.x.dtype == torch.int8:
            check_integer_k(self.x)
        n = self.weight.shape[-2]
        check_vector("x_scale", self.x_scale, m, single=True)
        check_vector("weight_scale", self.weight_scale, n, single=True)
        check_vector("bias", self.bias, n)
        check_tensor("out", self.out, FLOATS, [*batch, m, n])

    def reference(self, precision: torch.dtype) -> None:
        acc = matmul(self.x, self.weight, precision)
        scales = (acc.new_ones(1) if scale is None else scale for scale in (self.x_scale, self.weight_scale))
        self.out.copy_(with_bias(scaled(acc, *scales), self.bias))

    def is_empty(self) -> bool:
        return 0 in self.out.shape


@dataclass
class BlockScaledMatmul(Call):
    x: Tensor
    weight: Tensor
    x_scales: Tensor
    weight_scales: Tensor
    bias: Tensor | None
    out: Tensor

    variants = (
        "infernel.gemm.sm90_gemm_kernel:HOPPER",
        "infernel.gemm.sm90_tiled_kernel:HOPPER_TILED",
        "infernel.gemm.portable_kernel:PORTABLE",
    )
    writes = ("out",)

    def check(self) -> None:
        check_tensor("x", self.x, FP8, ["M", "K"])
        check_k(self.x)
        m, k = self.x.shape
        check_tensor("weight", self.weight, partners_of(self.x.dtype), ["N", k])
        n, blocks = self.weight.shape[0], ceil_div(k, BLOCK)
        check_tensor("x_scales", self.x_scales, torch.float32, [m, blocks])
        check_tensor("weight_scales", self.weight_scales, torch.float32, [ceil_div(n, BLOCK), blocks])
        check_vector("bias", self.bias, n)
        check_tensor("out", self.out, FLOATS, [m, n])

    def reference(self, precision: torch.dtype) -> None:
        n, k = self.weight.shape
        x_scales = self.x_scales.repeat_interleave(BLOCK, 1)[:, :k]
        weight_scales = self.weight_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
        acc = matmul(self.x.to(precision) * x_scales, self.weight.to(precision) * weight_scales, precision)
        self.out.copy_(with_bias(acc, self.bias))

    def is_empty(self) -> bool:
        return 0 in self.out.shape


_run_scaled = define_op("scaled_matmul", ScaledMatmul)
_run_block_scaled = define_op("block_scaled_matmul", BlockScaledMatmul)
