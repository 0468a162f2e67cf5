"""The kernel that merges two attention results."""

import math

import triton
import triton.language as tl

from infernel.attention.merge import MergeAttention
from infernel.attention.tuning import MERGE, MergeConfig
from infernel.device.axes import Axes, axes_of, loose_axes_of, pointer_at, rows_at
from infernel.device.pdl import await_inputs
from infernel.device.softmax import LOWEST, inverse
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _load_log(lse: Axes, where: tl.tuple, is_row: tl.tensor) -> tl.tensor:
    log = tl.load(pointer_at(lse, where), is_row, 0.0)
    return tl.where(log == float("inf"), float("-inf"), log)


@triton.jit
def _share(values: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """An empty side may hold NaN, which a weight of zero would not cancel."""
    return tl.where(weight[:, None] == 0, 0.0, values.to(tl.float32)) * weight[:, None]


@triton.jit(do_not_specialize=["tokens"])
def merge_attention_kernel(
    a: Axes,
    a_lse: Axes,
    b: Axes,
    b_lse: Axes,
    out: Axes,
    lse: Axes,
    tokens: tl.int64,
    LOG2_BASE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program merges ROWS (token, head) pairs. Memory bandwidth limits it."""
    await_inputs(PDL)
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    token, head = row // HEADS, row % HEADS
    where, is_row = (token, head), token < tokens
    mask = is_row[:, None] & (column < WIDTH)[None, :]
    a_values, b_values = tl.load(rows_at(a, where, column), mask), tl.load(rows_at(b, where, column), mask)
    a_log, b_log = _load_log(a_lse, where, is_row), _load_log(b_lse, where, is_row)
    row_max = tl.maximum(tl.maximum(a_log, b_log), LOWEST)
    a_weight, b_weight = tl.exp2((a_log - row_max) * LOG2_BASE), tl.exp2((b_log - row_max) * LOG2_BASE)
    row_sum = a_weight + b_weight
    factor = inverse(row_sum)
    tl.store(
        rows_at(out, where, column), _share(a_values, a_weight * factor) + _share(b_values, b_weight * factor), mask
    )
    # Several warps read each log, and `lse` may be one of the inputs.
    tl.debug_barrier()
    tl.store(pointer_at(lse, where), row_max + tl.log2(row_sum) / LOG2_BASE, is_row)


def _plan(call: MergeAttention, target: Target, config: MergeConfig) -> Plan:
    tokens, heads, width = call.a.shape
    columns = next_power_of_2(width)
    rows = max(1, config.tile // columns)
    arguments = {
        **{name: axes_of(getattr(call, name)) for name in ("a", "b", "out")},
        **{name: loose_axes_of(getattr(call, name)) for name in ("a_lse", "b_lse", "lse")},
        "tokens": tokens,
        "LOG2_BASE": math.log2(call.base),
        "HEADS": heads,
        "WIDTH": width,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    return [Launch(merge_attention_kernel, (ceil_div(tokens * heads, rows),), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=MERGE, plan=_plan)
