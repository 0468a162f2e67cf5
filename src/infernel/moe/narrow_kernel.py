"""The kernel that scales rows into fp16's range."""

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Rows, Vector, row_pointers, rows_of, store_at, vector_of
from infernel.moe import narrow
from infernel.moe.routing_tuning import NARROW, NarrowConfig
from infernel.runtime.plan import Launch, Plan, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant

TOP_EXPONENT = tl.constexpr(narrow.TOP_EXPONENT)


@triton.jit
def narrow_kernel(
    x: Rows, out: Rows, scales: Vector, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One program scales a row, and reads what lies past COLUMNS twice. Memory bandwidth limits it."""
    await_inputs(PDL)
    row, column = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, COLUMNS)
    head = tl.load(row_pointers(x, row, column), (column < WIDTH)[None, :], 0.0)
    amax = tl.abs(head)
    for start in range(COLUMNS, WIDTH, COLUMNS):
        values = tl.load(row_pointers(x, row, start + column), (start + column < WIDTH)[None, :], 0.0)
        amax = tl.maximum(amax, tl.abs(values))
    exponent = tl.maximum((tl.max(amax, 1).to(tl.int32, bitcast=True) >> 23 & 0xFF) - TOP_EXPONENT, 1)
    store_at(scales, row, (exponent << 23).to(tl.float32, bitcast=True), row >= 0)
    gain = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
    tl.store(row_pointers(out, row, column), head * gain, (column < WIDTH)[None, :])
    for start in range(COLUMNS, WIDTH, COLUMNS):
        mask = (start + column < WIDTH)[None, :]
        values = tl.load(row_pointers(x, row, start + column), mask, 0.0)
        tl.store(row_pointers(out, row, start + column), values * gain, mask)


def _plan(call: narrow.NarrowRows, target: Target, config: NarrowConfig) -> Plan:
    rows, width = call.x.shape
    columns = min(next_power_of_2(width), config.max_columns)
    tensors = {"x": rows_of(call.x), "out": rows_of(call.out), "scales": vector_of(call.scales)}
    warps = clamp(columns // config.columns_per_warp, 1, 16)
    return [Launch(narrow_kernel, (rows,), tensors | {"WIDTH": width, "COLUMNS": columns}, warps)]


PORTABLE = Variant(name="portable", configure=NARROW, plan=_plan)
