"""Large products on Hopper, in Gluon: one warp has the copy engine (TMA) fetch tiles, and two warpgroups multiply."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from infernel.device.operands import Operand, Window, load_dense
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_release,
    consumer_wait,
    copy_async,
    expect_bytes,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    ping_pong_signal,
    ping_pong_wait,
    producer_acquire,
    producer_commit_copies,
    synchronize,
    tma_descriptor,
    tma_load,
    tma_store,
)
from infernel.device.strided import offsets_along
from infernel.gemm.loop_device import BLOCK, BlockScales, Epilogue, banded, finish
from infernel.gemm.tiling import LARGE_TILE, fewest_programs
from infernel.runtime.plan import Launch, ceil_div, in_aligned_rows
from infernel.runtime.target import Target

TOKENS, FEATURES = map(gl.constexpr, LARGE_TILE)
ROWS = gl.constexpr(64)
"""The tokens of one warpgroup."""
STEP_BYTES = gl.constexpr(128)
STAGES = gl.constexpr(4)
BAND = gl.constexpr(16)
# With two multiplying warpgroups, these add up to an SM's registers.
MULTIPLY_REGISTERS, COPY_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@dataclass(frozen=True)
class Layout:
    """All but what follows the token count."""

    matrices: int
    feature_tiles: int
    step: int
    steps: int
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
    token_tile, feature_tile = banded(tile, gl.cdiv(end - start, TOKENS), L.feature_tiles, BAND)
    return start + token_tile * TOKENS, feature_tile * FEATURES


@gluon.jit
def _copy(
    pipeline: Pipeline,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    scales: BlockScales,
    offsets: gl.tensor,
    counts: gl.tensor,
    token_count: gl.tensor,
    L: gl.constexpr,
) -> None:
    """A tile may take tokens of the next matrix along. Their results are not stored."""
    x_tiles, weight_tiles, x_factors, weight_factors = pipeline.tiles
    PART: gl.constexpr = weight_tiles.shape[1]
    SINGLY: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    tile, count = gl.program_id(0), 0
    for matrix in range(L.matrices):
        start, end, tiles = _segment(offsets, counts, matrix, token_count, L)
        while tile < tiles:
            first_token, first_feature = _corner(tile, start, end, L)
            first_row = matrix * (L.feature_tiles * FEATURES) + first_feature
            if scales is not None:
                token = gl.minimum(first_token + gl.arange(0, TOKENS, SINGLY), end - 1)
                x_scale = scales.x + token.to(gl.int64) * scales.x_row_stride
                blocks = (first_feature // BLOCK + gl.arange(0, 2, SINGLY)).to(gl.int64) * scales.weight_row_stride
                weight_scale = scales.weight + gl.cast(matrix, gl.int64) * scales.weight_matrix_stride + blocks
            for step in range(L.steps):
                stage, column = producer_acquire(pipeline, count + step), step * L.step
                landed = expect_bytes(pipeline, stage, (TOKENS + FEATURES) * STEP_BYTES)
                for part in gl.static_range(FEATURES // PART):
                    target = weight_tiles.index(FEATURES // PART * stage + part)
                    tma_load(weight, [first_row + part * PART, column], landed, target)
                for half in gl.static_range(2):
                    tma_load(x, [first_token + half * ROWS, column], landed, x_tiles.index(2 * stage + half))
                if scales is not None:
                    copy_async(x_factors.index(stage), x_scale)
                    copy_async(weight_factors.index(stage), weight_scale)
                    producer_commit_copies(pipeline, stage)
                    x_scale += offsets_along(1, scales.x_block_stride)
                    weight_scale += scales.weight_block_stride
            tile, count = tile + gl.num_programs(0), count + L.steps
        tile -= tiles
    finish_copies()


@gluon.jit
def _sum_steps(
    pipeline: Pipeline,
    count: gl.tensor,
    held: gl.tuple,
    staging: gl.shared_memory_descriptor,
    targets: gl.tuple,
    HALF: gl.constexpr,
    L: gl.constexpr,
) -> gl.tuple:
    """The two halves of a tile's features. One product is always in flight."""
    x_tiles, weight_tiles, _, _ = pipeline.tiles
    BITS: gl.constexpr = x_tiles.dtype.primitive_bitwidth
    if x_tiles.dtype.is_int():
        # Triton has no integer product of the full width.
        total = gl.zeros((ROWS, FEATURES), gl.int32, mma_layout(BLOCK, BITS))
    else:
        total = gl.zeros((ROWS, FEATURES), gl.float32, mma_layout(FEATURES, BITS))
    stage = consumer_wait(pipeline, count)
    x, weight = x_tiles.index(2 * stage + HALF), weight_tiles.index(stage).permute((1, 0))
    total = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, total, use_acc=False, is_async=True)])
    for step in range(1, L.steps):
        before, stage = stage, consumer_wait(pipeline, count + step)
        x, weight = x_tiles.index(2 * stage + HALF), weight_tiles.index(stage).permute((1, 0))
        total = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, total, is_async=True)])
        consumer_release(pipeline, before)
        if step == L.steps // 2:
            _store_held(held, staging, targets, L)
    total = warpgroup_mma_wait(0, [total])
    consumer_release(pipeline, stage)
    left, right = total.reshape(ROWS, 2, BLOCK).permute(0, 2, 1).split()
    LAYOUT: gl.constexpr = mma_layout(BLOCK, BITS)
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def _start_block(
    pipeline: Pipeline, stage: gl.tensor, block: gl.tensor, SIDE: gl.constexpr, HALF: gl.constexpr
) -> gl.tensor:
    """The product replaces `block`. If the compiler knew that, it would give it other registers, and spill."""
    x, weight = pipeline.tiles[0].index(2 * stage + HALF), pipeline.tiles[1].index(2 * stage + SIDE).permute((1, 0))
    ping_pong_wait(HALF)
    product = warpgroup_mma(x, weight, block, use_acc=gl.num_programs(1) > 1, is_async=True)
    ping_pong_signal(HALF)
    return product


