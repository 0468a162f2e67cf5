"""Weight-only GEMMs, such as W4A16: 16-bit activations, and weights in GPTQ's or AWQ's format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.common import check_vector, matmul, with_bias
from infernel.quant.awq import check_awq
from infernel.quant.groups import check_groups, decode_groups
from infernel.quant.packing import check_bits, unpack_awq, unpack_gptq
from infernel.runtime.bounds import Bound, Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import INDICES, check_tensor, require, require_tensor
from infernel.runtime.op import define_op

HALVES = (torch.bfloat16, torch.float16)


def gptq_matmul(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None = None,
    *,
    bits: int = 4,
    group_size: int | None = None,
    shuffled: bool = False,
    permutation: Tensor | None = None,
    groups: Tensor | None = None,
    zero_offset: int = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies by a GPTQ weight. Each weight is rounded to the dtype of `x`, sums are in fp32.

        w[k, n] = (code[k, n] - (zero[group(k), n] + zero_offset)) * scales[group(k), n]
        out[m, n] = sum(x[m, permutation[k]] * w[k, n]) + bias[n]

    A row k whose entry of `permutation` or `groups` is out of range adds nothing.

    Args:
        x: `[M, K]`, fp16 or bf16.
        weight: int32 `[K * bits / 32, N]`, from `packing.pack_gptq` or `packing.shuffle_gptq`.
        scales: `[groups, N]` in the dtype of `x`.
        zeros: int32 `[groups, N * bits / 32]`, never shuffled.
        bias: N elements.
        bits: 2, 3, 4 or 8. 3 is slow.
        group_size: The rows of K to a group, or -1 for all, as in the checkpoint's config. The last group may be short.
            By default the groups split K evenly, and it is an error if a power of two from 16 to 1024 would give as
            many with a short last one.
        shuffled: Whether `weight` is in the shuffled layout, which decodes quicker.
        permutation: Integers `[K]`, as given to `shuffle_gptq`: the quick way to run an act-order checkpoint.
        groups: Integers `[K]`, each row's group: the slow way. It takes the place of `group_size`.
        zero_offset: 1 for the original format, which stores each zero point minus one; 0 for "v2".
        out: `[M, N]` in the dtype of `x`. Allocated if absent.
    """
    out = _result_for(x, scales, out)
    _run_gptq(x, weight, scales, zeros, bias, permutation, groups, out, bits, shuffled, zero_offset, group_size)
    return out


