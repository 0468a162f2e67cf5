"""The kernel of the experts' products, for any format and either way of finding rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.activation import activate
from infernel.device.operands import Operand, Window, consecutive, dense_operand
from infernel.device.packed_operands import gptq_operand
from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Rows, heads_of, row_pointers, rows_of
from infernel.gemm.loop_device import BlockScales, banded, block_scales_of, epilogue_of, multiply, multiply_two_blocks
from infernel.gemm.matmul_kernel import problem_of
from infernel.gemm.tiling import prefers_hopper_kernel
from infernel.moe import tiling as tilings
from infernel.moe.grouped import ExpertMatmul, GroupedMatmul
from infernel.moe.pair_matmul import PairMatmul
from infernel.moe.pairs_device import pair_pointers
from infernel.moe.tiles_device import Tiles, block_tiles, segment_tiles
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target


class Scales(NamedTuple):
    """One for each row of x, and one for each feature of each expert. Either may be None."""

    x: Any
    weight: Any
    x_stride: tl.constexpr
    expert_stride: tl.constexpr
    feature_stride: tl.constexpr


@dataclass(frozen=True)
class Product:
    width: int
    integer: bool
    activation: str | None = None
    top_k: int = 1
    rows_per_x: int = 1
    rows_per_scale: int = 1
    """Rows of the result that share a row of x, and one of its scales."""
    may_lack_expert: bool = False
    gain: float = 1.0


def scales_of(x_scales: Tensor | None, weight_scales: Tensor | None) -> Scales:
    """`weight_scales` may also be `[experts]`."""
    x_stride = 0 if x_scales is None or x_scales.numel() <= 1 else x_scales.squeeze().stride(0)
    strides = (0, 0) if weight_scales is None else (*weight_scales.stride(), 0)[:2]
    return Scales._make([x_scales, weight_scales, *map(tl.constexpr, (x_stride, *strides))])


@triton.jit
def _gate_and_up(expert: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Window:
    """COLUMNS features of the gate, followed by the same ones of `up`."""
    lane = tl.arange(0, 2 * COLUMNS)
    column = first + lane % COLUMNS
    return Window(expert, lane // COLUMNS * WIDTH + column, column < WIDTH, first)


@triton.jit
def _scaled(total: tl.tensor, scales: Scales, rows: Window, features: Window, PRODUCT: tl.constexpr) -> tl.tensor:
    result = total.to(tl.float32) * PRODUCT.gain
    if scales.weight is not None:
        place = features.matrix.to(tl.int64) * scales.expert_stride + features.rows.to(tl.int64) * scales.feature_stride
        result *= tl.load(scales.weight + place, features.is_row, 0).to(tl.float32)[None, :]
    if scales.x is not None:
        row = (rows.rows // PRODUCT.rows_per_scale).to(tl.int64)
        result *= tl.load(scales.x + row * scales.x_stride, rows.is_row, 0).to(tl.float32)[:, None]
    return result


@triton.jit
def _store(out: Rows, rows: Window, columns: Window, values: tl.tensor) -> None:
    tl.store(row_pointers(out, rows.rows, columns.rows), values, rows.is_row[:, None] & columns.is_row[None, :])


@triton.jit(do_not_specialize=["row_count", "tile_count"])
def grouped_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    block_scales: BlockScales,
    scales: Scales,
    pair_weights: Heads,
    tiles: tl.tuple,
    out: Rows,
    row_count: tl.int32,
    tile_count: tl.int32,
    FIND: tl.constexpr,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    PRODUCT: tl.constexpr,
    TILING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a tile of one expert's rows x features, over all of K.

    Reading the weight limits it while experts have few rows, and the tensor cores do when they have many.
    """
    await_inputs(PDL)
    DEPTH: tl.constexpr = x.layout.depth
    WIDTH: tl.constexpr = PRODUCT.width
    COLUMNS: tl.constexpr = TILING.features if PRODUCT.activation is None else TILING.features // 2
    tile, column_tile = banded(tl.program_id(0), tile_count, (WIDTH + COLUMNS - 1) // COLUMNS, TILING.band)
    is_used, rows = FIND(tiles, tile, row_count, TILING.tokens)
    if not is_used:
        return
    expert, first = rows.matrix, column_tile * COLUMNS
    columns = consecutive(expert, first, WIDTH, COLUMNS)
    if PRODUCT.may_lack_expert:
        if expert < 0:
            _store(out, rows, columns, tl.zeros((TILING.tokens, COLUMNS), tl.float32))
            return
    tokens = Window(0, rows.rows // PRODUCT.rows_per_x, rows.is_row, 0)
    if PRODUCT.activation is not None and block_scales is not None:
        ups = consecutive(expert, WIDTH + first, 2 * WIDTH, COLUMNS)
        gate, up = multiply_two_blocks(
            x, tokens, weight, columns, ups, block_scales, 0, DEPTH, LOAD_X, LOAD_WEIGHT, TILING
        )
        result = activate(gate, PRODUCT.activation) * up
    else:
        features = columns if PRODUCT.activation is None else _gate_and_up(expert, first, WIDTH, COLUMNS)
        total = multiply(
            x, tokens, weight, features, block_scales, 0, DEPTH, LOAD_X, LOAD_WEIGHT, PRODUCT.integer, TILING
        )
        result = _scaled(total, scales, rows, features, PRODUCT)
        if PRODUCT.activation is not None:
            gate, up = result.reshape(TILING.tokens, 2, COLUMNS).permute(0, 2, 1).split()
            result = activate(gate, PRODUCT.activation) * up
    if pair_weights is not None:
        factors = tl.load(pair_pointers(pair_weights, rows.rows, PRODUCT.top_k), rows.is_row, 0)
        result *= factors.to(tl.float32)[:, None]
    _store(out, rows, columns, result)


def launch(
    operands: tuple[Operand, Operand, BlockScales | None, Scales],
    tiles: Tiles,
    product: Product,
    out: Tensor,
    target: Target,
    pair_weights: Tensor | None = None,
) -> Launch:
    x, weight, block_scales, scales = operands
    if tiles.block_size is None:
        height = tilings.tile_height(tiles.row_count, tiles.expert_count, target)
    else:
        height = tilings.height_for(tiles.block_size)
    is_gated = product.activation is not None
    tiling = tilings.choose_tiling(problem_of(tiles.planned(height), height, x, weight, block_scales), is_gated, target)
    tile_count = tiles.most(tiling.tokens)
    arguments = {
        "x": x.arguments,
        "weight": weight.arguments,
        "block_scales": block_scales,
        "scales": scales,
        "pair_weights": heads_of(pair_weights),
        "tiles": tiles.arguments,
        "out": rows_of(out),
        "row_count": tiles.row_count,
        "tile_count": tile_count,
        "FIND": tiles.find,
        "LOAD_X": x.load,
        "LOAD_WEIGHT": weight.load,
        "PRODUCT": product,
        "TILING": tiling,
    }
    programs = tile_count * ceil_div(product.width, tiling.features // (2 if is_gated else 1)) if out.numel() else 0
    return Launch(grouped_kernel, (programs,), arguments, tiling.warps, tiling.stages)


def _operands(call: ExpertMatmul, target: Target) -> tuple[Operand, Operand, BlockScales | None, Scales]:
    x, scales, zeros = dense_operand(call.x, target), call.weight_scales, call.weight_zeros
    if scales is not None and zeros is not None:
        packed = gptq_operand(call.weight, scales, zeros, None, 4, True, 0, target, call.weights().group_size)
        return x, packed, None, scales_of(call.x_scales, None)
    weight = dense_operand(call.weight, target, is_weight=True)
    if scales is not None and call.x_scales is not None and call.weights().has_block_scales:
        return x, weight, block_scales_of(call.x_scales, scales), scales_of(None, None)
    return x, weight, None, scales_of(call.x_scales, scales)


def plan_grouped(call: GroupedMatmul, target: Target) -> Plan:
    tiles = segment_tiles(call.offsets, call.counts, call.x.shape[0], call.weight.shape[0])
    x, weight, block_scales, scales = operands = _operands(call, target)
    height = tilings.tile_height(tiles.row_count, tiles.expert_count, target)
    problem = problem_of(tiles.planned(height), height, x, weight, block_scales)
    if scales.x is None and scales.weight is None and prefers_hopper_kernel(problem, target):
        from infernel.gemm import hopper_kernel

        if hopper_kernel.suits(x, weight, block_scales, call.out):
            segments = tiles.expert_count, call.offsets, call.counts
            return [hopper_kernel.launch(x, weight, block_scales, epilogue_of(), call.out, target, segments)]
    return [launch(operands, tiles, Product(call.out.shape[1], call.x.dtype == torch.int8), call.out, target)]


def plan_pairs(call: PairMatmul, target: Target) -> Plan:
    sizes = call.pair_count(), call.weight.shape[0], call.block_size, call.block_count()
    tiles = block_tiles(call.pairs, call.block_experts, call.total, *sizes)
    _, top_k, width = call.out.shape
    scale_count = call.x.shape[0] if (scales := call.scale_rows()) is None else len(scales)
    sharing = call.pairs_per_row(call.x.shape[0]), call.pairs_per_row(scale_count)
    product = Product(width, call.x.dtype == torch.int8, call.activation or None, top_k, *sharing, may_lack_expert=True)
    return [launch(_operands(call, target), tiles, product, call.out, target, call.pair_weights)]
