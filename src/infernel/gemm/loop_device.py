"""The main loop of every matrix product, and what follows it. The caller says which rows of which matrices to use."""

from dataclasses import astuple
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.operands import Window, consecutive, strides_of
from infernel.device.pdl import prefetch
from infernel.device.strided import matrix_strides, offsets_along

BLOCK = tl.constexpr(128)


class BlockScales(NamedTuple):
    """A scale for each token and for each 128 features, for every 128 of K."""

    x: Any
    x_row_stride: int
    x_block_stride: tl.constexpr | int
    weight: Any
    weight_matrix_stride: tl.constexpr
    weight_row_stride: tl.constexpr
    weight_block_stride: tl.constexpr
    feature_blocks: tl.constexpr


class Epilogue(NamedTuple):
    """`total * gain * weight_scale * x_scale - weight_offset * x_sum + bias`. Each pointer may be None."""

    x_scale: Any
    weight_scale: Any
    x_sum: Any
    weight_offset: Any
    bias: Any
    x_scale_stride: tl.constexpr
    weight_scale_stride: tl.constexpr
    x_sum_stride: tl.constexpr
    weight_offset_stride: tl.constexpr
    bias_stride: tl.constexpr
    gain: tl.constexpr


def block_scales_of(x_scales: Tensor, weight_scales: Tensor) -> BlockScales:
    constants = *astuple(strides_of(weight_scales)), weight_scales.shape[-2]
    return BlockScales._make([x_scales, *matrix_strides(x_scales), weight_scales, *map(tl.constexpr, constants)])


def epilogue_of(
    *,
    x_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    x_sum: Tensor | None = None,
    weight_offset: Tensor | None = None,
    bias: Tensor | None = None,
    gain: float = 1.0,
) -> Epilogue:
    """Each has at most one dimension longer than 1. A single element serves every row."""
    vectors = [x_scale, weight_scale, x_sum, weight_offset, bias]
    strides = [0 if item is None or item.numel() <= 1 else item.squeeze().stride(0) for item in vectors]
    return Epilogue._make([*vectors, *map(tl.constexpr, [*strides, gain])])


@triton.jit
def banded(tile: tl.tensor, token_tiles: tl.tensor, FEATURE_TILES: tl.constexpr, BAND: tl.constexpr) -> tl.tuple:
    """A tile's place along the tokens and along the features, in the order that `Tiling.band` gives."""
    band_start = tile // (BAND * FEATURE_TILES) * BAND
    height = tl.minimum(token_tiles - band_start, BAND)
    place = tile % (BAND * FEATURE_TILES)
    return band_start + place % height, place // height


