"""The variants that run a whole layer as its steps, joined through scratch.

In `steps` each chooses its own variant. `unsorted` leaves out the sort, and puts both GEMMs on the portable kernel.
"""

from dataclasses import dataclass, replace

from infernel.gemm.heuristics import MIN_BLOCK_M
from infernel.moe.fused import FusedMoe
from infernel.moe.grouped_kernel import plan_grouped, usual_config
from infernel.moe.heuristics import MAX_BLOCK_M, MAX_BLOCK_SIZE, choose_block_m, planned_rows
from infernel.moe.lowering import lower_grouped
from infernel.moe.pair_matmul import PairMatmul
from infernel.moe.scheduler_device import unsorted_tiles
from infernel.moe.sm90_packed_formats import declines_format
from infernel.moe.tuning import GROUPED_GEMM
from infernel.runtime.call import Call
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import scratch_tensor


@dataclass(frozen=True, kw_only=True)
class LayerConfig:
    block_size: int
    """Each expert's pairs are padded to a multiple of it, and the GEMMs' tiles are at most that tall."""


def _configure(call: FusedMoe, target: Target) -> LayerConfig:
    is_packed = all(matrix.is_mxfp4 and not declines_format(matrix, call.interleaved) for matrix in call.matrices())
    most = MAX_BLOCK_SIZE if is_packed and target.has(Feature.WGMMA) else MAX_BLOCK_M
    return LayerConfig(block_size=choose_block_m(call.ids.numel(), call.gate_up.shape[0], target, most))


def _plan(call: FusedMoe, target: Target, config: LayerConfig) -> Plan:
    return [*call.steps(scratch_tensor, config.block_size)]


def _declines_unsorted(call: FusedMoe, target: Target) -> str | None:
    if not 0 < call.ids.numel() < 2**15:  # `find_in_ids` counts in halves of a word.
        return f"ids has no pairs, or {2**15} or more"
    return None if call.ids.is_contiguous() else "ids is not contiguous"


def _defers_unsorted(call: FusedMoe, target: Target) -> str | None:
    if any(matrix.is_packed or matrix.is_mxfp4 for matrix in call.matrices()):
        return "4-bit experts have quicker kernels, which need the sort"
    # There is a tile for each pair, and those that share an expert leave theirs idle.
    most = min(GROUPED_GEMM[target].max_unsorted_pairs, call.gate_up.shape[0])
    return f"ids has too many pairs for {most} tiles" if planned_rows(call.ids.numel()) > most else None


def _plan_unsorted(call: FusedMoe, target: Target, config: None) -> Plan:
    _, *steps = call.steps(scratch_tensor, MIN_BLOCK_M)
    tiles = unsorted_tiles(call.ids, call.first_expert or 0, call.gate_up.shape[0], MIN_BLOCK_M)
    plan: list[Launch | Call] = []
    for step in steps:
        if isinstance(step, PairMatmul):
            gemm = lower_grouped(step, target)
            # Another rank's expert gets no tile.
            gemm = replace(gemm, tiles=tiles, options=replace(gemm.options, may_lack_expert=False))
            plan += plan_grouped(gemm, target, usual_config(gemm, target))
        else:
            plan.append(step)
    return plan


UNSORTED = Variant(
    name="unsorted",
    batch_invariant=False,
    declines=_declines_unsorted,
    defers=_defers_unsorted,
    plan=_plan_unsorted,
)
"""For a few tokens. Each program of the GEMMs finds its pairs in the ids."""
STEPS = Variant(name="steps", configure=_configure, plan=_plan)
