"""The layout of a work list, which `work_list_kernel` writes.

It is int32: a header, the number of each work tile that is a split, and the work tiles in their starting order.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl


@dataclass(frozen=True, kw_only=True)
class ListSize:
    programs: int
    """That run at once. As many work tiles with no rows end the list."""
    max_parts: int
    """Splits, over the whole batch."""
    scratch_rows: int
    """For their results."""


class WorkTile(NamedTuple):
    """A tile of one sequence's (token, head) pairs, for one group of heads, over the keys from `start` to `end`."""

    sequence: tl.tensor
    group: tl.tensor
    first_row: tl.tensor
    first_position: tl.tensor
    """Of the sequence's first query. So is the row."""
    first_pair: tl.tensor
    last_pair: tl.tensor
    start: tl.tensor
    end: tl.tensor
    origin: tl.tensor
    """The slots that precede the sequence's keys."""
    part: tl.tensor
    """Its first row of scratch, if it is a split. The tile's splits follow each other there."""
    split: tl.tensor
    splits: tl.tensor


SEQUENCE, GROUP, FIRST_ROW, FIRST_POSITION, FIRST_PAIR, LAST_PAIR, START, END, ORIGIN, PART, SPLIT, SPLITS = map(
    tl.constexpr, range(len(WorkTile._fields))
)
FIELDS = tl.constexpr(16)
"""The room for a work tile, and for the header."""
TILE_COUNTER, TILE_COUNT, PART_COUNT = map(tl.constexpr, range(3))
"""The header. The merge puts the tile counter back to 0, so that the list can be used again."""


@triton.jit
def work_tile_at(work_list: tl.tensor, number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return work_list + (FIELDS + SIZE.max_parts) + number.to(tl.int64) * FIELDS


@triton.jit
def load_work_tile(work_list: tl.tensor, number: tl.tensor, SIZE: tl.constexpr) -> WorkTile:
    fields: tl.tuple = ()
    for field in tl.static_range(SPLITS + 1):
        fields += (tl.load(work_tile_at(work_list, number, SIZE) + field),)
    return WorkTile(*fields)


@triton.jit
def store_work_tiles(pointers: tl.tensor, work: WorkTile, mask: tl.tensor) -> None:
    """`work` has a vector or a scalar for each field. Four fields leave in one store."""
    zeros = tl.zeros(mask.shape, tl.int32)
    for field in tl.static_range(0, SPLITS + 1, 4):
        even = tl.join(zeros + work[field], zeros + work[field + 2])
        odd = tl.join(zeros + work[field + 1], zeros + work[field + 3])
        four = tl.join(even, odd).reshape(mask.shape[0], 4)
        tl.store(pointers[:, None] + field + tl.arange(0, 4)[None, :], four, mask[:, None])
