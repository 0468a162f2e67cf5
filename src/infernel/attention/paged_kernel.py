"""The paged attention kernel, and the one that merges its splits."""

import triton
import triton.language as tl

from infernel.attention.paged import PagedAttention
from infernel.attention.schedule_device import MAX_SEQUENCES, MAX_SPLITS, Schedule, locate, tile_extent
from infernel.attention.softmax_device import LOWEST, absorb_parts, empty_state, normalised
from infernel.attention.sparsity_device import count_visible_before, visible_blocks
from infernel.attention.tile_device import attend, specify
from infernel.cache.layout_device import Cache
from infernel.runtime.device import LN_2, await_inputs, prefetch
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Launch, Plan, Scratch, ceil_div
from infernel.runtime.strided import Heads, Vector, head_pointers, heads_of, vector_of

# Partial results that the merge loads at once.
MERGE_TILE = 16


@triton.jit
def store_result(
    out: Heads, lse: Heads, token: tl.tensor, head: tl.tensor, is_row: tl.tensor, state: tl.tuple, S: tl.constexpr
) -> None:
    column = tl.arange(0, S.value_columns)
    tl.store(
        head_pointers(out, token, head, column), normalised(state), is_row[:, None] & (column < S.value_size)[None, :]
    )
    if lse is not None:
        log_total = (state[0] + tl.log2(state[1])) * LN_2
        tl.store(head_pointers(lse, token, head, tl.arange(0, 1)), log_total[:, None], is_row[:, None])


@triton.jit
def _scratch_pointers(
    scratch: tl.tensor, item: tl.tensor, group: tl.tensor, row: tl.tensor, S: tl.constexpr, W: tl.constexpr
) -> tl.tuple:
    """Where a split keeps a row's peak, its total and the first column of its result."""
    SCRATCH_ROWS: tl.constexpr = W.slots * S.groups * S.rows
    index = (item * S.groups + group) * S.rows + row
    return scratch + index, scratch + SCRATCH_ROWS + index, scratch + 2 * SCRATCH_ROWS + index * S.value_columns


@triton.jit
def _prefetch_metadata(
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
    prefetch(block_table + sequence * row_stride + column * S.table_stride)


@triton.jit(do_not_specialize=["first", "count", "table_row_stride", "capacity"])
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
    S: tl.constexpr,
    W: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program attends a tile of (token, head) pairs that share a KV head over one split of the keys.

    In decode the cache's bytes limit it; in prefill, the tensor cores and the exponentials between their products.
    """
    if OVERLAP:
        _prefetch_metadata(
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
    start, shared_start = 0, 0
    end, shared_end = tl.minimum(tl.maximum(latest + 1, 0), capacity), tl.maximum(earliest + 1, 0)
    if S.window is not None:
        start, shared_start = tl.maximum(earliest + 1 - S.window, 0), latest + 1 - S.window
    blocks = ()
    if S.pattern is not None:
        blocks = visible_blocks(shared_end, group, S.pattern)
        end = count_visible_before(end, blocks, S.pattern)
    first_step = start // S.keys
    steps = tl.maximum(tl.cdiv(end, S.keys) - first_step, 0)
    start = tl.maximum(start, (first_step + steps * split // splits) * S.keys)
    end = tl.minimum(end, (first_step + steps * (split + 1) // splits) * S.keys)

    pages = block_table + sequence * table_row_stride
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
        group,
        rows,
        start,
        end,
        shared_start,
        shared_end,
        blocks,
        split == 0,
        S,
    )
    if splits == 1:
        store_result(out, lse, token, head, is_row, state, S)
    else:
        peaks, totals, parts = _scratch_pointers(scratch, item, group, tl.arange(0, S.rows), S, W)
        tl.store(peaks, state[0], is_row)
        tl.store(totals, state[1], is_row)
        tl.store(parts[:, None] + tl.arange(0, S.value_columns)[None, :], normalised(state), is_row[:, None])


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
    for lead in range(split * ROWS, last_pair - first_pair, splits * ROWS):
        row = lead + tl.arange(0, ROWS)
        pair = first_pair + row
        state = empty_state(ROWS, S.value_columns)
        for first_part in range(0, splits, PARTS):
            part = first_part + tl.arange(0, PARTS)[:, None]
            mask = (part < splits) & (pair < last_pair)[None, :]
            peaks, totals, parts = _scratch_pointers(scratch, item - split + part, group, row[None, :], S, W)
            results = tl.load(parts[:, :, None] + tl.arange(0, S.value_columns)[None, None, :], mask[:, :, None], 0.0)
            state = absorb_parts(state, tl.load(peaks, mask, LOWEST), tl.load(totals, mask, 0.0), results, 1.0)
        token, head = first_row + pair // S.group_size, group * S.group_size + pair % S.group_size
        store_result(out, lse, token, head, pair < last_pair, state, S)


def plan(call: PagedAttention, gpu: Gpu) -> Plan:
    tokens, sequences = len(call.query), len(call.seq_lens)
    if not tokens or not sequences:
        return []
    inputs, spec, tiling = specify(call, gpu)
    slots = max(1, gpu.sm_count * tiling.programs_per_sm // spec.groups)
    schedule = Schedule(1 if sequences == 1 else MAX_SEQUENCES, slots, tiling.min_split, MAX_SPLITS)
    shared = {
        "seq_lens": vector_of(call.seq_lens),
        "query_starts": vector_of(call.query_starts),
        "out": heads_of(call.out),
        "lse": heads_of(call.lse),
        "scratch": Scratch(slots * spec.groups * spec.rows * (spec.value_columns + 2)),
        "S": spec,
        "W": schedule,
    }
    merge_rows = max(1, spec.rows // 16)
    merge = {"PARTS": MERGE_TILE // merge_rows, "ROWS": merge_rows}
    per_launch = ceil_div(sequences, ceil_div(sequences, MAX_SEQUENCES))
    launches = []
    for first in range(0, sequences, per_launch):
        count = min(per_launch, sequences - first)
        if call.query_starts is None:
            tiles = count * ceil_div(spec.group_size, spec.rows)
        else:
            tiles = (tokens * spec.group_size + count * (spec.rows - 1)) // spec.rows
        arguments = shared | {"first": first, "count": count}
        grid = ((tiles + slots) * spec.groups,)
        launches += [
            Launch(paged_attention_kernel, grid, arguments | inputs, tiling.warps, tiling.stages, tiling.options),
            Launch(merge_splits_kernel, (slots * spec.groups,), arguments | merge),
        ]
    return launches
