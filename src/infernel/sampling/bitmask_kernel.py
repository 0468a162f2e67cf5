"""The token bitmask kernel."""

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, matrix_pointers, vector_of
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.sampling.bitmask import ApplyTokenBitmask
from infernel.sampling.tuning import BITMASK, BitmaskConfig


@triton.jit(do_not_specialize=["row_count"])
def token_bitmask_kernel(
    logits: Heads,
    bitmask: Heads,
    rows: Vector,
    row_count: tl.int64,
    WIDTH: tl.constexpr,
    MASKED_WIDTH: tl.constexpr,
    FIRST_PADDING: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program masks BLOCK_SIZE tokens of a row.

    Memory bandwidth limits it, so the logits under a word are not read if it forbids all, nor touched if it allows all.
    """
    await_inputs(PDL)
    tiles: tl.constexpr = (WIDTH + BLOCK_SIZE - 1) // BLOCK_SIZE
    row = (tl.program_id(0) // tiles).to(tl.int64)
    if rows is not None:
        row = tl.load(rows.pointer + row * rows.stride).to(tl.int64)
    if (row >= 0) & (row < row_count):
        index = tl.program_id(0) % tiles * (BLOCK_SIZE // 32) + tl.arange(0, BLOCK_SIZE // 32)
        bit = tl.arange(0, 32)[None, :]
        column = 32 * index[:, None] + bit
        word = tl.load(matrix_pointers(bitmask, row, index), 32 * index < MASKED_WIDTH, -1)[:, None]
        if FIRST_PADDING is not None:
            tokens = (FIRST_PADDING - 32 * index)[:, None]
            word &= tl.where(tokens >= 32, -1, 0x7FFFFFFF >> (31 - tl.minimum(tl.maximum(tokens, 0), 31)))
        changes = (column < WIDTH) & (word != -1)
        pointers = matrix_pointers(logits, row, column)
        values = tl.load(pointers, changes & (word != 0)).to(tl.float32)
        tl.store(pointers, tl.where((word >> bit) & 1 != 0, values, float("-inf")), changes)


def _plan(call: ApplyTokenBitmask, target: Target, config: BitmaskConfig) -> Plan:
    masked_width = min(call.logits.shape[1], 32 * call.bitmask.shape[1])
    width = masked_width if call.first_padding() is None else call.logits.shape[1]
    arguments = {
        "logits": heads_of(call.logits),
        "bitmask": heads_of(call.bitmask),
        "rows": vector_of(call.rows),
        "row_count": min(call.logits.shape[0], call.bitmask.shape[0]),
        "WIDTH": width,
        "MASKED_WIDTH": masked_width,
        "FIRST_PADDING": call.first_padding(),
        "BLOCK_SIZE": config.block_size,
    }
    return [Launch(token_bitmask_kernel, (call.row_count * ceil_div(width, config.block_size),), arguments)]


PORTABLE = Variant(name="portable", configure=BITMASK, plan=_plan)
