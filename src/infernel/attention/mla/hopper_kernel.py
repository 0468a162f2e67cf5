"""MLA with many heads on Hopper, in Gluon.

A tile's accumulator is too large for one warpgroup's registers. So one consumer computes the softmax and the left
half of the result, and hands its weights to a second, which computes the right half. A producer gathers pages.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.attention import hopper_device as hopper
from infernel.attention.hopper_device import WARPGROUP_M, Outputs, Sight, misaligned, row_strides, rows_of
from infernel.attention.limits import MAX_KEYS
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
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_release,
    consumer_wait,
    copy_rows,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    producer_acquire,
    producer_commit,
    producer_commit_copies,
)
from infernel.device.softmax import LOG2_E, inverse
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

HALF = gl.constexpr(256)
"""Of a latent's columns."""


class LatentTiles(NamedTuple):
    """Queries or keys."""

    halves: gl.shared_memory_descriptor
    """Two for each stage."""
    rope: gl.shared_memory_descriptor


class Handoff(NamedTuple):
    """From the left consumer to the right. After a work tile's steps comes one more, with only the final factors."""

    weights: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    """What the accumulator's rows are rescaled by."""


class SharedStorage(NamedTuple):
    query: Pipeline
    key: Pipeline
    handoff: Pipeline
    work_copies: gl.shared_memory_descriptor


@gluon.jit
def _copy_stage(pipeline: Pipeline, stage: gl.tensor, latents: gl.tensor, rope: gl.tensor, used: gl.tensor) -> None:
    halves, rope_tiles = pipeline.tiles
    copy_rows(rope_tiles.index(stage), rope, used)
    for half in gl.static_range(2):
        copy_rows(halves.index(2 * stage + half), latents + half * HALF, used)
    producer_commit_copies(pipeline, stage)


@gluon.jit
def _pass_work(shared: SharedStorage, taken: gl.tensor, work: gl.tensor) -> gl.tensor:
    stage = producer_acquire(shared.query, taken)
    hopper.copy_work(shared.work_copies.index(stage), work)
    return stage


@gluon.jit
def _producer(
    shared: SharedStorage,
    inputs: gl.tuple,
    work_list: gl.tensor,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    PAGES: gl.constexpr,
    ROPE_PAGES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    ROPE_HEAD_STRIDE: gl.constexpr,
) -> None:
    """Takes work tiles until none is left, and gathers their queries and pages into the pipelines."""
    queries, keys = shared.query, shared.key
    query, query_stride, rope_query, rope_query_stride, cache, rope_cache, block_table, table_row_stride = inputs
    work, taken, count = hopper.first_work(work_list, SIZE), 0, 0
    while gl.load(work + LAST_PAIR) > 0:
        pages, end = block_table + gl.load(work + SEQUENCE) * table_row_stride, gl.load(work + END)
        step, steps = hopper.count_steps(gl.load(work + START), end, SPEC)
        block = hopper.load_blocks(pages, step, end, PAGES.page_size, SPEC)
        pair = gl.load(work + FIRST_PAIR) + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LINES))
        token, head = tokens_and_heads(gl.load(work + FIRST_ROW), pair, 0, SPEC)
        rows = hopper.rows_at(query, token, head, query_stride, HEAD_STRIDES.query, 8)
        rope_rows = hopper.rows_at(rope_query, token, head, rope_query_stride, ROPE_HEAD_STRIDE, 8)
        is_row = pair < gl.load(work + LAST_PAIR)
        _copy_stage(queries, _pass_work(shared, taken, work), rows, rope_rows, is_row)
        for back in range(steps):
            latents, used = hopper.cached_rows(cache, block, step - back, end, PAGES)
            rope_keys, used = hopper.cached_rows(rope_cache + SPEC.rope_offset, block, step - back, end, ROPE_PAGES)
            _copy_stage(keys, producer_acquire(keys, count + back), latents, rope_keys, used)
            block = hopper.load_blocks(pages, gl.maximum(step - back - 1, 0), end, PAGES.page_size, SPEC)
        work, taken, count = hopper.next_work(work_list, SIZE), taken + 1, count + steps
    producer_commit_copies(queries, _pass_work(shared, taken, work))
    finish_copies()


