"""The tile scheduler for decode, where a launch of its own would cost too much: each program finds its own work.

It reads the actual lengths on the GPU, with no host sync. Other batches take `work_list_kernel`.

The sequences' tiles of queries lie end to end on a line. A program takes one span of that line for one group of heads,
and attends each piece of a tile within it. Of two layouts, the one that should end sooner is used:

- Aligned: a tile is a whole number of spans wide, by its share of the keys. A program has one piece, and a large batch
  is not split at all. That suits even lengths.
- Stream-K, as in LeanAttention: a tile is as wide as its steps, and the line has a span for each program that the GPU
  can run at once. All then end together, whatever the lengths.

Only a program's first and last pieces can be parts of split tiles, so the size of scratch does not depend on the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.tile_device import Spec
from infernel.attention.tuning import PortableConfig, StreamConfig
from infernel.device.pdl import peek, prefetch
from infernel.device.strided import Vector, heads_of, load_at, vector_of
from infernel.runtime.plan import ceil_div
from infernel.runtime.symbols import traced
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

MAX_WIDTH = tl.constexpr(0xFFFF)
"""Of a tile on the line. Longer ones only count as this long."""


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
    """The spans that the aligned layout splits tiles to fill."""
    streams: int
    """The spans of stream-K, or 0 if it is not considered."""
    spans: int
    """The more of the two."""
    min_split: int
    max_splits: int
    scratch_rows: int
    stream: StreamConfig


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
    """For each launch: what an attention kernel and its merge both take, and the most programs that it can need."""
    sequences = call.seq_lens.shape[0]
    # No usual layout has a token stride that follows the count. Fixing these saves a third of a replay's steps.
    int(call.query.stride(0)), int(call.out.stride(0))
    slots, streams, lanes = max(1, target.sm_count * config.programs_per_sm // spec.groups), 0, config.max_sequences
    if target.batch_invariant:
        # A sequence's share of the slots depends on the others. With none to share, nothing is split or merged.
        slots = 0
    elif sequences == 1:
        lanes = 1
    elif spec.window is None or spec.window >= config.stream.min_steps * spec.block_n:
        resident = target.sm_count * (config.programs_per_sm + config.stream.more_per_sm)
        streams = round(resident * config.stream.share) // spec.groups
    spans = max(slots, streams)
    scratch_rows = (spans + streams) * spec.groups * spec.block_m
    schedule = Schedule(lanes, slots, streams, spans, config.min_split, config.max_splits, scratch_rows, config.stream)
    shared = {
        "seq_lens": vector_of(call.seq_lens),
        "query_starts": vector_of(call.query_starts),
        "out": heads_of(call.out),
        "lse": heads_of(call.lse),
        "scratch": Scratch(scratch_rows * (spec.value_columns + 2)),
        "SPEC": spec,
        "SCHEDULE": schedule,
    }
    for first, count in even_runs(sequences, config.max_sequences):
        yield shared | {"first": first, "count": count}, traced(max, most_tiles(call, spec, count), spans) * spec.groups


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


class Line(NamedTuple):
    starts: tl.tensor
    """Of each sequence's first tile."""
    ends: tl.tensor
    widths: tl.tensor
    """Of each of a sequence's tiles."""
    span: tl.tensor


class Piece(NamedTuple):
    """From `low` up to `high` of a tile's `width`, which is 0 past the line's end."""

    sequence: tl.tensor
    tile: tl.tensor
    low: tl.tensor
    high: tl.tensor
    width: tl.tensor


@triton.jit
def lay_out(
    seq_lens: Vector,
    query_starts: Vector,
    first: tl.tensor,
    count: tl.tensor,
    SPEC: tl.constexpr,
    SCHEDULE: tl.constexpr,
) -> Line:
    """Sequences `first` to `first + count`."""
    lane = tl.arange(0, SCHEDULE.lanes)
    keys, _, queries = describe(seq_lens, query_starts, first + lane, lane < count)
    return _line_of(keys, queries, SPEC, SCHEDULE)


@triton.jit
def guess_start(
    seq_lens: Vector, first: tl.tensor, count: tl.tensor, SPEC: tl.constexpr, SCHEDULE: tl.constexpr
) -> tl.tuple:
    """This program's first sequence and step, from lengths that may be stale. The step is -1 if it has no work."""
    lane = tl.arange(0, SCHEDULE.lanes)
    keys = tl.maximum(peek(seq_lens.pointer + (first + lane).to(tl.int64) * seq_lens.stride, lane < count), 0)
    line = _line_of(keys.to(tl.int32), (lane < count).to(tl.int32), SPEC, SCHEDULE)
    place = tl.program_id(0) // SPEC.groups * line.span
    piece = piece_at(line, first, place, place + 1)
    steps = tl.max(tl.where(first + lane == piece.sequence, tl.cdiv(keys.to(tl.int32), SPEC.block_n), 0))
    # The clamp keeps a wild length from overflowing the product.
    step = tl.minimum(tl.maximum(steps, 0), 0x7FFF) * piece.low // tl.maximum(piece.width, 1)
    return piece.sequence, tl.where(piece.width > 0, step, -1)


