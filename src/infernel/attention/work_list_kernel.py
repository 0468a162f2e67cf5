"""The tile scheduler for any batch: it lists work tiles on the GPU, from the actual lengths, with no host sync.

Programs take the tiles in the list's order. Three rules make that order:

- Tiles are split along their keys only where a model of the waves says that the batch then ends sooner.
- Longer tiles come first, a few heads at a time. Neighbouring tiles of one head start together, in a burst, so that
  they find each other's keys in L2.
- Narrow tiles, which memory limits, come between the bursts of wide ones, which the tensor cores limit. Both kinds
  then run all the time, as in POD-Attention, though on different SMs.
"""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.limits import MAX_KEYS
from infernel.attention.scheduler_device import Batch, describe, even_runs, key_range, keys_between, most_tiles
from infernel.attention.split_cost_device import allot_splits, demand_of, four_sums, longest_split
from infernel.attention.tile_device import Spec
from infernel.attention.tuning import ListConfig
from infernel.attention.work_list_device import (
    FIELDS,
    LAST_PAIR,
    PART_COUNT,
    TILE_COUNT,
    TILE_COUNTER,
    ListSize,
    WorkTile,
    store_work_tiles,
    work_tile_at,
)
from infernel.device.pdl import await_inputs, peek
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, ceil_div
from infernel.runtime.view import Scratch

BLOCK = tl.constexpr(128)
"""The work tiles that a program writes at once."""
MAX_CHUNKS = 16
RATIO_UNIT = tl.constexpr(4096)
"""The ratio of narrow to wide tiles is an integer, in these parts of 1, so that places add up exactly."""


