"""MLA with many heads on Hopper, in Gluon.

A tile's accumulator is too large for one warpgroup's registers. So one consumer computes the softmax and the left
half of the result, and hands its weights to a second, which computes the right half. A producer gathers pages.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.attention import hopper_device as hopper
from infernel.attention.hopper_device import WARPGROUP_M, Outputs, Sight, misaligned, row_strides, rows_of
from infernel.attention.mla.cache_device import pages_of
from infernel.attention.mla.op import MlaAttention
from infernel.attention.mla.spec import spec_of
from infernel.attention.mla.tuning import HOPPER_TUNING
from infernel.attention.scheduler_device import mean_queries
from infernel.attention.split_kv_kernel import merge_listed
from infernel.attention.tile_device import tokens_and_heads
from infernel.attention.tuning import HopperConfig
from infernel.attention.work_list_device import END, FIELDS, FIRST_PAIR, FIRST_ROW, LAST_PAIR, SEQUENCE, START
from infernel.attention.work_list_kernel import list_work
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    acquire_by_barrier,
    consumer_release,
    consumer_wait,
    copy_rows,
    drain_by_barrier,
    expect_bytes,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    ping_pong_signal,
    ping_pong_wait,
    producer_acquire,
    producer_commit,
    producer_commit_copies,
    release_by_barrier,
    tma_descriptor,
    tma_load,
)
from infernel.device.softmax import LOG2_E, inverse
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

HALF = gl.constexpr(256)
"""Of a latent's columns."""
SECTORS = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
"""The rows of LINES, with one address for each thread."""
LEFT_BARRIERS, RIGHT_BARRIERS = gl.constexpr(5), gl.constexpr(11)
"""The first of the named barriers on which the producer and one consumer hand over a stage."""


class Handoff(NamedTuple):
    """From the left consumer to the right. After a work tile's steps comes one more, with only the final factors."""

    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    """What the accumulator's rows are rescaled by."""


class SharedStorage(NamedTuple):
    query: Pipeline
    """Its tiles are the rotary part, the left half and the right half."""
    left: Pipeline
    """Rotary keys, and the latents' left halves."""
    right: Pipeline
    handoff: Pipeline
    work_copies: gl.shared_memory_descriptor


@gluon.jit
def _pass_work(shared: SharedStorage, taken: gl.tensor, work: gl.tensor) -> gl.tensor:
    stage = producer_acquire(shared.query, taken)
    hopper.copy_work(shared.work_copies.index(stage), work)
    return stage


