"""A consumer warpgroup's mainloops for a tile of any width.

`Stages.x` is the left operand, whichever that is. The right one is one or two *parts* whose widths are powers of two,
such as 128 and 32 for 160, and each part has an accumulator of its own. Fused parts are one, until `parts_of`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.cluster import exchange, rank
from infernel.device.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    mma_layout,
    ping_pong_signal,
    ping_pong_wait,
)
from infernel.gemm.sm90_gemm_device import WARPGROUP_M, halves_of

MAX_CONSUMERS = gl.constexpr(4)


@gluon.jit
def _zeros(parts: gl.tuple) -> gl.tuple:
    accs: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        accs += (_accumulator(parts[part].shape[1], parts[part].dtype),)
    return accs


@gluon.jit
def _accumulator(WIDTH: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    if DTYPE.is_int():
        # Triton has no integer WGMMA of the full width.
        return gl.zeros((WARPGROUP_M, WIDTH), gl.int32, mma_layout(128 if WIDTH > 128 else WIDTH, 8))
    else:
        return gl.zeros((WARPGROUP_M, WIDTH), gl.float32, mma_layout(WIDTH, DTYPE.primitive_bitwidth))


@gluon.jit
def _issue(
    pipeline: Pipeline, parts: gl.tuple, stage: gl.tensor, accs: gl.tuple, adds: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tuple:
    CONSUMERS: gl.constexpr = pipeline.tiles.x.shape[0] // pipeline.full.shape[0]
    left = pipeline.tiles.x.index(CONSUMERS * stage + CONSUMER)
    pending: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        right = parts[part].index(stage).permute((1, 0))
        pending += (warpgroup_mma(left, right, accs[part], use_acc=adds, is_async=True),)
    return pending


@gluon.jit
def _wait(accs: gl.tuple, STEPS_IN_FLIGHT: gl.constexpr) -> gl.tuple:
    if len(accs) == 1:
        return (warpgroup_mma_wait(STEPS_IN_FLIGHT, [accs[0]]),)
    else:
        return warpgroup_mma_wait(2 * STEPS_IN_FLIGHT, [accs[0], accs[1]])


@gluon.jit
def sum_parts(
    pipeline: Pipeline, parts: gl.tuple, count: gl.tensor, steps: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tuple:
    """One step's WGMMAs are always in flight."""
    stage = consumer_wait(pipeline, count)
    accs = _wait(_issue(pipeline, parts, stage, _zeros(parts), False, CONSUMER), 1)
    for step in range(1, steps):
        before, stage = stage, consumer_wait(pipeline, count + step)
        accs = _wait(_issue(pipeline, parts, stage, accs, True, CONSUMER), 1)
        consumer_release(pipeline, before)
    accs = _wait(accs, 0)
    consumer_release(pipeline, stage)
    return accs


@gluon.jit
def parts_of(acc: gl.tensor, REST: gl.constexpr, BITS: gl.constexpr) -> gl.tuple:
    """Of a narrowed WGMMA's accumulator: its left half, and the REST columns after that."""
    first, rest = halves_of(acc, BITS)
    for _ in gl.static_range(3):
        if rest.shape[1] > REST:
            rest = halves_of(rest, BITS)[0]
    gl.static_assert(rest.shape[1] == REST)
    return first, rest


@gluon.jit
def sum_in_pair(accs: gl.tuple, outbox: gl.tensor, BITS: gl.constexpr, CONSUMERS: gl.constexpr) -> gl.tuple:
    """The sums over both programs, of each part's left half in the first and of its right half in the second."""
    kept: gl.tuple = ()
    sent: gl.tuple = ()
    for part in gl.static_range(len(accs)):
        left, right = halves_of(accs[part], BITS)
        kept += (gl.where(rank() == 0, left, right),)
        sent += (gl.where(rank() == 0, right, left),)
    received = exchange(sent, outbox, CONSUMERS)
    sums: gl.tuple = ()
    for part in gl.static_range(len(accs)):
        sums += (kept[part] + received[part],)
    return sums


