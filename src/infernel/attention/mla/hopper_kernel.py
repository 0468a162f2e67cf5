"""MLA with many heads on Hopper, in Gluon.

A tile's result is too large for one warpgroup's registers. So one scores the keys and mixes the left half of the
latents, and passes its weights to a second, which mixes the right half. A third gathers pages.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.attention import jobs_device as job
from infernel.attention.jobs_device import ROWS
from infernel.attention.jobs_kernel import (
    END,
    FIELDS,
    FIRST_PAIR,
    FIRST_ROW,
    LAST_PAIR,
    SEQUENCE,
    START,
    plan_jobs,
    row_strides,
)
from infernel.attention.mla.op import MlaAttention
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_release,
    consumer_wait,
    copy_rows,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    producer_acquire,
    producer_commit,
    producer_commit_copies,
)
from infernel.device.softmax import LOG2_E
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target

HALF = gl.constexpr(256)
"""Of a latent's columns."""
STAGES = gl.constexpr(2)
# The scoring warpgroup has the rest of the SM's registers.
MIX_REGISTERS, GATHER_REGISTERS = gl.constexpr(192), gl.constexpr(80)


@gluon.jit
def _copy_stage(pipeline: Pipeline, stage: gl.tensor, latents: gl.tensor, rope: gl.tensor, used: gl.tensor) -> None:
    """Queries and keys alike are `(halves, rotary parts)`."""
    halves, rope_tiles = pipeline.tiles
    copy_rows(rope_tiles.index(stage), rope, used)
    for half in gl.static_range(2):
        copy_rows(halves.index(2 * stage + half), latents + half * HALF, used)
    producer_commit_copies(pipeline, stage)


@gluon.jit
def _gather(
    shared: gl.tuple,
    sources: gl.tuple,
    job_list: gl.tuple,
    S: gl.constexpr,
    PAGES: gl.constexpr,
    ROPE_PAGES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    ROPE_HEAD_STRIDE: gl.constexpr,
) -> None:
    """Draws jobs until none is left, and fills the pipelines for them."""
    queries, keys, _, notes = shared
    query, query_stride, rope_query, rope_query_stride, cache, rope_cache, block_table, table_row_stride = sources
    jobs, tickets, last_job = job_list
    fields, drawn, count = job.first_job(jobs, last_job), 0, 0
    while gl.load(fields + LAST_PAIR) > 0:
        pages, end = block_table + gl.load(fields + SEQUENCE) * table_row_stride, gl.load(fields + END)
        step, steps = job.count_steps(gl.load(fields + START), end, S)
        block = job.load_blocks(pages, step, end, PAGES.page_size, S)
        pair = gl.load(fields + FIRST_PAIR) + gl.arange(0, ROWS, gl.SliceLayout(1, LINES))
        token, head = job.tokens_and_heads(gl.load(fields + FIRST_ROW), pair, 0, S)
        rows = job.rows_at(query, token, head, query_stride, HEAD_STRIDES.query, 8)
        rope_rows = job.rows_at(rope_query, token, head, rope_query_stride, ROPE_HEAD_STRIDE, 8)
        is_row = pair < gl.load(fields + LAST_PAIR)
        _copy_stage(queries, job.begin_job(queries, notes, drawn, fields), rows, rope_rows, is_row)
        for back in range(steps):
            latents, used = job.cached_rows(cache, block, step - back, end, PAGES)
            rope_keys, used = job.cached_rows(rope_cache + S.rope_offset, block, step - back, end, ROPE_PAGES)
            _copy_stage(keys, producer_acquire(keys, count + back), latents, rope_keys, used)
            block = job.load_blocks(pages, gl.maximum(step - back - 1, 0), end, PAGES.page_size, S)
        fields, drawn, count = job.next_job(jobs, tickets, last_job), drawn + 1, count + steps
    job.end_jobs(queries, notes, drawn, fields)


