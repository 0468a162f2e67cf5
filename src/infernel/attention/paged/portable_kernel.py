"""The paged attention kernel."""

from typing import Any

import triton
import triton.language as tl

from infernel.attention.paged.op import PagedAttention, split_scale
from infernel.attention.paged.sparsity_device import count_visible_before, visible_blocks
from infernel.attention.paged.tile_device import Spec, attend, specify
from infernel.attention.paged.tiling import Tiling
from infernel.attention.schedule_device import MAX_SEQUENCES, MAX_SPLITS, Schedule, locate, tile_extent
from infernel.attention.splits_kernel import keys_of_split, merge_launch, store_split
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.paged_cache import Cache
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.strided import Heads, Vector, heads_of, load_at, vector_of
from infernel.runtime.checks import FP8
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch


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
    PDL: tl.constexpr,
) -> None:
    """One program attends a tile of (token, head) pairs that share a KV head over one split of the keys.

    In decode the cache's bytes limit it; in prefill, the tensor cores and the exponentials between their products.
    """
    if PDL:
        prefetch_metadata(
            seq_lens, block_table, first, count, table_row_stride, capacity // key_cache.geometry.page_size, S
        )
    await_inputs(PDL)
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


def divide_batch(call: Any, spec: Spec, tiling: Tiling, target: Target) -> list[tuple[dict[str, Any], int]]:
    """For each run of sequences: what an attention kernel and its merge both take, and the former's programs."""
    tokens, sequences = call.query.shape[0], call.seq_lens.shape[0]
    slots = max(1, target.sm_count * tiling.programs_per_sm // spec.groups)
    lanes = 1 if sequences == 1 else MAX_SEQUENCES
    if target.batch_invariant:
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
        runs.append((shared | {"first": first, "count": count}, (tiles + slots) * spec.groups))
    return runs


def plan(call: PagedAttention, target: Target) -> Plan:
    if not call.query.shape[0] or not call.seq_lens.shape[0]:
        return []
    inputs, spec, tiling = specify(call, target)
    is_scaled = call.key_cache.dtype in FP8
    inputs |= {
        "key_starts": vector_of(call.key_starts),
        "key_scales": loose_axes_of(split_scale(call.key_scale)[1] if is_scaled else None),
        "value_scales": loose_axes_of(split_scale(call.value_scale)[1] if is_scaled else None),
        "tree_mask": loose_axes_of(call.tree_mask),
        "max_queries": 0 if call.tree_mask is None else call.tree_mask.shape[1],
    }
    launches: Plan = []
    for shared, programs in divide_batch(call, spec, tiling, target):
        if tiling.gluon:
            from infernel.attention.paged import hopper_kernel

            launches += hopper_kernel.plan(call, shared | inputs, programs, tiling.stages, target)
        else:
            how = tiling.warps, tiling.stages, tiling.options
            launches.append(Launch(paged_attention_kernel, (programs,), shared | inputs, *how))
        launches.append(merge_launch(shared))
    return launches
