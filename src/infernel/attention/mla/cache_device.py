"""Addressing an MLA cache from a kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.axes import Axes, pointer_at
from infernel.device.fp8 import fp8_as_bytes


@dataclass(frozen=True)
class Layout:
    """Compiled in, so that Triton vectorises and pipelines the loads."""

    page_size: int
    width: int
    block_stride: int
    slot_stride: int
    column_stride: int


class Pages(NamedTuple):
    """A `[blocks, page_size, width]` tensor, as a kernel argument."""

    pointer: Any
    layout: Layout


def pages_of(cache: Tensor) -> Pages:
    return Pages(fp8_as_bytes(cache), Layout(*cache.shape[1:], *cache.stride()))


@triton.jit
def slot_pointers(pages: Pages, block: tl.tensor, slot: tl.tensor) -> tl.tensor:
    LAYOUT: tl.constexpr = pages.layout
    return pages.pointer + (block.to(tl.int64) * LAYOUT.block_stride + slot.to(tl.int64) * LAYOUT.slot_stride)


@triton.jit
def page_pointers(pages: Pages, block: tl.tensor, slot: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers with a row for each entry of `block` and `slot`."""
    return slot_pointers(pages, block, slot)[:, None] + (column.to(tl.int64) * pages.layout.column_stride)[None, :]


@triton.jit
def find_block(
    block_table: Axes,
    sequence: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    limits: tl.tuple,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Each position's block, and whether that lies inside both the table's columns and the cache's blocks."""
    columns, blocks = limits
    page = position // LAYOUT.page_size
    block = tl.load(pointer_at(block_table, (sequence, page)), wanted & (position >= 0) & (page < columns), -1)
    return block, (block >= 0) & (block < blocks)
