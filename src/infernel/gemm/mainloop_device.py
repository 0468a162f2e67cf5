"""The mainloop of the portable GEMMs, dense and grouped. The caller says which rows of which matrices to use."""

from dataclasses import astuple
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.operands import Window, consecutive, strides_of
from infernel.device.pdl import release_if
from infernel.device.strided import matrix_strides, offsets_along
from infernel.gemm.scaled import BLOCK

SCALE_BLOCK = tl.constexpr(BLOCK)


class BlockScales(NamedTuple):
    """A scale for each row of x and for each 128 rows of the weight, for every 128 of K."""

    x: Any
    x_row_stride: int
    x_block_stride: tl.constexpr | int
    weight: Any
    weight_matrix_stride: tl.constexpr
    weight_row_stride: tl.constexpr
    weight_block_stride: tl.constexpr
    n_blocks: tl.constexpr


def block_scales_of(x_scales: Tensor, weight_scales: Tensor) -> BlockScales:
    constants = *astuple(strides_of(weight_scales)), weight_scales.shape[-2]
    return BlockScales._make([x_scales, *matrix_strides(x_scales), weight_scales, *map(tl.constexpr, constants)])


@triton.jit
def _dot(x: tl.tensor, weight: tl.tensor, acc: tl.tensor, SWAP_AB: tl.constexpr) -> tl.tensor:
    # By default fp32 operands would be cut to 10 bits.
    PRECISION: tl.constexpr = "ieee" if x.dtype == tl.float32 else None
    if SWAP_AB:
        return tl.dot(weight, x.T, acc, PRECISION, out_dtype=acc.dtype)
    else:
        return tl.dot(x, weight.T, acc, PRECISION, out_dtype=acc.dtype)


