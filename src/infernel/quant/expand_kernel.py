"""The kernel that writes a stored matrix out as a dense one."""

import triton
import triton.language as tl

from infernel.device.gptq_operands import awq_operand
from infernel.device.operands import Dense, DenseLayout, Operand, consecutive, dense_pointers, scratch_operand
from infernel.device.pdl import await_inputs
from infernel.quant.awq import DequantizeAwq
from infernel.quant.tuning import EXPAND, ExpandConfig
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit(do_not_specialize=["row_count"])
def expand_kernel(
    source: tl.tuple,
    out: Dense,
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
    mask = window.is_row[:, None] & (column < out.layout.k)[None, :]
    tl.store(dense_pointers(out, window, column), LOAD(source, window, start, COLUMNS), mask)


def _launch(source: Operand, out: Dense, config: ExpandConfig, *, is_weight: bool) -> Launch:
    arguments = {
        "source": source.arguments,
        "out": out,
        "row_count": source.rows,
        "LOAD": source.load,
        "FIXED_ROW_COUNT": source.rows if is_weight else None,
        "ROWS": config.rows,
        "COLUMNS": config.columns,
    }
    return Launch(expand_kernel, (ceil_div(source.rows, config.rows) * ceil_div(source.k, config.columns),), arguments)


def expanded(source: Operand, target: Target, *, is_weight: bool) -> tuple[Operand, Launch]:
    """A GEMM's operand as a dense one in scratch, and the launch that writes it."""
    dense, tuning = scratch_operand(source.rows, source.k, source.dtype), EXPAND[target]
    is_large = not source.per_element and (is_weight or source.rows > tuning.large.rows)
    return dense, _launch(source, dense.arguments, tuning.large if is_large else tuning.small, is_weight=is_weight)


def _source(call: DequantizeAwq, target: Target) -> Operand:
    return awq_operand(call.weight, call.scales, call.zeros, target, call.group_size)


def _configure(call: DequantizeAwq, target: Target) -> ExpandConfig:
    return EXPAND[target].small if _source(call, target).per_element else EXPAND[target].awq


def _plan(call: DequantizeAwq, target: Target, config: ExpandConfig) -> Plan:
    source, (k_stride, n_stride) = _source(call, target), call.out.stride()
    out = Dense(call.out, 0, None, tl.constexpr(k_stride), DenseLayout(source.k, n_stride))
    return [_launch(source, out, config, is_weight=True)]


PORTABLE = Variant(name="portable", configure=_configure, plan=_plan)
