"""The grouped GEMM: rows that are sorted by expert, each times its expert's matrix."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from infernel.gemm.common import result_for
from infernel.moe.segments import check_segments, segment_bounds, segments
from infernel.moe.weights import ExpertWeights
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, check_tensor, require_tensor
from infernel.runtime.op import define_op


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    *,
    x_scales: Tensor | None = None,
    weight_scales: Tensor | None = None,
    weight_zeros: Tensor | None = None,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiplies each expert's rows by its matrix, as the dense GEMM of that format does, and rounds once.

        out[offsets[e] : offsets[e + 1]] = x[offsets[e] : offsets[e + 1]] @ weight[e].T

    Rows that belong to no expert are not read, and stay as they are in `out`. The formats are:

        weight                            weight_scales                        x and x_scales
        fp16, bf16 or fp32 [E, N, K]      none                                 the weight's dtype, none
        int8 or fp8 [E, N, K]             [E, N] or [E, N, 1]                  as in scaled_matmul, M scales
        fp8 [E, N, K]                     [E, ceil(N / 128), ceil(K / 128)]    as in block_scaled_matmul
        4 bits in int32 [E, K / 8, N]     fp16 or bf16 [E, groups, N]          the scales' dtype, none
        MXFP4 in uint8 [E, N, K / 2]      uint8 [E, N, K / 32]                 bf16, none

    MXFP4 is as gpt-oss's checkpoints store it, and may keep their shape `[E, N, K / 32, 16]`: the even columns' E2M1
    codes are in the low halves of the bytes, and a scale of `s` stands for `2 ** (s - 127)`.

    Args:
        x: `[M, K]`.
        weight: For up to 8192 experts. 4 bits are as `gptq_matmul` takes them with `shuffled=True, zero_offset=0`.
        offsets: Rising integers `[E + 1]`, as `sort_by_expert` gives them. One outside `x` counts as its nearer end.
        weight_zeros: For 4 bits, int32 `[E, groups, N / 8]`.
        group_size: For 4 bits, as for `gptq_matmul`.
        dtype: The result's: fp16, bf16 or fp32. By default that of `out`, or that of `x`, or bf16 for 8 bits.
        out: `[M, N]`. Allocated if absent.
    """
    if out is None:
        require_tensor("x", x)
        require_tensor("weight", weight)
        rows = weight.mT if weight.dtype == torch.int32 and weight.ndim == 3 else weight
        out = result_for(x, rows[..., :1].flatten(2) if rows.ndim == 4 else rows, dtype, None)
    else:
        out = result_for(x, weight, dtype, out)
    run_grouped(x, weight, x_scales, weight_scales, weight_zeros, out, offsets, None, group_size)
    return out


@dataclass
class ExpertMatmul(Call):
    """The operands. A subclass says which rows are whose."""

    x: Tensor
    weight: Tensor
    x_scales: Tensor | None
    weight_scales: Tensor | None
    weight_zeros: Tensor | None
    out: Tensor

    writes = ("out",)
    unbounded = ("weight", "weight_zeros")

    @abstractmethod
    def weights(self) -> ExpertWeights:
        """With the subclass's `group_size`, which as a field with a default must come last."""

    def scale_rows(self) -> Tensor | None:
        """`x_scales` with a row for each row that it scales."""
        return self.x_scales if self.x_scales is None or self.weights().has_block_scales else self.x_scales.flatten()

    def is_empty(self) -> bool:
        return 0 in self.out.shape


@dataclass
class GroupedMatmul(ExpertMatmul):
    offsets: Tensor
    counts: Tensor | None
    group_size: int | None = None

    variants = (
        "infernel.moe.sm90_grouped_plan:HOPPER",
        "infernel.moe.grouped_kernel:LARGE_TILES",
        "infernel.moe.grouped_kernel:PORTABLE",
    )

    def weights(self) -> ExpertWeights:
        return ExpertWeights(self.weight, self.weight_scales, self.weight_zeros, self.group_size)

    def check(self) -> None:
        weights = self.weights()
        weights.check("weight")
        weights.check_activations(self.x, self.x_scales)
        check_segments(self.offsets, self.counts, self.weight.shape[0], self.x.shape[0])
        check_tensor("out", self.out, FLOATS, [self.x.shape[0], weights.n])

    def bounds(self) -> Bounds:
        return segment_bounds(self.offsets, self.counts, self.x.shape[0])

    def reference(self, precision: torch.dtype) -> None:
        weights, scales = self.weights(), self.scale_rows()
        for expert, rows in segments(self.offsets, self.counts, self.x.shape[0]):
            self.out[rows] = weights.times(expert, self.x[rows], None if scales is None else scales[rows], precision)


run_grouped = define_op("grouped_matmul", GroupedMatmul)
