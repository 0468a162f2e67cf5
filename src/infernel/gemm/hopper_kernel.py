"""Large block-scaled fp8 products on Hopper, in Gluon.

Each block's product must be scaled before it joins the total. Two warpgroups run apart, so that one has the tensor
cores while the other scales. A third copies tiles.
"""

from dataclasses import dataclass

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from infernel.gemm.loop_device import BLOCK, banded
from infernel.gemm.scaled import BlockScaledMatmul
from infernel.runtime.device import await_inputs
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Launch, Plan, ceil_div, in_aligned_rows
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

ROWS = gl.constexpr(64)
"""The tokens of one warpgroup."""
STAGES = gl.constexpr(4)
BAND = 8
# With two multiplying warpgroups, these add up to an SM's registers.
MULTIPLY_REGISTERS, COPY_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@dataclass(frozen=True)
class Layout:
    """All but what follows the token count."""

    feature_tiles: int
    steps: int
    band: int
    x_stride: int
    weight_stride: int
    out_stride: int
    weight_scale_row_stride: int
    weight_scale_block_stride: int


@gluon.jit
def _tile_count(token_count: gl.tensor, L: gl.constexpr) -> gl.tensor:
    return gl.cdiv(token_count, 2 * ROWS) * L.feature_tiles


@gluon.jit
def _corner(tile: gl.tensor, token_count: gl.tensor, L: gl.constexpr) -> gl.tuple:
    """A tile's first token and feature."""
    token_tile, feature_tile = banded(tile, gl.cdiv(token_count, 2 * ROWS), L.feature_tiles, L.band)
    return token_tile * (2 * ROWS), feature_tile * (2 * BLOCK)


@gluon.jit
def _copy(ring: gl.tuple, sources: gl.tuple, token_count: gl.tensor, L: gl.constexpr) -> None:
    x_tiles, weight_tiles, x_factors, weight_factors = ring[0]
    x, weight, x_scales, weight_scales, x_scale_row_stride, x_scale_block_stride = sources
    BY_ROW: gl.constexpr = gl.SliceLayout(1, lines_layout(8))
    SINGLY: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    row, feature = gl.arange(0, ROWS, BY_ROW), gl.arange(0, BLOCK, BY_ROW)
    count = 0
    for tile in range(gl.program_id(0), _tile_count(token_count, L), gl.num_programs(0)):
        first_token, first_feature = _corner(tile, token_count, L)
        x_rows = x + first_token.to(gl.int64) * L.x_stride + row.to(gl.int64) * L.x_stride
        weight_rows = weight + first_feature.to(gl.int64) * L.weight_stride + feature.to(gl.int64) * L.weight_stride
        token = gl.minimum(first_token + gl.arange(0, 2 * ROWS, SINGLY), token_count - 1)
        x_scale = x_scales + token * x_scale_row_stride
        weight_scale = weight_scales + (first_feature // BLOCK + gl.arange(0, 2, SINGLY)) * L.weight_scale_row_stride
        for step in range(L.steps):
            stage, column = await_empty(ring, count + step), step * BLOCK
            for half in gl.static_range(2):
                is_token = row < token_count - first_token - half * ROWS
                copy_rows(x_tiles.index(2 * stage + half), x_rows + column + half * ROWS * L.x_stride, is_token)
                copy_rows(weight_tiles.index(2 * stage + half), weight_rows + column + half * BLOCK * L.weight_stride)
            copy_async(x_factors.index(stage), x_scale + step * x_scale_block_stride)
            copy_async(weight_factors.index(stage), weight_scale + step * L.weight_scale_block_stride)
            send_copies(ring, stage)
        count += L.steps
    finish_copies()


@gluon.jit
def _store(
    total: gl.tensor, staging: gl.shared_memory_descriptor, corner: gl.tensor, rows: gl.tensor, L: gl.constexpr
) -> None:
    """It passes through `staging`, to leave in whole lines."""
    staging.store(total.to(staging.dtype))
    row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, BLOCK, gl.SliceLayout(0, LINES))
    gl.store(
        corner + (row.to(gl.int64) * L.out_stride)[:, None] + column[None, :],
        staging.load(LINES),
        (row < rows)[:, None],
    )