@gluon.jit
def _block_of(pages: gl.tensor, step: gl.tensor, end: gl.tensor, PAGES: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Of a step's keys: just one if they share a page."""
    if PAGES.page_size % SPEC.block_n == 0:
        page = (step // (PAGES.page_size // SPEC.block_n)).to(gl.int64)
        return gl.load(pages + page * SPEC.table_stride, step * SPEC.block_n < end, 0)
    else:
        return hopper.load_blocks(pages, step, end, PAGES.page_size, SPEC)


@gluon.jit
def _box_row(block: gl.tensor, step: gl.tensor, PAGES: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    return block.to(gl.int32) * (PAGES.block_stride // PAGES.slot_stride) + step * SPEC.block_n % PAGES.page_size


@gluon.jit
def _producer(
    shared: SharedStorage,
    inputs: gl.tuple,
    boxes: gl.tuple,
    work_list: gl.tensor,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    PAGES: gl.constexpr,
    ROPE_PAGES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    ROPE_HEAD_STRIDE: gl.constexpr,
) -> None:
    """Takes work tiles until none is left, and gathers their queries and pages into the pipelines."""
    queries, lefts, rights = shared.query, shared.left, shared.right
    query, query_stride, rope_query, rope_query_stride, cache, rope_cache, block_table, table_row_stride = inputs
    work, taken, count = hopper.first_work(work_list, SIZE), 0, 0
    while gl.load(work + LAST_PAIR) > 0:
        pages, end = block_table + gl.load(work + SEQUENCE) * table_row_stride, gl.load(work + END)
        step, steps = hopper.count_steps(gl.load(work + START), end, SPEC)
        block = _block_of(pages, step, end, PAGES, SPEC)
        pair = gl.load(work + FIRST_PAIR) + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LINES))
        token, head = tokens_and_heads(gl.load(work + FIRST_ROW), pair, 0, SPEC)
        rows = hopper.rows_at(query, token, head, query_stride, HEAD_STRIDES.query, 8)
        rope_rows = hopper.rows_at(rope_query, token, head, rope_query_stride, ROPE_HEAD_STRIDE, 8)
        is_row = pair < gl.load(work + LAST_PAIR)
        _pass_work(shared, taken, work)
        sources = rope_rows, rows, rows + HALF
        for part in gl.static_range(3):
            copy_rows(queries.tiles[part].index(0), sources[part], is_row)
        producer_commit_copies(queries, 0)
        for back in range(steps):
            now = step - back
            next_block = _block_of(pages, gl.maximum(now - 1, 0), end, PAGES, SPEC)
            blocks = gl.zeros((SPEC.block_n,), gl.int32, gl.SliceLayout(1, LINES)) + block
            latents, used = hopper.cached_rows(cache, blocks, now, end, PAGES)
            # TMA cannot zero the slots past the end.
            is_whole = (now + 1) * SPEC.block_n <= end
            stage = acquire_by_barrier(lefts, count + back, LEFT_BARRIERS, 256)
            if len(boxes) > 0 and is_whole:
                landed = expect_bytes(lefts, stage, 2 * SPEC.block_n * (SPEC.key_columns + HALF))
                rope_row = _box_row(block, now, ROPE_PAGES, SPEC)
                tma_load(boxes[1], [rope_row, SPEC.rope_offset], landed, lefts.tiles[0].index(stage))
                tma_load(boxes[0], [_box_row(block, now, PAGES, SPEC), 0], landed, lefts.tiles[1].index(stage))
            else:
                rope_keys = hopper.cached_rows(rope_cache + SPEC.rope_offset, blocks, now, end, ROPE_PAGES)[0]
                copy_rows(lefts.tiles[0].index(stage), rope_keys, used)
                copy_rows(lefts.tiles[1].index(stage), latents, used)
                if len(boxes) > 0:
                    producer_commit(lefts, stage)
            producer_commit_copies(lefts, stage)
            # The right half's stage is free too late for a trip to HBM.
            prefetch(
                gl.convert_layout(latents, gl.SliceLayout(1, SECTORS), assert_trivial=True)[:, None]
                + HALF
                + gl.arange(0, 8, gl.SliceLayout(0, SECTORS))[None, :] * (HALF // 8)
            )
            stage = acquire_by_barrier(rights, count + back, RIGHT_BARRIERS, 256)
            if len(boxes) > 0 and is_whole:
                landed = expect_bytes(rights, stage, 2 * SPEC.block_n * HALF)
                tma_load(boxes[0], [_box_row(block, now, PAGES, SPEC), HALF], landed, rights.tiles.index(stage))
            else:
                copy_rows(rights.tiles.index(stage), latents + HALF, used)
                if len(boxes) > 0:
                    producer_commit(rights, stage)
            producer_commit_copies(rights, stage)
            block = next_block
        work, taken, count = hopper.next_work(work_list, SIZE), taken + 1, count + steps
    producer_commit_copies(queries, _pass_work(shared, taken, work))
    finish_copies()
    drain_by_barrier(lefts, count, LEFT_BARRIERS, 256)
    drain_by_barrier(rights, count, RIGHT_BARRIERS, 256)


@gluon.jit
def _step(
    state: gl.tuple,
    shared: SharedStorage,
    key_count: gl.tensor,
    handoff_count: gl.tensor,
    gain: gl.tensor,
    sight: Sight,
    step: gl.tensor,
    is_later: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tuple:
    queries, lefts, rights, handoffs, _ = shared
    row_max, row_sum, acc = state
    # Always 0. As a constant, it would keep the queries' 36 descriptors in registers.
    query_stage = key_count >> 31
    stage = consumer_wait(lefts, key_count)
    left = lefts.tiles[1].index(stage)
    qk = gl.zeros((WARPGROUP_M, SPEC.block_n), gl.float32, mma_layout(SPEC.block_n))
    for part in gl.static_range(2):
        keys = lefts.tiles[part].index(stage).permute((1, 0))
        qk = warpgroup_mma(queries.tiles[part].index(query_stage), keys, qk, use_acc=part > 0, is_async=True)
    right = rights.tiles.index(consumer_wait(rights, key_count))
    qk = warpgroup_mma(queries.tiles[2].index(query_stage), right.permute((1, 0)), qk, is_async=True)
    if is_later:
        ping_pong_signal(0)
    scores = warpgroup_mma_wait(0, [qk])
    weights, row_max, row_sum, rescale = hopper.online_softmax(
        hopper.masked(scores, sight, step, SPEC), row_max, row_sum, gl.zeros_like(row_max) + gain
    )
    rounded = weights.to(left.dtype)
    slot = producer_acquire(handoffs, handoff_count)
    handoffs.tiles.weights.index(slot).store(rounded)
    handoffs.tiles.factors.index(slot).store(rescale)
    producer_commit(handoffs, slot)
    operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    acc = warpgroup_mma(operand, left, hopper.scale_rows(acc, rescale))
    release_by_barrier(stage, LEFT_BARRIERS, 256)
    return row_max, row_sum, acc


@gluon.jit
def _left_consumer(
    shared: SharedStorage,
    gain: gl.tensor,
    outputs: Outputs,
    lse: gl.tensor,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    queries, _, _, handoffs, work_copies = shared
    taken, count = 0, 0
    stage = consumer_wait(queries, taken)
    while hopper.read(work_copies.index(stage), LAST_PAIR) > 0:
        work = work_copies.index(stage)
        step, steps = hopper.count_steps(hopper.read(work, START), hopper.read(work, END), SPEC)
        sight = hopper.sight_of(work, 0, SPEC)
        row_max, row_sum = hopper.no_keys_yet(SPEC)
        state = row_max, row_sum, gl.zeros((WARPGROUP_M, HALF), gl.float32, mma_layout(HALF))
        for back in range(steps):
            state = _step(state, shared, count + back, count + back + taken, gain, sight, step - back, back > 0, SPEC)
        ping_pong_signal(0)
        row_max, sums, acc = state
        row_sum = hopper.whole_sums(sums, row_max)
        factor, slot = inverse(row_sum), producer_acquire(handoffs, count + steps + taken)
        handoffs.tiles.factors.index(slot).store(factor)
        producer_commit(handoffs, slot)
        hopper.store_statistics(row_max, row_sum, work, lse, outputs, 0, SPEC, SIZE, HEAD_STRIDES)
        hopper.store_result(hopper.scale_rows(acc, factor), work, outputs, 0, 0, SPEC, SIZE, HEAD_STRIDES)
        consumer_release(queries, stage)
        taken, count = taken + 1, count + steps
        stage = consumer_wait(queries, taken)


@gluon.jit
def _right_consumer(
    shared: SharedStorage, outputs: Outputs, SPEC: gl.constexpr, SIZE: gl.constexpr, HEAD_STRIDES: gl.constexpr
) -> None:
    queries, _, rights, handoffs, work_copies = shared
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(HALF))
    taken, count = 0, 0
    stage = consumer_wait(queries, taken)
    while hopper.read(work_copies.index(stage), LAST_PAIR) > 0:
        work = work_copies.index(stage)
        steps = hopper.count_steps(hopper.read(work, START), hopper.read(work, END), SPEC)[1]
        acc = gl.zeros((WARPGROUP_M, HALF), gl.float32, mma_layout(HALF))
        for tile in range(count, count + steps):
            key_stage, slot = consumer_wait(rights, tile), consumer_wait(handoffs, tile + taken)
            operand = handoffs.tiles.weights.index(slot).load(gl.DotOperandLayout(0, mma_layout(HALF), 2))
            acc = hopper.scale_rows(acc, handoffs.tiles.factors.index(slot).load(PER_ROW))
            ping_pong_wait(1)
            pv = warpgroup_mma(operand, rights.tiles.index(key_stage), acc, is_async=True)
            consumer_release(handoffs, slot)
            acc, operand = warpgroup_mma_wait(0, [pv, operand])
            release_by_barrier(key_stage, RIGHT_BARRIERS, 256)
        last_slot = consumer_wait(handoffs, count + steps + taken)
        result = hopper.scale_rows(acc, handoffs.tiles.factors.index(last_slot).load(PER_ROW))
        hopper.store_result(result, work, outputs, 0, HALF, SPEC, SIZE, HEAD_STRIDES)
        consumer_release(handoffs, last_slot)
        consumer_release(queries, stage)
        taken, count = taken + 1, count + steps
        stage = consumer_wait(queries, taken)


@gluon.jit(do_not_specialize=["query_stride", "rope_query_stride", "out_stride", "lse_stride", "table_row_stride"])
def hopper_mla_kernel(
    query: gl.tensor,
    rope_query: gl.tensor,
    cache: gl.tensor,
    rope_cache: gl.tensor,
    latent_box: gl.tensor,
    rope_box: gl.tensor,
    block_table: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scratch: gl.tensor,
    work_list: gl.tensor,
    scale: gl.float32,
    query_stride: gl.int64,
    rope_query_stride: gl.int64,
    out_stride: gl.int64,
    lse_stride: gl.int64,
    table_row_stride: gl.int64,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    CONFIG: gl.constexpr,
    PAGES: gl.constexpr,
    ROPE_PAGES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    ROPE_HEAD_STRIDE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A persistent program. Each of its work tiles is 64 (token, head) pairs over one split of the keys.

    The tensor cores limit it. Shared memory has no room to run QK ahead, so it is the right half's GEMM of the step
    before that keeps them busy during the exponentials.
    """
    DTYPE: gl.constexpr = query.dtype.element_ty
    STAGES: gl.constexpr = CONFIG.num_stages
    rope_query_tile = make_tiles(DTYPE, (1, WARPGROUP_M, SPEC.key_columns))
    query_tiles = rope_query_tile, make_tiles(DTYPE, (1, WARPGROUP_M, HALF)), make_tiles(DTYPE, (1, WARPGROUP_M, HALF))
    rope_tiles = make_tiles(DTYPE, (STAGES, SPEC.block_n, SPEC.key_columns))
    boxes = () if latent_box is None else (latent_box, rope_box)
    COPIERS: gl.constexpr = 128 if latent_box is None else 129
    lefts = make_pipeline((rope_tiles, make_tiles(DTYPE, (STAGES, SPEC.block_n, HALF))), STAGES, COPIERS, CONSUMERS=0)
    rights = make_pipeline(make_tiles(DTYPE, (STAGES, SPEC.block_n, HALF)), STAGES, COPIERS, CONSUMERS=0)
    factors = make_vectors(gl.float32, (1, WARPGROUP_M))
    weights = make_tiles(DTYPE, (1, WARPGROUP_M, SPEC.block_n))
    handoffs = make_pipeline(Handoff(weights, factors), 1, PRODUCERS=1, CONSUMERS=1)
    shared = SharedStorage(make_pipeline(query_tiles, 1), lefts, rights, handoffs, make_vectors(gl.int32, (1, FIELDS)))
    inputs = query, query_stride, rope_query, rope_query_stride, cache, rope_cache, block_table, table_row_stride
    outputs = Outputs(out, out_stride, lse_stride, scratch)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_left_consumer, (shared, scale * LOG2_E, outputs, lse, SPEC, SIZE, HEAD_STRIDES)),
            (_right_consumer, (shared, outputs, SPEC, SIZE, HEAD_STRIDES)),
            (
                _producer,
                (shared, inputs, boxes, work_list, SPEC, SIZE, PAGES, ROPE_PAGES, HEAD_STRIDES, ROPE_HEAD_STRIDE),
            ),
        ],
        [4, 4],
        [CONFIG.consumer_registers, CONFIG.producer_registers],
    )


def _declines(call: MlaAttention, target: Target) -> str | None:
    if (call.query.shape[2], call.rope_query.shape[2]) != (512, 64):
        return "query and rope_query lack DeepSeek's sizes, 512 and 64"
    if call.softcap is not None:
        return "it takes no softcap"
    if not call.scale > 0:
        return "scale is not positive"
    return misaligned(
        2, query=call.query, rope_query=call.rope_query, cache=call.cache, rope_cache=call.rope_cache, out=call.out
    )


def _defers(call: MlaAttention, target: Target) -> str | None:
    min_rows = HOPPER_TUNING[target].min_rows
    if mean_queries(call) * call.query.shape[1] < min_rows:
        return f"query has fewer than {min_rows} (token, head) pairs for each sequence"
    return None


def _configure(call: MlaAttention, target: Target) -> HopperConfig:
    return HOPPER_TUNING[target].config


def _boxes(call: MlaAttention, config: HopperConfig) -> dict[str, Any]:
    """TMA loads whole steps from large pages, which pays only for a whole tile of heads."""
    boxes, fills_tile = {}, call.query.shape[1] >= WARPGROUP_M.value
    for name, cache, width in ("latent_box", call.cache, HALF.value), ("rope_box", call.rope_keys, 64):
        matrix = hopper.slot_matrix(cache.unsqueeze(2))
        if matrix is None or cache.shape[1] % config.block_n or not fills_tile:
            return {"latent_box": None, "rope_box": None}
        boxes[name] = tma_descriptor(cache, *matrix, (config.block_n, width))
    return boxes


def _plan(call: MlaAttention, target: Target, config: HopperConfig) -> Plan:
    rope_query_stride, rope_head_stride = row_strides(call.rope_query, 8)
    inputs = {
        "rope_query": call.rope_query,
        "rope_query_stride": rope_query_stride,
        "cache": call.cache,
        "rope_cache": call.rope_keys,
        **_boxes(call, config),
        "scale": call.scale,
        "block_table": call.block_table,
        "table_row_stride": call.block_table.stride(0),
        "CONFIG": config,
        **rows_of(call),
        "PAGES": pages_of(call.cache).layout,
        "ROPE_PAGES": pages_of(call.rope_keys).layout,
        "ROPE_HEAD_STRIDE": rope_head_stride,
    }
    spec = spec_of(call, WARPGROUP_M.value, config.block_n, target)
    launches = []
    for run in list_work(call, spec, config.schedule, target.sm_count):
        attend = Launch(hopper_mla_kernel, (target.sm_count,), run.shared | inputs)
        launches += [*run.listing, attend, merge_listed(call, run.shared, config.schedule, target)]
    return launches


HOPPER = Variant(
    name="hopper",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=_declines,
    defers=_defers,
    configure=_configure,
    plan=_plan,
)
