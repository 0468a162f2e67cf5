"""`grouped_matmul` on Hopper's dense kernel, which takes the experts' matrices one after another."""

from infernel.gemm.epilogue_device import epilogue_of
from infernel.gemm.lowering import Gemm
from infernel.gemm.sm90_gemm_device import BLOCK_M, WARPGROUP_M
from infernel.gemm.sm90_gemm_kernel import declines_operands, fewest_m_tiles, launch_sm90_gemm
from infernel.gemm.tuning import SM90_GEMM, Sm90GemmConfig
from infernel.moe.grouped import GroupedMatmul
from infernel.moe.lowering import lower_grouped
from infernel.runtime.plan import Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant


def _as_dense(call: GroupedMatmul, target: Target) -> Gemm:
    grouped = lower_grouped(call, target)
    return Gemm(grouped.x, grouped.weight, epilogue_of(), call.out, grouped.block_scales)


def _declines(call: GroupedMatmul, target: Target) -> str | None:
    if call.weight_scales is not None and not call.weights().has_block_scales:
        return "weight_scales are not for blocks of 128 x 128"
    return declines_operands(_as_dense(call, target))


def _defers(call: GroupedMatmul, target: Target) -> str | None:
    problem = lower_grouped(call, target).problem(target)
    if problem.m <= WARPGROUP_M.value:
        return f"x has too few rows to an expert for tiles of {BLOCK_M.value}"
    return "x has too few rows to fill the GPU" if problem.batch < fewest_m_tiles(problem.n, target) else None


def _plan(call: GroupedMatmul, target: Target, config: Sm90GemmConfig) -> Plan:
    segments = int(call.weight.shape[0]), call.offsets, call.counts
    return [launch_sm90_gemm(_as_dense(call, target), target.sm_count, config, *segments)]


HOPPER = Variant(
    name="hopper",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=_declines,
    defers=_defers,
    configure=SM90_GEMM,
    plan=_plan,
)
