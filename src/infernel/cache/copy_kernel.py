"""The block copy kernel."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.cache.copy import CopyBlocks
from infernel.cache.tuning import PERSISTENT_COPY, WHOLE_GPU_COPY, CopyConfig
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.strided import Vector, Walk, flat_offsets, load_at, vector_of, walk_of
from infernel.runtime.checks import WORDS
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

# The addresses travel as kernel parameters, which needs no upload; 4 KiB of those is the portable limit.
MAX_TENSORS = 128
TENSORS_PER_BRANCH = tl.constexpr(8)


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
    source: tl.tensor,
    destination: tl.tensor,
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
    source_rows = source + (read * LAYOUT.source_block_stride)[:, None]
    destination_rows = destination + (written * LAYOUT.destination_block_stride)[:, None]
    words = tl.load(source_rows + flat_offsets(element, WALK.sizes, WALK.source_strides)[None, :], mask)
    tl.store(destination_rows + flat_offsets(element, WALK.sizes, WALK.target_strides)[None, :], words, mask)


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
    PERSISTENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile is COLUMNS elements of ROWS blocks of one tensor. The slower memory's bandwidth limits the copy.

    One program copies one tile or, if PERSISTENT, its share of all the tensors' tiles.
    """
    if PDL:
        pair = tl.minimum(tl.program_id(0).to(tl.int64) // ((LAYOUT.numel + COLUMNS - 1) // COLUMNS) * ROWS, pairs - 1)
        prefetch(source_ids.pointer + pair * source_ids.stride)
        prefetch(destination_ids.pointer + pair * destination_ids.stride)
    await_inputs(PDL)
    limits = pairs, source_blocks, destination_blocks
    if PERSISTENT:
        for index in range(tl.program_id(0).to(tl.int64), tiles * len(sources), tl.num_programs(0)):
            tensor = (index // tiles).to(tl.int32)
            source = _select(sources, tensor, 0, len(sources))
            destination = _select(destinations, tensor, 0, len(sources))
            _copy_tile(source, destination, source_ids, destination_ids, limits, index % tiles, LAYOUT, ROWS, COLUMNS)
    else:
        # Choosing among all the addresses would take longer than the copy, so a branch chooses a few first.
        for first in tl.static_range(0, len(sources), TENSORS_PER_BRANCH):
            if tl.program_id(1) // TENSORS_PER_BRANCH == first // TENSORS_PER_BRANCH:
                tensor = tl.program_id(1)
                source = _select(sources, tensor, first, TENSORS_PER_BRANCH)
                destination = _select(destinations, tensor, first, TENSORS_PER_BRANCH)
                _copy_tile(
                    source, destination, source_ids, destination_ids, limits, tl.program_id(0), LAYOUT, ROWS, COLUMNS
                )


class _Group(NamedTuple):
    """Tensors that can share a launch."""

    layout: BlockLayout
    itemsize: int
    source_blocks: int
    destination_blocks: int


def _block_layout(source: Tensor, destination: Tensor) -> BlockLayout:
    """It is compiled in, so its numbers are fixed at once, which is cheaper than guards on each tensor's arithmetic."""
    shape, source_strides, destination_strides = (
        [*map(int, sizes)] for sizes in (source.shape[1:], source.stride(), destination.stride())
    )
    walk = walk_of(shape, source_strides[1:], destination_strides[1:])
    return BlockLayout(math.prod(shape), walk, source_strides[0], destination_strides[0])


def _grouped(call: CopyBlocks) -> list[tuple[_Group, list[tuple[Reinterpreted, Reinterpreted]]]]:
    """Not by a dictionary, whose hashing would fix the numbers of blocks: a staging buffer's follows the request."""
    groups: list[_Group] = []
    members = defaultdict(list)
    for source, destination in zip(call.sources, call.destinations, strict=True):
        layout = _block_layout(source, destination)
        group, word = _Group(layout, source.itemsize, source.shape[0], destination.shape[0]), WORDS[source.itemsize]
        if group not in groups:
            groups.append(group)
        members[groups.index(group)].append((Reinterpreted(source, word), Reinterpreted(destination, word)))
    return [
        (group, members[index])
        for index, group in enumerate(groups)
        if group.layout.numel and group.source_blocks and group.destination_blocks
    ]


def _plan(call: CopyBlocks, target: Target, config: CopyConfig) -> Plan:
    max_programs = call.max_programs or config.programs
    # With PDL the next kernel would hold its SMs all through a long copy.
    uses_pdl = target.has(Feature.PDL) and not max_programs
    options = {"launch_pdl": uses_pdl} if target.has(Feature.PDL) else {}
    launches = []
    for group, tensors in _grouped(call):
        elements = config.tile_bytes // group.itemsize
        columns = min(next_power_of_2(group.layout.numel), elements)
        rows = min(elements // columns, config.max_blocks_per_tile)
        tiles = ceil_div(call.source_ids.shape[0], rows) * ceil_div(group.layout.numel, columns)
        for first in range(0, len(tensors), MAX_TENSORS):
            sources, destinations = zip(*tensors[first : first + MAX_TENSORS], strict=True)
            arguments = {
                "sources": sources,
                "destinations": destinations,
                "source_ids": vector_of(call.source_ids),
                "destination_ids": vector_of(call.destination_ids),
                "pairs": call.source_ids.shape[0],
                "source_blocks": group.source_blocks,
                "destination_blocks": group.destination_blocks,
                "tiles": tiles,
                "LAYOUT": group.layout,
                "ROWS": rows,
                "COLUMNS": columns,
                "PERSISTENT": bool(max_programs),
                "PDL": uses_pdl,
            }
            grid = (min(max_programs, tiles * len(sources)),) if max_programs else (tiles, len(sources))
            launches.append(Launch(copy_blocks_kernel, grid, arguments, config.num_warps, options=options))
    return launches


def _is_limited(call: CopyBlocks, target: Target) -> str | None:
    return None if call.max_programs is None else "max_programs limits the grid"


def _crosses_pcie(call: CopyBlocks, target: Target) -> str | None:
    on_host = any(tensor.device != call.device() for tensor in call.sources + call.destinations)
    return "a few SMs can fill the link to host memory" if on_host else None


WHOLE_GPU = Variant(name="whole_gpu", declines=_is_limited, defers=_crosses_pcie, configure=WHOLE_GPU_COPY, plan=_plan)
PORTABLE = Variant(name="portable", configure=PERSISTENT_COPY, plan=_plan)
