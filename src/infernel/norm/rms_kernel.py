"""The RMS norm kernel."""

import triton
import triton.language as tl

from infernel.device.activation import activate
from infernel.device.norm import await_norm_inputs
from infernel.device.strided import Rows, row_pointers, rows_of
from infernel.norm.rms import RmsNorm
from infernel.norm.tuning import NORM, NormConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _load_sum(x: Rows, residual: Rows, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    z = tl.load(row_pointers(x, row, column), mask, 0.0).to(tl.float32)
    if residual is not None:
        z += tl.load(row_pointers(residual, row, column), mask, 0.0).to(tl.float32)
    return z


@triton.jit(do_not_specialize=["row_count"])
def rms_norm_kernel(
    x: Rows,
    weight: Rows,
    residual: Rows,
    gate: Rows,
    out: Rows,
    row_count: tl.int64,
    eps: tl.float32,
    WEIGHT_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program normalises ROWS rows. Memory bandwidth limits it: a row is read once, or twice past COLUMNS."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    await_norm_inputs(weight, residual, row, row_count, COLUMNS, PDL)
    is_row = (row < row_count)[:, None]
    if WIDTH > COLUMNS:
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            z = _load_sum(x, residual, row, column, is_row & (column < WIDTH)[None, :])
            squares += z * z
        sum_of_squares = tl.sum(squares, 1)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        is_column = (column < WIDTH)[None, :]
        mask = is_row & is_column
        z = _load_sum(x, residual, row, column, mask)
        gain = 1.0
        if weight is not None:
            gain = tl.load(row_pointers(weight, tl.zeros((1,), tl.int32), column), is_column).to(tl.float32)
        if WEIGHT_OFFSET != 0:
            gain += WEIGHT_OFFSET
        if gate is not None:
            gain = gain * activate(tl.load(row_pointers(gate, row, column), mask, 0.0).to(tl.float32), "silu")
        if residual is not None:
            tl.store(row_pointers(residual, row, column), z, mask)
        total = sum_of_squares if WIDTH > COLUMNS else tl.sum(z * z, 1)
        tl.store(row_pointers(out, row, column), z * tl.rsqrt(total / WIDTH + eps)[:, None] * gain, mask)


def _plan(call: RmsNorm, target: Target, config: NormConfig) -> Plan:
    width = call.x.shape[-1]
    row_count = call.x.numel() // width
    columns = next_power_of_2(width) if width <= config.max_columns else config.max_columns // 2
    rows = max(1, config.min_tile // columns)
    arguments = {
        "x": rows_of(call.x),
        "weight": rows_of(call.weight if call.has_weight else None),
        "residual": rows_of(call.residual),
        "gate": rows_of(call.gate),
        "out": rows_of(call.out),
        "row_count": row_count,
        "eps": call.eps,
        "WEIGHT_OFFSET": call.weight_offset,
        "WIDTH": width,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    warps = clamp(rows * columns // config.elements_per_warp, 1, 16)
    return [Launch(rms_norm_kernel, (ceil_div(row_count, rows),), arguments, warps)]


PORTABLE = Variant(name="portable", configure=NORM, plan=_plan)
