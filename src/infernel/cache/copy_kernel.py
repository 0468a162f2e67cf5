"""The block copy kernel."""

import math
from collections import defaultdict
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from infernel.cache.copy import CopyBlocks
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.strided import Vector, Walk, flat_offsets, load_at, vector_of, walk_of
from infernel.runtime.checks import WORDS
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, next_power_of_2
from infernel.runtime.target import Feature, Target

TILE_BYTES = 8192
WARPS = 4
# The addresses travel as kernel parameters, which needs no upload; 4 KiB of those is the portable limit.
MAX_TENSORS = 128
FEW = tl.constexpr(8)
# A copy over PCIe needs few SMs, provided that each keeps many bytes in flight.
HOST_PROGRAMS = 16
LOOP_TILE_BYTES = 32768
LOOP_WARPS = 16


@dataclass(frozen=True)
class BlockLayout:
    numel: int
    walk: Walk
    source_block_stride: int
    destination_block_stride: int


@triton.jit
def _select(pointers: tl.tuple, index: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`pointers[index]`, which is one of the COUNT from FIRST."""
    chosen = pointers[FIRST]
    for candidate in tl.static_range(FIRST + 1, min(FIRST + COUNT, len(pointers))):
        chosen = tl.where(index == candidate, pointers[candidate], chosen)
    return chosen


@triton.jit
def _copy_tile(
    ends: tl.tuple,
    source_ids: Vector,
    destination_ids: Vector,
    limits: tl.tuple,
    tile: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    WALK: tl.constexpr = LAYOUT.walk
    TILES_PER_BLOCK: tl.constexpr = (LAYOUT.numel + COLUMNS - 1) // COLUMNS
    pairs, source_blocks, destination_blocks = limits
    pair = (tile // TILES_PER_BLOCK).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    element = (tile % TILES_PER_BLOCK).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    read = load_at(source_ids, pair, pair < pairs, -1).to(tl.int64)
    written = load_at(destination_ids, pair, pair < pairs, -1).to(tl.int64)
    valid = (read >= 0) & (read < source_blocks) & (written >= 0) & (written < destination_blocks)
    mask = valid[:, None] & (element < LAYOUT.numel)[None, :]
    source = ends[0] + (read * LAYOUT.source_block_stride)[:, None]
    destination = ends[1] + (written * LAYOUT.destination_block_stride)[:, None]
    words = tl.load(source + flat_offsets(element, WALK.sizes, WALK.source_strides)[None, :], mask)
    tl.store(destination + flat_offsets(element, WALK.sizes, WALK.target_strides)[None, :], words, mask)


@triton.jit(do_not_specialize=["pairs", "source_blocks", "destination_blocks", "tiles"])
def copy_blocks_kernel(
    sources: tl.tuple,
    destinations: tl.tuple,
    source_ids: Vector,
    destination_ids: Vector,
    pairs: tl.int64,
    source_blocks: tl.int64,
    destination_blocks: tl.int64,
    tiles: tl.int64,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LOOPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile is COLUMNS elements of ROWS blocks of one tensor. The slower memory's bandwidth limits the copy.

    One program copies one tile or, if it LOOPS, its share of all the tensors' tiles.
    """
    if PDL:
        pair = tl.minimum(tl.program_id(0).to(tl.int64) // ((LAYOUT.numel + COLUMNS - 1) // COLUMNS) * ROWS, pairs - 1)
        prefetch(source_ids.pointer + pair * source_ids.stride)
        prefetch(destination_ids.pointer + pair * destination_ids.stride)
    await_inputs(PDL)
    limits = pairs, source_blocks, destination_blocks
    if LOOPS:
        for index in range(tl.program_id(0).to(tl.int64), tiles * len(sources), tl.num_programs(0)):
            tensor = (index // tiles).to(tl.int32)
            ends = _select(sources, tensor, 0, len(sources)), _select(destinations, tensor, 0, len(sources))
            _copy_tile(ends, source_ids, destination_ids, limits, index % tiles, LAYOUT, ROWS, COLUMNS)
    else:
        # Choosing among all the addresses would take longer than the copy, so a branch chooses a few first.
        for first in tl.static_range(0, len(sources), FEW):
            if tl.program_id(1) // FEW == first // FEW:
                tensor = tl.program_id(1)
                ends = _select(sources, tensor, first, FEW), _select(destinations, tensor, first, FEW)
                _copy_tile(ends, source_ids, destination_ids, limits, tl.program_id(0), LAYOUT, ROWS, COLUMNS)


def _block_layout(source: Tensor, destination: Tensor) -> BlockLayout:
    walk = walk_of(source.shape[1:], source.stride()[1:], destination.stride()[1:])
    return BlockLayout(math.prod(source.shape[1:]), walk, source.stride(0), destination.stride(0))


def plan(call: CopyBlocks, target: Target) -> Plan:
    on_host = any(tensor.device != call.device() for tensor in call.sources + call.destinations)
    max_programs = call.max_programs or (HOST_PROGRAMS if on_host else None)
    tile_bytes, warps = (LOOP_TILE_BYTES, LOOP_WARPS) if max_programs else (TILE_BYTES, WARPS)
    # A kernel that overlapped a long copy would hold its SMs while it waits.
    overlaps = target.has(Feature.PDL) and not max_programs
    groups = defaultdict(list)
    for source, destination in zip(call.sources, call.destinations, strict=True):
        if source.numel() and destination.numel():
            word = WORDS[source.itemsize]
            pair = Reinterpreted(source, word), Reinterpreted(destination, word)
            groups[_block_layout(source, destination), source.itemsize, len(source), len(destination)].append(pair)
    launches = []
    for (layout, itemsize, source_blocks, destination_blocks), tensors in groups.items():
        columns = min(next_power_of_2(layout.numel), tile_bytes // itemsize)
        rows = min(tile_bytes // itemsize // columns, 128)
        tiles = ceil_div(call.source_ids.shape[0], rows) * ceil_div(layout.numel, columns)
        for first in range(0, len(tensors), MAX_TENSORS):
            sources, destinations = zip(*tensors[first : first + MAX_TENSORS], strict=True)
            arguments = {
                "sources": sources,
                "destinations": destinations,
                "source_ids": vector_of(call.source_ids),
                "destination_ids": vector_of(call.destination_ids),
                "pairs": call.source_ids.shape[0],
                "source_blocks": source_blocks,
                "destination_blocks": destination_blocks,
                "tiles": tiles,
                "LAYOUT": layout,
                "ROWS": rows,
                "COLUMNS": columns,
                "LOOPS": bool(max_programs),
                "PDL": overlaps,
            }
            grid = (min(max_programs, tiles * len(sources)),) if max_programs else (tiles, len(sources))
            options = {"launch_pdl": overlaps} if target.has(Feature.PDL) else {}
            launches.append(Launch(copy_blocks_kernel, grid, arguments, warps, options=options))
    return launches