@triton.jit
def _dot(x: tl.tensor, weight: tl.tensor, total: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    # By default fp32 operands would be cut to 10 bits.
    PRECISION: tl.constexpr = "ieee" if x.dtype == tl.float32 else None
    if SWAPPED:
        return tl.dot(weight, x.T, total, PRECISION, out_dtype=total.dtype)
    else:
        return tl.dot(x, weight.T, total, PRECISION, out_dtype=total.dtype)


@triton.jit
def _block_scale(scales: BlockScales, tokens: Window, features: Window, block: tl.tensor) -> tl.tensor:
    """One factor for each token. The features lie in one block of 128."""
    step = tl.cast(block, tl.int64)
    x_rows = scales.x + tokens.rows.to(tl.int64) * scales.x_row_stride
    x = tl.load(x_rows + offsets_along(step, scales.x_block_stride), tokens.is_row, 0)
    row = tl.minimum(features.first // BLOCK, scales.feature_blocks - 1)
    origin = (
        scales.weight
        + tl.cast(features.matrix, tl.int64) * scales.weight_matrix_stride
        + row * scales.weight_row_stride
    )
    # Every token loads it, since the compiler fetches vectors ahead but not scalars.
    return x * tl.load(origin + tl.zeros_like(tokens.rows) + step * scales.weight_block_stride, tokens.is_row, 0)


@triton.jit
def _add_block(total: tl.tensor, x: tl.tensor, weight: tl.tensor, scale: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    return total + _dot(x, weight, tl.zeros_like(total), SWAPPED) * (scale[None, :] if SWAPPED else scale[:, None])


@triton.jit
def multiply(
    x: tl.tuple,
    tokens: Window,
    weight: tl.tuple,
    features: Window,
    block_scales: BlockScales,
    begin: tl.tensor,
    end: tl.tensor,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    INTEGER: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """`x[tokens, begin:end] @ weight[features, begin:end].T`, in int32 if INTEGER and otherwise in fp32.

    Args:
        LOAD_X, LOAD_WEIGHT: The operands' loaders: see `quant.tile_device`.
        block_scales: Or None. With them the step is 128, and the features are consecutive: up to 128, or 256.
        begin: A multiple of the step.
        TILING: A `tiling.Tiling`. The loop uses its `step`, `stages` and `swapped`.
    """
    STEP: tl.constexpr = TILING.step
    SWAPPED: tl.constexpr = TILING.swapped
    TOKENS: tl.constexpr = tokens.rows.shape[0]
    FEATURES: tl.constexpr = features.rows.shape[0]
    if block_scales is not None and FEATURES == 2 * BLOCK:
        # A block's product needs registers beside the total's, so the tile takes its halves in turn.
        limit = features.first + tl.sum(features.is_row.to(tl.int32))
        left = consecutive(features.matrix, features.first, limit, BLOCK)
        right = consecutive(features.matrix, features.first + BLOCK, limit, BLOCK)
        left_total, right_total = multiply_two_blocks(
            x, tokens, weight, left, right, block_scales, begin, end, LOAD_X, LOAD_WEIGHT, TILING
        )
        return tl.join(left_total, right_total).permute(0, 2, 1).reshape(TOKENS, FEATURES)
    else:
        SHAPE: tl.constexpr = (FEATURES, TOKENS) if SWAPPED else (TOKENS, FEATURES)
        total = tl.zeros(SHAPE, tl.int32 if INTEGER else tl.float32)
        # Naming the stages makes the compiler fetch the block scales ahead too, though they feed no dot.
        for step in tl.range(begin // STEP, (end + STEP - 1) // STEP, num_stages=TILING.stages):
            x_tile = LOAD_X(x, tokens, step * STEP, STEP)
            weight_tile = LOAD_WEIGHT(weight, features, step * STEP, STEP)
            if block_scales is None:
                total = _dot(x_tile, weight_tile, total, SWAPPED)
            else:
                scale = _block_scale(block_scales, tokens, features, step)
                total = _add_block(total, x_tile, weight_tile, scale, SWAPPED)
        return total.T if SWAPPED else total


@triton.jit
def multiply_two_blocks(
    x: tl.tuple,
    tokens: Window,
    weight: tl.tuple,
    left: Window,
    right: Window,
    scales: BlockScales,
    begin: tl.tensor,
    end: tl.tensor,
    LOAD_X: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """`multiply` for two equal windows of features, each within a block of scales. It reads `x` once."""
    STEP: tl.constexpr = TILING.step
    SWAPPED: tl.constexpr = TILING.swapped
    TOKENS: tl.constexpr = tokens.rows.shape[0]
    FEATURES: tl.constexpr = left.rows.shape[0]
    SHAPE: tl.constexpr = (FEATURES, TOKENS) if SWAPPED else (TOKENS, FEATURES)
    left_total = tl.zeros(SHAPE, tl.float32)
    right_total = tl.zeros(SHAPE, tl.float32)
    for step in tl.range(begin // STEP, (end + STEP - 1) // STEP, num_stages=TILING.stages):
        x_tile = LOAD_X(x, tokens, step * STEP, STEP)
        left_tile = LOAD_WEIGHT(weight, left, step * STEP, STEP)
        right_tile = LOAD_WEIGHT(weight, right, step * STEP, STEP)
        left_scale = _block_scale(scales, tokens, left, step)
        right_scale = _block_scale(scales, tokens, right, step)
        left_total = _add_block(left_total, x_tile, left_tile, left_scale, SWAPPED)
        right_total = _add_block(right_total, x_tile, right_tile, right_scale, SWAPPED)
    return left_total.T if SWAPPED else left_total, right_total.T if SWAPPED else right_total


@triton.jit
def _vector(pointer: tl.tensor, STRIDE: tl.constexpr, window: Window) -> tl.tensor:
    return tl.load(pointer + window.rows.to(tl.int64) * STRIDE, window.is_row, 0).to(tl.float32)


@triton.jit
def _prefetch_vector(pointer: tl.tensor, STRIDE: tl.constexpr, window: Window) -> None:
    if pointer is not None:
        prefetch(pointer + tl.where(window.is_row, window.rows, 0).to(tl.int64) * STRIDE)


@triton.jit
def prefetch_epilogue(epilogue: Epilogue, tokens: Window, features: Window) -> None:
    """Spares a short kernel one trip to memory at its end. NVIDIA only."""
    _prefetch_vector(epilogue.x_scale, epilogue.x_scale_stride, tokens)
    _prefetch_vector(epilogue.x_sum, epilogue.x_sum_stride, tokens)
    _prefetch_vector(epilogue.weight_scale, epilogue.weight_scale_stride, features)
    _prefetch_vector(epilogue.weight_offset, epilogue.weight_offset_stride, features)
    _prefetch_vector(epilogue.bias, epilogue.bias_stride, features)


@triton.jit
def finish(total: tl.tensor, epilogue: Epilogue, tokens: Window, features: Window) -> tl.tensor:
    """The result in fp32."""
    result = total.to(tl.float32) * epilogue.gain
    if epilogue.weight_scale is not None:
        result *= _vector(epilogue.weight_scale, epilogue.weight_scale_stride, features)[None, :]
    if epilogue.x_scale is not None:
        result *= _vector(epilogue.x_scale, epilogue.x_scale_stride, tokens)[:, None]
    if epilogue.weight_offset is not None:
        offset = _vector(epilogue.weight_offset, epilogue.weight_offset_stride, features)
        result -= offset[None, :] * _vector(epilogue.x_sum, epilogue.x_sum_stride, tokens)[:, None]
    if epilogue.bias is not None:
        result += _vector(epilogue.bias, epilogue.bias_stride, features)[None, :]
    return result
