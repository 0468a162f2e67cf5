"""The gated activation kernel."""

import triton
import triton.language as tl

from infernel.activation.gated import GatedActivation
from infernel.activation.tuning import GATED, ActivationConfig
from infernel.device.activation import activate
from infernel.device.pdl import release_and_await
from infernel.device.strided import Rows, row_pointers, rows_of
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["row_count"])
def gated_activation_kernel(
    gate: Rows,
    up: Rows,
    out: Rows,
    row_count: tl.int64,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    UP_START: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes a ROWS x COLUMNS tile of the result. Memory bandwidth limits it."""
    release_and_await(PDL)
    TILES_PER_ROW: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // TILES_PER_ROW).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % TILES_PER_ROW * COLUMNS + tl.arange(0, COLUMNS)
    mask = (row < row_count)[:, None] & (column < WIDTH)[None, :]
    gates = tl.load(row_pointers(gate, row, column), mask).to(tl.float32)
    ups = tl.load(row_pointers(up, row, UP_START + column), mask).to(tl.float32)
    tl.store(row_pointers(out, row, column), activate(gates, ACTIVATION) * ups, mask)


def _plan(call: GatedActivation, target: Target, config: ActivationConfig) -> Plan:
    width = call.out.shape[-1]
    row_count = call.out.numel() // width
    columns = min(next_power_of_2(width), config.tile_elements)
    rows = config.tile_elements // columns
    arguments = {
        "gate": rows_of(call.x),
        "up": rows_of(call.x if call.up is None else call.up),
        "out": rows_of(call.out),
        "row_count": row_count,
        "ACTIVATION": call.activation,
        "WIDTH": width,
        "UP_START": width if call.up is None else 0,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    programs = ceil_div(row_count, rows) * ceil_div(width, columns)
    return [Launch(gated_activation_kernel, (programs,), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=GATED, plan=_plan)
