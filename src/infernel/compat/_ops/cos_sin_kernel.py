"""The kernel that gathers cosines and sines."""

import triton
import triton.language as tl

from infernel.compat._ops.cos_sin import GatherCosSin
from infernel.compat._ops.tuning import COS_SIN, CosSinConfig
from infernel.device.pdl import await_inputs
from infernel.device.strided import Rows, Vector, load_at, row_pointers, rows_of, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant


@triton.jit
def _position_in_prompt(seq_lens: Vector, sequences: tl.tensor, token: tl.tensor, SCAN_TILE: tl.constexpr) -> tl.tensor:
    """Each token's distance from the end of the last sequence before it, or -1 past them all."""
    start = tl.zeros(token.shape, tl.int64)
    total = tl.zeros((), tl.int64)
    for first in range(0, sequences, SCAN_TILE):
        sequence = first + tl.arange(0, SCAN_TILE)
        length = load_at(seq_lens, sequence, sequence < sequences).to(tl.int64)
        end = (total + tl.cumsum(length))[None, :]
        start = tl.maximum(start, tl.max(tl.where(end <= token[:, None], end, 0), 1))
        total += tl.sum(length)
    return tl.where(token < total, token - start, -1)


@triton.jit(do_not_specialize=["sequences", "tokens", "max_positions"])
def gather_cos_sin_kernel(
    cos_table: Rows,
    sin_table: Rows,
    seq_lens: Vector,
    cos: Rows,
    sin: Rows,
    sequences: tl.int32,
    tokens: tl.int64,
    max_positions: tl.int64,
    PROMPTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCAN_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program copies the rows of ROWS tokens. There is so little to move that latency limits it."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if PROMPTS:
        position = _position_in_prompt(seq_lens, sequences, token, SCAN_TILE)
    else:
        position = load_at(seq_lens, token, token < tokens) - 1
    column = tl.arange(0, COLUMNS)
    mask = ((token < tokens) & (position >= 0) & (position < max_positions))[:, None] & (column < WIDTH)[None, :]
    cosines = tl.load(row_pointers(cos_table, position, column), mask)
    sines = tl.load(row_pointers(sin_table, position, column), mask)
    tl.store(row_pointers(cos, token, column), cosines, mask)
    tl.store(row_pointers(sin, token, column), sines, mask)


def _plan(call: GatherCosSin, target: Target, config: CosSinConfig) -> Plan:
    max_positions, width = call.cos_table.shape
    tokens = call.tokens()
    columns = next_power_of_2(width)
    rows = clamp(config.tile_elements // columns, 1, config.max_rows)
    arguments = {
        **{name: rows_of(getattr(call, name)) for name in ("cos_table", "sin_table", "cos", "sin")},
        "seq_lens": vector_of(call.seq_lens),
        "sequences": call.seq_lens.shape[0],
        "tokens": tokens,
        "max_positions": max_positions,
        "PROMPTS": call.prompts,
        "WIDTH": width,
        "ROWS": rows,
        "COLUMNS": columns,
        "SCAN_TILE": config.scan_tile,
    }
    return [Launch(gather_cos_sin_kernel, (ceil_div(tokens, rows),), arguments, config.num_warps)]


PORTABLE = Variant(name="portable", configure=COS_SIN, plan=_plan)