@gluon.jit
def _weight_scale(pipeline: Pipeline, stage: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([MAX_CONSUMERS], [32], [4], [0])
    scales = pipeline.tiles.weight_scales.index(stage).load(IN_EVERY_THREAD)
    return gl.sum(gl.where(gl.arange(0, MAX_CONSUMERS, IN_EVERY_THREAD) == INDEX, scales, -0.0), 0)


@gluon.jit
def _block_scale(
    pipeline: Pipeline,
    stage: gl.tensor,
    acc: gl.tensor,
    edge: gl.tensor,
    FIRST: gl.constexpr,
    CONSUMER: gl.constexpr,
    SWAP_AB: gl.constexpr,
) -> gl.tensor:
    """The product of both scales for the part from FIRST, ready to broadcast.

    A consumer's rows of the weight lie in one block. Its columns lie in two only if there are two parts, and the second
    block then starts at `edge`.
    """
    LAYOUT: gl.constexpr = acc.type.layout
    x_scales = pipeline.tiles.x_scales.index(stage)
    if SWAP_AB:
        own = x_scales.slice(FIRST, acc.shape[1]).load(gl.SliceLayout(0, LAYOUT))
        return (own * _weight_scale(pipeline, stage, CONSUMER))[None, :]
    else:
        own = x_scales.slice(CONSUMER * WARPGROUP_M, WARPGROUP_M).load(gl.SliceLayout(1, LAYOUT))
        scale = (own * _weight_scale(pipeline, stage, 0))[:, None]
        if len(pipeline.tiles.weight) > 1:
            # By sixteens, which are the same for every thread.
            column = FIRST + (gl.arange(0, acc.shape[1], gl.SliceLayout(0, LAYOUT)) & -16)
            scale = gl.where((column < edge)[None, :], scale, (own * _weight_scale(pipeline, stage, 1))[:, None])
        return scale


@gluon.jit
def _block_scales(
    pipeline: Pipeline, stage: gl.tensor, accs: gl.tuple, edge: gl.tensor, CONSUMER: gl.constexpr, SWAP_AB: gl.constexpr
) -> gl.tuple:
    scales: gl.tuple = ()
    for part in gl.static_range(len(accs)):
        scales += (_block_scale(pipeline, stage, accs[part], edge, part * accs[0].shape[1], CONSUMER, SWAP_AB),)
    return scales


@gluon.jit
def _promoted(accs: gl.tuple, blocks: gl.tuple, scales: gl.tuple) -> gl.tuple:
    sums: gl.tuple = ()
    for part in gl.static_range(len(accs)):
        sums += (accs[part] + blocks[part] * scales[part],)
    return sums


@gluon.jit
def promote_parts(
    pipeline: Pipeline,
    count: gl.tensor,
    steps: gl.tensor,
    edge: gl.tensor,
    CONSUMER: gl.constexpr,
    TILING: gl.constexpr,
) -> gl.tuple:
    """With block scales, by DeepGEMM's promotion of each step's WGMMAs to fp32."""
    CONSUMERS: gl.constexpr = pipeline.tiles.x.shape[0] // pipeline.full.shape[0]
    parts = pipeline.tiles.weight
    accs, blocks = _zeros(parts), _zeros(parts)
    # Never true. If the compiler knew that, it would give the results other registers than `blocks` has.
    adds, done = gl.num_programs(1) > 1, 0
    if TILING.pairs_steps:
        others, done = _zeros(parts), steps // 2 * 2
        for step in range(0, done, 2):
            first = consumer_wait(pipeline, count + step)
            early = _issue(pipeline, parts, first, blocks, adds, CONSUMER)
            second = consumer_wait(pipeline, count + step + 1)
            late = _issue(pipeline, parts, second, others, adds, CONSUMER)
            factors = _block_scales(pipeline, first, accs, edge, CONSUMER, TILING.swap_ab)
            blocks = _wait(early, 1)
            consumer_release(pipeline, first)
            accs = _promoted(accs, blocks, factors)
            factors = _block_scales(pipeline, second, accs, edge, CONSUMER, TILING.swap_ab)
            others = _wait(late, 0)
            consumer_release(pipeline, second)
            accs = _promoted(accs, others, factors)
    for step in range(done, steps):
        stage = consumer_wait(pipeline, count + step)
        # Side by side, all consumers would finish at once, and leave the tensor cores idle while they promote.
        if CONSUMERS > 1:
            ping_pong_wait(CONSUMER)
        pending = _issue(pipeline, parts, stage, blocks, adds, CONSUMER)
        if CONSUMERS > 1:
            ping_pong_signal(CONSUMER, CONSUMERS)
        scales = _block_scales(pipeline, stage, accs, edge, CONSUMER, TILING.swap_ab)
        blocks = _wait(pending, 0)
        consumer_release(pipeline, stage)
        accs = _promoted(accs, blocks, scales)
    return accs
