"""The kernels that gather and combine rows."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.pdl import release_and_await
from infernel.device.strided import (
    Heads,
    Rows,
    Vector,
    heads_of,
    load_at,
    matrix_pointers,
    row_pointers,
    rows_of,
    vector_of,
)
from infernel.moe.pairs_device import local_expert
from infernel.moe.routing_tuning import GATHER_ROWS, MOVE_ROWS, RowsConfig
from infernel.moe.rows import CombineRows, GatherRows
from infernel.runtime.checks import WORDS
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@dataclass(frozen=True)
class Tile:
    width: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Choices:
    top_k: int
    first_expert: int
    expert_count: int


@triton.jit
def tile_indices(row_count: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's rows, which of them exist, and the same for its columns."""
    TILES_PER_ROW: tl.constexpr = (TILE.width + TILE.columns - 1) // TILE.columns
    row = tl.program_id(0) // TILES_PER_ROW * TILE.rows + tl.arange(0, TILE.rows)
    column = tl.program_id(0) % TILES_PER_ROW * TILE.columns + tl.arange(0, TILE.columns)
    return row, row < row_count, column, (column < TILE.width)[None, :]


@triton.jit(do_not_specialize=["row_count", "source_count"])
def gather_rows_kernel(
    x: Rows,
    index: Vector,
    out: Rows,
    row_count: tl.int32,
    source_count: tl.int32,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program copies a tile of the result. Memory bandwidth limits it."""
    release_and_await(PDL)
    row, is_row, column, is_column = tile_indices(row_count, TILE)
    source = load_at(index, row, is_row, -1)
    values = tl.load(row_pointers(x, source, column), ((source >= 0) & (source < source_count))[:, None] & is_column, 0)
    tl.store(row_pointers(out, row, column), values, is_row[:, None] & is_column)


@triton.jit(do_not_specialize=["row_count", "slot_count"])
def combine_rows_kernel(
    x: Rows,
    slots: Heads,
    weights: Heads,
    ids: Heads,
    out: Rows,
    row_count: tl.int32,
    slot_count: tl.int32,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program sums a tile of the result over its tokens' choices. Memory bandwidth limits it."""
    release_and_await(PDL)
    token, is_token, column, is_column = tile_indices(row_count, TILE)
    accumulator = tl.zeros((TILE.rows, TILE.columns), tl.float32)
    for choice in tl.range(CHOICES.top_k, loop_unroll_factor=max(min(CHOICES.top_k, 16), 1)):
        if slots is None:
            slot = token * CHOICES.top_k + choice
        else:
            slot = tl.load(matrix_pointers(slots, token, choice), is_token, -1)
        counts = is_token & (slot >= 0) & (slot < slot_count)
        if ids is not None:
            stored = tl.load(matrix_pointers(ids, token, choice), is_token, 0)
            counts &= local_expert(stored, CHOICES.first_expert, CHOICES.expert_count) >= 0
        values = tl.load(row_pointers(x, slot, column), counts[:, None] & is_column, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(matrix_pointers(weights, token, choice), counts, 0.0).to(tl.float32)[:, None]
        accumulator += values
    tl.store(row_pointers(out, token, column), accumulator, is_token[:, None] & is_column)


def launch_over_tiles(kernel: Any, tiled: Tensor, itemsize: int, config: RowsConfig, arguments: dict[str, Any]) -> Plan:
    """With a program for each tile of `tiled`."""
    row_count, width = tiled.shape
    elements = config.tile_bytes // itemsize
    columns = min(next_power_of_2(width), elements)
    tile = Tile(width, elements // columns, columns)
    programs = ceil_div(row_count, tile.rows) * ceil_div(width, columns)
    return [Launch(kernel, (programs,), arguments | {"row_count": row_count, "TILE": tile}, config.num_warps)]


def _plan_gather(call: GatherRows, target: Target, config: RowsConfig) -> Plan:
    x, out = (rows_of(item, Reinterpreted(item, WORDS[item.itemsize])) for item in (call.x, call.out))
    arguments = {"x": x, "index": vector_of(call.index), "out": out, "source_count": call.x.shape[0]}
    return launch_over_tiles(gather_rows_kernel, call.out, call.x.itemsize, config, arguments)


def _plan_combine(call: CombineRows, target: Target, config: RowsConfig) -> Plan:
    arguments = {
        **{name: heads_of(getattr(call, name)) for name in ("slots", "weights", "ids")},
        "x": rows_of(call.x),
        "out": rows_of(call.out),
        "slot_count": call.x.shape[0],
        "CHOICES": Choices(call.pair_shape()[1], call.first_expert, call.expert_count),
    }
    return launch_over_tiles(combine_rows_kernel, call.out, call.x.itemsize, config, arguments)


PORTABLE_GATHER = Variant(name="portable", configure=GATHER_ROWS, plan=_plan_gather)
PORTABLE_COMBINE = Variant(name="portable", configure=MOVE_ROWS, plan=_plan_combine)
