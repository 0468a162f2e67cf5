"""Divides a batch into work items on the GPU, from the actual lengths, with no planning launch and no host sync.

An item is one tile of a sequence's queries over one split of its keys; the grid has a program for each item and
group of heads. Of `slots` items that the GPU can run at once, each sequence gets its share by cost, rounded down,
and at least one for each tile. So a long request among short ones is split, and a large uniform batch is not.

Split items come first, since they are the longest. There are at most `slots` of them, so an item's number is also
its place in a scratch buffer whose size does not depend on the batch.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from infernel.device.strided import Vector, load_at

# Every program reads all of its launch's lengths, so larger batches take several launches.
MAX_SEQUENCES = 256
MAX_SPLITS = 128


@dataclass(frozen=True)
class Schedule:
    lanes: int
    """A power of two that holds the launch's sequences."""
    slots: int
    min_split: int
    max_splits: int


@triton.jit
def _describe(seq_lens: Vector, query_starts: Vector, sequence: tl.tensor, is_sequence: tl.tensor) -> tl.tuple:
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
    S: tl.constexpr,
    W: tl.constexpr,
) -> tl.tuple:
    """`(sequence, tile, split, splits)` for an item of sequences `first` to `first + count`. 0 splits: no item."""
    lane = tl.arange(0, W.lanes)
    keys, _, queries = _describe(seq_lens, query_starts, first + lane, lane < count)
    if S.window is not None:
        keys = tl.minimum(keys, S.window + S.lookahead + S.rows // S.group_size)
    keys = tl.maximum(keys, 0)
    tiles = tl.cdiv(tl.maximum(queries, 0) * S.group_size, S.rows)
    # The nudge keeps a share that is exactly whole from rounding down; it is too small to add a slot.
    share = keys * ((W.slots + 0.01) / tl.maximum(tl.sum(keys.to(tl.float32) * tiles), 1.0))
    splits = tl.maximum(tl.minimum(tl.minimum(share, W.max_splits).to(tl.int32), keys // W.min_split), 1)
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
    seq_lens: Vector, query_starts: Vector, sequence: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The sequence's first query row and that query's position, and the tile's range of (token, head) pairs."""
    length, first_row, queries = _describe(seq_lens, query_starts, sequence, sequence >= 0)
    pairs = queries * S.group_size
    # Later tiles see more keys, so they start first.
    first_pair = (tl.cdiv(pairs, S.rows) - 1 - tile) * S.rows
    return first_row, length - queries, first_pair, tl.minimum(first_pair + S.rows, pairs)
