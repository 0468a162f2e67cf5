"""The tile scheduler for decode, where a launch of its own would cost too much: each program finds its own tile.

It reads the actual lengths on the GPU, with no host sync. Other batches take `work_list_kernel`.

An item is one tile of a sequence's queries over one split of its keys, and a work tile is an item for one group of
heads. Of `slots` items that the GPU can run at once, each sequence gets its share by cost, rounded down, and at
least one for each tile. So a long request among short ones is split, and a large uniform batch is not.

Split items come first, since they are the longest. There are at most `slots` of them, so an item's number is also
its place in a scratch buffer whose size does not depend on the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.tile_device import Spec
from infernel.attention.tuning import PortableConfig
from infernel.device.pdl import prefetch
from infernel.device.strided import Vector, heads_of, load_at, vector_of
from infernel.runtime.plan import ceil_div
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch


class Batch(Protocol):
    """What the scheduler and the merge read of a call."""

    query: Tensor
    seq_lens: Tensor
    query_starts: Tensor | None
    out: Tensor
    lse: Tensor | None
    work_list: Tensor | None
    """A buffer that outlives the call."""
    is_listed: bool
    """Whether a call like this one has left its list there."""

    @property
    def capacity(self) -> int: ...


@dataclass(frozen=True)
class Schedule:
    lanes: int
    """A power of two that holds the launch's sequences."""
    slots: int
    min_split: int
    max_splits: int
    scratch_rows: int


def mean_queries(call: Batch) -> int:
    """To a sequence, rounded up."""
    return 1 if call.query_starts is None else (call.query.shape[0] - 1) // call.seq_lens.shape[0] + 1


def most_tiles(call: Batch, spec: Spec, sequences: int) -> int:
    """That so many of the call's sequences can have, for each group of heads."""
    if call.query_starts is None:
        return sequences * ceil_div(spec.group_size, spec.block_m)
    return (call.query.shape[0] * spec.group_size + sequences * (spec.block_m - 1)) // spec.block_m