@gluon.jit
def _step(state: gl.tuple, shared: gl.tuple, counts: gl.tuple, gain: gl.tensor, limit: gl.tensor) -> gl.tuple:
    """`counts` numbers the key tile, and the message to the right half."""
    queries, keys, messages, _ = shared
    peak, total, mixed = state
    stage = consumer_wait(keys, counts[0])
    left, right, rope_keys = keys[0][0].index(2 * stage), keys[0][0].index(2 * stage + 1), keys[0][1].index(stage)
    KEYS: gl.constexpr = left.shape[0]
    unused = gl.zeros((ROWS, KEYS), gl.float32, mma_layout(KEYS))
    scoring = warpgroup_mma(queries[0][1].index(0), rope_keys.permute((1, 0)), unused, use_acc=False, is_async=True)
    scoring = warpgroup_mma(queries[0][0].index(0), left.permute((1, 0)), scoring, is_async=True)
    scoring = warpgroup_mma(queries[0][0].index(1), right.permute((1, 0)), scoring, is_async=True)
    weights, peak, total, decay = job.weigh(warpgroup_mma_wait(0, [scoring]), peak, total, gain, limit)
    rounded = weights.to(left.dtype)
    slot = producer_acquire(messages, counts[1])
    messages[0][0].index(slot).store(rounded)
    messages[0][1].index(slot).store(decay)
    producer_commit(messages, slot)
    operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, mixed.type.layout, 2), assert_trivial=True)
    mixed = warpgroup_mma(operand, left, job.scale_rows(mixed, decay))
    consumer_release(keys, stage)
    return peak, total, mixed


@gluon.jit
def _score_and_mix_left(
    shared: gl.tuple,
    gain: gl.tensor,
    targets: gl.tuple,
    lse: gl.tensor,
    S: gl.constexpr,
    W: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """A message holds weights and the rows' decays. After each job's comes one more, with the final factors."""
    queries, _, messages, notes = shared
    out, out_stride, lse_stride, scratch = targets
    drawn, count = 0, 0
    stage = consumer_wait(queries, drawn)
    while job.read(notes.index(stage), LAST_PAIR) > 0:
        note = notes.index(stage)
        steps, masked_steps, limit = job.plan_walk(note, 0, S)
        peak, total = job.no_keys_yet(S)
        state = peak, total, gl.zeros((ROWS, HALF), gl.float32, mma_layout(HALF))
        for back in range(masked_steps):
            state = _step(state, shared, (count + back, count + back + drawn), gain, limit + back * S.keys)
        for back in range(masked_steps, steps):
            state = _step(state, shared, (count + back, count + back + drawn), gain, None)
        peak, total, mixed = state
        factor, slot = job.inverse(total), producer_acquire(messages, count + steps + drawn)
        messages[0][1].index(slot).store(factor)
        producer_commit(messages, slot)
        job.store_statistics(peak, total, note, lse, lse_stride, scratch, 0, S, W, HEAD_STRIDES)
        result, staging = job.scale_rows(mixed, factor), queries[0][0].index(0)
        job.store_result(result, note, staging, out, out_stride, scratch, 0, 0, S, W, HEAD_STRIDES)
        consumer_release(queries, stage)
        drawn, count = drawn + 1, count + steps
        stage = consumer_wait(queries, drawn)


@gluon.jit
def _mix_right(
    shared: gl.tuple, targets: gl.tuple, S: gl.constexpr, W: gl.constexpr, HEAD_STRIDES: gl.constexpr
) -> None:
    queries, keys, messages, notes = shared
    out, out_stride, _, scratch = targets
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(HALF))
    drawn, count = 0, 0
    stage = consumer_wait(queries, drawn)
    while job.read(notes.index(stage), LAST_PAIR) > 0:
        note = notes.index(stage)
        steps = job.count_steps(job.read(note, START), job.read(note, END), S)[1]
        mixed = gl.zeros((ROWS, HALF), gl.float32, mma_layout(HALF))
        for tile in range(count, count + steps):
            key_stage, slot = consumer_wait(keys, tile), consumer_wait(messages, tile + drawn)
            operand = messages[0][0].index(slot).load(gl.DotOperandLayout(0, mma_layout(HALF), 2))
            decay = messages[0][1].index(slot).load(PER_ROW)
            mixed = warpgroup_mma(operand, keys[0][0].index(2 * key_stage + 1), job.scale_rows(mixed, decay))
            consumer_release(keys, key_stage)
            consumer_release(messages, slot)
        last_slot = consumer_wait(messages, count + steps + drawn)
        result, staging = job.scale_rows(mixed, messages[0][1].index(last_slot).load(PER_ROW)), queries[0][0].index(1)
        job.store_result(result, note, staging, out, out_stride, scratch, 0, HALF, S, W, HEAD_STRIDES)
        consumer_release(messages, last_slot)
        consumer_release(queries, stage)
        drawn, count = drawn + 1, count + steps
        stage = consumer_wait(queries, drawn)