@gluon.jit
def _sum_scaled_blocks(pipeline: Pipeline, count: gl.tensor, HALF: gl.constexpr, L: gl.constexpr) -> gl.tuple:
    """Likewise, but each product is waited for and scaled. Meanwhile the other warpgroup has the tensor cores."""
    _, _, x_factors, weight_factors = pipeline.tiles
    LAYOUT: gl.constexpr = mma_layout(BLOCK, 8)
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    zeros = gl.zeros((ROWS, BLOCK), gl.float32, LAYOUT)
    left, right, block = zeros, zeros, zeros
    consumer_wait(pipeline, count)
    for step in range(L.steps):
        stage = (count + step) % STAGES
        product = _start_block(pipeline, stage, block, 0, HALF)
        x_scale = x_factors.index(stage).slice(HALF * ROWS, ROWS).load(gl.SliceLayout(1, LAYOUT))
        scales, is_left = weight_factors.index(stage).load(IN_EVERY_THREAD), gl.arange(0, 2, IN_EVERY_THREAD) == 0
        left_scale = x_scale * gl.sum(gl.where(is_left, scales, 0.0), 0)
        right_scale = x_scale * gl.sum(gl.where(is_left, 0.0, scales), 0)
        block = warpgroup_mma_wait(0, [product])
        left += block * left_scale[:, None]
        product = _start_block(pipeline, stage, block, 1, HALF)
        consumer_wait(pipeline, count + gl.minimum(step + 1, L.steps - 1))
        block = warpgroup_mma_wait(0, [product])
        consumer_release(pipeline, stage)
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
    result: gl.tensor,
    staging: gl.shared_memory_descriptor,
    targets: gl.tuple,
    token: gl.tensor,
    feature: gl.tensor,
    end: gl.tensor,
    L: gl.constexpr,
) -> None:
    """The copy engine takes it from `staging`, unless that would write the rows of another matrix."""
    tma.store_wait(0)
    synchronize()
    staging.store(result)
    if targets[1] is None or end - token >= ROWS:
        fence_async_shared()
        synchronize()
        tma_store(targets[0], [token, feature], staging)
    else:
        row, column = gl.arange(0, ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, BLOCK, gl.SliceLayout(0, LINES))
        lines = targets[1] + (token + row).to(gl.int64) * L.out_stride + feature
        gl.store(lines[:, None] + column[None, :], staging.load(LINES), (row < end - token)[:, None])


@gluon.jit
def _store_held(held: gl.tuple, staging: gl.shared_memory_descriptor, targets: gl.tuple, L: gl.constexpr) -> None:
    """Where registers allow, a result's right half is held until the left has gone, so that nothing waits for that."""
    result, token, feature, end = held
    if end > 0:
        _store(result, staging, targets, token, feature, end, L)


@gluon.jit
def _multiply(
    pipeline: Pipeline,
    staging: gl.shared_memory_descriptor,
    epilogue: Epilogue,
    targets: gl.tuple,
    offsets: gl.tensor,
    counts: gl.tensor,
    token_count: gl.tensor,
    HALF: gl.constexpr,
    L: gl.constexpr,
) -> None:
    """One half of each tile's tokens."""
    IS_SCALED: gl.constexpr = pipeline.tiles[1].shape[1] == BLOCK
    HOLDS: gl.constexpr = not IS_SCALED and L.steps > 1
    if HALF == 1 and IS_SCALED:
        ping_pong_signal(HALF)
    tile, count = gl.program_id(0), 0
    held = (
        gl.zeros((ROWS, BLOCK), staging.dtype, mma_layout(BLOCK, pipeline.tiles[0].dtype.primitive_bitwidth)),
        0,
        0,
        0,
    )
    for matrix in range(L.matrices):
        start, end, tiles = _segment(offsets, counts, matrix, token_count, L)
        while tile < tiles:
            token, feature = _corner(tile, start, end, L)
            token += HALF * ROWS
            if IS_SCALED:
                halves = _sum_scaled_blocks(pipeline, count, HALF, L)
            else:
                halves = _sum_steps(pipeline, count, held, staging.index(HALF), targets, HALF, L)
            left = _finish(halves[0], epilogue, token, end, feature).to(staging.dtype)
            right = _finish(halves[1], epilogue, token, end, feature + BLOCK).to(staging.dtype)
            _store(left, staging.index(HALF), targets, token, feature, end, L)
            if HOLDS:
                held = right, token, feature + BLOCK, end
            else:
                _store(right, staging.index(HALF), targets, token, feature + BLOCK, end, L)
            tile, count = tile + gl.num_programs(0), count + L.steps
        tile -= tiles
    if HOLDS:
        _store_held(held, staging.index(HALF), targets, L)
    tma.store_wait(0)
    if HALF == 0 and IS_SCALED:
        ping_pong_wait(HALF)


