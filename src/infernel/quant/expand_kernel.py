"""The kernel that writes a stored matrix out as a dense one."""

import triton
import triton.language as tl

from infernel.device.operands import Dense, DenseLayout, Operand, consecutive, dense_pointers
from infernel.device.packed_operands import awq_operand
from infernel.device.pdl import await_inputs
from infernel.quant.awq import DequantizeAwq
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target

# Rows and columns of a tile.
AWQ_TILE = (256, 16)
WEIGHT_TILE = (64, 128)
SMALL_TILE = (16, 64)


@triton.jit(do_not_specialize=["row_count"])
def expand_kernel(
    source: tl.tuple,
    target: Dense,
    row_count: tl.int32,
    LOAD: tl.constexpr,
    FIXED_ROW_COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program decodes a ROWS x COLUMNS tile. The bandwidth of its stores limits it."""
    await_inputs(PDL)
    # A weight's row count is compiled in, which lets accesses along its rows be vectorised.
    count = row_count if FIXED_ROW_COUNT is None else FIXED_ROW_COUNT
    row_tiles = (count + ROWS - 1) // ROWS
    window = consecutive(0, tl.program_id(0) % row_tiles * ROWS, count, ROWS)
    start = tl.program_id(0) // row_tiles * COLUMNS
    column = start + tl.arange(0, COLUMNS)
    mask = window.is_row[:, None] & (column < target.layout.depth)[None, :]
    tl.store(dense_pointers(target, window, column), LOAD(source, window, start, COLUMNS), mask)


def expand(source: Operand, target: tuple, tile: tuple[int, int], *, is_weight: bool) -> Launch:
    rows, columns = tile
    arguments = {
        "source": source.arguments,
        "target": target,
        "row_count": source.rows,
        "LOAD": source.load,
        "FIXED_ROW_COUNT": source.rows if is_weight else None,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    return Launch(expand_kernel, (ceil_div(source.rows, rows) * ceil_div(source.depth, columns),), arguments)


def plan(call: DequantizeAwq, target: Target) -> Plan:
    source = awq_operand(call.weight, call.scales, call.zeros, target, call.group_size)
    dense = Dense(call.out, 0, None, tl.constexpr(call.out.stride(0)), DenseLayout(source.depth, call.out.stride(1)))
    return [expand(source, dense, SMALL_TILE if source.per_element else AWQ_TILE, is_weight=True)]