@gluon.jit
def _multiply(
    ring: gl.tuple,
    staging: gl.shared_memory_descriptor,
    out: gl.tensor,
    token_count: gl.tensor,
    HALF: gl.constexpr,
    L: gl.constexpr,
) -> None:
    """One half of each tile's tokens."""
    x_tiles, weight_tiles, x_factors, weight_factors = ring[0]
    LAYOUT: gl.constexpr = product_layout(BLOCK, 8)
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    count = 0
    for tile in range(gl.program_id(0), _tile_count(token_count, L), gl.num_programs(0)):
        zeros = gl.zeros((ROWS, BLOCK), gl.float32, LAYOUT)
        left, right = zeros, zeros
        for step in range(L.steps):
            stage = await_full(ring, count + step)
            x = x_tiles.index(2 * stage + HALF)
            x_scale = x_factors.index(stage).slice(HALF * ROWS, ROWS).load(gl.SliceLayout(1, LAYOUT))
            scales, is_left = weight_factors.index(stage).load(IN_EVERY_THREAD), gl.arange(0, 2, IN_EVERY_THREAD) == 0
            left_scale = x_scale * gl.sum(gl.where(is_left, scales, 0.0), 0)
            right_scale = x_scale * gl.sum(gl.where(is_left, 0.0, scales), 0)
            block = warpgroup_mma(x, weight_tiles.index(2 * stage).permute((1, 0)), zeros, use_acc=False)
            left += block * left_scale[:, None]
            block = warpgroup_mma(x, weight_tiles.index(2 * stage + 1).permute((1, 0)), zeros, use_acc=False)
            release(ring, stage)
            right += block * right_scale[:, None]
        count += L.steps
        first_token, first_feature = _corner(tile, token_count, L)
        first_token += HALF * ROWS
        corner = out + first_token.to(gl.int64) * L.out_stride + first_feature
        _store(left, staging.index(HALF), corner, token_count - first_token, L)
        _store(right, staging.index(HALF), corner + BLOCK, token_count - first_token, L)


@gluon.jit(do_not_specialize=["token_count", "x_scale_row_stride", "x_scale_block_stride"])
def block_scaled_kernel(
    x: gl.tensor,
    weight: gl.tensor,
    x_scales: gl.tensor,
    weight_scales: gl.tensor,
    out: gl.tensor,
    token_count: gl.int32,
    x_scale_row_stride: gl.int64,
    x_scale_block_stride: gl.int64,
    L: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """One program stays on its SM and computes tile after tile of 128 tokens x 256 features.

    The tensor cores limit it, with the L2 cache's bandwidth close behind.
    """
    x_tiles = make_tiles(x.dtype.element_ty, (2 * STAGES, ROWS, BLOCK))
    weight_tiles = make_tiles(weight.dtype.element_ty, (2 * STAGES, BLOCK, BLOCK))
    staging = make_tiles(out.dtype.element_ty, (2, ROWS, BLOCK))
    factors = make_vectors(gl.float32, (STAGES, 2 * ROWS)), make_vectors(gl.float32, (STAGES, 2))
    ring = make_ring((x_tiles, weight_tiles, factors[0], factors[1]), STAGES)
    sources = x, weight, x_scales, weight_scales, x_scale_row_stride, x_scale_block_stride
    await_inputs(OVERLAP)
    gl.warp_specialize(
        [
            (_multiply, (ring, staging, out, token_count, 0, L)),
            (_multiply, (ring, staging, out, token_count, 1, L)),
            (_copy, (ring, sources, token_count, L)),
        ],
        [4, 4],
        [MULTIPLY_REGISTERS, COPY_REGISTERS],
    )


def _tiles(call: BlockScaledMatmul) -> int:
    return ceil_div(len(call.x), 2 * ROWS.value) * (len(call.weight) // (2 * BLOCK.value))


def suits(call: BlockScaledMatmul, gpu: Gpu) -> bool:
    """Whole tiles of features and of K, enough of them to fill the GPU, and a 16-bit result."""
    return (
        call.x.ndim == 2
        and call.bias is None
        and len(call.weight) % (2 * BLOCK.value) == 0
        and call.x.shape[1] % BLOCK.value == 0
        and len(call.x) > ROWS.value
        and _tiles(call) >= gpu.sm_count
        and call.x_scales.dtype == call.weight_scales.dtype == torch.float32
        and in_aligned_rows(1, call.x, call.weight)
        and in_aligned_rows(2, call.out)
    )


def plan(call: BlockScaledMatmul, gpu: Gpu) -> Plan:
    features, depth = call.weight.shape
    strides = call.x.stride(0), call.weight.stride(0), call.out.stride(0), *call.weight_scales.stride()
    arguments = {
        **{name: getattr(call, name) for name in ("x", "weight", "x_scales", "weight_scales", "out")},
        "token_count": len(call.x),
        "x_scale_row_stride": call.x_scales.stride(0),
        "x_scale_block_stride": call.x_scales.stride(1),
        "L": Layout(features // (2 * BLOCK.value), depth // BLOCK.value, BAND, *strides),
    }
    return [Launch(block_scaled_kernel, (min(_tiles(call), gpu.sm_count),), arguments)]