@triton.jit
def _block_scale(scales: BlockScales, m_window: Window, n_window: Window, block: tl.tensor) -> tl.tensor:
    """One factor for each row of x. The weight's rows lie in one block of 128."""
    step = tl.cast(block, tl.int64)
    x_rows = scales.x + m_window.rows.to(tl.int64) * scales.x_row_stride
    x = tl.load(x_rows + offsets_along(step, scales.x_block_stride), m_window.is_row, 0)
    row = tl.minimum(n_window.first // SCALE_BLOCK, scales.n_blocks - 1)
    origin = (
        scales.weight
        + tl.cast(n_window.matrix, tl.int64) * scales.weight_matrix_stride
        + row * scales.weight_row_stride
    )
    # Every row loads it, since the compiler fetches vectors ahead but not scalars.
    return x * tl.load(origin + tl.zeros_like(m_window.rows) + step * scales.weight_block_stride, m_window.is_row, 0)


@triton.jit
def _add_block(acc: tl.tensor, x: tl.tensor, weight: tl.tensor, scale: tl.tensor, SWAP_AB: tl.constexpr) -> tl.tensor:
    return acc + _dot(x, weight, tl.zeros_like(acc), SWAP_AB) * (scale[None, :] if SWAP_AB else scale[:, None])


@triton.jit
def mainloop(
    x: tl.tuple,
    m_window: Window,
    weight: tl.tuple,
    n_window: Window,
    block_scales: BlockScales,
    begin: tl.tensor,
    end: tl.tensor,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    INTEGER: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr = False,
) -> tl.tensor:
    """`x[m_window, begin:end] @ weight[n_window, begin:end].T`, in int32 if INTEGER and otherwise in fp32.

    Args:
        LOAD_X, LOAD_WEIGHT: The operands' loaders: see `device.operands`.
        block_scales: Or None. With them BLOCK_K is 128, and the weight's rows are consecutive: up to 128, or 256.
        begin: A multiple of BLOCK_K.
        CONFIG: A `GemmConfig`. The loop uses its `block_k`, `num_stages` and `swap_ab`.
        PDL: With it, the loop releases the next kernel if the config has `release_steps`.
    """
    BLOCK_K: tl.constexpr = CONFIG.block_k
    SWAP_AB: tl.constexpr = CONFIG.swap_ab
    BLOCK_M: tl.constexpr = m_window.rows.shape[0]
    BLOCK_N: tl.constexpr = n_window.rows.shape[0]
    if block_scales is not None and BLOCK_N == 2 * SCALE_BLOCK:
        # A block's sum needs registers beside the accumulator's, so the tile takes its halves in turn.
        limit = n_window.first + tl.sum(n_window.is_row.to(tl.int32))
        left = consecutive(n_window.matrix, n_window.first, limit, SCALE_BLOCK)
        right = consecutive(n_window.matrix, n_window.first + SCALE_BLOCK, limit, SCALE_BLOCK)
        left_acc, right_acc = mainloop_of_two_blocks(
            x, m_window, weight, left, right, block_scales, begin, end, LOAD_X, LOAD_WEIGHT, CONFIG
        )
        return tl.join(left_acc, right_acc).permute(0, 2, 1).reshape(BLOCK_M, BLOCK_N)
    else:
        SHAPE: tl.constexpr = (BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N)
        acc = tl.zeros(SHAPE, tl.int32 if INTEGER else tl.float32)
        # Naming the stages makes the compiler fetch the block scales ahead too, though they feed no dot.
        for step in tl.range(begin // BLOCK_K, (end + BLOCK_K - 1) // BLOCK_K, num_stages=CONFIG.num_stages):
            x_tile = LOAD_X(x, m_window, step * BLOCK_K, BLOCK_K)
            weight_tile = LOAD_WEIGHT(weight, n_window, step * BLOCK_K, BLOCK_K)
            if PDL and CONFIG.release_steps > 0:
                release_if(step == tl.maximum(end // BLOCK_K - CONFIG.release_steps, begin // BLOCK_K))
            if block_scales is None:
                acc = _dot(x_tile, weight_tile, acc, SWAP_AB)
            else:
                scale = _block_scale(block_scales, m_window, n_window, step)
                acc = _add_block(acc, x_tile, weight_tile, scale, SWAP_AB)
        return acc.T if SWAP_AB else acc


@triton.jit
def mainloop_of_two_blocks(
    x: tl.tuple,
    m_window: Window,
    weight: tl.tuple,
    left: Window,
    right: Window,
    scales: BlockScales,
    begin: tl.tensor,
    end: tl.tensor,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """`mainloop` for two equal windows of the weight, each within a block of scales. It reads `x` once."""
    BLOCK_K: tl.constexpr = CONFIG.block_k
    SWAP_AB: tl.constexpr = CONFIG.swap_ab
    BLOCK_M: tl.constexpr = m_window.rows.shape[0]
    BLOCK_N: tl.constexpr = left.rows.shape[0]
    SHAPE: tl.constexpr = (BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N)
    left_acc = tl.zeros(SHAPE, tl.float32)
    right_acc = tl.zeros(SHAPE, tl.float32)
    for step in tl.range(begin // BLOCK_K, (end + BLOCK_K - 1) // BLOCK_K, num_stages=CONFIG.num_stages):
        x_tile = LOAD_X(x, m_window, step * BLOCK_K, BLOCK_K)
        left_tile = LOAD_WEIGHT(weight, left, step * BLOCK_K, BLOCK_K)
        right_tile = LOAD_WEIGHT(weight, right, step * BLOCK_K, BLOCK_K)
        left_scale = _block_scale(scales, m_window, left, step)
        right_scale = _block_scale(scales, m_window, right, step)
        left_acc = _add_block(left_acc, x_tile, left_tile, left_scale, SWAP_AB)
        right_acc = _add_block(right_acc, x_tile, right_tile, right_scale, SWAP_AB)
    return left_acc.T if SWAP_AB else left_acc, right_acc.T if SWAP_AB else right_acc