def awq_matmul(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    bias: Tensor | None = None,
    *,
    group_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `x @ dequantize_awq(weight, scales, zeros) + bias` with sums in fp32, decoding the weight as it goes.

    Args:
        x: `[M, K]`, fp16 or bf16.
        weight: int32 `[K, N / 8]`.
        scales: `[groups, N]` in the dtype of `x`.
        zeros: int32 `[groups, N / 8]`.
        bias: N elements.
        group_size: As for `gptq_matmul`.
        out: `[M, N]` in the dtype of `x`. Allocated if absent.
    """
    out = _result_for(x, scales, out)
    _run_awq(x, weight, scales, zeros, bias, out, group_size)
    return out


def _result_for(x: Tensor, scales: Tensor, out: Tensor | None) -> Tensor:
    if out is not None:
        return out
    require_tensor("x", x)
    require_tensor("scales", scales)
    return x.new_empty((*x.shape[:-1], *scales.shape[-1:]))


def _check_activations(x: Tensor, k: int, scales: Tensor, bias: Tensor | None, out: Tensor) -> None:
    check_tensor("x", x, HALVES, ["M", k])
    check_tensor("scales", scales, x.dtype)
    check_vector("bias", bias, scales.shape[1])
    check_tensor("out", out, x.dtype, [x.shape[0], scales.shape[1]])


@dataclass
class GptqMatmul(Call):
    x: Tensor
    weight: Tensor
    scales: Tensor
    zeros: Tensor
    bias: Tensor | None
    permutation: Tensor | None
    groups: Tensor | None
    out: Tensor
    bits: int
    shuffled: bool
    zero_offset: int
    group_size: int | None = None

    variants = (
        "infernel.gemm.sm90_w4a16_small_m_kernel:HOPPER_SMALL_M",
        "infernel.gemm.sm90_w4a16_kernel:HOPPER_W4A16",
        "infernel.gemm.sm90_gemm_kernel:HOPPER",
        "infernel.gemm.portable_kernel:DECODED",
        "infernel.gemm.portable_kernel:PORTABLE",
    )
    writes = ("out",)
    unbounded = ("weight", "zeros")

    def check(self) -> None:
        check_bits(self.bits)
        require(self.zero_offset in (0, 1), "zero_offset", "be 0 or 1", self.zero_offset)
        check_tensor("weight", self.weight, torch.int32, ["K * bits / 32", "N"])
        (words, n), shape = self.weight.shape, list(self.weight.shape)
        k = words * 32 // self.bits
        require(words and words * 32 % self.bits == 0, "weight", f"hold whole {self.bits}-bit codes along K", shape)
        require(n * self.bits % 32 == 0, "weight", "have an N whose zero points fill whole words", shape)
        check_tensor("scales", self.scales, HALVES, ["groups", n])
        require(self.scales.shape[0], "scales", "have at least one group", 0)
        if self.groups is None:
            check_groups("scales", self.scales.shape[0], k, self.group_size)
        check_tensor("zeros", self.zeros, torch.int32, [self.scales.shape[0], n * self.bits // 32])
        check_tensor("permutation", self.permutation, INDICES, [k])
        check_tensor("groups", self.groups, INDICES, [k])
        _check_activations(self.x, k, self.scales, self.bias, self.out)

    def bounds(self) -> Bounds:
        yield Bound("permutation", self.permutation, 0, self.x.shape[1] - 1, "a column of x")
        yield Bound("groups", self.groups, 0, self.scales.shape[0] - 1, "a row of scales")

    def reference(self, precision: torch.dtype) -> None:
        x, scales, group_size = self.x, self.scales, self.group_size
        zeros = unpack_gptq(self.zeros.T, self.bits).T.int() + self.zero_offset
        if self.groups is not None:
            scales, zeros, group_size = _take(scales, self.groups), _take(zeros, self.groups), 1
        if self.permutation is not None:
            x = _take(x.T, self.permutation).T
        weight = decode_groups(unpack_gptq(self.weight, self.bits, shuffled=self.shuffled), zeros, scales, group_size)
        self.out.copy_(with_bias(matmul(x, weight.T, precision), self.bias))

    def is_empty(self) -> bool:
        return 0 in self.out.shape


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """With zeros for an index that is out of range."""
    inside = index.clamp(0, len(rows) - 1)
    return rows[inside].where((inside == index)[:, None], 0)


@dataclass
class AwqMatmul(Call):
    x: Tensor
    weight: Tensor
    scales: Tensor
    zeros: Tensor
    bias: Tensor | None
    out: Tensor
    group_size: int | None = None

    variants = (
        "infernel.gemm.sm90_w4a16_kernel:HOPPER_W4A16",
        "infernel.gemm.sm90_gemm_kernel:HOPPER",
        "infernel.gemm.portable_kernel:DECODED",
        "infernel.gemm.portable_kernel:PORTABLE",
    )
    writes = ("out",)
    unbounded = ("weight", "zeros")

    def check(self) -> None:
        check_awq(self.weight, self.scales, self.zeros, self.group_size)
        _check_activations(self.x, self.weight.shape[0], self.scales, self.bias, self.out)

    def reference(self, precision: torch.dtype) -> None:
        weight = decode_groups(unpack_awq(self.weight), unpack_awq(self.zeros), self.scales, self.group_size)
        self.out.copy_(with_bias(matmul(self.x, weight.T, precision), self.bias))

    def is_empty(self) -> bool:
        return 0 in self.out.shape


_run_gptq = define_op("gptq_matmul", GptqMatmul)
_run_awq = define_op("awq_matmul", AwqMatmul)
