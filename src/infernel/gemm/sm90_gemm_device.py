"""What a consumer warpgroup of `sm90_gemm_kernel` does with its half of a tile: the mainloops, and the TMA store."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from infernel.device.operands import Window
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_release,
    consumer_wait,
    mma_layout,
    ping_pong_signal,
    ping_pong_wait,
    synchronize,
    tma_store,
)
from infernel.gemm import sm90_cost
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue
from infernel.gemm.mainloop_device import SCALE_BLOCK

BLOCK_M, BLOCK_N = gl.constexpr(sm90_cost.WIDE_M), gl.constexpr(sm90_cost.WIDE_N)
BLOCK_K_BYTES, WARPGROUP_M = gl.constexpr(sm90_cost.STEP_BYTES), gl.constexpr(sm90_cost.WARPGROUP_M)
HALF_N = SCALE_BLOCK
"""A tile is scaled and stored in two halves along N."""


class Stages(NamedTuple):
    x: gl.shared_memory_descriptor
    """A tile for each consumer to a stage."""
    weight: gl.shared_memory_descriptor
    """With block scales, two halves to a stage."""
    x_scales: gl.shared_memory_descriptor
    weight_scales: gl.shared_memory_descriptor


class Output(NamedTuple):
    descriptor: tma.tensor_descriptor
    pointer: gl.tensor
    """For a tile that would reach another matrix's rows. None if there is one matrix."""


class Held(NamedTuple):
    """Half of a result, which is yet to be stored."""

    result: gl.tensor
    first_m: gl.tensor
    first_n: gl.tensor
    end: gl.tensor
    """Of its matrix's rows, or 0 if nothing is held."""


@gluon.jit
def finish_half(
    acc: gl.tensor, epilogue: Epilogue, first_m: gl.tensor, end: gl.tensor, first_n: gl.tensor
) -> gl.tensor:
    row = first_m + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, acc.type.layout))
    column = gl.arange(0, HALF_N, gl.SliceLayout(0, acc.type.layout))
    return apply_epilogue(acc, epilogue, Window(0, row, row < end, 0), Window(0, first_n + column, column < HALF_N, 0))


@gluon.jit
def store_half(
    result: gl.tensor,
    staging: gl.shared_memory_descriptor,
    output: Output,
    first_m: gl.tensor,
    first_n: gl.tensor,
    end: gl.tensor,
    LAYOUT: gl.constexpr,
) -> None:
    """TMA takes it from `staging`, unless that would write the rows of another matrix."""
    tma.store_wait(0)
    synchronize()
    staging.store(result)
    if output.pointer is None or end - first_m >= WARPGROUP_M:
        fence_async_shared()
        synchronize()
        tma_store(output.descriptor, [first_m, first_n], staging)
    else:
        row = gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LINES))
        column = gl.arange(0, HALF_N, gl.SliceLayout(0, LINES))
        lines = output.pointer + (first_m + row).to(gl.int64) * LAYOUT.out_stride + first_n
        gl.store(lines[:, None] + column[None, :], staging.load(LINES), (row < end - first_m)[:, None])


@gluon.jit
def store_held(held: Held, staging: gl.shared_memory_descriptor, output: Output, LAYOUT: gl.constexpr) -> None:
    """Where registers allow, a result's right half is held until the left has gone, so that nothing waits for that."""
    result, first_m, first_n, end = held
    if end > 0:
        store_half(result, staging, output, first_m, first_n, end, LAYOUT)


