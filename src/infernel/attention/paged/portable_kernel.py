"""The paged attention kernels for any GPU: FlashAttention 2 with flash-decoding's split-KV."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from infernel.attention.paged.call import PagedCall, split_scale
from infernel.attention.paged.mainloop_device import KeyRange, attend, inputs_of, prefetch_step, spec_of
from infernel.attention.paged.sparsity_device import count_visible_before, visible_blocks
from infernel.attention.paged.tuning import PORTABLE_TUNING, PagedConfig
from infernel.attention.scheduler_device import (
    Piece,
    guess_start,
    key_range,
    keys_of_piece,
    lay_out,
    mean_queries,
    own_span,
    piece_at,
    prefetch_metadata,
    scratch_row,
    tile_extent,
)
from infernel.attention.split_kv_kernel import merge_listed, plan_split_kv, sink_state, store_part, store_result
from infernel.attention.tile_device import QueryRows, tokens_and_heads
from infernel.attention.tuning import MIN_DOT
from infernel.attention.work_list_device import TILE_COUNT, WorkTile, load_work_tile
from infernel.attention.work_list_kernel import list_work
from infernel.cache.layout import by_slot, cache_shape
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.paged_cache import Cache
from infernel.device.pdl import await_inputs
from infernel.device.softmax import SoftmaxState, empty_state, fold, normalised
from infernel.device.strided import Heads, Vector, heads_of, load_at, vector_of
from infernel.runtime.checks import FP8
from infernel.runtime.plan import Launch, Plan, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _attend_work_tile(
    query: Heads,
    key_cache: Cache,
    value_cache: Cache,
    alibi_slopes: Vector,
    sinks: Vector,
    scale: tl.tensor,
    block_table: tl.tensor,
    table_row_stride: tl.tensor,
    key_scales: Axes,
    value_scales: Axes,
    tree_mask: Axes,
    max_queries: tl.tensor,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    work: WorkTile,
    blocks: tl.tuple,
    SPEC: tl.constexpr,
    SCRATCH_ROWS: tl.constexpr,
) -> None:
    pair = work.first_pair + tl.arange(0, SPEC.block_m)
    token, head = tokens_and_heads(work.first_row, pair, work.group, SPEC)
    rows = QueryRows(token, head, work.first_position + pair // SPEC.group_size, pair < work.last_pair)
    shared_start = work.start
    shared_end = tl.maximum(work.first_position + work.first_pair // SPEC.group_size + (1 + SPEC.lookahead), 0)
    if SPEC.window is not None:
        shared_start = work.first_position + (work.last_pair - 1) // SPEC.group_size + 1 - SPEC.window
    tree: tl.tuple = ()
    if tree_mask is not None:
        shared_end, columns = tl.maximum(work.first_position, 0), tl.where(rows.is_row, max_queries, 0)
        tree = pointer_at(tree_mask, (token,)), columns, stride_of(tree_mask, 1), work.first_position
    pages = 0 if block_table is None else block_table + work.sequence * table_row_stride
    kv_head = work.group // SPEC.groups_per_kv_head
    if key_scales is not None:
        scale *= tl.load(pointer_at(key_scales, (work.sequence, kv_head))).to(tl.float32)

    total, segments = empty_state(SPEC.block_m, SPEC.value_columns), 1
    if SPEC.segment is not None:
        total = sink_state(sinks, head, rows.is_row, SPEC.value_columns)
        last_segment = tl.maximum(work.end - 1, work.start) // SPEC.segment
        segments = last_segment - work.start // SPEC.segment + 1
    for back in range(segments):
        start, end = work.start, work.end
        if SPEC.segment is not None:
            edge = (last_segment - back) * SPEC.segment
            start, end = tl.maximum(start, edge), tl.minimum(end, edge + SPEC.segment)
        keys = KeyRange(pages, work.origin, kv_head, start, end, blocks)
        seen_by_all = tl.maximum(shared_start, start), tl.minimum(shared_end, end)
        with_sinks = SPEC.segment is None and work.splits == 1
        state = attend(
            query, key_cache, value_cache, alibi_slopes, sinks, scale, rows, keys, seen_by_all, tree, with_sinks, SPEC
        )
        if value_scales is not None:
            value_scale = tl.load(pointer_at(value_scales, (work.sequence, kv_head))).to(tl.float32)
            state = SoftmaxState(state.row_max, state.row_sum, state.acc * value_scale)
        if work.splits > 1:
            store_part(scratch, work.part, rows.is_row, state, SPEC, SCRATCH_ROWS)
        elif SPEC.segment is None:
            store_result(out, lse, token, head, rows.is_row, state, 0, SPEC)
        else:
            total = fold(total, state.row_max, state.row_sum, normalised(state))
    if SPEC.segment is not None and work.splits == 1:
        store_result(out, lse, token, head, rows.is_row, total, 0, SPEC)


@triton.jit
def _work_tile_of(
    piece: Piece,
    group: tl.tensor,
    part: tl.tensor,
    seq_lens: Vector,
    query_starts: Vector,
    key_starts: Vector,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
    IS_STREAMED: tl.constexpr,
) -> tl.tuple:
    """Also its visible blocks, if it is sparse."""
    sequence = piece.sequence
    first_row, position, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, piece.tile, SPEC)
    length, origin = load_at(seq_lens, sequence, sequence >= 0).to(tl.int32), 0
    if key_starts is not None:
        origin = tl.maximum(load_at(key_starts, sequence, sequence >= 0).to(tl.int32), 0)
    start, end = key_range(position, first_pair, last_pair, length, capacity - origin, SPEC)
    blocks = ()
    if SPEC.pattern is not None:
        blocks = visible_blocks(tl.maximum(length, 0), group, SPEC.pattern)
        end = count_visible_before(end, blocks, SPEC.pattern)
    start, end, splits = keys_of_piece(start, end, piece, SPEC, IS_STREAMED)
    work = WorkTile(sequence, group, first_row, position, first_pair, last_pair, start, end, origin, part, 0, splits)
    return work, blocks


@triton.jit(do_not_specialize=["first", "count", "table_row_stride", "capacity", "max_queries"])
def paged_decode_kernel(
    query: Heads,
    key_cache: Cache,
    value_cache: Cache,
    alibi_slopes: Vector,
    sinks: Vector,
    scale: tl.float32,
    block_table: tl.tensor,
    seq_lens: Vector,
    query_starts: Vector,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    table_row_stride: tl.int64,
    capacity: tl.int32,
    key_starts: Vector,
    key_scales: Axes,
    value_scales: Axes,
    tree_mask: Axes,
    max_queries: tl.int32,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program finds its span of a batch with few queries, and attends each piece. The cache's bytes limit it."""
    item, group = tl.program_id(0) // SPEC.groups, tl.program_id(0) % SPEC.groups
    if PDL:
        prefetch_metadata(
            seq_lens, block_table, first, count, table_row_stride, capacity // key_cache.geometry.page_size, SPEC
        )
        if SCHEDULE.stream.prefetches_own:
            if block_table is not None and item < SCHEDULE.spans:
                sequence, step = guess_start(seq_lens, first, count, SPEC, SCHEDULE)
                if step >= 0:
                    its_length = seq_lens.pointer + sequence.to(tl.int64) * seq_lens.stride
                    its_pages = block_table + sequence * table_row_stride
                    prefetch_step(key_cache, value_cache, its_length, its_pages, capacity, step, group, SPEC)
        elif block_table is not None and item < SCHEDULE.slots:
            # The first wave shares out the sequences' first steps, whichever programs will attend them.
            own = (first + item % count).to(tl.int64)
            own_length = seq_lens.pointer + own * seq_lens.stride
            pages = block_table + own * table_row_stride
            prefetch_step(key_cache, value_cache, own_length, pages, capacity, item // count, group, SPEC)
    await_inputs(PDL)
    line = lay_out(seq_lens, query_starts, first, count, SPEC, SCHEDULE)
    for IS_STREAMED in tl.static_range(2 if SCHEDULE.streams else 1):
        if (line.span > 1) == IS_STREAMED:
            place, stop, pieces = own_span(line, SPEC, IS_STREAMED)
            for turn in tl.range(pieces, disable_licm=True):
                piece, part = piece_at(line, first, place, stop), scratch_row(turn, SPEC, SCHEDULE)
                place += piece.high - piece.low
                if piece.width > 0:
                    work, blocks = _work_tile_of(
                        piece, group, part, seq_lens, query_starts, key_starts, capacity, SPEC, IS_STREAMED
                    )
                    _attend_work_tile(
                        query, key_cache, value_cache, alibi_slopes, sinks, scale, block_table, table_row_stride,
                        key_scales, value_scales, tree_mask, max_queries, out, lse, scratch, work, blocks, SPEC,
                        SCHEDULE.scratch_rows,
                    )  # fmt: skip


@triton.jit(do_not_specialize=["table_row_stride", "max_queries"])
def paged_attention_kernel(
    query: Heads,
    key_cache: Cache,
    value_cache: Cache,
    alibi_slopes: Vector,
    sinks: Vector,
    scale: tl.float32,
    block_table: tl.tensor,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    work_list: tl.tensor,
    table_row_stride: tl.int64,
    key_scales: Axes,
    value_scales: Axes,
    tree_mask: Axes,
    max_queries: tl.int32,
    SPEC: tl.constexpr,
    NARROW: tl.constexpr,
    SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends one tile of the work list, in the shape of NARROW if that holds it.

    The cache's bytes limit a narrow tile. The tensor cores, and the exponentials between their GEMMs, limit a wide one.
    """
    await_inputs(PDL)
    if tl.program_id(0) >= tl.load(work_list + TILE_COUNT):
        return
    work = load_work_tile(work_list, tl.program_id(0), SIZE)
    if NARROW.block_m < SPEC.block_m and work.last_pair - work.first_pair <= NARROW.block_m:
        _attend_work_tile(
            query, key_cache, value_cache, alibi_slopes, sinks, scale, block_table, table_row_stride, key_scales,
            value_scales, tree_mask, max_queries, out, lse, scratch, work, (), NARROW, SIZE.scratch_rows,
        )  # fmt: skip
    else:
        _attend_work_tile(
            query, key_cache, value_cache, alibi_slopes, sinks, scale, block_table, table_row_stride, key_scales,
            value_scales, tree_mask, max_queries, out, lse, scratch, work, (), SPEC, SIZE.scratch_rows,
        )  # fmt: skip


def is_decode(call: PagedCall, target: Target) -> bool:
    """Whether the shapes alone show that no sequence has more than a few queries."""
    if call.query_starts is None:
        return True
    most_queries = call.query.shape[0] - call.seq_lens.shape[0] + 1
    return most_queries <= max(1, PORTABLE_TUNING[target].decode.block_m // (call.query.shape[1] // call.head_groups))


def configure(call: PagedCall, target: Target) -> PagedConfig:
    """The tuned config for this kind of call, shrunk to the target's shared memory."""
    caches = call.key_cache, call.value_cache
    key_columns, value_columns = (max(next_power_of_2(cache_shape(cache).head_size), MIN_DOT) for cache in caches)
    is_transposed = cache_shape(call.key_cache).page_size > 1 and any(by_slot(cache).stride(1) == 1 for cache in caches)
    config = _tuned_config(call, max(key_columns, value_columns), is_transposed, target)
    # A mask along the contiguous dimension would break 16-byte loads into single elements. But with peeling,
    # which loop a key meets depends on how the prompt was cut.
    config = replace(config, peel_edges=(config.peel_edges or is_transposed) and not target.batch_invariant)
    while config.block_n > MIN_DOT:
        elements = config.num_stages * config.block_n * (key_columns + value_columns) + config.block_m * key_columns
        if elements * call.out.itemsize + 2048 <= target.shared_memory:
            break
        config = replace(config, block_n=config.block_n // 2)
    return config


def _decode_config(call: PagedCall, rows: int, is_transposed: bool, target: Target) -> PagedConfig:
    tuning, sequences = PORTABLE_TUNING[target], call.seq_lens.shape[0]
    keys, values = cache_shape(call.key_cache), cache_shape(call.value_cache)
    if sequences * call.capacity * keys.heads <= target.sm_count * tuning.decode.block_n:
        return tuning.small_decode
    if call.key_cache.dtype in FP8:
        return tuning.fp8_decode
    if max(keys.head_size, values.head_size) <= 64:
        return tuning.small_heads_decode
    is_usual = keys.head_size == values.head_size == 128 and keys.page_size >= 16 and call.key_cache.ndim == 4
    # By the size class, so that a warm-up meets both. Its middle is three quarters of its end.
    is_large = 3 * next_power_of_2(sequences) * keys.heads > 4 * target.sm_count
    is_plain = call.query_starts is None and rows <= tuning.large_decode.block_m
    return tuning.large_decode if is_usual and is_large and is_plain and not is_transposed else tuning.decode


def _tuned_config(call: PagedCall, columns: int, is_transposed: bool, target: Target) -> PagedConfig:
    tuning, is_fp8 = PORTABLE_TUNING[target], call.key_cache.dtype in FP8
    if call.query.dtype == torch.float32:
        return tuning.fp32 if columns <= 256 else replace(tuning.fp32, num_stages=1)
    if columns > 256:
        return tuning.widest_decode if target.batch_invariant or is_decode(call, target) else tuning.widest
    if target.batch_invariant:
        return tuning.medium if columns <= 128 else tuning.wide_invariant
    queries = mean_queries(call)
    rows = queries * (call.query.shape[1] // call.head_groups)
    if rows <= tuning.max_decode_rows and is_decode(call, target):
        config = _decode_config(call, rows, is_transposed, target)
        return config if rows <= config.block_m else replace(config, block_m=next_power_of_2(rows))
    if rows <= tuning.medium.block_m or columns > 128:
        return tuning.medium
    if call.softcap is not None or call.alibi_slopes is not None or is_fp8 or is_transposed:
        return tuning.general_prefill
    return tuning.long_prefill if queries >= tuning.min_long_queries else tuning.prefill


def _plan(call: PagedCall, target: Target, config: PagedConfig) -> Plan:
    is_scaled, spec = call.key_cache.dtype in FP8, spec_of(call, config)
    inputs: dict[str, Any] = inputs_of(call, target) | {
        "key_starts": vector_of(call.key_starts),
        "key_scales": loose_axes_of(split_scale(call.key_scale)[1] if is_scaled else None),
        "value_scales": loose_axes_of(split_scale(call.value_scale)[1] if is_scaled else None),
        "tree_mask": loose_axes_of(call.tree_mask),
        "max_queries": 0 if call.tree_mask is None else call.tree_mask.shape[1],
    }
    if call.pattern or (not target.batch_invariant and is_decode(call, target)):
        return plan_split_kv(paged_decode_kernel, inputs, call, spec, config, target)
    if target.batch_invariant:
        # A narrow tile would sum in another order.
        spec = narrow = replace(spec, segment=config.segment)
    else:
        narrow = replace(spec, block_m=min(spec.block_m, config.schedule.narrow_rows))
    inputs |= {"out": heads_of(call.out), "lse": heads_of(call.lse), "NARROW": narrow}
    programs, launches = target.sm_count * config.programs_per_sm, []
    for run in list_work(call, spec, config.schedule, programs, call.key_starts):
        grid, options = (run.most_work_tiles,), (config.num_warps, config.num_stages, config.options)
        attend_tiles = Launch(paged_attention_kernel, grid, run.shared | inputs, *options)
        launches += [*run.listing, attend_tiles, merge_listed(call, run.shared, config.schedule, target, call.sinks)]
    return launches


PORTABLE = Variant(name="portable", configure=configure, plan=_plan)
