"""Prefill on Hopper, in Gluon: FlashAttention 3's ping-pong of two consumer warpgroups, with a producer of pages."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.attention import hopper_device as hopper
from infernel.attention.hopper_device import WARPGROUP_M, Outputs, TileScheduler
from infernel.attention.limits import MAX_KEYS
from infernel.attention.paged.call import PagedCall
from infernel.attention.paged.tuning import HOPPER_TUNING
from infernel.attention.persistent_kernel import (
    END,
    FIELDS,
    FIRST_PAIR,
    FIRST_ROW,
    LAST_PAIR,
    SEQUENCE,
    START,
    TAG,
    misaligned,
    plan_persistent,
)
from infernel.attention.scheduler_device import mean_queries
from infernel.attention.tile_device import Spec
from infernel.attention.tuning import HopperConfig
from infernel.device.paged_cache import geometry_of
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
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant


class SharedStorage(NamedTuple):
    query: Pipeline
    """Each stage has a tile for each consumer."""
    key: Pipeline
    value: Pipeline
    work_copies: gl.shared_memory_descriptor


@gluon.jit
def _gather_tile(
    pipeline: Pipeline,
    count: gl.tensor,
    cache: gl.tensor,
    block: gl.tensor,
    step: gl.tensor,
    end: gl.tensor,
    GEOMETRY: gl.constexpr,
) -> None:
    rows, used = hopper.cached_rows(cache, block, step, end, GEOMETRY)
    stage = producer_acquire(pipeline, count)
    copy_rows(pipeline.tiles.index(stage), rows, used)
    producer_commit_copies(pipeline, stage)


@gluon.jit
def _producer(
    shared: SharedStorage,
    inputs: gl.tuple,
    scheduler: TileScheduler,
    SPEC: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """Takes work tiles until none is left, and gathers their queries and pages into the pipelines."""
    queries, keys, values, work_copies = shared
    query, query_stride, key_cache, value_cache, block_table, table_row_stride = inputs
    work, taken, count = hopper.first_work(scheduler), 0, 0
    while gl.load(work + LAST_PAIR) > 0:
        group, first_row = gl.load(work + TAG) // 2 % SPEC.groups, gl.load(work + FIRST_ROW)
        first_pair, last_pair = gl.load(work + FIRST_PAIR), gl.load(work + LAST_PAIR)
        pages, end = block_table + gl.load(work + SEQUENCE) * table_row_stride, gl.load(work + END)
        step, steps = hopper.count_steps(gl.load(work + START), end, SPEC)
        block = hopper.load_blocks(pages, step, end, KEYS.page_size, SPEC)
        stage = hopper.begin_work(queries, work_copies, taken, work)
        for half in gl.static_range(2):
            pair = first_pair + half * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LINES))
            token, head = hopper.tokens_and_heads(first_row, pair, group, SPEC)
            rows = hopper.rows_at(query, token, head, query_stride, HEAD_STRIDES.query, 8)
            copy_rows(queries.tiles.index(2 * stage + half), rows, pair < last_pair)
        producer_commit_copies(queries, stage)
        key_head = key_cache + group.to(gl.int64) * KEYS.head_stride
        value_head = value_cache + group.to(gl.int64) * VALUES.head_stride
        _gather_tile(keys, count, key_head, block, step, end, KEYS)
        # Keys go a step ahead of values, which is the order in which they are used.
        for _ in range(1, steps):
            next_block = hopper.load_blocks(pages, step - 1, end, KEYS.page_size, SPEC)
            _gather_tile(keys, count + 1, key_head, next_block, step - 1, end, KEYS)
            _gather_tile(values, count, value_head, block, step, end, VALUES)
            block, step, count = next_block, step - 1, count + 1
        work = hopper.next_work(scheduler)
        _gather_tile(values, count, value_head, block, step, end, VALUES)
        taken, count = taken + 1, count + 1
    hopper.producer_tail(queries, work_copies, taken, work)


@gluon.jit
def _start_qk(query: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor) -> Any:
    BLOCK_N: gl.constexpr = keys.shape[0]
    unused = gl.zeros((WARPGROUP_M, BLOCK_N), gl.float32, mma_layout(BLOCK_N))
    return warpgroup_mma(query, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _as_words(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounded, and two to an int32: 16-bit values would be unpacked and packed again on their way round a loop."""
    low, high = gl.split(weights.reshape(WARPGROUP_M, weights.shape[1] // 2, 2))
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [high, low], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _as_operand(words: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(WARPGROUP_M, 2 * words.shape[1])
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    return gl.convert_layout(halves.to(DTYPE, bitcast=True), LAYOUT, assert_trivial=True)


@gluon.jit
def _step(
    state: gl.tuple,
    query: gl.shared_memory_descriptor,
    shared: SharedStorage,
    count: gl.tensor,
    gain: gl.tensor,
    limit: gl.tensor,
    HALF: gl.constexpr,
) -> gl.tuple:
    """The softmax of key tile `count`, while the tensor cores multiply the tile before's weights and values."""
    keys, values = shared.key, shared.value
    row_max, row_sum, acc, words = state
    operand = _as_operand(words, acc, query.dtype)
    key_stage, value_stage = consumer_wait(keys, count), consumer_wait(values, count - 1)
    ping_pong_wait(HALF)
    qk = _start_qk(query, keys.tiles.index(key_stage))
    pv = warpgroup_mma(operand, values.tiles.index(value_stage), acc, is_async=True)
    ping_pong_signal(HALF)
    scores = warpgroup_mma_wait(1, [qk])
    consumer_release(keys, key_stage)
    weights, row_max, row_sum, rescale = hopper.online_softmax(scores, row_max, row_sum, gain, limit)
    # This wait is already over. Its branch keeps ptxas from moving the next one above the exponentials.
    consumer_wait(values, count - 1)
    acc, _, weights = warpgroup_mma_wait(0, [pv, operand, weights])
    consumer_release(values, value_stage)
    return row_max, row_sum, hopper.scale_rows(acc, rescale), _as_words(weights, query.dtype)


@gluon.jit
def _consumer(
    shared: SharedStorage,
    gain: gl.tensor,
    outputs: Outputs,
    lse: gl.tensor,
    HALF: gl.constexpr,
    SPEC: gl.constexpr,
    SCHEDULE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """One half of each work tile's rows."""
    queries, keys, values, work_copies = shared
    if HALF == 1:
        ping_pong_signal(1)
    taken, count = 0, 0
    stage = consumer_wait(queries, taken)
    while hopper.read(work_copies.index(stage), LAST_PAIR) > 0:
        work, query = work_copies.index(stage), queries.tiles.index(2 * stage + HALF)
        steps, masked_steps, limit = hopper.plan_walk(work, HALF * WARPGROUP_M, SPEC)
        key_stage = consumer_wait(keys, count)
        scores = warpgroup_mma_wait(0, [_start_qk(query, keys.tiles.index(key_stage))])
        consumer_release(keys, key_stage)
        row_max, row_sum = hopper.no_keys_yet(SPEC)
        weights, row_max, row_sum, _decay = hopper.online_softmax(scores, row_max, row_sum, gain, limit)
        acc = gl.zeros((WARPGROUP_M, SPEC.value_columns), gl.float32, mma_layout(SPEC.value_columns))
        state = row_max, row_sum, acc, _as_words(weights, query.dtype)
        for back in range(1, masked_steps):
            state = _step(state, query, shared, count + back, gain, limit + back * SPEC.block_n, HALF)
        for back in range(masked_steps, steps):
            state = _step(state, query, shared, count + back, gain, None, HALF)
        row_max, row_sum, acc, words = state
        operand, value_stage = _as_operand(words, acc, query.dtype), consumer_wait(values, count + steps - 1)
        pv = warpgroup_mma(operand, values.tiles.index(value_stage), acc, is_async=True)
        acc, operand = warpgroup_mma_wait(0, [pv, operand])
        consumer_release(values, value_stage)

        hopper.store_statistics(row_max, row_sum, work, lse, outputs, HALF * WARPGROUP_M, SPEC, SCHEDULE, HEAD_STRIDES)
        result = hopper.scale_rows(acc, hopper.inverse(row_sum))
        hopper.store_result(result, work, query, outputs, HALF * WARPGROUP_M, 0, SPEC, SCHEDULE, HEAD_STRIDES)
        consumer_release(queries, stage)
        taken, count = taken + 1, count + steps
        stage = consumer_wait(queries, taken)
    if HALF == 0:
        ping_pong_wait(0)


@gluon.jit(do_not_specialize=["query_stride", "out_stride", "lse_stride", "table_row_stride", "last_tile"])
def hopper_attention_kernel(
    query: gl.tensor,
    key_cache: gl.tensor,
    value_cache: gl.tensor,
    block_table: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    scratch: gl.tensor,
    work_tiles: gl.tensor,
    tile_counter: gl.tensor,
    scale: gl.float32,
    query_stride: gl.int64,
    out_stride: gl.int64,
    lse_stride: gl.int64,
    table_row_stride: gl.int64,
    last_tile: gl.int32,
    SPEC: gl.constexpr,
    SCHEDULE: gl.constexpr,
    CONFIG: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """A persistent program. Each of its work tiles is 128 (token, head) pairs over one split of the keys.

    The tensor cores limit it, as long as each half's exponentials hide behind the other's GEMMs.
    """
    DTYPE: gl.constexpr = query.dtype.element_ty
    # Wide heads leave no room for the next work tile's queries.
    QUERY_STAGES: gl.constexpr = 2 if SPEC.key_columns <= 128 else 1
    queries = make_pipeline(make_tiles(DTYPE, (2 * QUERY_STAGES, WARPGROUP_M, SPEC.key_columns)), QUERY_STAGES)
    keys = make_pipeline(make_tiles(DTYPE, (CONFIG.num_stages, SPEC.block_n, SPEC.key_columns)), CONFIG.num_stages)
    values = make_pipeline(make_tiles(DTYPE, (CONFIG.num_stages, SPEC.block_n, SPEC.value_columns)), CONFIG.num_stages)
    shared = SharedStorage(queries, keys, values, make_vectors(gl.int32, (QUERY_STAGES, FIELDS)))
    outputs = Outputs(out, out_stride, lse_stride, scratch)
    scheduler = TileScheduler(work_tiles, tile_counter, last_tile)
    inputs = query, query_stride, key_cache, value_cache, block_table, table_row_stride
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_consumer, (shared, scale * LOG2_E, outputs, lse, 0, SPEC, SCHEDULE, HEAD_STRIDES)),
            (_consumer, (shared, scale * LOG2_E, outputs, lse, 1, SPEC, SCHEDULE, HEAD_STRIDES)),
            (_producer, (shared, inputs, scheduler, SPEC, KEYS, VALUES, HEAD_STRIDES)),
        ],
        [4, 4],
        [CONFIG.consumer_registers, CONFIG.producer_registers],
    )


def _declines(call: PagedCall, target: Target) -> str | None:
    for name in "window", "softcap", "alibi_slopes", "sinks", "sparsity", "key_starts", "tree_mask":
        if getattr(call, name) is not None:
            return f"it takes no {name}"
    if call.block_table is None:
        return "it needs a block_table"
    if not call.logit_scale > 0:
        return "scale is not positive"
    head_size, head_sizes = call.query.shape[2], HOPPER_TUNING[target].by_head_size
    if head_size not in head_sizes:
        return f"query's head size is not one of {', '.join(map(str, head_sizes))}"
    for name in "key_cache", "value_cache":
        if getattr(call, name).shape[-1] != head_size:
            return f"{name}'s last dimension is not query's head size"
    return misaligned(query=call.query, key_cache=call.key_cache, value_cache=call.value_cache, out=call.out)


def _defers(call: PagedCall, target: Target) -> str | None:
    min_rows = HOPPER_TUNING[target].min_rows
    if mean_queries(call) * (call.query.shape[1] // call.head_groups) < min_rows:
        return f"query has fewer than {min_rows} (token, head) pairs for each sequence and KV head"
    return None


def _configure(call: PagedCall, target: Target) -> HopperConfig:
    return HOPPER_TUNING[target].by_head_size[call.query.shape[2]]


def _plan(call: PagedCall, target: Target, config: HopperConfig) -> Plan:
    assert call.block_table is not None
    _, heads, head_size = call.query.shape
    spec = Spec(
        groups=call.head_groups,
        group_size=heads // call.head_groups,
        block_m=2 * WARPGROUP_M.value,
        block_n=config.block_n,
        key_columns=head_size,
        value_columns=head_size,
        value_size=head_size,
        table_stride=call.block_table.stride(1),
        lookahead=call.reach,
    )
    inputs = {
        "key_cache": call.key_cache,
        "value_cache": call.value_cache,
        "scale": call.logit_scale,
        "block_table": call.block_table,
        "table_row_stride": call.block_table.stride(0),
        "capacity": min(call.capacity, MAX_KEYS),
        "KEYS": geometry_of(call.key_cache, target),
        "VALUES": geometry_of(call.value_cache, target),
    }
    return plan_persistent(hopper_attention_kernel, inputs, call, spec, config, target)


HOPPER = Variant(
    name="hopper",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=_declines,
    defers=_defers,
    configure=_configure,
    plan=_plan,
)