@gluon.jit
def dense_mainloop(
    pipeline: Pipeline,
    count: gl.tensor,
    held: Held,
    staging: gl.shared_memory_descriptor,
    output: Output,
    CONSUMER: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """A tile's two halves along N. One WGMMA is always in flight."""
    x_tiles, weight_tiles = pipeline.tiles.x, pipeline.tiles.weight
    BITS: gl.constexpr = x_tiles.dtype.primitive_bitwidth
    if x_tiles.dtype.is_int():
        # Triton has no integer WGMMA of the full width.
        acc = gl.zeros((WARPGROUP_M, BLOCK_N), gl.int32, mma_layout(HALF_N, BITS))
    else:
        acc = gl.zeros((WARPGROUP_M, BLOCK_N), gl.float32, mma_layout(BLOCK_N, BITS))
    stage = consumer_wait(pipeline, count)
    x, weight = x_tiles.index(2 * stage + CONSUMER), weight_tiles.index(stage).permute((1, 0))
    acc = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, acc, use_acc=False, is_async=True)])
    for step in range(1, LAYOUT.steps):
        before, stage = stage, consumer_wait(pipeline, count + step)
        x, weight = x_tiles.index(2 * stage + CONSUMER), weight_tiles.index(stage).permute((1, 0))
        acc = warpgroup_mma_wait(1, [warpgroup_mma(x, weight, acc, is_async=True)])
        consumer_release(pipeline, before)
        if step == LAYOUT.steps // 2:
            store_held(held, staging, output, LAYOUT)
    acc = warpgroup_mma_wait(0, [acc])
    consumer_release(pipeline, stage)
    return halves_of(acc, BITS)


@gluon.jit
def halves_of(acc: gl.tensor, BITS: gl.constexpr) -> gl.tuple:
    """An accumulator's left and right columns. It moves nothing."""
    LAYOUT: gl.constexpr = mma_layout(acc.shape[1] // 2, BITS)
    left, right = acc.reshape(WARPGROUP_M, 2, acc.shape[1] // 2).permute(0, 2, 1).split()
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def _issue_block(
    pipeline: Pipeline, stage: gl.tensor, block: gl.tensor, SIDE: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tensor:
    """The result replaces `block`. If the compiler knew that, it would give it other registers, and spill."""
    x = pipeline.tiles.x.index(2 * stage + CONSUMER)
    weight = pipeline.tiles.weight.index(2 * stage + SIDE).permute((1, 0))
    ping_pong_wait(CONSUMER)
    pending = warpgroup_mma(x, weight, block, use_acc=gl.num_programs(1) > 1, is_async=True)
    ping_pong_signal(CONSUMER)
    return pending


@gluon.jit
def block_scaled_mainloop(
    pipeline: Pipeline, count: gl.tensor, CONSUMER: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Likewise, with DeepGEMM's promotion of each WGMMA to fp32. Meanwhile the other consumer has the tensor cores."""
    x_scales, weight_scales = pipeline.tiles.x_scales, pipeline.tiles.weight_scales
    ACC_LAYOUT: gl.constexpr = mma_layout(HALF_N, 8)
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    zeros = gl.zeros((WARPGROUP_M, HALF_N), gl.float32, ACC_LAYOUT)
    left, right, block = zeros, zeros, zeros
    consumer_wait(pipeline, count)
    for step in range(LAYOUT.steps):
        stage = (count + step) % pipeline.full.shape[0]
        pending = _issue_block(pipeline, stage, block, 0, CONSUMER)
        x_scale = x_scales.index(stage).slice(CONSUMER * WARPGROUP_M, WARPGROUP_M).load(gl.SliceLayout(1, ACC_LAYOUT))
        scales, is_left = weight_scales.index(stage).load(IN_EVERY_THREAD), gl.arange(0, 2, IN_EVERY_THREAD) == 0
        left_scale = x_scale * gl.sum(gl.where(is_left, scales, 0.0), 0)
        right_scale = x_scale * gl.sum(gl.where(is_left, 0.0, scales), 0)
        block = warpgroup_mma_wait(0, [pending])
        left += block * left_scale[:, None]
        pending = _issue_block(pipeline, stage, block, 1, CONSUMER)
        consumer_wait(pipeline, count + gl.minimum(step + 1, LAYOUT.steps - 1))
        block = warpgroup_mma_wait(0, [pending])
        consumer_release(pipeline, stage)
        right += block * right_scale[:, None]
    return left, right
