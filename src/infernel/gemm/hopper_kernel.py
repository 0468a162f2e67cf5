"""Large products on Hopper, in Gluon: one warpgroup copies tiles, and two multiply them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.gemm import tiling
from infernel.gemm.loop_device import BLOCK, BlockScales, Epilogue, banded, finish
from infernel.quant.tile_device import Operand, Window, load_dense
from infernel.runtime.device import await_inputs
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Launch, in_aligned_rows
from infernel.runtime.ring_device import (
    LINES,
    await_empty,
    await_full,
    copy_async,
    copy_rows,
    finish_copies,
    lines_layout,
    make_ring,
    make_tiles,
    make_vectors,
    product_layout,
    release,
    send_copies,
)

TOKENS, FEATURES = map(gl.constexpr, tiling.HOPPER_TILE)
ROWS = gl.constexpr(64)
"""The tokens of one warpgroup."""
STEP_BYTES = 128
STAGES = gl.constexpr(4)
BAND = 16
# With two multiplying warpgroups, these add up to an SM's registers.
MULTIPLY_REGISTERS, COPY_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@dataclass(frozen=True)
class Layout:
    """All but what follows the token count."""

    matrices: int
    feature_tiles: int
    step: int
    steps: int
    band: int
    x_stride: int
    matrix_stride: int
    weight_stride: int
    out_stride: int
    offsets_stride: int
    counts_stride: int


@gluon.jit
def _segment(
    offsets: gl.tensor, counts: gl.tensor, matrix: gl.tensor, token_count: gl.tensor, L: gl.constexpr
) -> gl.tuple:
    """Where a matrix's tokens start and end, and its number of tiles."""
    if offsets is None:
        start, end = token_count * 0, token_count
    else:
        first = gl.load(offsets + matrix * L.offsets_stride).to(gl.int64)
        if counts is None:
            last = gl.load(offsets + (matrix + 1) * L.offsets_stride).to(gl.int64)
        else:
            last = first + gl.load(counts + matrix * L.counts_stride)
        start = gl.minimum(gl.maximum(first, 0), token_count).to(gl.int32)
        end = gl.minimum(gl.maximum(last, start), token_count).to(gl.int32)
    return start, end, gl.cdiv(end - start, TOKENS) * L.feature_tiles


@gluon.jit
def _corner(tile: gl.tensor, start: gl.tensor, end: gl.tensor, L: gl.constexpr) -> gl.tuple:
    """A tile's first token and feature."""
    token_tile, feature_tile = banded(tile, gl.cdiv(end - start, TOKENS), L.feature_tiles, L.band)
    return start + token_tile * TOKENS, feature_tile * FEATURES


