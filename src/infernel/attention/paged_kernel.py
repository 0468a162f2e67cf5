"""The paged attention kernel, and the one that merges its splits."""

from typing import Any

import triton
import triton.language as tl

from infernel.attention.axes_device import Axes, loose_axes_of, pointer_at, stride_of
from infernel.attention.paged import PagedAttention, split_scale
from infernel.attention.schedule_device import MAX_SEQUENCES, MAX_SPLITS, Schedule, locate, tile_extent
from infernel.attention.softmax_device import LOWEST, absorb_parts, empty_state, normalised
from infernel.attention.sparsity_device import count_visible_before, visible_blocks
from infernel.attention.tile_device import Spec, attend, specify
from infernel.attention.tiling import Tiling
from infernel.cache.layout_device import Cache
from infernel.runtime.checks import FP8
from infernel.runtime.device import LN_2, await_inputs, prefetch
from infernel.runtime.gpu import Gpu
from infernel.runtime.mode import current_mode
from infernel.runtime.plan import Launch, Plan, Scratch, ceil_div
from infernel.runtime.strided import Heads, Vector, head_pointers, heads_of, load_at, vector_of

# Partial results that the merge loads at once.
MERGE_TILE = 16


@triton.jit
def store_result(
    out: Heads,
    lse: Heads,
    token: tl.tensor,
    head: tl.tensor,
    is_row: tl.tensor,
    state: tl.tuple,
    first_column: tl.tensor,
    S: tl.constexpr,
) -> None:
    column = first_column + tl.arange(0, state[2].shape[1])
    tl.store(
        head_pointers(out, token, head, column), normalised(state), is_row[:, None] & (column < S.value_size)[None, :]
    )
    if lse is not None:
        log_total = (state[0] + tl.log2(state[1])) * LN_2
        tl.store(
            head_pointers(lse, token, head, tl.arange(0, 1)),
            log_total[:, None],
            (is_row & (first_column == 0))[:, None],
        )


