"""The kernels that turn vertical and slash lines into lists of blocks and columns."""

import triton
import triton.language as tl

from infernel.attention.sparse.index import VerticalSlashIndex
from infernel.attention.sparse.tuning import INDEX, IndexConfig
from infernel.device.axes import Axes, loose_axes_of, pointer_at, stride_of
from infernel.device.pdl import await_inputs
from infernel.device.search import last_at_most
from infernel.device.strided import Vector, load_at, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant

# Stands for the start of the latest block before there is one.
NO_BLOCK = tl.constexpr(-(2**30))


@triton.jit
def _count_lines(counts: Vector, head: tl.tensor, most: tl.tensor) -> tl.tensor:
    if counts is None:
        return most
    else:
        return tl.minimum(load_at(counts, head, head >= 0).to(tl.int32), most)


@triton.jit(do_not_specialize=["heads", "rows", "max_slashes"])
def cover_slashes_kernel(
    slashes: Axes,
    slash_counts: Vector,
    query_lens: Vector,
    seq_lens: Vector,
    block_counts: Axes,
    block_starts: Axes,
    column_counts: Axes,
    heads: tl.int32,
    rows: tl.int32,
    max_slashes: tl.int32,
    CAUSAL: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program lists the blocks of ROWS rows of a head. Each block depends on the one before, so latency limits it.

    It leaves in `column_counts` the key from which the next kernel must drop verticals.
    """
    await_inputs(PDL)
    tiles = tl.cdiv(rows, ROWS)
    sequence, head = tl.program_id(0) // tiles // heads, tl.program_id(0) // tiles % heads
    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    queries = load_at(query_lens, sequence, sequence >= 0).to(tl.int32)
    length = load_at(seq_lens, sequence, sequence >= 0).to(tl.int32)
    is_row = (row < rows) & (row * SIZE < queries)
    edge = (length - queries if CAUSAL else length) + (row + 1) * SIZE
    total, lines = _count_lines(slash_counts, head, max_slashes), pointer_at(slashes, (sequence, head))
    targets = pointer_at(block_starts, (sequence, head, row))
    latest, count = tl.full((ROWS,), NO_BLOCK, tl.int32), tl.zeros((ROWS,), tl.int32)
    for first in range(0, total, GROUP):
        group: tl.tuple = ()
        for offset in tl.static_range(GROUP):
            # Repeating the last slash adds no block.
            group += (tl.load(lines + tl.minimum(first + offset, total - 1) * stride_of(slashes, 2)).to(tl.int32),)
        for offset in tl.static_range(GROUP):
            start = tl.maximum(edge - group[offset] - SIZE, 0)
            adds = (group[offset] < edge) & (start > latest)
            latest = tl.where(adds, tl.maximum(start, latest + SIZE), latest)
            listed = adds & (latest < length)
            tl.store(targets + count * stride_of(block_starts, 3), latest, is_row & listed)
            count += listed.to(tl.int32)
    limit = edge
    if total > 0:
        touches = tl.load(lines + (total - 1) * stride_of(slashes, 2)) == edge
        adds = (latest == NO_BLOCK) & (touches | CAUSAL)
        latest = tl.where(adds, tl.where(touches, 0, edge), latest)
        tl.store(targets, latest, is_row & adds & (latest < length))
        count += (adds & (latest < length)).to(tl.int32)
        limit = latest + SIZE
    where = sequence, head, row
    tl.store(pointer_at(block_counts, where), count, is_row)
    tl.store(pointer_at(column_counts, where), tl.minimum(limit, length) if CAUSAL else length, is_row)


@triton.jit(do_not_specialize=["heads", "rows", "max_verticals"])
def list_verticals_kernel(
    verticals: Axes,
    vertical_counts: Vector,
    query_lens: Vector,
    block_counts: Axes,
    block_starts: Axes,
    column_counts: Axes,
    columns: Axes,
    heads: tl.int32,
    rows: tl.int32,
    max_verticals: tl.int32,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program lists the verticals that no block of its row covers. The loads of a binary search limit it."""
    await_inputs(PDL)
    sequence, head, row = tl.program_id(0) // rows // heads, tl.program_id(0) // rows % heads, tl.program_id(0) % rows
    if row * SIZE >= load_at(query_lens, sequence, sequence >= 0):
        return
    where = sequence, head, row
    limit, blocks = tl.load(pointer_at(column_counts, where)), tl.load(pointer_at(block_counts, where)).to(tl.int32)
    starts, stride = pointer_at(block_starts, where), stride_of(block_starts, 3)
    total, count = _count_lines(vertical_counts, head, max_verticals), 0
    for first in range(0, total, TILE):
        index = first + tl.arange(0, TILE)
        vertical = tl.load(pointer_at(verticals, (sequence, head, index)), index < total, -1)
        start = tl.load(starts + last_at_most(starts, stride, blocks, vertical) * stride, blocks > 0, NO_BLOCK)
        keep = (vertical >= 0) & (vertical < limit) & ((vertical < start) | (vertical >= start + SIZE))
        place = count + tl.cumsum(keep.to(tl.int32), 0) - 1
        tl.store(pointer_at(columns, (sequence, head, row, place)), vertical, keep)
        count += tl.sum(keep.to(tl.int32))
    # Every warp must have read the limit that this replaces.
    tl.debug_barrier()
    tl.store(pointer_at(column_counts, where), count)


def _plan(call: VerticalSlashIndex, target: Target, config: IndexConfig) -> Plan:
    sequences, heads, rows = call.block_counts.shape
    arguments = {
        **{name: loose_axes_of(getattr(call, name)) for name in ("verticals", "slashes", *call.writes)},
        **{
            name: vector_of(getattr(call, name))
            for name in ("vertical_counts", "slash_counts", "query_lens", "seq_lens")
        },
        "heads": heads,
        "rows": rows,
        "max_slashes": call.slashes.shape[2],
        "max_verticals": call.verticals.shape[2],
        "CAUSAL": call.causal,
        "SIZE": call.block_size,
        "ROWS": config.rows,
        "GROUP": config.slash_group,
        "TILE": config.vertical_tile,
    }
    return [
        Launch(cover_slashes_kernel, (sequences * heads * ceil_div(rows, config.rows),), arguments, 1),
        Launch(list_verticals_kernel, (sequences * heads * rows,), arguments, config.vertical_warps),
    ]


PORTABLE = Variant(name="portable", configure=INDEX, plan=_plan)