@gluon.jit(do_not_specialize=["token_count"])
def large_matmul_kernel(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    scales: BlockScales,
    epilogue: Epilogue,
    out_boxes: tma.tensor_descriptor,
    out: gl.tensor,
    offsets: gl.tensor,
    counts: gl.tensor,
    token_count: gl.int32,
    L: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program stays on its SM and computes tile after tile of 128 tokens x 256 features, matrix by matrix.

    The tensor cores limit it, at the clock that the GPU's power limit allows.
    """
    PART: gl.constexpr = FEATURES if scales is None else BLOCK
    # The copy engine, and the threads that copy scales.
    PRODUCERS: gl.constexpr = 1 if scales is None else 33
    x_tiles = make_tiles(x.dtype, (2 * STAGES, ROWS, L.step))
    weight_tiles = make_tiles(weight.dtype, (FEATURES // PART * STAGES, PART, L.step))
    staging = make_tiles(out_boxes.dtype, (2, ROWS, BLOCK))
    factors = make_vectors(gl.float32, (STAGES, TOKENS)), make_vectors(gl.float32, (STAGES, 2))
    pipeline = make_pipeline((x_tiles, weight_tiles, factors[0], factors[1]), STAGES, PRODUCERS)
    fence_async_shared()
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_multiply, (pipeline, staging, epilogue, (out_boxes, out), offsets, counts, token_count, 0, L)),
            (_multiply, (pipeline, staging, epilogue, (out_boxes, out), offsets, counts, token_count, 1, L)),
            (_copy, (pipeline, x, weight, scales, offsets, counts, token_count, L)),
        ],
        [4, 1],
        [MULTIPLY_REGISTERS, COPY_REGISTERS],
    )


def suits(x: Operand, weight: Operand, scales: BlockScales | None, out: Tensor) -> bool:
    """Dense operands that need no widening, in aligned rows, whole tiles of features and of K, and a 16-bit result.

    To the copy engine a stack of weights is one tall matrix, and no rows may overlap.
    """
    size, stack = x.dtype.itemsize, weight.arguments[0]
    tensors = [operand.arguments[0] for operand in (x, weight) if isinstance(operand.arguments[0], Tensor)]
    return (
        all(operand.load is load_dense and operand.stored_bits == 8 * size <= 16 for operand in (x, weight))
        and weight.rows % FEATURES.value == 0
        and x.depth > 0
        and min(operand.arguments[-1].row_stride for operand in (x, weight)) >= x.depth
        and (not isinstance(stack, Tensor) or stack.ndim == 2 or stack.stride(0) == weight.rows * stack.stride(1))
        and x.depth * size % STEP_BYTES.value == 0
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
    target: Target,
    segments: tuple[int, Tensor | None, Tensor | None] = (1, None, None),
) -> Launch:
    """`segments` is the number of matrices, the first token of each, and its tokens unless they reach the next."""
    (matrices, offsets, counts), step = segments, STEP_BYTES.value // x.dtype.itemsize
    rows, matrix = x.arguments, weight.arguments
    list_strides = (0 if item is None else item.stride(0) for item in (offsets, counts))
    sizes = matrices, weight.rows // FEATURES.value, step, x.depth // step
    arguments: dict[str, Any] = {
        "x": tma_descriptor(rows[0], (x.rows, x.depth), rows[-1].row_stride, (ROWS.value, step)),
        "weight": tma_descriptor(
            matrix[0],
            (matrices * weight.rows, x.depth),
            matrix[-1].row_stride,
            (FEATURES.value if scales is None else BLOCK.value, step),
        ),
        "out_boxes": tma_descriptor(out, out.shape, out.stride(0), (ROWS.value, BLOCK.value)),
        "scales": scales,
        "epilogue": epilogue,
        "out": None if offsets is None else out,
        "offsets": offsets,
        "counts": counts,
        "token_count": x.rows,
        "L": Layout(*sizes, out.stride(0), *list_strides),
    }
    tiles = ceil_div(x.rows, TOKENS.value) * (weight.rows // FEATURES.value)
    programs = target.sm_count if offsets is not None else fewest_programs(tiles, target)
    return Launch(large_matmul_kernel, (programs,), arguments)