@triton.jit
def _last_start(work: tl.tensor, tiles: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The part of the batch's time within which the tiles of one kind must start, to end with it."""
    return tl.maximum(1 - work / tl.maximum(tiles, 1) / tl.maximum(share, 1.0), 0.1)


@triton.jit
def _chunks(queries: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The programs that write a sequence's tiles."""
    tiles = tl.cdiv(queries * SPEC.group_size, SPEC.block_m) * SPEC.groups
    return tl.minimum(tl.maximum(tl.cdiv(tiles, BLOCK), 1), tl.num_programs(1))


class Order(NamedTuple):
    """What a program needs to know of the whole batch."""

    share: tl.tensor
    is_mixed: tl.tensor
    narrow_work: tl.tensor
    wide_work: tl.tensor
    narrow_count: tl.tensor
    wide_count: tl.tensor
    part_count: tl.tensor
    splits: tl.tensor
    """Of its own sequence's tiles."""
    parts_before: tl.tensor
    before: tl.tensor
    """The work tiles of their kind that start before them."""


@triton.jit
def _order(
    lengths: tl.tensor,
    queries: tl.tensor,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
    SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> Order:
    """It follows no pointer and has no loop, so any values will do."""
    lane, own = tl.arange(0, lengths.shape[0]), tl.program_id(0)
    demand = demand_of(lengths, queries, capacity, SPEC, CONFIG)
    work = demand.tiles * ((demand.longest + demand.shortest) / 2 + CONFIG.tile_cost)
    narrow_work, wide_work = tl.split(
        tl.sum(tl.join(tl.where(demand.is_narrow, work, 0.0), tl.where(demand.is_narrow, 0.0, work)), 0)
    )
    share = (narrow_work + wide_work) / SIZE.programs
    is_mixed = tl.minimum(narrow_work, wide_work) > CONFIG.mixed_share * (narrow_work + wide_work)
    all_splits, all_parts = allot_splits(
        demand, longest_split(demand, share, is_mixed, SIZE, CONFIG), SPEC, SIZE, CONFIG
    )
    items, ranks = demand.tiles * all_splits, (demand.steps + all_splits - 1) // all_splits
    mine, parts_before, counts, part_count = four_sums(
        tl.where(lane == own, (ranks.to(tl.int64) << 32) + 2 * all_splits + demand.is_narrow, 0),
        tl.where(lane == own, all_parts, 0),
        items.to(tl.int64) << tl.where(demand.is_narrow, 32, 0),
        tl.where(all_splits > 1, items, 0).to(tl.int64),
    )
    rank, splits, is_narrow = (mine >> 32).to(tl.int32), mine.to(tl.int32) >> 1, mine & 1 == 1
    narrow_count, wide_count = (counts >> 32).to(tl.int32), counts.to(tl.int32)
    is_earlier = (demand.is_narrow == is_narrow) & ((ranks > rank) | ((ranks == rank) & (lane < own)))
    before = tl.sum(tl.where(is_earlier, items, 0))
    return Order(
        share, is_mixed, narrow_work, wide_work, narrow_count, wide_count, part_count, splits, parts_before, before
    )


@triton.jit
def _peek_batch(seq_lens: Vector, query_starts: Vector, sequence: tl.tensor, is_sequence: tl.tensor) -> tl.tuple:
    """Lengths and numbers of queries, as `describe` would give them now."""
    lengths = peek(seq_lens.pointer + sequence.to(tl.int64) * seq_lens.stride, is_sequence).to(tl.int32)
    if query_starts is None:
        return lengths, is_sequence.to(tl.int32)
    else:
        starts = query_starts.pointer + sequence.to(tl.int64) * query_starts.stride
        return lengths, (peek(starts + query_starts.stride, is_sequence) - peek(starts, is_sequence)).to(tl.int32)


@triton.jit
def _store_own_tiles(
    order: Order,
    own_sequence: tl.tuple,
    work_list: tl.tensor,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
    SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    share, is_mixed, narrow_work, wide_work, narrow_count, wide_count, part_count, splits, parts_before, before = order
    sequence, length, first_row, queries, origin = own_sequence
    pairs, chunk = tl.maximum(queries, 0) * SPEC.group_size, tl.program_id(1)
    tiles, is_narrow = tl.cdiv(pairs, SPEC.block_m), pairs <= CONFIG.narrow_rows
    ratio = _last_start(wide_work, wide_count, share) / _last_start(narrow_work, narrow_count, share)
    ratio = tl.maximum((ratio * narrow_count / tl.maximum(wide_count, 1) * RATIO_UNIT).to(tl.int64), 1)

    # A section is the fewest heads whose tiles, longest first, balance the programs by themselves.
    per_head = tl.maximum(tiles * splits, 1)
    section_heads = tl.minimum(tl.cdiv(CONFIG.section_waves * SIZE.programs, per_head), SPEC.groups)
    # Within a burst the tiles' lengths differ, which leaves a ragged end unless narrow tiles fill it.
    burst = (share * (CONFIG.burst_share * SPEC.block_n * SPEC.group_size / SPEC.block_m)).to(tl.int32)
    burst = tl.where(is_mixed, CONFIG.burst, tl.minimum(tl.maximum(burst, 1), CONFIG.burst))
    total = tiles * splits * SPEC.groups
    for lead in range(chunk * BLOCK, total, _chunks(queries, SPEC) * BLOCK):
        index = lead + tl.arange(0, BLOCK)
        exists, from_end = index < total, tl.maximum(total - 1 - index, 0)
        first_head = from_end // (section_heads * per_head) * section_heads
        heads, in_section = tl.minimum(section_heads, SPEC.groups - first_head), from_end - first_head * per_head
        first_tile = in_section // (heads * splits * burst) * burst
        width, in_band = tl.maximum(tl.minimum(burst, tiles - first_tile), 1), in_section - first_tile * heads * splits
        tile, turn = first_tile + in_band % width, in_band // width
        group, split = first_head + turn % heads, turn // heads
        first_pair = tile * SPEC.block_m
        last_pair = tl.minimum(first_pair + SPEC.block_m, pairs)
        start, end = key_range(length - queries, first_pair, last_pair, length, capacity - origin, SPEC)
        if SPEC.segment is None:
            start, end = keys_between(start, end, split, split + 1, splits, SPEC)
        elif splits > 1:
            # From the last segment to the first, as a program that takes them all walks them.
            lowest = key_range(length - queries, 0, 1, length, capacity, SPEC)[0] // SPEC.segment
            edge = (lowest + splits - 1 - split) * SPEC.segment
            start, end = tl.maximum(start, edge), tl.minimum(end, edge + SPEC.segment)
        first_part = (tile * SPEC.groups + group) * splits
        part = (
            parts_before.to(tl.int32) + first_part * tl.minimum(pairs, SPEC.block_m) + split * (last_pair - first_pair)
        )

        place = (before + index).to(tl.int64)
        if is_narrow:
            place += tl.minimum((place * RATIO_UNIT // (ratio * CONFIG.burst) + 1) * CONFIG.burst, wide_count)
        else:
            place += tl.minimum(tl.cdiv(place // CONFIG.burst * CONFIG.burst * ratio, RATIO_UNIT), narrow_count)
        tile_fields = sequence, group, first_row, length - queries, first_pair, last_pair, start, end, origin
        store_work_tiles(work_tile_at(work_list, place, SIZE), WorkTile(*tile_fields, part, split, splits), exists)
        part_number = (parts_before >> 32).to(tl.int32) + first_part + split
        tl.store(work_list + FIELDS + part_number, place.to(tl.int32), exists & (splits > 1))

    if (tl.program_id(0) == 0) & (chunk == 0):
        tl.store(work_list + TILE_COUNTER, 0)
        tl.store(work_list + TILE_COUNT, narrow_count + wide_count)
        tl.store(work_list + PART_COUNT, part_count.to(tl.int32))
        for lead in range(0, SIZE.programs, BLOCK):
            stop = lead + tl.arange(0, BLOCK)
            tl.store(
                work_tile_at(work_list, narrow_count + wide_count + stop, SIZE) + LAST_PAIR, 0, stop < SIZE.programs
            )


@triton.jit
def _list_own_tiles(
    seq_lens: Vector,
    query_starts: Vector,
    key_starts: Vector,
    work_list: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
    SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The kernel before seldom writes the lengths, so the order is worked out while it runs, and again if it did."""
    lane, own = tl.arange(0, LANES), first + tl.program_id(0)
    seen_lengths, seen_queries = _peek_batch(seq_lens, query_starts, first + lane, lane < count)
    is_stale = tl.full((), True, tl.int1)
    # One copy of the arithmetic, so that programs which saw different values still end with the same roundings.
    while is_stale:
        order = _order(seen_lengths, seen_queries, capacity, SPEC, SIZE, CONFIG)
        await_inputs(PDL)
        lengths, _, all_queries = describe(seq_lens, query_starts, first + lane, lane < count)
        length, first_row, queries = describe(seq_lens, query_starts, own, own >= 0)
        origin = 0
        if key_starts is not None:
            origin = tl.maximum(load_at(key_starts, own, own >= 0).to(tl.int32), 0)
        is_stale = tl.max(((lengths != seen_lengths) | (all_queries != seen_queries)).to(tl.int32)) > 0
        seen_lengths, seen_queries = lengths, all_queries
        if not is_stale:
            _store_own_tiles(order, (own, length, first_row, queries, origin), work_list, capacity, SPEC, SIZE, CONFIG)


@triton.jit(do_not_specialize=["first", "count", "capacity"])
def list_work_kernel(
    seq_lens: Vector,
    query_starts: Vector,
    key_starts: Vector,
    work_list: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    capacity: tl.int32,
    SPEC: tl.constexpr,
    SIZE: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program works out the whole batch's order, and writes some tiles of one sequence. Latency limits it."""
    if tl.program_id(1) > 0:
        await_inputs(PDL)
        queries = describe(seq_lens, query_starts, first + tl.program_id(0), count > 0)[2]
        if tl.program_id(1) >= _chunks(queries, SPEC):
            return
    if count <= BLOCK:
        _list_own_tiles(
            seq_lens, query_starts, key_starts, work_list, first, count, capacity, SPEC, SIZE, CONFIG, BLOCK, PDL
        )
    else:
        LANES: tl.constexpr = CONFIG.max_sequences
        _list_own_tiles(
            seq_lens, query_starts, key_starts, work_list, first, count, capacity, SPEC, SIZE, CONFIG, LANES, PDL
        )


class Run(NamedTuple):
    """Up to `max_sequences` sequences."""

    listing: list[Launch]
    """Empty if the list has been made."""
    shared: dict[str, Any]
    """What an attention kernel and the merge both take."""
    most_work_tiles: int


def list_work(
    call: Batch, spec: Spec, config: ListConfig, programs: int, key_starts: Tensor | None = None
) -> Iterator[Run]:
    size = ListSize(
        programs=programs,
        max_parts=FIELDS.value * ceil_div(programs * config.parts_per_program, FIELDS.value),
        scratch_rows=programs * config.tiles_of_scratch * spec.block_m,
    )
    # In batch-invariant mode each program also has a tile of scratch for the segments that it has been through.
    scratch_rows = size.scratch_rows + (programs * spec.block_m if spec.segment else 0)
    scratch = Scratch(scratch_rows * spec.value_columns + 2 * size.scratch_rows)
    # Without what the list does not depend on, which would only compile it again.
    unused: dict[str, Any] = dict.fromkeys(("key_columns", "value_columns", "value_size", "table_stride", "softcap"))
    tiling = Spec(**{field.name: getattr(spec, field.name) for field in fields(Spec)} | unused)
    runs, buffer = even_runs(call.seq_lens.shape[0], config.max_sequences), call.work_list
    for first, count in runs:
        tiles = most_tiles(call, spec, count) * spec.groups
        numel = (tiles + size.max_parts + programs + 1) * FIELDS.value + size.max_parts
        is_kept = buffer is not None and len(runs) == 1 and buffer.shape[0] >= numel
        work_list = buffer if is_kept else Scratch(numel, torch.int32)
        shared = {"work_list": work_list, "scratch": scratch, "SPEC": spec, "SIZE": size}
        arguments = shared | {
            "seq_lens": vector_of(call.seq_lens),
            "query_starts": vector_of(call.query_starts),
            "key_starts": vector_of(key_starts),
            "first": first,
            "count": count,
            "capacity": min(call.capacity, MAX_KEYS),
            "SPEC": tiling,
            "CONFIG": config,
        }
        # Among many sequences, programs that only find nothing to do would cost more than they save.
        chunks = MAX_CHUNKS if count <= 32 else MAX_CHUNKS // 4
        listing = [] if is_kept and call.is_listed else [Launch(list_work_kernel, (count, chunks), arguments)]
        yield Run(listing, shared, tiles + size.max_parts)
