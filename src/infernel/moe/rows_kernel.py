"""The kernels that move rows. In each, one program takes a tile of rows x columns, and memory bandwidth limits it."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from infernel.compat._ops.local_activation import ActivateLocalRows
from infernel.device.absmax import reciprocal
from infernel.device.activation import activate
from infernel.device.fp8 import Fp8Format, fp8_as_bytes, fp8_format, to_fp8
from infernel.device.pdl import await_inputs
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
from infernel.moe.rows import CombineRows, GatherRows, ScatterLocalRows
from infernel.runtime.checks import WORDS
from infernel.runtime.plan import Launch, Plan, Reinterpreted, ceil_div, next_power_of_2
from infernel.runtime.target import Target

WARPS = 4
# 16 bytes to a thread where a program has several loads or stores, and twice that where it has one of each.
TILE_BYTES = 2048
GATHER_TILE_BYTES = 4096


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
    per_token: bool = False
    fp8: Fp8Format | None = None


@triton.jit
def _tile(row_count: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    TILES_PER_ROW: tl.constexpr = (TILE.width + TILE.columns - 1) // TILE.columns
    row = tl.program_id(0) // TILES_PER_ROW * TILE.rows + tl.arange(0, TILE.rows)
    column = tl.program_id(0) % TILES_PER_ROW * TILE.columns + tl.arange(0, TILE.columns)
    return row, row < row_count, column, (column < TILE.width)[None, :]


@triton.jit
def _encoded(values: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    return values if FP8 is None else to_fp8(values, FP8)


@triton.jit
def _round(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To DTYPE, except outside the normal range of fp16."""
    rounded = values.to(DTYPE).to(tl.float32)
    if tl.float16 == DTYPE:
        rounded = tl.where((tl.abs(values) >= 2.0**-14) & (tl.abs(values) <= 65504.0), rounded, values)
    return rounded


@triton.jit(do_not_specialize=["row_count", "source_count"])
def gather_kernel(
    x: Rows,
    index: Vector,
    out: Rows,
    row_count: tl.int32,
    source_count: tl.int32,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, is_row, column, is_column = _tile(row_count, TILE)
    source = load_at(index, row, is_row, -1)
    values = tl.load(row_pointers(x, source, column), ((source >= 0) & (source < source_count))[:, None] & is_column, 0)
    tl.store(row_pointers(out, row, column), values, is_row[:, None] & is_column)


@triton.jit(do_not_specialize=["row_count", "slot_count"])
def combine_kernel(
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
    await_inputs(PDL)
    token, is_token, column, is_column = _tile(row_count, TILE)
    total = tl.zeros((TILE.rows, TILE.columns), tl.float32)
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
        total += values
    tl.store(row_pointers(out, token, column), total, is_token[:, None] & is_column)


@triton.jit(do_not_specialize=["row_count", "slot_count"])
def scatter_kernel(
    x: Rows,
    slots: Heads,
    ids: Heads,
    scales: Vector,
    out: Rows,
    row_count: tl.int32,
    slot_count: tl.int32,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, is_token, column, is_column = _tile(row_count, TILE)
    values = tl.load(row_pointers(x, token, column), is_token[:, None] & is_column, 0.0).to(tl.float32)
    for choice in range(CHOICES.top_k):
        slot = tl.load(matrix_pointers(slots, token, choice), is_token, -1)
        stored = tl.load(matrix_pointers(ids, token, choice), is_token, 0)
        expert = local_expert(stored, CHOICES.first_expert, CHOICES.expert_count)
        moves = (expert >= 0) & (slot >= 0) & (slot < slot_count)
        scaled = values
        if scales is not None:
            scaled *= reciprocal(load_at(scales, token if CHOICES.per_token else expert, moves, 1.0))[:, None]
        tl.store(row_pointers(out, slot, column), _encoded(scaled, CHOICES.fp8), moves[:, None] & is_column)


@triton.jit(do_not_specialize=["row_count"])
def activation_kernel(
    x: Rows,
    ids: Vector,
    scales: Vector,
    out: Rows,
    row_count: tl.int32,
    CHOICES: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    DTYPE: tl.constexpr = x.pointer.dtype.element_ty
    row, is_row, column, is_column = _tile(row_count, TILE)
    expert = local_expert(load_at(ids, row, is_row), CHOICES.first_expert, CHOICES.expert_count)
    is_local = is_row & (expert >= 0)
    mask = is_local[:, None] & is_column
    gate = tl.load(row_pointers(x, row, column), mask, 0.0).to(tl.float32)
    up = tl.load(row_pointers(x, row, TILE.width + column), mask, 0.0).to(tl.float32)
    values = _round(_round(activate(gate, "silu"), DTYPE) * up, DTYPE)
    if scales is not None:
        factor = _round(reciprocal(load_at(scales, expert, is_local, 1.0)), DTYPE)
        values = _round(values * factor[:, None], DTYPE)
    tl.store(row_pointers(out, row, column), _encoded(values, CHOICES.fp8), mask)


def _launch(kernel: Any, tiled: Tensor, elements: int, arguments: dict[str, Any]) -> Plan:
    """With a program for each tile of `tiled`."""
    row_count, width = tiled.shape
    columns = min(next_power_of_2(width), elements)
    tile = Tile(width, elements // columns, columns)
    programs = ceil_div(row_count, tile.rows) * ceil_div(width, columns)
    return [Launch(kernel, (programs,), arguments | {"row_count": row_count, "TILE": tile}, WARPS)]


def plan_gather(call: GatherRows) -> Plan:
    x, out = (rows_of(item, Reinterpreted(item, WORDS[item.itemsize])) for item in (call.x, call.out))
    arguments = {"x": x, "index": vector_of(call.index), "out": out, "source_count": call.x.shape[0]}
    return _launch(gather_kernel, call.out, GATHER_TILE_BYTES // call.x.itemsize, arguments)


def plan_combine(call: CombineRows) -> Plan:
    arguments = {
        **{name: heads_of(getattr(call, name)) for name in ("slots", "weights", "ids")},
        "x": rows_of(call.x),
        "out": rows_of(call.out),
        "slot_count": call.x.shape[0],
        "CHOICES": Choices(call.pair_shape()[1], call.first_expert, call.expert_count),
    }
    return _launch(combine_kernel, call.out, TILE_BYTES // call.x.itemsize, arguments)


def _scaled_rows(call: ScatterLocalRows | ActivateLocalRows) -> dict[str, Any]:
    return {"x": rows_of(call.x), "scales": vector_of(call.scales), "out": rows_of(call.out, fp8_as_bytes(call.out))}


def plan_scatter(call: ScatterLocalRows, target: Target) -> Plan:
    fp8 = fp8_format(call.out.dtype, target)
    arguments = {
        "slots": heads_of(call.slots),
        "ids": heads_of(call.ids),
        "slot_count": call.out.shape[0],
        "CHOICES": Choices(call.ids.shape[1], call.first_expert, call.expert_count, call.per_token, fp8),
    }
    return _launch(scatter_kernel, call.x, TILE_BYTES // call.out.itemsize, _scaled_rows(call) | arguments)


def plan_activation(call: ActivateLocalRows, target: Target) -> Plan:
    choices = Choices(1, call.first_expert, call.expert_count, fp8=fp8_format(call.out.dtype, target))
    arguments = {"ids": vector_of(call.ids), "CHOICES": choices}
    return _launch(activation_kernel, call.out, TILE_BYTES // call.x.itemsize, _scaled_rows(call) | arguments)
