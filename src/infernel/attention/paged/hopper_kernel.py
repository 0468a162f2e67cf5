"""Prefill on Hopper, in Gluon: one warpgroup gathers pages while two take turns on the tensor cores."""

from dataclasses import dataclass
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
    TAG,
    plan_jobs,
)
from infernel.attention.paged.op import PagedAttention
from infernel.device.paged_cache import Geometry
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
    ping_pong_signal,
    ping_pong_wait,
    producer_acquire,
    producer_commit_copies,
)
from infernel.device.softmax import LOG2_E
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target

# With two attending warpgroups, these add up to an SM's registers.
ATTEND_REGISTERS, GATHER_REGISTERS = gl.constexpr(216), gl.constexpr(72)


@dataclass(frozen=True)
class Layout:
    keys: Geometry
    values: Geometry
    stages: int


@gluon.jit
def _gather_tile(
    pipeline: Pipeline,
    count: gl.tensor,
    cache: gl.tensor,
    block: gl.tensor,
    step: gl.tensor,
    end: gl.tensor,
    G: gl.constexpr,
) -> None:
    rows, used = job.cached_rows(cache, block, step, end, G)
    stage = producer_acquire(pipeline, count)
    copy_rows(pipeline.tiles.index(stage), rows, used)
    producer_commit_copies(pipeline, stage)


@gluon.jit
def _gather(
    shared: gl.tuple,
    sources: gl.tuple,
    job_list: gl.tuple,
    S: gl.constexpr,
    L: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """Draws jobs until none is left, and fills the pipelines for them."""
    queries, keys, values, notes = shared
    query, query_stride, key_cache, value_cache, block_table, table_row_stride = sources
    jobs, tickets, last_job = job_list
    fields, drawn, count = job.first_job(jobs, last_job), 0, 0
    while gl.load(fields + LAST_PAIR) > 0:
        group, first_row = gl.load(fields + TAG) // 2 % S.groups, gl.load(fields + FIRST_ROW)
        first_pair, last_pair = gl.load(fields + FIRST_PAIR), gl.load(fields + LAST_PAIR)
        pages, end = block_table + gl.load(fields + SEQUENCE) * table_row_stride, gl.load(fields + END)
        step, steps = job.count_steps(gl.load(fields + START), end, S)
        block = job.load_blocks(pages, step, end, L.keys.page_size, S)
        stage = job.begin_job(queries, notes, drawn, fields)
        for half in gl.static_range(2):
            pair = first_pair + half * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LINES))
            token, head = job.tokens_and_heads(first_row, pair, group, S)
            rows = job.rows_at(query, token, head, query_stride, HEAD_STRIDES.query, 8)
            copy_rows(queries[0].index(2 * stage + half), rows, pair < last_pair)
        producer_commit_copies(queries, stage)
        key_head = key_cache + group.to(gl.int64) * L.keys.head_stride
        value_head = value_cache + group.to(gl.int64) * L.values.head_stride
        _gather_tile(keys, count, key_head, block, step, end, L.keys)
        # Keys go a step ahead of values, which is the order in which they are used.
        for _ in range(1, steps):
            next_block = job.load_blocks(pages, step - 1, end, L.keys.page_size, S)
            _gather_tile(keys, count + 1, key_head, next_block, step - 1, end, L.keys)
            _gather_tile(values, count, value_head, block, step, end, L.values)
            block, step, count = next_block, step - 1, count + 1
        fields = job.next_job(jobs, tickets, last_job)
        _gather_tile(values, count, value_head, block, step, end, L.values)
        drawn, count = drawn + 1, count + 1
    job.end_jobs(queries, notes, drawn, fields)