@triton.jit
def scratch_pointers(
    scratch: tl.tensor, item: tl.tensor, group: tl.tensor, row: tl.tensor, S: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """Where a split keeps a row's peak, its total and the first column of its result."""
    SCRATCH_ROWS: tl.constexpr = W.slots * S.groups * S.rows
    index = (item * S.groups + group) * S.rows + row
    return scratch + index, scratch + SCRATCH_ROWS + index, scratch + 2 * SCRATCH_ROWS + index * S.value_columns


@triton.jit
def store_split(
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    item: tl.tensor,
    group: tl.tensor,
    splits: tl.tensor,
    rows: tl.tuple,
    state: tl.tuple,
    S: tl.constexpr,
    W: tl.constexpr,
) -> None:
    """Stores the result of a tile that is not split, or else leaves this split's part for the merge."""
    token, head, _, is_row = rows
    if splits == 1:
        store_result(out, lse, token, head, is_row, state, 0, S)
    else:
        peaks, totals, parts = scratch_pointers(scratch, item, group, tl.arange(0, S.rows), S, W)
        tl.store(peaks, state[0], is_row)
        tl.store(totals, state[1], is_row)
        tl.store(parts[:, None] + tl.arange(0, S.value_columns)[None, :], normalised(state), is_row[:, None])


@triton.jit
def keys_of_split(start: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A split's share of the keys from `start` to `end`, cut between steps."""
    first_step = start // S.keys
    steps = tl.maximum(tl.cdiv(end, S.keys) - first_step, 0)
    start = tl.maximum(start, (first_step + steps * split // splits) * S.keys)
    return start, tl.minimum(end, (first_step + steps * (split + 1) // splits) * S.keys)


@triton.jit
def prefetch_metadata(
    seq_lens: Vector,
    block_table: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    row_stride: tl.tensor,
    columns: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Pulls lengths and block ids into L2 while the kernel before still runs. Keys cannot load until both have."""
    sequence = first + tl.program_id(0) % count
    column = tl.minimum(tl.program_id(0) // count * 16, columns - 1).to(tl.int64)
    prefetch(seq_lens.pointer + sequence.to(tl.int64) * seq_lens.stride)
    if block_table is not None:
        prefetch(block_table + sequence * row_stride + column * S.table_stride)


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
    S: tl.constexpr,
    W: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program attends a tile of (token, head) pairs that share a KV head over one split of the keys.

    In decode the cache's bytes limit it; in prefill, the tensor cores and the exponentials between their products.
    """
    if OVERLAP:
        prefetch_metadata(
            seq_lens, block_table, first, count, table_row_stride, capacity // key_cache.geometry.page_size, S
        )
    await_inputs(OVERLAP)
    item, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, S, W)
    if splits == 0:
        return
    first_row, first_position, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, S)
    pair = first_pair + tl.arange(0, S.rows)
    is_row = pair < last_pair
    token, head = first_row + pair // S.group_size, group * S.group_size + pair % S.group_size

    earliest, latest = first_position + first_pair // S.group_size, first_position + (last_pair - 1) // S.group_size
    start, shared_start, origin = 0, 0, 0
    if key_starts is not None:
        origin = tl.maximum(load_at(key_starts, sequence, sequence >= 0).to(tl.int32), 0)
        capacity -= origin
    if S.lookahead > 0:
        capacity = tl.minimum(capacity, load_at(seq_lens, sequence, sequence >= 0).to(tl.int32))
    end = tl.minimum(tl.maximum(latest + (1 + S.lookahead), 0), capacity)
    shared_end = tl.maximum(earliest + (1 + S.lookahead), 0)
    tree: tl.tuple = ()
    if tree_mask is not None:
        shared_end = tl.maximum(first_position, 0)
        tree = (
            pointer_at(tree_mask, (token,)),
            tl.where(is_row, max_queries, 0),
            stride_of(tree_mask, 1),
            first_position,
        )
    if S.window is not None:
        start, shared_start = tl.maximum(earliest + 1 - S.window, 0), latest + 1 - S.window
    blocks = ()
    if S.pattern is not None:
        blocks = visible_blocks(shared_end, group, S.pattern)
        end = count_visible_before(end, blocks, S.pattern)
    start, end = keys_of_split(start, end, split, splits, S)

    pages = 0 if block_table is None else block_table + sequence * table_row_stride
    if key_scales is not None:
        scale *= tl.load(pointer_at(key_scales, (sequence, group // S.groups_per_kv_head))).to(tl.float32)
    rows = token, head, first_position + pair // S.group_size, is_row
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
        S,
    )
    if value_scales is not None:
        value_scale = tl.load(pointer_at(value_scales, (sequence, group // S.groups_per_kv_head))).to(tl.float32)
        state = state[0], state[1], state[2] * value_scale
    store_split(out, lse, scratch, item, group, splits, rows, state, S, W)


@triton.jit
def merge_rows(
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    work: tl.tuple,
    first_column: tl.tensor,
    S: tl.constexpr,
    W: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Merges all splits of this item's share of its tile's rows, loading `[PARTS, ROWS, COLUMNS]` at a time."""
    item, group, split, splits, first_row, first_pair, last_pair = work
    for lead in range(split * ROWS, last_pair - first_pair, splits * ROWS):
        row = lead + tl.arange(0, ROWS)
        pair = first_pair + row
        state = empty_state(ROWS, COLUMNS)
        for first_part in range(0, splits, PARTS):
            part = first_part + tl.arange(0, PARTS)[:, None]
            mask = (part < splits) & (pair < last_pair)[None, :]
            peaks, totals, parts = scratch_pointers(scratch, item - split + part, group, row[None, :], S, W)
            column = first_column + tl.arange(0, COLUMNS)
            results = tl.load(parts[:, :, None] + column[None, None, :], mask[:, :, None], 0.0)
            state = absorb_parts(state, tl.load(peaks, mask, LOWEST), tl.load(totals, mask, 0.0), results, 1.0)
        token, head = first_row + pair // S.group_size, group * S.group_size + pair % S.group_size
        store_result(out, lse, token, head, pair < last_pair, state, first_column, S)


@triton.jit(do_not_specialize=["first", "count"])
def merge_splits_kernel(
    seq_lens: Vector,
    query_starts: Vector,
    out: Heads,
    lse: Heads,
    scratch: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    S: tl.constexpr,
    W: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The programs of a tile's splits share out its rows, and each merges all splits of its own. Latency limits it."""
    item, group = tl.program_id(0) // S.groups, tl.program_id(0) % S.groups
    # The lengths may be read early: the attention kernel had waited for them before it let this one start.
    sequence, tile, split, splits = locate(seq_lens, query_starts, first, count, item, S, W)
    first_row, _, first_pair, last_pair = tile_extent(seq_lens, query_starts, sequence, tile, S)
    await_inputs(OVERLAP)
    if splits < 2:
        return
    work = item, group, split, splits, first_row, first_pair, last_pair
    merge_rows(out, lse, scratch, work, 0, S, W, PARTS, ROWS, S.value_columns)


def divide_batch(call: Any, spec: Spec, tiling: Tiling, gpu: Gpu) -> list[tuple[dict[str, Any], int, int]]:
    """For each run of sequences: what an attention kernel and its merge both take, and the programs of each."""
    tokens, sequences = len(call.query), len(call.seq_lens)
    slots = max(1, gpu.sm_count * tiling.programs_per_sm // spec.groups)
    lanes = 1 if sequences == 1 else MAX_SEQUENCES
    if current_mode().batch_invariant:
        # A sequence's share of the slots depends on the others. With none to share, nothing is split or merged.
        slots, lanes = 0, MAX_SEQUENCES
    shared = {
        "seq_lens": vector_of(call.seq_lens),
        "query_starts": vector_of(call.query_starts),
        "out": heads_of(call.out),
        "lse": heads_of(call.lse),
        "scratch": Scratch(slots * spec.groups * spec.rows * (spec.value_columns + 2)),
        "S": spec,
        "W": Schedule(lanes, slots, tiling.min_split, MAX_SPLITS),
    }
    per_launch = ceil_div(sequences, ceil_div(sequences, MAX_SEQUENCES))
    runs = []
    for first in range(0, sequences, per_launch):
        count = min(per_launch, sequences - first)
        if call.query_starts is None:
            tiles = count * ceil_div(spec.group_size, spec.rows)
        else:
            tiles = (tokens * spec.group_size + count * (spec.rows - 1)) // spec.rows
        runs.append((shared | {"first": first, "count": count}, (tiles + slots) * spec.groups, slots * spec.groups))
    return runs


def plan(call: PagedAttention, gpu: Gpu) -> Plan:
    if not len(call.query) or not len(call.seq_lens):
        return []
    inputs, spec, tiling = specify(call, gpu)
    is_scaled = call.key_cache.dtype in FP8
    inputs |= {
        "key_starts": vector_of(call.key_starts),
        "key_scales": loose_axes_of(split_scale(call.key_scale)[1] if is_scaled else None),
        "value_scales": loose_axes_of(split_scale(call.value_scale)[1] if is_scaled else None),
        "tree_mask": loose_axes_of(call.tree_mask),
        "max_queries": 0 if call.tree_mask is None else call.tree_mask.shape[1],
    }
    rows = max(1, spec.rows // 16)
    merge = {"PARTS": MERGE_TILE // rows, "ROWS": rows}
    launches: Plan = []
    for shared, programs, mergers in divide_batch(call, spec, tiling, gpu):
        if tiling.gluon:
            from infernel.attention import hopper_kernel

            launches += hopper_kernel.plan(call, shared | inputs, programs, tiling.stages, gpu)
        else:
            how = tiling.warps, tiling.stages, tiling.options
            launches.append(Launch(paged_attention_kernel, (programs,), shared | inputs, *how))
        launches.append(Launch(merge_splits_kernel, (mergers,), shared | merge))
    return launches