@gluon.jit
def _step(
    state: gl.tuple,
    shared: SharedStorage,
    key_count: gl.tensor,
    handoff_count: gl.tensor,
    gain: gl.tensor,
    sight: Sight,
    step: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tuple:
    queries, keys, handoffs, _ = shared
    row_max, row_sum, acc = state
    stage = consumer_wait(keys, key_count)
    left, right = keys.tiles.halves.index(2 * stage), keys.tiles.halves.index(2 * stage + 1)
    rope_keys = keys.tiles.rope.index(stage)
    BLOCK_N: gl.constexpr = left.shape[0]
    unused = gl.zeros((WARPGROUP_M, BLOCK_N), gl.float32, mma_layout(BLOCK_N))
    qk = warpgroup_mma(queries.tiles.rope.index(0), rope_keys.permute((1, 0)), unused, use_acc=False, is_async=True)
    qk = warpgroup_mma(queries.tiles.halves.index(0), left.permute((1, 0)), qk, is_async=True)
    qk = warpgroup_mma(queries.tiles.halves.index(1), right.permute((1, 0)), qk, is_async=True)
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
    consumer_release(keys, stage)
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
    queries, _, handoffs, work_copies = shared
    taken, count = 0, 0
    stage = consumer_wait(queries, taken)
    while hopper.read(work_copies.index(stage), LAST_PAIR) > 0:
        work = work_copies.index(stage)
        step, steps = hopper.count_steps(hopper.read(work, START), hopper.read(work, END), SPEC)
        sight = hopper.sight_of(work, 0, SPEC)
        row_max, row_sum = hopper.no_keys_yet(SPEC)
        state = row_max, row_sum, gl.zeros((WARPGROUP_M, HALF), gl.float32, mma_layout(HALF))
        for back in range(steps):
            state = _step(state, shared, count + back, count + back + taken, gain, sight, step - back, SPEC)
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
    queries, keys, handoffs, work_copies = shared
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(HALF))
    taken, count = 0, 0
    stage = consumer_wait(queries, taken)
    while hopper.read(work_copies.index(stage), LAST_PAIR) > 0:
        work = work_copies.index(stage)
        steps = hopper.count_steps(hopper.read(work, START), hopper.read(work, END), SPEC)[1]
        acc = gl.zeros((WARPGROUP_M, HALF), gl.float32, mma_layout(HALF))
        for tile in range(count, count + steps):
            key_stage, slot = consumer_wait(keys, tile), consumer_wait(handoffs, tile + taken)
            operand = handoffs.tiles.weights.index(slot).load(gl.DotOperandLayout(0, mma_layout(HALF), 2))
            rescale = handoffs.tiles.factors.index(slot).load(PER_ROW)
            acc = warpgroup_mma(operand, keys.tiles.halves.index(2 * key_stage + 1), hopper.scale_rows(acc, rescale))
            consumer_release(keys, key_stage)
            consumer_release(handoffs, slot)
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

    The tensor cores limit it, and they rest during the exponentials: shared memory has no room to run QK ahead.
    """
    DTYPE: gl.constexpr = query.dtype.element_ty
    STAGES: gl.constexpr = CONFIG.num_stages
    query_halves = make_tiles(DTYPE, (2, WARPGROUP_M, HALF))
    queries = make_pipeline(LatentTiles(query_halves, make_tiles(DTYPE, (1, WARPGROUP_M, SPEC.key_columns))), 1)
    key_halves = make_tiles(DTYPE, (2 * STAGES, SPEC.block_n, HALF))
    key_tiles = LatentTiles(key_halves, make_tiles(DTYPE, (STAGES, SPEC.block_n, SPEC.key_columns)))
    factors = make_vectors(gl.float32, (1, WARPGROUP_M))
    weights = make_tiles(DTYPE, (1, WARPGROUP_M, SPEC.block_n))
    handoffs = make_pipeline(Handoff(weights, factors), 1, PRODUCERS=1, CONSUMERS=1)
    shared = SharedStorage(queries, make_pipeline(key_tiles, STAGES), handoffs, make_vectors(gl.int32, (1, FIELDS)))
    inputs = query, query_stride, rope_query, rope_query_stride, cache, rope_cache, block_table, table_row_stride
    outputs = Outputs(out, out_stride, lse_stride, scratch)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_left_consumer, (shared, scale * LOG2_E, outputs, lse, SPEC, SIZE, HEAD_STRIDES)),
            (_right_consumer, (shared, outputs, SPEC, SIZE, HEAD_STRIDES)),
            (_producer, (shared, inputs, work_list, SPEC, SIZE, PAGES, ROPE_PAGES, HEAD_STRIDES, ROPE_HEAD_STRIDE)),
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


def _plan(call: MlaAttention, target: Target, config: HopperConfig) -> Plan:
    rope_query_stride, rope_head_stride = row_strides(call.rope_query, 8)
    inputs = {
        "rope_query": call.rope_query,
        "rope_query_stride": rope_query_stride,
        "cache": call.cache,
        "rope_cache": call.rope_keys,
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
    for run in list_work(call, spec, config.schedule, target.sm_count, min(call.capacity, MAX_KEYS)):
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