@gluon.jit
def _copy(
    ring: gl.tuple,
    x: gl.tensor,
    weight: gl.tensor,
    scales: BlockScales,
    offsets: gl.tensor,
    counts: gl.tensor,
    token_count: gl.tensor,
    L: gl.constexpr,
) -> None:
    x_tiles, weight_tiles, x_factors, weight_factors = ring[0]
    PART: gl.constexpr = weight_tiles.shape[1]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, lines_layout(x_tiles.dtype.primitive_bitwidth))
    SINGLY: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    row, feature = gl.arange(0, ROWS, BY_ROW), gl.arange(0, PART, BY_ROW)
    tile, count = gl.program_id(0), 0
    for matrix in range(L.matrices):
        start, end, tiles = _segment(offsets, counts, matrix, token_count, L)
        while tile < tiles:
            first_token, first_feature = _corner(tile, start, end, L)
            x_rows = x + first_token.to(gl.int64) * L.x_stride + row.to(gl.int64) * L.x_stride
            origin = weight + gl.cast(matrix, gl.int64) * L.matrix_stride + first_feature.to(gl.int64) * L.weight_stride
            weight_rows = origin + feature.to(gl.int64) * L.weight_stride
            if scales is not None:
                token = gl.minimum(first_token + gl.arange(0, TOKENS, SINGLY), end - 1)
                x_scale = scales.x + token.to(gl.int64) * scales.x_row_stride
                blocks = (first_feature // BLOCK + gl.arange(0, 2, SINGLY)).to(gl.int64) * scales.weight_row_stride
                weight_scale = scales.weight + gl.cast(matrix, gl.int64) * scales.weight_matrix_stride + blocks
            for step in range(L.steps):
                stage, column = await_empty(ring, count + step), step * L.step
                for half in gl.static_range(2):
                    is_token = row < end - first_token - half * ROWS
                    copy_rows(x_tiles.index(2 * stage + half), x_rows + column + half * ROWS * L.x_stride, is_token)
                for part in gl.static_range(FEATURES // PART):
                    target = weight_tiles.index(FEATURES // PART * stage + part)
                    copy_rows(target, weight_rows + column + part * PART * L.weight_stride)
                if scales is not None:
                    copy_async(x_factors.index(stage), x_scale)
                    copy_async(weight_factors.index(stage), weight_scale)
                    x_scale += scales.x_block_stride
                    weight_scale += scales.weight_block_stride
                send_copies(ring, stage)
            tile, count = tile + gl.num_programs(0), count + L.steps
        tile -= tiles
    finish_copies()


@gluon.jit
def _sum_steps(ring: gl.tuple, count: gl.tensor, HALF: gl.constexpr, L: gl.constexpr) -> gl.tuple:
    """The two halves of a tile's features. One product is always in flight."""
    x_tiles, weight_tiles, _, _ = ring[0]
    BITS: gl.constexpr = x_tiles.dtype.primitive_bitwidth
    if x_tiles.dtype.is_int():
        # Triton has no integer product of the full width.
        total = gl.zeros((ROWS, FEATURES), gl.int32, product_layout(BLOCK, BITS))
    else:
        total = gl.zeros((ROWS, FEATURES), gl.float32, product_layout(FEATURES, BITS))
    stage = await_full(ring, count)
    x, weight = x_tiles.index(2 * stage + HALF), weight_tiles.index(stage).permute((1, 0))
    total = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, total, use_acc=False, is_async=True)])
    for step in range(1, L.steps):
        before, stage = stage, await_full(ring, count + step)
        x, weight = x_tiles.index(2 * stage + HALF), weight_tiles.index(stage).permute((1, 0))
        total = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, total, is_async=True)])
        release(ring, before)
    total = warpgroup_mma_wait(0, [total])
    release(ring, stage)
    left, right = total.reshape(ROWS, 2, BLOCK).permute(0, 2, 1).split()
    LAYOUT: gl.constexpr = product_layout(BLOCK, BITS)
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def _sum_scaled_blocks(ring: gl.tuple, count: gl.tensor, HALF: gl.constexpr, L: gl.constexpr) -> gl.tuple:
    """Likewise, but each product is waited for and scaled. Meanwhile the other warpgroup has the tensor cores."""
    x_tiles, weight_tiles, x_factors, weight_factors = ring[0]
    LAYOUT: gl.constexpr = product_layout(BLOCK, 8)
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    zeros = gl.zeros((ROWS, BLOCK), gl.float32, LAYOUT)
    left, right = zeros, zeros
    for step in range(L.steps):
        stage = await_full(ring, count + step)
        # Both products use it, and registers spare shared memory the second read.
        x = x_tiles.index(2 * stage + HALF).load(gl.DotOperandLayout(0, LAYOUT, 4))
        x_scale = x_factors.index(stage).slice(HALF * ROWS, ROWS).load(gl.SliceLayout(1, LAYOUT))
        scales, is_left = weight_factors.index(stage).load(IN_EVERY_THREAD), gl.arange(0, 2, IN_EVERY_THREAD) == 0
        left_scale = x_scale * gl.sum(gl.where(is_left, scales, 0.0), 0)
        right_scale = x_scale * gl.sum(gl.where(is_left, 0.0, scales), 0)
        block = warpgroup_mma(x, weight_tiles.index(2 * stage).permute((1, 0)), zeros, use_acc=False)
        left += block * left_scale[:, None]
        block = warpgroup_mma(x, weight_tiles.index(2 * stage + 1).permute((1, 0)), zeros, use_acc=False)
        release(ring, stage)
        right += block * right_scale[:, None]
    return left, right


@gluon.jit
def _finish(
    total: gl.tensor, epilogue: Epilogue, first_token: gl.tensor, end: gl.tensor, first: gl.tensor
) -> gl.tensor:
    token = first_token + gl.arange(0, ROWS, gl.SliceLayout(1, total.type.layout))
    column = gl.arange(0, BLOCK, gl.SliceLayout(0, total.type.layout))
    return finish(total, epilogue, Window(0, token, token < end, 0), Window(0, first + column, column < BLOCK, 0))


@gluon.jit
def _store(
    result: gl.tensor, staging: gl.shared_memory_descriptor, corner: gl.tensor, rows: gl.tensor, L: gl.constexpr
) -> None:
    """It passes through `staging`, to leave in whole lines."""
    staging.store(result)
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, BLOCK, gl.SliceLayout(0, LINES))
    lines = corner + row.to(gl.int64) * L.out_stride
    gl.store(lines[:, None] + column[None, :], staging.load(LINES), (row < rows)[:, None])


