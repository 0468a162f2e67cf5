"""The kernels around the GEMMs of SGLang's expert-parallel layer."""

from typing import Any

import triton
import triton.language as tl

from infernel.compat._ops.local_activation import ActivateLocalRows
from infernel.compat._ops.local_scatter import ScatterLocalRows
from infernel.device.absmax import reciprocal
from infernel.device.activation import activate
from infernel.device.fp8 import fp8_as_bytes, fp8_format, to_fp8
from infernel.device.pdl import await_inputs
from infernel.device.rounding import round_in_range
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
from infernel.moe.routing_tuning import MOVE_ROWS, RowsConfig
from infernel.moe.rows_kernel import Choices, launch_over_tiles, tile_indices
from infernel.runtime.plan import Plan
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _encoded(values: tl.tensor, FP8: tl.constexpr) -> tl.tensor:
    return values if FP8 is None else to_fp8(values, FP8)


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
    PER_TOKEN: tl.constexpr,
    FP8: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program reads a tile of `x` once, and stores it for each local choice. Memory bandwidth limits it."""
    await_inputs(PDL)
    token, is_token, column, is_column = tile_indices(row_count, TILE)
    values = tl.load(row_pointers(x, token, column), is_token[:, None] & is_column, 0.0).to(tl.float32)
    for choice in range(CHOICES.top_k):
        slot = tl.load(matrix_pointers(slots, token, choice), is_token, -1)
        stored = tl.load(matrix_pointers(ids, token, choice), is_token, 0)
        expert = local_expert(stored, CHOICES.first_expert, CHOICES.expert_count)
        moves = (expert >= 0) & (slot >= 0) & (slot < slot_count)
        scaled = values
        if scales is not None:
            scaled *= reciprocal(load_at(scales, token if PER_TOKEN else expert, moves, 1.0))[:, None]
        tl.store(row_pointers(out, slot, column), _encoded(scaled, FP8), moves[:, None] & is_column)


@triton.jit(do_not_specialize=["row_count"])
def activation_kernel(
    x: Rows,
    ids: Vector,
    scales: Vector,
    out: Rows,
    row_count: tl.int32,
    CHOICES: tl.constexpr,
    FP8: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a tile of the result. Memory bandwidth limits it."""
    await_inputs(PDL)
    DTYPE: tl.constexpr = x.pointer.dtype.element_ty
    row, is_row, column, is_column = tile_indices(row_count, TILE)
    expert = local_expert(load_at(ids, row, is_row), CHOICES.first_expert, CHOICES.expert_count)
    is_local = is_row & (expert >= 0)
    mask = is_local[:, None] & is_column
    gate = tl.load(row_pointers(x, row, column), mask, 0.0).to(tl.float32)
    up = tl.load(row_pointers(x, row, TILE.width + column), mask, 0.0).to(tl.float32)
    values = round_in_range(round_in_range(activate(gate, "silu"), DTYPE) * up, DTYPE)
    if scales is not None:
        factor = round_in_range(reciprocal(load_at(scales, expert, is_local, 1.0)), DTYPE)
        values = round_in_range(values * factor[:, None], DTYPE)
    tl.store(row_pointers(out, row, column), _encoded(values, FP8), mask)


def _scaled_rows(call: ScatterLocalRows | ActivateLocalRows, target: Target) -> dict[str, Any]:
    return {
        "x": rows_of(call.x),
        "scales": vector_of(call.scales),
        "out": rows_of(call.out, fp8_as_bytes(call.out)),
        "FP8": fp8_format(call.out.dtype, target),
    }


def _plan_scatter(call: ScatterLocalRows, target: Target, config: RowsConfig) -> Plan:
    arguments = _scaled_rows(call, target) | {
        "slots": heads_of(call.slots),
        "ids": heads_of(call.ids),
        "slot_count": call.out.shape[0],
        "CHOICES": Choices(call.ids.shape[1], call.first_expert, call.expert_count),
        "PER_TOKEN": call.per_token,
    }
    return launch_over_tiles(scatter_kernel, call.x, call.out.itemsize, config, arguments)


def _plan_activation(call: ActivateLocalRows, target: Target, config: RowsConfig) -> Plan:
    choices = Choices(1, call.first_expert, call.expert_count)
    arguments = _scaled_rows(call, target) | {"ids": vector_of(call.ids), "CHOICES": choices}
    return launch_over_tiles(activation_kernel, call.out, call.x.itemsize, config, arguments)


PORTABLE_SCATTER = Variant(name="portable", configure=MOVE_ROWS, plan=_plan_scatter)
PORTABLE_ACTIVATION = Variant(name="portable", configure=MOVE_ROWS, plan=_plan_activation)
