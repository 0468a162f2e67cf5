"""The last two kernels of renormalisation."""

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, heads_of, matrix_pointers
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.sampling import renormalize
from infernel.sampling.cutoff_device import COUNT_LIMIT, FLOOR, MASS_LIMIT, TOTAL, settle_cutoff
from infernel.sampling.cutoff_kernel import plan_passes
from infernel.sampling.row_device import INFINITY, Source, source_of
from infernel.sampling.tiling import warps_for

COLUMNS = 2048
MIN_MASS = tl.constexpr(renormalize.MIN_MASS)


@triton.jit
def settle_kernel(
    source: Source, scratch: tl.tensor, TILING: tl.constexpr, AT: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One program puts a row's cutoff and kept mass in its summary. The latency of its reductions limits it."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    space = scratch + row * AT.size
    cutoff, kept = settle_cutoff(source, row, space, TILING, AT)
    tl.debug_barrier()  # Every thread has read the summary.
    tl.store(space + FLOOR, cutoff)
    tl.store(space + TOTAL, tl.sum(kept))


@triton.jit
def rescale_kernel(
    probs: Heads,
    out: Heads,
    scratch: tl.tensor,
    COLUMNS: tl.constexpr,
    TILING: tl.constexpr,
    AT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program writes COLUMNS tokens of a row. Memory bandwidth limits it."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    space = scratch + row * AT.size
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = column < TILING.width
    values = tl.load(matrix_pointers(probs, row, column), mask).to(tl.float32)
    is_off = (tl.load(space + COUNT_LIMIT) == INFINITY) & (tl.load(space + MASS_LIMIT) == INFINITY)
    gain = 1 / tl.maximum(tl.load(space + TOTAL), MIN_MASS)
    filtered = tl.where(values >= tl.load(space + FLOOR), values * gain, 0.0)
    tl.store(matrix_pointers(out, row, column), tl.where(is_off, values, filtered), mask)


def plan(call: renormalize.RenormalizeProbs, target: Target) -> Plan:
    rows, width = call.probs.shape
    if not rows:
        return []
    passes, shared = plan_passes(source_of(call.probs, is_logits=False), rows, target, call.top_k, call.top_p)
    arguments = shared | {"probs": heads_of(call.probs), "out": heads_of(call.out), "COLUMNS": COLUMNS}
    return [
        *passes,
        Launch(settle_kernel, (rows,), shared, warps_for(shared["TILING"].search_lanes, target)),
        Launch(rescale_kernel, (rows, ceil_div(width, COLUMNS)), arguments),
    ]