@gluon.jit
def _start_scores(query: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> Any:
    KEYS: gl.constexpr = keys.shape[0]
    unused = gl.zeros((ROWS, KEYS), gl.float32, mma_layout(KEYS))
    return warpgroup_mma(query, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _as_words(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounded, and two to an int32: 16-bit values would be unpacked and packed again on their way round a loop."""
    low, high = gl.split(weights.reshape(ROWS, weights.shape[1] // 2, 2))
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [high, low], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(words: gl.tensor, mixed: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(ROWS, 2 * words.shape[1])
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, mixed.type.layout, 2)
    return gl.convert_layout(halves.to(DTYPE, bitcast=True), LAYOUT, assert_trivial=True)


@gluon.jit
def _step(
    state: gl.tuple,
    query: gl.shared_memory_descriptor,
    shared: gl.tuple,
    count: gl.tensor,
    gain: gl.tensor,
    limit: gl.tensor,
    HALF: gl.constexpr,
) -> gl.tuple:
    """Weighs key tile `count` while the tensor cores mix the value tile before it with the weights in `state`."""
    keys, values = shared[1], shared[2]
    peak, total, mixed, words = state
    operand = _as_operand(words, mixed, query.dtype)
    key_stage, value_stage = consumer_wait(keys, count), consumer_wait(values, count - 1)
    ping_pong_wait(HALF)
    scoring = _start_scores(query, keys[0].index(key_stage))
    mixing = warpgroup_mma(operand, values[0].index(value_stage), mixed, is_async=True)
    ping_pong_signal(HALF)
    scores = warpgroup_mma_wait(1, [scoring])
    consumer_release(keys, key_stage)
    weights, peak, total, decay = job.weigh(scores, peak, total, gain, limit)
    # This wait is already over. Its branch keeps ptxas from moving the next one above the exponentials.
    consumer_wait(values, count - 1)
    mixed, _, weights = warpgroup_mma_wait(0, [mixing, operand, weights])
    consumer_release(values, value_stage)
    return peak, total, job.scale_rows(mixed, decay), _as_words(weights, query.dtype)


@gluon.jit
def _attend(
    shared: gl.tuple,
    gain: gl.tensor,
    targets: gl.tuple,
    lse: gl.tensor,
    HALF: gl.constexpr,
    S: gl.constexpr,
    W: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """One half of each job's rows."""
    queries, keys, values, notes = shared
    out, out_stride, lse_stride, scratch = targets
    if HALF == 1:
        ping_pong_signal(1)
    drawn, count = 0, 0
    stage = consumer_wait(queries, drawn)
    while job.read(notes.index(stage), LAST_PAIR) > 0:
        note, query = notes.index(stage), queries[0].index(2 * stage + HALF)
        steps, masked_steps, limit = job.plan_walk(note, HALF * ROWS, S)
        key_stage = consumer_wait(keys, count)
        scores = warpgroup_mma_wait(0, [_start_scores(query, keys[0].index(key_stage))])
        consumer_release(keys, key_stage)
        peak, total = job.no_keys_yet(S)
        weights, peak, total, _decay = job.weigh(scores, peak, total, gain, limit)
        mixed = gl.zeros((ROWS, S.value_columns), gl.float32, mma_layout(S.value_columns))
        state = peak, total, mixed, _as_words(weights, query.dtype)
        for back in range(1, masked_steps):
            state = _step(state, query, shared, count + back, gain, limit + back * S.keys, HALF)
        for back in range(masked_steps, steps):
            state = _step(state, query, shared, count + back, gain, None, HALF)
        peak, total, mixed, words = state
        operand, value_stage = _as_operand(words, mixed, query.dtype), consumer_wait(values, count + steps - 1)
        mixing = warpgroup_mma(operand, values[0].index(value_stage), mixed, is_async=True)
        mixed, operand = warpgroup_mma_wait(0, [mixing, operand])
        consumer_release(values, value_stage)

        job.store_statistics(peak, total, note, lse, lse_stride, scratch, HALF * ROWS, S, W, HEAD_STRIDES)
        result = job.scale_rows(mixed, job.inverse(total))
        job.store_result(result, note, query, out, out_stride, scratch, HALF * ROWS, 0, S, W, HEAD_STRIDES)
        consumer_release(queries, stage)
        drawn, count = drawn + 1, count + steps
        stage = consumer_wait(queries, drawn)
    if HALF == 0:
        ping_pong_wait(0)


@gluon.jit(do_not_specialize=["query_stride", "out_stride", "lse_stride", "table_row_stride", "last_job"])
def prefill_kernel(
    query: gl.tensor,
    key_cache: gl.tensor,
    value_cache: gl.tensor,
    block_table: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scratch: gl.tensor,
    jobs: gl.tensor,
    tickets: gl.tensor,
    scale: gl.float32,
    query_stride: gl.int64,
    out_stride: gl.int64,
    lse_stride: gl.int64,
    table_row_stride: gl.int64,
    last_job: gl.int32,
    S: gl.constexpr,
    W: gl.constexpr,
    L: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program stays on its SM and does job after job: 128 (token, head) pairs over one split of the keys.

    The tensor cores limit it, as long as each half's exponentials hide behind the other's products.
    """
    DTYPE: gl.constexpr = query.dtype.element_ty
    # Wide heads leave no room for the next job's queries.
    JOBS: gl.constexpr = 2 if S.key_columns <= 128 else 1
    queries = make_pipeline(make_tiles(DTYPE, (2 * JOBS, ROWS, S.key_columns)), JOBS)
    keys = make_pipeline(make_tiles(DTYPE, (L.stages, S.keys, S.key_columns)), L.stages)
    values = make_pipeline(make_tiles(DTYPE, (L.stages, S.keys, S.value_columns)), L.stages)
    shared = queries, keys, values, make_vectors(gl.int32, (JOBS, FIELDS))
    targets = out, out_stride, lse_stride, scratch
    sources = query, query_stride, key_cache, value_cache, block_table, table_row_stride
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_attend, (shared, scale * LOG2_E, targets, lse, 0, S, W, HEAD_STRIDES)),
            (_attend, (shared, scale * LOG2_E, targets, lse, 1, S, W, HEAD_STRIDES)),
            (_gather, (shared, sources, (jobs, tickets, last_job), S, L, HEAD_STRIDES)),
        ],
        [4, 4],
        [ATTEND_REGISTERS, GATHER_REGISTERS],
    )


def plan(call: PagedAttention, arguments: dict[str, Any], programs: int, stages: int, target: Target) -> Plan:
    """In place of a launch of the portable kernel with those arguments and that many programs."""
    geometries = arguments["key_cache"].geometry, arguments["value_cache"].geometry
    layout = Layout(*geometries, stages)
    own = {"key_cache": call.key_cache, "value_cache": call.value_cache, "L": layout}
    return plan_jobs(prefill_kernel, arguments | own, call, programs, target)
