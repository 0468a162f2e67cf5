"""The lightning attention kernel."""

import triton
import triton.language as tl

from infernel.device.axes import Axes, axes_of, loose_axes_of, pointer_at, rows_at
from infernel.device.pdl import await_inputs
from infernel.device.rounding import round_in_range
from infernel.device.strided import Vector, load_at, vector_of
from infernel.recurrent.lightning import LightningAttention
from infernel.recurrent.tuning import LIGHTNING, LightningConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def lightning_attention_kernel(
    query: Axes,
    key: Axes,
    value: Axes,
    state: Axes,
    slopes: Vector,
    new_state: Axes,
    out: Axes,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program updates COLUMNS of one head's state, ROWS at a time. Reading and writing the state limits it."""
    await_inputs(PDL)
    STRIPS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    sequence, head = tl.program_id(0) // (STRIPS * HEADS), tl.program_id(0) // STRIPS % HEADS
    column = tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)
    is_column = column < VALUE_SIZE
    values = tl.load(pointer_at(value, (sequence, head, column)), is_column, 0.0)
    decay = tl.exp(-load_at(slopes, head, head >= 0))
    result = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, KEY_SIZE, ROWS):
        row = first + tl.arange(0, ROWS)
        where, is_row = (sequence, head, row), row < KEY_SIZE
        mask = is_row[:, None] & is_column[None, :]
        past = tl.load(rows_at(state, where, column), mask, 0.0)
        keys = tl.load(pointer_at(key, where), is_row, 0.0).to(tl.float32)
        queries = tl.load(pointer_at(query, where), is_row, 0.0).to(tl.float32)
        outer = keys[:, None] * values.to(tl.float32)[None, :]
        rounded = round_in_range(outer, values.dtype)
        updated = decay * past + rounded
        tl.store(rows_at(new_state, where, column), updated, mask)
        result += tl.sum(queries[:, None] * updated, 0)
    tl.store(pointer_at(out, (sequence, head, column)), result, is_column)


def _plan(call: LightningAttention, target: Target, config: LightningConfig) -> Plan:
    sequences, heads, key_size, value_size = call.state.shape
    columns = min(next_power_of_2(value_size), config.max_columns)
    arguments = {
        **{name: loose_axes_of(getattr(call, name)) for name in ("query", "key", "value", "out")},
        "state": axes_of(call.state),
        "slopes": vector_of(call.slopes),
        "new_state": axes_of(call.new_state),
        "HEADS": heads,
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "ROWS": config.tile // columns,
        "COLUMNS": columns,
    }
    programs = sequences * heads * ceil_div(value_size, columns)
    return [Launch(lightning_attention_kernel, (programs,), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=LIGHTNING, plan=_plan)