@gluon.jit
def _multiply(
    ring: gl.tuple,
    staging: gl.shared_memory_descriptor,
    epilogue: Epilogue,
    out: gl.tensor,
    offsets: gl.tensor,
    counts: gl.tensor,
    token_count: gl.tensor,
    HALF: gl.constexpr,
    L: gl.constexpr,
) -> None:
    """One half of each tile's tokens."""
    tile, count = gl.program_id(0), 0
    for matrix in range(L.matrices):
        start, end, tiles = _segment(offsets, counts, matrix, token_count, L)
        while tile < tiles:
            if ring[0][1].shape[1] == BLOCK:
                halves = _sum_scaled_blocks(ring, count, HALF, L)
            else:
                halves = _sum_steps(ring, count, HALF, L)
            token, feature = _corner(tile, start, end, L)
            token += HALF * ROWS
            left = _finish(halves[0], epilogue, token, end, feature).to(staging.dtype)
            right = _finish(halves[1], epilogue, token, end, feature + BLOCK).to(staging.dtype)
            corner = out + token.to(gl.int64) * L.out_stride + feature
            _store(left, staging.index(HALF), corner, end - token, L)
            _store(right, staging.index(HALF), corner + BLOCK, end - token, L)
            tile, count = tile + gl.num_programs(0), count + L.steps
        tile -= tiles


@gluon.jit(do_not_specialize=["token_count"])
def large_matmul_kernel(
    x: gl.tensor,
    weight: gl.tensor,
    scales: BlockScales,
    epilogue: Epilogue,
    out: gl.tensor,
    offsets: gl.tensor,
    counts: gl.tensor,
    token_count: gl.int32,
    L: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """One program stays on its SM and computes tile after tile of 128 tokens x 256 features, matrix by matrix.

    The tensor cores limit it, with the bandwidth of shared memory and of the L2 cache close behind.
    """
    PART: gl.constexpr = FEATURES if scales is None else BLOCK
    x_tiles = make_tiles(x.dtype.element_ty, (2 * STAGES, ROWS, L.step))
    weight_tiles = make_tiles(weight.dtype.element_ty, (FEATURES // PART * STAGES, PART, L.step))
    staging = make_tiles(out.dtype.element_ty, (2, ROWS, BLOCK))
    factors = make_vectors(gl.float32, (STAGES, TOKENS)), make_vectors(gl.float32, (STAGES, 2))
    ring = make_ring((x_tiles, weight_tiles, factors[0], factors[1]), STAGES)
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, epilogue, out, offsets, counts, token_count, 0, L)),
            (_multiply, (ring, staging, epilogue, out, offsets, counts, token_count, 1, L)),
            (_copy, (ring, x, weight, scales, offsets, counts, token_count, L)),
        ],
        [4, 4],
        [MULTIPLY_REGISTERS, COPY_REGISTERS],
    )


def suits(x: Operand, weight: Operand, scales: BlockScales | None, out: Tensor) -> bool:
    """Dense operands in aligned rows, whole tiles of features and of K, and a 16-bit result."""
    size = x.dtype.itemsize
    tensors = [operand.arguments[0] for operand in (x, weight) if isinstance(operand.arguments[0], Tensor)]
    return (
        all(operand.load is load_dense and operand.dtype.itemsize == size <= 2 for operand in (x, weight))
        and weight.rows % FEATURES.value == 0
        and x.depth > 0
        and x.depth * size % STEP_BYTES == 0
        and (scales is None or scales.x.dtype == scales.weight.dtype == torch.float32)
        and in_aligned_rows(size, *tensors)
        and out.ndim == 2
        and in_aligned_rows(2, out)
    )


def launch(
    x: Operand,
    weight: Operand,
    scales: BlockScales | None,
    epilogue: Epilogue,
    out: Tensor,
    gpu: Gpu,
    segments: tuple[int, Tensor | None, Tensor | None] = (1, None, None),
) -> Launch:
    """`segments` is the number of matrices, the first token of each, and its tokens unless they reach the next."""
    (matrices, offsets, counts), step = segments, STEP_BYTES // x.dtype.itemsize
    rows, matrix = x.arguments, weight.arguments
    strides = rows[-1].row_stride, matrix[1], matrix[-1].row_stride, out.stride(0)
    list_strides = (0 if item is None else item.stride(0) for item in (offsets, counts))
    sizes = matrices, weight.rows // FEATURES.value, step, x.depth // step, BAND
    arguments: dict[str, Any] = {
        "x": rows[0],
        "weight": matrix[0],
        "scales": scales,
        "epilogue": epilogue,
        "out": out,
        "offsets": offsets,
        "counts": counts,
        "token_count": x.rows,
        "L": Layout(*sizes, *strides, *list_strides),
    }
    return Launch(large_matmul_kernel, (gpu.sm_count,), arguments)
