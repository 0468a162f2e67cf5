"""A consumer warpgroup's mainloops for a tile of any width. `Stages.x` is the left operand, whichever that is."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.pipeline import Pipeline, consumer_release, consumer_wait, mma_layout
from infernel.gemm.sm90_gemm_device import WARPGROUP_M

MAX_CONSUMERS = gl.constexpr(4)


@gluon.jit
def _issue(pipeline: Pipeline, stage: gl.tensor, acc: gl.tensor, adds: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    CONSUMERS: gl.constexpr = pipeline.tiles.x.shape[0] // pipeline.full.shape[0]
    left, right = pipeline.tiles.x.index(CONSUMERS * stage + CONSUMER), pipeline.tiles.weight.index(stage)
    return warpgroup_mma(left, right.permute((1, 0)), acc, use_acc=adds, is_async=True)


@gluon.jit
def summing_mainloop(pipeline: Pipeline, count: gl.tensor, steps: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """One WGMMA is always in flight."""
    WIDTH: gl.constexpr = pipeline.tiles.weight.shape[1]
    BITS: gl.constexpr = pipeline.tiles.x.dtype.primitive_bitwidth
    if pipeline.tiles.x.dtype.is_int():
        # Triton has no integer WGMMA of the full width.
        acc = gl.zeros((WARPGROUP_M, WIDTH), gl.int32, mma_layout(128 if WIDTH > 128 else WIDTH, BITS))
    else:
        acc = gl.zeros((WARPGROUP_M, WIDTH), gl.float32, mma_layout(WIDTH, BITS))
    stage = consumer_wait(pipeline, count)
    acc = warpgroup_mma_wait(1, [_issue(pipeline, stage, acc, False, CONSUMER)])
    for step in range(1, steps):
        before, stage = stage, consumer_wait(pipeline, count + step)
        acc = warpgroup_mma_wait(1, [_issue(pipeline, stage, acc, True, CONSUMER)])
        consumer_release(pipeline, before)
    acc = warpgroup_mma_wait(0, [acc])
    consumer_release(pipeline, stage)
    return acc


@gluon.jit
def _block_scale(
    pipeline: Pipeline, stage: gl.tensor, CONSUMER: gl.constexpr, SWAP_AB: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """The product of both, ready to broadcast. A consumer's rows of the weight lie in one block."""
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([MAX_CONSUMERS], [32], [4], [0])
    is_own = gl.arange(0, MAX_CONSUMERS, IN_EVERY_THREAD) == CONSUMER
    weight_scale = gl.sum(gl.where(is_own, pipeline.tiles.weight_scales.index(stage).load(IN_EVERY_THREAD), 0.0), 0)
    x_scales = pipeline.tiles.x_scales.index(stage)
    if SWAP_AB:
        return (x_scales.load(gl.SliceLayout(0, LAYOUT)) * weight_scale)[None, :]
    else:
        own = x_scales.slice(CONSUMER * WARPGROUP_M, WARPGROUP_M)
        return (own.load(gl.SliceLayout(1, LAYOUT)) * weight_scale)[:, None]


@gluon.jit
def promoting_mainloop(
    pipeline: Pipeline, count: gl.tensor, steps: gl.tensor, CONSUMER: gl.constexpr, SWAP_AB: gl.constexpr
) -> gl.tensor:
    """With block scales, by DeepGEMM's promotion of each WGMMA to fp32."""
    WIDTH: gl.constexpr = pipeline.tiles.weight.shape[1]
    LAYOUT: gl.constexpr = mma_layout(WIDTH, 8)
    acc = gl.zeros((WARPGROUP_M, WIDTH), gl.float32, LAYOUT)
    block = gl.zeros((WARPGROUP_M, WIDTH), gl.float32, LAYOUT)
    for step in range(steps):
        stage = consumer_wait(pipeline, count + step)
        # Never true. If the compiler knew that, it would give the result other registers than `block`'s.
        pending = _issue(pipeline, stage, block, gl.num_programs(1) > 1, CONSUMER)
        scale = _block_scale(pipeline, stage, CONSUMER, SWAP_AB, LAYOUT)
        block = warpgroup_mma_wait(0, [pending])
        consumer_release(pipeline, stage)
        acc += block * scale
    return acc
