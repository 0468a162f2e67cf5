"""Brings the experts' GEMM ops to one form, `GroupedGemm`, so that a variant can serve several of them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from infernel.device.gptq_operands import gptq_operand
from infernel.device.mxfp4_operands import mxfp4_operand
from infernel.device.operands import Operand, dense_operand
from infernel.gemm.epilogue_device import vector_stride
from infernel.gemm.heuristics import Problem
from infernel.gemm.lowering import problem_of
from infernel.gemm.mainloop_device import BlockScales, block_scales_of
from infernel.moe.grouped import ExpertMatmul, GroupedMatmul
from infernel.moe.heuristics import block_m_for, choose_block_m
from infernel.moe.pair_matmul import PairMatmul
from infernel.moe.scheduler_device import Tiles, block_tiles, segment_tiles
from infernel.runtime.plan import Launch
from infernel.runtime.target import Target


class Scales(NamedTuple):
    """One for each row of x, and one for each row of each expert's weight. Either may be None."""

    x: Any
    weight: Any
    x_stride: tl.constexpr
    expert_stride: tl.constexpr
    n_stride: tl.constexpr


def scales_of(x_scales: Tensor | None, weight_scales: Tensor | None) -> Scales:
    """`weight_scales` may also be `[experts]`."""
    strides = (0, 0) if weight_scales is None else (*weight_scales.stride(), 0)[:2]
    return Scales._make([x_scales, weight_scales, *map(tl.constexpr, (vector_stride(x_scales), *strides))])


@dataclass(frozen=True, kw_only=True)
class GroupedOptions:
    """They are compiled in."""

    width: int
    """Of the result: N, or half of it with an activation."""
    integer: bool
    activation: str | None = None
    limit: float | None = None
    interleaved: bool = False
    top_k: int = 1
    rows_per_x: int = 1
    rows_per_scale: int = 1
    """Rows of the result that share a row of x, and one of its scales."""
    may_lack_expert: bool = False
    gain: float = 1.0


@dataclass(frozen=True, kw_only=True)
class GroupedGemm:
    x: Operand
    weight: Operand
    scales: Scales
    block_scales: BlockScales | None = None
    tiles: Tiles
    options: GroupedOptions
    out: Tensor
    bias: Tensor | None = None
    pair_weights: Tensor | None = None
    prologue: tuple[Launch, ...] = ()
    """It fills the operands that are scratch, so every plan starts with it."""

    def problem(self, target: Target) -> Problem:
        """As a batch of GEMMs that are each one tile tall."""
        if self.tiles.block_size is None:
            block_m = choose_block_m(self.tiles.row_count, self.tiles.expert_count, target)
        else:
            block_m = block_m_for(self.tiles.block_size)
        tile_count = target.planned_count(self.tiles.planned(block_m), self.tiles.expert_count)
        return problem_of(tile_count, block_m, self.x, self.weight, self.block_scales)


def lower_grouped(call: GroupedMatmul | PairMatmul, target: Target) -> GroupedGemm:
    operands, is_integer, width = _operands(call, target), call.x.dtype == torch.int8, int(call.out.shape[-1])
    if isinstance(call, GroupedMatmul):
        tiles = segment_tiles(call.offsets, call.counts, call.x.shape[0], call.weight.shape[0])
        return GroupedGemm(
            **operands, tiles=tiles, options=GroupedOptions(width=width, integer=is_integer), out=call.out
        )
    sizes = call.pair_count(), call.weight.shape[0], call.block_size, call.block_count()
    tiles = block_tiles(call.pairs, call.block_experts, call.total, *sizes)
    options = GroupedOptions(
        width=width,
        integer=is_integer,
        activation=call.activation or None,
        limit=call.limit,
        interleaved=call.interleaved,
        top_k=call.out.shape[1],
        rows_per_x=call.pairs_per_row(call.x.shape[0]),
        rows_per_scale=call.pairs_per_row(call.scale_count()),
        may_lack_expert=True,
    )
    return GroupedGemm(
        **operands, tiles=tiles, options=options, out=call.out, bias=call.bias, pair_weights=call.pair_weights
    )


def _operands(call: ExpertMatmul, target: Target) -> dict[str, Any]:
    x, scales, zeros = dense_operand(call.x, target), call.weight_scales, call.weight_zeros
    if scales is not None and zeros is not None:
        packed = gptq_operand(call.weight, scales, zeros, None, 4, True, 0, target, call.weights().group_size)
        return {"x": x, "weight": packed, "scales": scales_of(call.x_scales, None)}
    if scales is not None and call.weights().is_mxfp4:
        return {"x": x, "weight": mxfp4_operand(call.weight, scales, target), "scales": scales_of(None, None)}
    dense = {"x": x, "weight": dense_operand(call.weight, target, is_weight=True)}
    if scales is not None and call.x_scales is not None and call.weights().has_block_scales:
        return {**dense, "scales": scales_of(None, None), "block_scales": block_scales_of(call.x_scales, scales)}
    return {**dense, "scales": scales_of(call.x_scales, scales)}
