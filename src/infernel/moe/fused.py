"""A whole layer of experts, from the routed tokens to their weighted sums."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from infernel.activation.gated import ACTIVATIONS
from infernel.gemm.heuristics import MIN_BLOCK_M
from infernel.gemm.scaled import BLOCK, MAX_INTEGER_K
from infernel.moe.heuristics import MAX_BLOCK_SIZE
from infernel.moe.narrow import NarrowRows
from infernel.moe.pair_matmul import SWIGLU_OAI, PairMatmul
from infernel.moe.pairs import check_first_expert, id_bound
from infernel.moe.rows import CombineRows
from infernel.moe.sort import SortByExpert, check_slot_count, most_blocks
from infernel.moe.weights import ExpertWeights
from infernel.quant.absmax import E4M3, RANGES, Quantize
from infernel.runtime.bounds import Bounds
from infernel.runtime.call import Call
from infernel.runtime.checks import FLOATS, INDICES, check_choice, check_tensor, require, require_tensor
from infernel.runtime.formats import LARGEST_FLOAT
from infernel.runtime.op import define_op
from infernel.runtime.view import Allocate


def fused_moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    ids: Tensor,
    *,
    activation: str = "silu",
    first_expert: int | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    gate_up_zeros: Tensor | None = None,
    down_zeros: Tensor | None = None,
    group_size: int | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float | None = None,
    interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Runs each token through the gated MLPs of its experts, and adds up their results.

        gate, up = halves(gate_up[e] @ x[t] + gate_up_bias[e])            with e = ids[t, j] - (first_expert or 0)
        out[t] = sum(weights[t, j] * (down[e] @ (activation(gate) * up) + down_bias[e]))

    A choice whose expert is not in `gate_up`, as with the id -1, adds nothing. Sums are in fp32. The activation's
    result is rounded to the precision of `x`, and so is each expert's result in bf16. Both keep the range of fp32.

    The matrices may be in any format of `grouped_matmul`. For 8-bit ones the rows go through `quantize` first, to int8
    or e4m3 (fnuz if they are): whole, or in groups of 128 for block scales, which need H and I to be multiples of 128.

    Args:
        x: `[tokens, H]`, fp16, bf16 or fp32.
        gate_up: `[experts, 2 * I, H]`: the rows of the gate, and then those of `up`.
        down: `[experts, H, I]`.
        weights: Floats `[tokens, top_k]`, as from `route_tokens`.
        ids: Integers of that shape.
        activation: `"silu"`, `"gelu"`, `"gelu_tanh"`, or gpt-oss's `"swiglu_oai"`, which makes the product
            `gate * sigmoid(1.702 * gate) * (up + 1)`.
        first_expert: The id of `gate_up[0]`, on a rank that holds only some experts.
        gate_up_scales: `weight_scales` of `grouped_matmul`, and likewise `down_scales`.
        gate_up_zeros: Its `weight_zeros`, and likewise `down_zeros`.
        group_size: Its `group_size`, if both matrices have 4 bits.
        gate_up_bias: Floats `[experts, 2 * I]`, and `down_bias` `[experts, H]`.
        limit: Before the activation, the gate is clamped to at most this, and `up` to within it on both sides.
        interleaved: The rows of `gate_up`, its scales and its bias alternate between the gate and `up`.
        out: Like `x`, and may be `x`. Allocated if absent.
    """
    if out is None:
        require_tensor("x", x)
        out = x.new_empty(x.shape)
    matrices = gate_up, gate_up_scales, gate_up_zeros, down, down_scales, down_zeros
    options = gate_up_bias, down_bias, limit, interleaved
    _run(x, *matrices, weights, ids, out, activation, first_expert, group_size, *options)
    return out