@triton.jit
def _line_of(keys: tl.tensor, queries: tl.tensor, SPEC: tl.constexpr, SCHEDULE: tl.constexpr) -> Line:
    """Sums are integers, so that kernels with other warps get the same line."""
    if SPEC.window is not None:
        keys = tl.minimum(keys, SPEC.window + SPEC.lookahead + SPEC.block_m // SPEC.group_size)
    tiles = tl.cdiv(tl.maximum(queries, 0) * SPEC.group_size, SPEC.block_m)
    keys = tl.where(tiles > 0, tl.minimum(tl.maximum(keys, 0), (MAX_WIDTH - 1) * SPEC.block_n), 0)
    steps = tl.maximum(tl.cdiv(keys, SPEC.block_n), 1)
    # Several numbers ride in each reduction, because every one delays the first load of keys.
    sums = tl.sum(((steps.to(tl.int64) << 24) + 1) * tiles)
    all_steps, all_tiles = sums >> 24, sums.to(tl.int32) & 0xFFFFFF
    # The nudge keeps a share that is exactly whole from rounding down; it is too small to add a slot.
    spare = (tl.maximum(SCHEDULE.slots - all_tiles, 0) + 0.01) / tl.maximum(all_steps, 1).to(tl.float32)
    widths = tl.minimum(1 + (steps * spare).to(tl.int32), SCHEDULE.max_splits)
    widths, span = tl.maximum(tl.minimum(widths, keys // SCHEDULE.min_split), 1), tl.full((), 1, tl.int32)
    if SCHEDULE.streams > 0:
        STREAM: tl.constexpr = SCHEDULE.stream
        length = tl.minimum(all_steps + all_tiles, 1 << 30).to(tl.int32)  # Starting a tile takes about a step.
        even, aligned = tl.maximum(tl.cdiv(length, SCHEDULE.streams), 2), tl.max((steps / widths).to(tl.int32))
        # At worst the longest piece starts with the last wave. Short tiles start sooner in waves than in a loop.
        if (all_tiles > SCHEDULE.spans) & (all_steps >= STREAM.min_steps * all_tiles):
            aligned += (all_tiles - 1) // SCHEDULE.spans * (length // all_tiles)
        if (even + even // STREAM.margin + STREAM.cost < aligned) & (length < 1 << 30):
            widths, span = steps + 1, even
            if SCHEDULE.streams >= SCHEDULE.max_splits:
                span = tl.maximum(span, tl.cdiv(tl.max(widths), SCHEDULE.max_splits - 1))
    ends = tl.cumsum(tiles * widths, 0)
    return Line(ends - tiles * widths, ends, widths, span)


@triton.jit
def own_span(line: Line, SPEC: tl.constexpr, IS_STREAMED: tl.constexpr) -> tl.tuple:
    """Where this program starts and stops, and the most pieces between.

    A kernel has a copy of its body for each layout: in a loop, the aligned one starts a microsecond later. That loop
    must not hoist invariants, which would spill the main loop's registers.
    """
    index = tl.program_id(0) // SPEC.groups
    if IS_STREAMED:
        place, stop = index * line.span, (index + 1) * line.span
        low, high = tl.maximum(place, line.starts) - line.starts, tl.minimum(stop, line.ends) - line.starts
        return place, stop, tl.sum(tl.where(low < high, tl.cdiv(high, line.widths) - low // line.widths, 0))
    else:
        return index, index + 1, 1


@triton.jit
def piece_at(line: Line, first: tl.tensor, place: tl.tensor, stop: tl.tensor) -> Piece:
    """From a place on the line up to `stop`, or to its tile's end."""
    lane = tl.arange(0, line.starts.shape[0])
    packed = ((place - line.starts).to(tl.int64) << 32) | (lane << 16) | line.widths
    found = tl.sum(tl.where((line.starts <= place) & (place < line.ends), packed, 0))
    offset, width = (found >> 32).to(tl.int32), found.to(tl.int32) & MAX_WIDTH
    tile = offset // tl.maximum(width, 1)
    low = offset - tile * width
    return Piece(first + (found.to(tl.int32) >> 16), tile, low, tl.minimum(low + stop - place, width), width)


@triton.jit
def scratch_row(turn: tl.tensor, SPEC: tl.constexpr, SCHEDULE: tl.constexpr) -> tl.tensor:
    """Where this program leaves its piece of that turn. All spans' first pieces come before all their last ones."""
    return (tl.program_id(0) + tl.where(turn > 0, SCHEDULE.spans * SPEC.groups, 0)) * SPEC.block_m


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
def keys_between(
    start: tl.tensor, end: tl.tensor, low: tl.tensor, high: tl.tensor, width: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """Of the keys from `start` to `end`, those from `low / width` to `high / width` of the way, cut between steps."""
    first_step = start // SPEC.block_n
    steps = tl.maximum(tl.cdiv(end, SPEC.block_n) - first_step, 0)
    start = tl.maximum(start, (first_step + (steps * low // width).to(tl.int32)) * SPEC.block_n)
    return start, tl.minimum(end, (first_step + (steps * high // width).to(tl.int32)) * SPEC.block_n)


@triton.jit
def keys_of_piece(
    start: tl.tensor, end: tl.tensor, piece: Piece, SPEC: tl.constexpr, IS_STREAMED: tl.constexpr
) -> tl.tuple:
    """Also the number of splits, which only says whether there are several."""
    INDEX: tl.constexpr = tl.int64 if IS_STREAMED else tl.int32
    start, end = keys_between(start, end, piece.low.to(INDEX), piece.high.to(INDEX), piece.width, SPEC)
    return start, end, tl.where(piece.high - piece.low < piece.width, 2, 1)
