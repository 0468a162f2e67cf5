"""The paged attention kernel for any GPU: FlashAttention 2 with flash-decoding's split-KV."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from infernel.attention.paged.call import PagedCall, split_scale
from infernel.attention.paged.mainloop_device import attend, inputs_of, spec_of
from infernel.attention.paged.sparsity_device import count_visible_before, visible_blocks
from infernel.attention.paged.tuning import PORTABLE_TUNING, PagedConfig
from infernel.attention.scheduler_device import keys_of_split, locate, mean_queries, prefetch_metadata, tile_extent
from infernel.attention.split_kv_kernel import plan_split_kv, store_split
from infernel.attention.tile_device import QueryRows
from infernel.attention.tuning import MIN_DOT
from infernel.cache.layout import by_slot, cache_shape
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.paged_cache import Cache
from infernel.device.pdl import await_inputs
from infernel.device.softmax import SoftmaxState
from infernel.device.strided import Heads, Vector, load_at, vector_of
from infernel.runtime.checks import FP8
from infernel.runtime.plan import Plan, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["first", "count", "table_row_stride", "capacity", "max_queries"])
def paged_attention_kernel(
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
    """One program attends a tile of (token, head) pairs that share a KV head over one split of the keys.

    In decode the cache's bytes limit it; in prefill, the tensor cores and the exponentials between their GEMMs.
    """
    if PDL:
        prefetch_metadata(
            seq_lens, block_table, first, count, table_row_stride, capacity // key_cache.geometry.page_size, SPEC
        )
    await_inputs(PDL)
    item, group = tl.program_id(0) // SPEC.groups, tl.program_id(0) % SPEC.groups
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, SPEC, SCHEDULE)
    if splits == 0:
        return
    first_row, first_position, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, SPEC)
    pair = first_pair + tl.arange(0, SPEC.block_m)
    is_row = pair < last_pair
    token, head = first_row + pair // SPEC.group_size, group * SPEC.group_size + pair % SPEC.group_size

    earliest, latest = (
        first_position + first_pair // SPEC.group_size,
        first_position + (last_pair - 1) // SPEC.group_size,
    )
    start, shared_start, origin = 0, 0, 0
    if key_starts is not None:
        origin = tl.maximum(load_at(key_starts, sequence, sequence >= 0).to(tl.int32), 0)
        capacity -= origin
    if SPEC.lookahead > 0:
        capacity = tl.minimum(capacity, load_at(seq_lens, sequence, sequence >= 0).to(tl.int32))
    end = tl.minimum(tl.maximum(latest + (1 + SPEC.lookahead), 0), capacity)
    shared_end = tl.maximum(earliest + (1 + SPEC.lookahead), 0)
    tree: tl.tuple = ()
    if tree_mask is not None:
        shared_end = tl.maximum(first_position, 0)
        tree = (
            pointer_at(tree_mask, (token,)),
            tl.where(is_row, max_queries, 0),
            stride_of(tree_mask, 1),
            first_position,
        )
    if SPEC.window is not None:
        start, shared_start = tl.maximum(earliest + 1 - SPEC.window, 0), latest + 1 - SPEC.window
    blocks = ()
    if SPEC.pattern is not None:
        blocks = visible_blocks(shared_end, group, SPEC.pattern)
        end = count_visible_before(end, blocks, SPEC.pattern)
    start, end = keys_of_split(start, end, split, splits, SPEC)

    pages = 0 if block_table is None else block_table + sequence * table_row_stride
    if key_scales is not None:
        scale *= tl.load(pointer_at(key_scales, (sequence, group // SPEC.groups_per_kv_head))).to(tl.float32)
    rows = QueryRows(token, head, first_position + pair // SPEC.group_size, is_row)
    shared_start, shared_end = tl.maximum(shared_start, start), tl.minimum(shared_end, end)
    state = attend(
        query,
        key_cache,
        value_cache,
        alibi_slopes,
        sinks,
        scale,
        pages,
        origin,
        group,
        rows,
        start,
        end,
        shared_start,
        shared_end,
        blocks,
        tree,
        split == 0,
        SPEC,
    )
    if value_scales is not None:
        value_scale = tl.load(pointer_at(value_scales, (sequence, group // SPEC.groups_per_kv_head))).to(tl.float32)
        state = SoftmaxState(state.row_max, state.row_sum, state.acc * value_scale)
    store_split(out, lse, scratch, item, group, splits, rows, state, SPEC, SCHEDULE)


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
        if elements * call.query.itemsize + 2048 <= target.shared_memory:
            break
        config = replace(config, block_n=config.block_n // 2)
    return config


def _tuned_config(call: PagedCall, columns: int, is_transposed: bool, target: Target) -> PagedConfig:
    tuning, is_fp8 = PORTABLE_TUNING[target], call.key_cache.dtype in FP8
    if call.query.dtype == torch.float32:
        return tuning.fp32
    if target.batch_invariant:
        return tuning.medium
    queries = mean_queries(call)
    rows = queries * (call.query.shape[1] // call.head_groups)
    if rows <= tuning.max_decode_rows:
        most_keys = call.seq_lens.shape[0] * call.capacity * cache_shape(call.key_cache).heads
        if most_keys <= target.sm_count * tuning.decode.block_n:
            config = tuning.small_decode
        else:
            config = tuning.fp8_decode if is_fp8 else tuning.decode
        return config if rows <= config.block_m else replace(config, block_m=next_power_of_2(rows))
    if rows <= tuning.medium.block_m or columns > 128:
        return tuning.medium
    if call.softcap is not None or call.alibi_slopes is not None or is_fp8 or is_transposed:
        return tuning.general_prefill
    return tuning.long_prefill if queries >= tuning.min_long_queries else tuning.prefill


def _plan(call: PagedCall, target: Target, config: PagedConfig) -> Plan:
    is_scaled = call.key_cache.dtype in FP8
    inputs = inputs_of(call, target) | {
        "key_starts": vector_of(call.key_starts),
        "key_scales": loose_axes_of(split_scale(call.key_scale)[1] if is_scaled else None),
        "value_scales": loose_axes_of(split_scale(call.value_scale)[1] if is_scaled else None),
        "tree_mask": loose_axes_of(call.tree_mask),
        "max_queries": 0 if call.tree_mask is None else call.tree_mask.shape[1],
    }
    return plan_split_kv(paged_attention_kernel, inputs, call, spec_of(call, config), config, target)


PORTABLE = Variant(name="portable", configure=configure, plan=_plan)
