"""The grouped GEMM's tile scheduler: it finds a tile's expert and rows, in sorted rows, blocks of pairs or bare ids.

Only the GPU knows how many tiles there are, so a grid has the most that there could be. A *finder*,
`find(arguments, tile, row_count, BLOCK_M)`, returns whether the tile is in use, and a `Window` whose matrix is the
expert. No row that it gives is outside `row_count`, whatever the tensors hold.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.operands import Window, consecutive
from infernel.device.pdl import peek
from infernel.moe.heuristics import planned_rows
from infernel.moe.pairs_device import local_expert
from infernel.moe.sort import most_blocks
from infernel.quant.packing import SWIZZLE_ROWS
from infernel.runtime.plan import ceil_div, next_power_of_2

SCALE_ROWS = tl.constexpr(SWIZZLE_ROWS)


@dataclass(frozen=True)
class Tiles:
    """As a plan sees them."""

    find: Any
    arguments: tuple[Any, ...]
    row_count: int
    expert_count: int
    block_size: int | None = None
    block_count: int = 0
    guess: Any = None
    """`guess(arguments, tile, BLOCK_M)` gives some expert, most likely the tile's, even before `await_inputs`."""

    def most(self, block_m: int) -> int:
        if self.block_size is None:
            return most_blocks(self.row_count, self.expert_count, block_m)
        return self.block_count * ceil_div(self.block_size, block_m)

    def planned(self, block_m: int) -> int:
        """The number of tiles that the config is chosen for."""
        return most_blocks(planned_rows(self.row_count), self.expert_count, block_m)


@dataclass(frozen=True)
class SegmentLayout:
    expert_count: int
    lanes: int
    offsets_stride: int
    counts_stride: int


class Segments(NamedTuple):
    offsets: Any
    counts: Any
    layout: Any


@dataclass(frozen=True)
class BlockLayout:
    expert_count: int
    size: int
    pairs_stride: int
    experts_stride: int


class Blocks(NamedTuple):
    pairs: Any
    experts: Any
    total: Any
    layout: Any


@dataclass(frozen=True)
class UnsortedLayout:
    expert_count: int
    first_expert: int
    lanes: int


class Unsorted(NamedTuple):
    """Contiguous ids. There is a tile for each pair, and every BLOCK_M-th pair of an expert uses its own."""

    ids: Any
    layout: Any


def unsorted_tiles(ids: Tensor, first_expert: int, expert_count: int, block_m: int) -> Tiles:
    layout = UnsortedLayout(int(expert_count), int(first_expert), max(next_power_of_2(ids.numel()), 128))
    sizes = ids.numel(), layout.expert_count, block_m, ids.numel()
    return Tiles(find_in_ids, Unsorted(ids, layout), *sizes)


def segment_tiles(offsets: Tensor, counts: Tensor | None, row_count: int, expert_count: int) -> Tiles:
    strides = offsets.stride(0), 0 if counts is None else counts.stride(0)
    expert_count = int(expert_count)
    layout = SegmentLayout(expert_count, next_power_of_2(expert_count), *strides)
    return Tiles(find_in_segments, Segments(offsets, counts, layout), row_count, expert_count)


def block_tiles(
    pairs: Tensor, experts: Tensor, total: Tensor, pair_count: int, expert_count: int, size: int, count: int
) -> Tiles:
    expert_count, size = int(expert_count), int(size)
    layout = BlockLayout(expert_count, size, pairs.stride(0), experts.stride(0))
    sizes = pair_count, expert_count, size, count
    return Tiles(find_in_blocks, Blocks(pairs, experts, total, layout), *sizes, guess_in_blocks)


@triton.jit
def _bounded(row: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(row, 0), row_count).to(tl.int32)