@gluon.jit(
    do_not_specialize=["query_stride", "rope_query_stride", "out_stride", "lse_stride", "table_row_stride", "last_job"]
)
def wide_mla_kernel(
    query: gl.tensor,
    rope_query: gl.tensor,
    cache: gl.tensor,
    rope_cache: gl.tensor,
    block_table: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scratch: gl.tensor,
    jobs: gl.tensor,
    tickets: gl.tensor,
    scale: gl.float32,
    query_stride: gl.int64,
    rope_query_stride: gl.int64,
    out_stride: gl.int64,
    lse_stride: gl.int64,
    table_row_stride: gl.int64,
    last_job: gl.int32,
    S: gl.constexpr,
    W: gl.constexpr,
    PAGES: gl.constexpr,
    ROPE_PAGES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    ROPE_HEAD_STRIDE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program stays on its SM and does job after job: 64 (token, head) pairs over one split of the keys.

    The tensor cores limit it, and they rest during the exponentials: shared memory has no room to score ahead.
    """
    DTYPE: gl.constexpr = query.dtype.element_ty
    queries = make_pipeline((make_tiles(DTYPE, (2, ROWS, HALF)), make_tiles(DTYPE, (1, ROWS, S.key_columns))), 1)
    key_tiles = make_tiles(DTYPE, (2 * STAGES, S.keys, HALF)), make_tiles(DTYPE, (STAGES, S.keys, S.key_columns))
    factors = make_vectors(gl.float32, (1, ROWS))
    messages = make_pipeline((make_tiles(DTYPE, (1, ROWS, S.keys)), factors), 1, PRODUCERS=1, CONSUMERS=1)
    shared = queries, make_pipeline(key_tiles, STAGES), messages, make_vectors(gl.int32, (1, FIELDS))
    sources = query, query_stride, rope_query, rope_query_stride, cache, rope_cache, block_table, table_row_stride
    targets, job_list = (out, out_stride, lse_stride, scratch), (jobs, tickets, last_job)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_score_and_mix_left, (shared, scale * LOG2_E, targets, lse, S, W, HEAD_STRIDES)),
            (_mix_right, (shared, targets, S, W, HEAD_STRIDES)),
            (_gather, (shared, sources, job_list, S, PAGES, ROPE_PAGES, HEAD_STRIDES, ROPE_HEAD_STRIDE)),
        ],
        [4, 4],
        [MIX_REGISTERS, GATHER_REGISTERS],
    )


def plan(call: MlaAttention, arguments: dict[str, Any], programs: int, target: Target) -> Plan:
    """In place of a launch of the portable kernel with those arguments and that many programs."""
    rope_query_stride, rope_head_stride = row_strides(call.rope_query, 8)
    own = {
        "rope_query": call.rope_query,
        "rope_query_stride": rope_query_stride,
        "ROPE_HEAD_STRIDE": rope_head_stride,
        "cache": arguments["cache"].pointer,
        "PAGES": arguments["cache"].layout,
        "rope_cache": arguments["rope_cache"].pointer,
        "ROPE_PAGES": arguments["rope_cache"].layout,
    }
    return plan_jobs(wide_mla_kernel, arguments | own, call, programs, target)