def divide_batch(
    call: Batch, spec: Spec, config: PortableConfig, target: Target
) -> Iterator[tuple[dict[str, Any], int]]:
    """For each launch: what an attention kernel and its merge both take, and the most work tiles that it can have."""
    sequences = call.seq_lens.shape[0]
    # No usual layout has a token stride that follows the count. Fixing these saves a third of a replay's steps.
    int(call.query.stride(0)), int(call.out.stride(0))
    if target.batch_invariant:
        # A sequence's share of the slots depends on the others. With none to share, nothing is split or merged.
        slots, lanes = 0, config.max_sequences
    else:
        slots = max(1, target.sm_count * config.programs_per_sm // spec.groups)
        lanes = 1 if sequences == 1 else config.max_sequences
    scratch_rows = slots * spec.groups * spec.block_m
    shared = {
        "seq_lens": vector_of(call.seq_lens),
        "query_starts": vector_of(call.query_starts),
        "out": heads_of(call.out),
        "lse": heads_of(call.lse),
        "scratch": Scratch(scratch_rows * (spec.value_columns + 2)),
        "SPEC": spec,
        "SCHEDULE": Schedule(lanes, slots, config.min_split, config.max_splits, scratch_rows),
    }
    for first, count in even_runs(sequences, config.max_sequences):
        yield shared | {"first": first, "count": count}, (most_tiles(call, spec, count) + slots) * spec.groups


def even_runs(total: int, longest: int) -> list[tuple[int, int]]:
    """The start and length of each. A template then fixes only how many they are."""
    if total <= longest:
        return [(0, total)]
    last = int((total - 1) // longest)
    length = (total + last) // (last + 1)
    return [*((run * length, length) for run in range(last)), (last * length, total - last * length)]


@triton.jit
def prefetch_metadata(
    seq_lens: Vector,
    block_table: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    row_stride: tl.tensor,
    columns: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Pulls lengths and block ids into L2 while the kernel before still runs. Keys cannot load until both have."""
    sequence = first + tl.program_id(0) % count
    column = tl.minimum(tl.program_id(0) // count * 16, columns - 1).to(tl.int64)
    prefetch(seq_lens.pointer + sequence.to(tl.int64) * seq_lens.stride)
    if block_table is not None:
        prefetch(block_table + sequence * row_stride + column * SPEC.table_stride)


@triton.jit
def describe(seq_lens: Vector, query_starts: Vector, sequence: tl.tensor, is_sequence: tl.tensor) -> tl.tuple:
    """A sequence's length, first query row and number of queries."""
    length = load_at(seq_lens, sequence, is_sequence).to(tl.int32)
    if query_starts is None:
        return length, sequence, is_sequence.to(tl.int32)
    else:
        first_row = load_at(query_starts, sequence, is_sequence).to(tl.int32)
        return length, first_row, load_at(query_starts, sequence + 1, is_sequence).to(tl.int32) - first_row


@triton.jit
def locate(
    seq_lens: Vector,
    query_starts: Vector,
    first: tl.tensor,
    count: tl.tensor,
    item: tl.tensor,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> tl.tuple:
    """`(sequence, tile, split, splits)` for an item of sequences `first` to `first + count`. 0 splits: no item."""
    lane = tl.arange(0, SCHEDULE.lanes)
    keys, _, queries = describe(seq_lens, query_starts, first + lane, lane < count)
    if SPEC.window is not None:
        keys = tl.minimum(keys, SPEC.window + SPEC.lookahead + SPEC.block_m // SPEC.group_size)
    keys = tl.maximum(keys, 0)
    tiles = tl.cdiv(tl.maximum(queries, 0) * SPEC.group_size, SPEC.block_m)
    # The nudge keeps a share that is exactly whole from rounding down; it is too small to add a slot.
    share = keys * ((SCHEDULE.slots + 0.01) / tl.maximum(tl.sum(keys.to(tl.float32) * tiles), 1.0))
    splits = tl.maximum(tl.minimum(tl.minimum(share, SCHEDULE.max_splits).to(tl.int32), keys // SCHEDULE.min_split), 1)
    items = tiles * splits
    # Several numbers ride in each 64-bit reduction, because every one delays the first load of keys.
    counts = tl.where(splits > 1, items.to(tl.int64), items.to(tl.int64) << 32)
    before = tl.cumsum(counts, 0) - counts
    place = item - tl.where(splits > 1, before, (before >> 32) + tl.sum(counts.to(tl.int32))).to(tl.int32)
    found = tl.sum(tl.where((place >= 0) & (place < items), (place.to(tl.int64) << 32) | (lane << 16) | splits, 0))
    index, split_count = (found >> 32).to(tl.int32), found.to(tl.int32) & 0xFFFF
    divisor = tl.maximum(split_count, 1)
    return first + (found.to(tl.int32) >> 16), index // divisor, index % divisor, split_count


@triton.jit
def tile_extent(
    seq_lens: Vector, query_starts: Vector, sequence: tl.tensor, tile: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The sequence's first query row and that query's position, and the tile's range of (token, head) pairs."""
    length, first_row, queries = describe(seq_lens, query_starts, sequence, sequence >= 0)
    pairs = queries * SPEC.group_size
    # Later tiles see more keys, so they start first.
    first_pair = (tl.cdiv(pairs, SPEC.block_m) - 1 - tile) * SPEC.block_m
    return first_row, length - queries, first_pair, tl.minimum(first_pair + SPEC.block_m, pairs)


@triton.jit
def key_range(
    first_position: tl.tensor,
    first_pair: tl.tensor,
    last_pair: tl.tensor,
    length: tl.tensor,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """From the first key that any of a tile's pairs sees, up to the last."""
    if SPEC.lookahead > 0:
        capacity = tl.minimum(capacity, length)
    end = tl.minimum(first_position + (last_pair - 1) // SPEC.group_size + (1 + SPEC.lookahead), capacity)
    start = tl.zeros_like(end)
    if SPEC.window is not None:
        start = tl.maximum(first_position + first_pair // SPEC.group_size + 1 - SPEC.window, start)
    return start, tl.maximum(end, 0)


@triton.jit
def keys_of_split(
    start: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """A split's share of the keys from `start` to `end`, cut between steps."""
    first_step = start // SPEC.block_n
    steps = tl.maximum(tl.cdiv(end, SPEC.block_n) - first_step, 0)
    start = tl.maximum(start, (first_step + steps * split // splits) * SPEC.block_n)
    return start, tl.minimum(end, (first_step + steps * (split + 1) // splits) * SPEC.block_n)
