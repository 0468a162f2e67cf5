"""The formats of the experts' stacked weights, and the GEMM with one of them in PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.common import check_vector, matmul, partners_of, scaled
from infernel.gemm.scaled import BLOCK, BlockScaledMatmul, check_integer_k
from infernel.gemm.weight_only import HALVES, GptqMatmul
from infernel.moe.pairs import check_expert_count
from infernel.quant.groups import check_groups
from infernel.quant.nvfp4 import e2m1_values
from infernel.runtime.checks import FLOATS, FP8, check_presence, check_tensor, require
from infernel.runtime.formats import MXFP4_BLOCK
from infernel.runtime.plan import ceil_div

EIGHT_BIT = (torch.int8, *FP8)


@dataclass(frozen=True)
class ExpertWeights:
    """One matrix for each expert, in one of the formats that `grouped_matmul` lists."""

    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    group_size: int | None = None

    @property
    def is_packed(self) -> bool:
        return self.values.dtype == torch.int32

    @property
    def is_mxfp4(self) -> bool:
        return self.values.dtype == torch.uint8

    @property
    def is_eight_bit(self) -> bool:
        return self.values.dtype in EIGHT_BIT

    @property
    def has_block_scales(self) -> bool:
        """`quantize` gives a scale for each row the shape `[experts, N, 1]`, which blocks never have."""
        scales = self.scales
        is_stack = scales is not None and scales.ndim == 3 and scales.shape[1:] != (self.n, 1)
        return self.values.dtype in FP8 and is_stack

    @property
    def n(self) -> int:
        return self.values.shape[2 if self.is_packed else 1]

    @property
    def k(self) -> int:
        if self.is_mxfp4:
            return 2 * self.values.shape[2:].numel()
        return 8 * self.values.shape[1] if self.is_packed else self.values.shape[2]

    def check(self, name: str) -> None:
        """Errors call the three tensors `name`, `name_scales` and `name_zeros`."""
        values, scales_name, zeros_name = self.values, f"{name}_scales", f"{name}_zeros"
        check_tensor(name, values, (*FLOATS, *EIGHT_BIT, torch.int32, torch.uint8))
        if self.is_mxfp4:
            _check_mxfp4(name, values)
        else:
            check_tensor(name, values, None, ["experts", "K / 8", "N"] if self.is_packed else ["experts", "N", "K"])
        check_expert_count(name, len(values))
        require(self.k, name, "have a K of at least 1", list(values.shape))
        check_presence(scales_name, self.scales, values.dtype not in FLOATS, values.dtype)
        check_presence(zeros_name, self.zeros, self.is_packed, values.dtype)
        fits = self.is_packed or self.group_size is None
        require(fits, "group_size", f"be None for weights of {values.dtype}", self.group_size)
        if self.scales is None:
            return
        experts, n = len(values), self.n
        if self.is_packed:
            require(n % 8 == 0, name, "have an N that is a multiple of 8", n)
            check_tensor(scales_name, self.scales, HALVES, [experts, "groups", n])
            check_groups(scales_name, self.scales.shape[1], self.k, self.group_size)
            check_tensor(zeros_name, self.zeros, torch.int32, [experts, self.scales.shape[1], n // 8])
        elif self.is_mxfp4:
            check_tensor(scales_name, self.scales, torch.uint8, [experts, n, self.k // MXFP4_BLOCK])
        elif self.has_block_scales:
            blocks = ceil_div(n, BLOCK), ceil_div(self.k, BLOCK)
            check_tensor(scales_name, self.scales, torch.float32, [experts, *blocks])
        else:
            check_tensor(scales_name, self.scales, FLOATS, [experts, n, 1][: max(self.scales.ndim, 2)])

    def activation_dtypes(self) -> tuple[torch.dtype, ...]:
        """Those that it can be multiplied with."""
        if self.is_packed and self.scales is not None:
            return (self.scales.dtype,)
        return (torch.bfloat16,) if self.is_mxfp4 else partners_of(self.values.dtype)

    def check_activations(self, x: Tensor, x_scales: Tensor | None, scale_count: int | None = None) -> None:
        check_tensor("x", x, self.activation_dtypes(), ["M", self.k])
        if x.dtype == torch.int8:
            check_integer_k(x)
        check_presence("x_scales", x_scales, self.is_eight_bit, self.values.dtype)
        if self.has_block_scales:
            check_tensor("x_scales", x_scales, torch.float32, [x.shape[0], ceil_div(self.k, BLOCK)])
        else:
            check_vector("x_scales", x_scales, x.shape[0] if scale_count is None else scale_count)

    def times(self, expert: int, x: Tensor, x_scales: Tensor | None, precision: torch.dtype) -> Tensor:
        """`x @ weight[expert].T`, in `precision`."""
        weight = self.values[expert]
        if x_scales is not None and not self.is_eight_bit:
            return self.times(expert, x, None, precision) * x_scales[:, None]
        if self.scales is None:
            return matmul(x, weight, precision)
        if self.is_mxfp4:
            return matmul(x, _decode_mxfp4(weight.flatten(1), self.scales[expert]), precision)
        scales, acc = self.scales[expert], x.new_empty(len(x), self.n, dtype=precision)
        if self.zeros is not None:
            operands = x, weight, scales, self.zeros[expert], None, None, None
            GptqMatmul(*operands, acc, 4, True, 0, self.group_size).reference(precision)
            return acc
        assert x_scales is not None
        if not self.has_block_scales:
            return scaled(matmul(x, weight, precision), x_scales, scales)
        BlockScaledMatmul(x, weight, x_scales, scales, None, acc).reference(precision)
        return acc


def _check_mxfp4(name: str, values: Tensor) -> None:
    block_bytes = MXFP4_BLOCK // 2
    if values.ndim == 4:
        check_tensor(name, values, None, ["experts", "N", "K / 32", block_bytes])
    else:
        check_tensor(name, values, None, ["experts", "N", "K / 2"])
        require(values.shape[2] % block_bytes == 0, name, "have a K that is a multiple of 32", 2 * values.shape[2])


def _decode_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    values = e2m1_values(codes).unflatten(1, (-1, MXFP4_BLOCK))
    return (values * torch.exp2(scales.double() - 127).float()[..., None]).flatten(1).to(torch.bfloat16)