@triton.jit
def locate(segments: Segments, tile: tl.tensor, row_count: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """A tile's window, its first row's place in its segment, and the rows of NVFP4 scales before that segment."""
    LAYOUT: tl.constexpr = segments.layout
    lane = tl.arange(0, LAYOUT.lanes)
    is_expert = lane < LAYOUT.expert_count
    starts = tl.load(segments.offsets + lane * LAYOUT.offsets_stride, is_expert, 0).to(tl.int64)
    if segments.counts is None:
        ends = tl.load(segments.offsets + (lane + 1) * LAYOUT.offsets_stride, is_expert, 0).to(tl.int64)
    else:
        ends = starts + tl.load(segments.counts + lane * LAYOUT.counts_stride, is_expert, 0)
    starts, ends = _bounded(starts, row_count), _bounded(ends, row_count)
    counts = tl.maximum(ends - starts, 0)
    tiles = tl.cdiv(counts, BLOCK_M)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    place = (tile - tl.sum(tl.where(is_before, tiles, 0))) * BLOCK_M
    start, end = tl.sum(tl.where(lane == expert, starts, 0)), tl.sum(tl.where(lane == expert, ends, 0))
    scale_rows = tl.sum(tl.where(is_before, tl.cdiv(counts, SCALE_ROWS), 0)) * SCALE_ROWS
    return consecutive(expert, start + place, end, BLOCK_M), place, scale_rows


@triton.jit
def find_in_segments(segments: Segments, tile: tl.tensor, row_count: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    window, _, _ = locate(segments, tile, row_count, BLOCK_M)
    return window.matrix < segments.layout.expert_count, window


@triton.jit
def find_in_blocks(blocks: Blocks, tile: tl.tensor, row_count: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The rows are pairs, and the expert may be -1. No load waits for another."""
    LAYOUT: tl.constexpr = blocks.layout
    TILES_PER_BLOCK: tl.constexpr = (LAYOUT.size + BLOCK_M - 1) // BLOCK_M
    block = (tile // TILES_PER_BLOCK).to(tl.int64)
    lane = tile % TILES_PER_BLOCK * BLOCK_M + tl.arange(0, BLOCK_M)
    pair = tl.load(blocks.pairs + (block * LAYOUT.size + lane) * LAYOUT.pairs_stride, lane < LAYOUT.size, -1)
    expert = local_expert(tl.load(blocks.experts + block * LAYOUT.experts_stride), 0, LAYOUT.expert_count)
    is_used = block * LAYOUT.size < tl.load(blocks.total)
    return is_used, Window(expert, pair.to(tl.int32), (pair >= 0) & (pair < row_count), tile)


@triton.jit
def guess_in_blocks(blocks: Blocks, tile: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = blocks.layout
    block = (tile // ((LAYOUT.size + BLOCK_M - 1) // BLOCK_M)).to(tl.int64)
    stored = peek(blocks.experts + block * LAYOUT.experts_stride, block >= 0)
    return tl.maximum(local_expert(stored, 0, LAYOUT.expert_count), 0)


@triton.jit
def find_in_ids(unsorted: Unsorted, first: tl.tensor, pair_count: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The tile of pair `first` takes it and its expert's next ones. It needs no sort, but reads all the ids."""
    LAYOUT: tl.constexpr = unsorted.layout
    lane, row = tl.arange(0, LAYOUT.lanes), tl.arange(0, BLOCK_M)
    stored = tl.load(unsorted.ids + first)
    is_alike = (tl.load(unsorted.ids + lane, lane < pair_count, 0) == stored) & (lane < pair_count)
    expert = local_expert(stored, LAYOUT.first_expert, LAYOUT.expert_count)
    # Those before it are counted in the low half, and those from it on in the high one.
    counts = tl.sum(tl.where(is_alike, tl.where(lane < first, 1, 1 << 16), 0), 0)
    is_used = (expert >= 0) & ((counts & 0xFFFF) % BLOCK_M == 0)
    count = tl.where(is_used, tl.minimum(counts >> 16, BLOCK_M), 0)
    pair, last = row * 0 + first, first
    for place in range(1, count):
        last = tl.min(tl.where(is_alike & (lane > last), lane, LAYOUT.lanes), 0)
        pair = tl.where(row == place, last, pair)
    return is_used, Window(expert, pair, row < count, first)
