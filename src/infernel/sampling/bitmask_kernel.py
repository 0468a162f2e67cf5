"""The token bitmask kernel."""

import triton
import triton.language as tl

from infernel.runtime.device import await_inputs
from infernel.runtime.gpu import Gpu
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.strided import Rows, Vector, row_pointers, rows_of, vector_of
from infernel.sampling.bitmask import ApplyTokenBitmask

COLUMNS = 2048


@triton.jit(do_not_specialize=["row_count"])
def token_bitmask_kernel(
    logits: Rows,
    bitmask: Rows,
    rows: Vector,
    row_count: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program masks COLUMNS tokens of a row.

    Memory bandwidth limits it, so the logits under a word are not read if it forbids all, nor touched if it allows all.
    """
    await_inputs(OVERLAP)
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64)
    if rows is not None:
        row = tl.load(rows.pointer + row * rows.stride).to(tl.int64)
    if (row >= 0) & (row < row_count):
        one_row = row + tl.zeros((1,), tl.int64)
        column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
        is_column = (column < WIDTH)[None, :]
        word = tl.load(row_pointers(bitmask, one_row, column // 32), is_column, -1)
        changes = is_column & (word != -1)
        pointers = row_pointers(logits, one_row, column)
        values = tl.load(pointers, changes & (word != 0)).to(tl.float32)
        is_allowed = (word >> (column % 32)[None, :]) & 1 != 0
        tl.store(pointers, tl.where(is_allowed, values, float("-inf")), changes)


def plan(call: ApplyTokenBitmask, gpu: Gpu) -> Plan:
    width = min(call.logits.shape[1], 32 * call.bitmask.shape[1])
    arguments = {
        "logits": rows_of(call.logits),
        "bitmask": rows_of(call.bitmask),
        "rows": vector_of(call.rows),
        "row_count": min(len(call.logits), len(call.bitmask)),
        "WIDTH": width,
        "COLUMNS": COLUMNS,
    }
    count = len(call.logits if call.rows is None else call.rows)
    return [Launch(token_bitmask_kernel, (count * ceil_div(width, COLUMNS),), arguments)]