@dataclass
class FusedMoe(Call):
    x: Tensor
    gate_up: Tensor
    gate_up_scales: Tensor | None
    gate_up_zeros: Tensor | None
    down: Tensor
    down_scales: Tensor | None
    down_zeros: Tensor | None
    weights: Tensor
    ids: Tensor
    out: Tensor
    activation: str
    first_expert: int | None
    group_size: int | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    limit: float | None = None
    interleaved: bool = False

    variants = ("infernel.moe.gemv_kernel:GEMV", "infernel.moe.fused_plan:UNSORTED", "infernel.moe.fused_plan:STEPS")
    writes = ("out",)
    unbounded = ("gate_up", "gate_up_zeros", "down", "down_zeros")

    def matrices(self) -> tuple[ExpertWeights, ExpertWeights]:
        first = ExpertWeights(self.gate_up, self.gate_up_scales, self.gate_up_zeros, self.group_size)
        return first, ExpertWeights(self.down, self.down_scales, self.down_zeros, self.group_size)

    def finite_limit(self) -> float | None:
        """None for one that clamps nothing in fp32."""
        return None if self.limit is None or self.limit >= LARGEST_FLOAT else self.limit

    def check(self) -> None:
        gate_up, down = self.matrices()
        for name, matrices in ("gate_up", gate_up), ("down", down):
            matrices.check(name)
            check_tensor("x", self.x, FLOATS if matrices.is_eight_bit else matrices.activation_dtypes())
            sides = [matrices.n // (2 if matrices is gate_up else 1), matrices.k]
            fits = not matrices.has_block_scales or not any(side % BLOCK for side in sides)
            require(fits, name, f"have an H and an I that are multiples of {BLOCK}, with block scales", sides)
            fits = matrices.values.dtype != torch.int8 or matrices.k < MAX_INTEGER_K
            require(fits, name, f"have fewer than {MAX_INTEGER_K} columns", matrices.k)
        check_tensor("x", self.x, None, ["tokens", gate_up.k])
        require(gate_up.n % 2 == 0, "gate_up", "have an even N", gate_up.n)
        wanted = [self.gate_up.shape[0], gate_up.k, gate_up.n // 2]
        got = [self.down.shape[0], down.n, down.k]
        require(got == wanted, "down", f"have the experts, H and I of gate_up, {wanted}", got)
        check_tensor("ids", self.ids, INDICES, [self.x.shape[0], "top_k"])
        check_slot_count(self.ids.numel(), self.gate_up.shape[0], MAX_BLOCK_SIZE)
        check_tensor("weights", self.weights, FLOATS, self.ids.shape)
        check_tensor("out", self.out, self.x.dtype, self.x.shape)
        check_choice("activation", self.activation, (*ACTIVATIONS, SWIGLU_OAI))
        check_tensor("gate_up_bias", self.gate_up_bias, FLOATS, [self.gate_up.shape[0], gate_up.n])
        check_tensor("down_bias", self.down_bias, FLOATS, [self.down.shape[0], down.n])
        require(self.limit is None or self.limit > 0, "limit", "be positive", self.limit)
        check_first_expert(self.first_expert)

    def bounds(self) -> Bounds:
        yield id_bound(self.ids, self.first_expert, self.gate_up.shape[0])

    def steps(self, allocate: Allocate, block_size: int) -> Iterator[Call]:
        """The layer as calls of other ops. Rows stay in the order of their pairs, so none is ever only copied."""
        experts = self.gate_up.shape[0]
        blocks = most_blocks(self.ids.numel(), experts, block_size)
        pairs, block_experts, total = (allocate((size,), torch.int32) for size in (blocks * block_size, blocks, 1))
        outputs = pairs, None, None, block_experts, total, None, None, None
        yield SortByExpert(self.ids, *outputs, experts, block_size, self.first_expert, -1, False, False, 0, 0)
        # Either GEMM can pass fp16's range while the layer's result does not.
        x, dtype = self.x, torch.float32 if self.x.dtype == torch.float16 else self.x.dtype
        limit = self.finite_limit()
        gated: dict[str, Any] = {"bias": self.gate_up_bias, "limit": limit, "interleaved": self.interleaved}
        epilogues = (self.activation, gated), ("", {"bias": self.down_bias})
        for matrices, (activation, epilogue) in zip(self.matrices(), epilogues, strict=True):
            x_scales = None
            if matrices.is_eight_bit:
                quantizing = _quantizing(x, matrices, allocate)
                yield quantizing
                x, x_scales = quantizing.out, quantizing.scales
            elif x.dtype != self.x.dtype:
                narrowing = NarrowRows(x, allocate(x.shape, self.x.dtype), allocate((x.shape[0],), torch.float32))
                yield narrowing
                x, x_scales = narrowing.out, narrowing.scales
            result = allocate((*self.ids.shape, matrices.n // (2 if activation else 1)), dtype)
            operands = x, matrices.values, x_scales, matrices.scales, matrices.zeros
            tiles = pairs, block_experts, total, block_size
            yield PairMatmul(*operands, result, None, *tiles, activation, self.group_size, **epilogue)
            x = result.flatten(0, 1)
        yield CombineRows(x, None, self.weights, self.ids, self.out, self.first_expert or 0, experts)

    def reference(self, precision: torch.dtype) -> None:
        for step in self.steps(lambda shape, dtype: self.x.new_empty(shape, dtype=dtype), MIN_BLOCK_M):
            step.reference(precision)

    def is_empty(self) -> bool:
        return not self.out.numel()


def _quantizing(x: Tensor, matrices: ExpertWeights, allocate: Allocate) -> Quantize:
    dtype = matrices.values.dtype if matrices.values.dtype in RANGES else E4M3
    group_size, groups = (BLOCK, matrices.k // BLOCK) if matrices.has_block_scales else (None, 1)
    codes, scales = allocate(x.shape, dtype), allocate((x.shape[0], groups), torch.float32)
    return Quantize(x, codes, scales, group_size, False, 0.0, *RANGES[dtype], False)


_run = define_op("fused_moe", FusedMoe)
