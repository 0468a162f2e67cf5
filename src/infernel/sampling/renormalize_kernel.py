"""The last two kernels of renormalisation."""

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, heads_of, matrix_pointers
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.sampling import renormalize
from infernel.sampling.cutoff_device import COUNT_LIMIT, MASS_LIMIT, MIN_P_CUTOFF, ROW_SUM, search_cutoff
from infernel.sampling.cutoff_kernel import plan_cutoff
from infernel.sampling.row_device import INFINITY, Source, source_of
from infernel.sampling.tiling import choose_config
from infernel.sampling.tuning import CutoffConfig

MIN_MASS = tl.constexpr(renormalize.MIN_MASS)
# The search's results replace two fields of the summary that nothing reads afterwards.
CUTOFF, KEPT_MASS = MIN_P_CUTOFF, ROW_SUM


@triton.jit
def search_kernel(
    source: Source, scratch: tl.tensor, TILING: tl.constexpr, LAYOUT: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One program puts a row's cutoff and kept mass in its summary. The latency of its reductions limits it."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    workspace = scratch + row * LAYOUT.size
    cutoff, kept = search_cutoff(source, row, workspace, TILING, LAYOUT)
    tl.debug_barrier()  # Every thread has read the summary.
    tl.store(workspace + CUTOFF, cutoff)
    tl.store(workspace + KEPT_MASS, tl.sum(kept))


@triton.jit
def rescale_kernel(
    probs: Heads,
    out: Heads,
    scratch: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program writes BLOCK_SIZE tokens of a row. Memory bandwidth limits it."""
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    workspace = scratch + row * LAYOUT.size
    column = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = column < TILING.width
    values = tl.load(matrix_pointers(probs, row, column), mask).to(tl.float32)
    is_off = (tl.load(workspace + COUNT_LIMIT) == INFINITY) & (tl.load(workspace + MASS_LIMIT) == INFINITY)
    gain = 1 / tl.maximum(tl.load(workspace + KEPT_MASS), MIN_MASS)
    filtered = tl.where(values >= tl.load(workspace + CUTOFF), values * gain, 0.0)
    tl.store(matrix_pointers(out, row, column), tl.where(is_off, values, filtered), mask)


def _configure(call: renormalize.RenormalizeProbs, target: Target) -> CutoffConfig:
    rows, width = call.probs.shape
    return choose_config(rows, width, target)


def _plan(call: renormalize.RenormalizeProbs, target: Target, config: CutoffConfig) -> Plan:
    rows, width = call.probs.shape
    source = source_of(call.probs, is_logits=False)
    cutoff = plan_cutoff(source, rows, target, config, top_k=call.top_k, top_p=call.top_p)
    rescale = {"probs": heads_of(call.probs), "out": heads_of(call.out), "BLOCK_SIZE": config.rescale_block}
    return [
        *cutoff.passes,
        Launch(search_kernel, (rows,), cutoff.search_arguments, cutoff.search_warps),
        Launch(rescale_kernel, (rows, ceil_div(width, config.rescale_block)), cutoff.search_arguments | rescale),
    ]


PORTABLE = Variant(name="portable", configure=_configure, plan=_plan)
