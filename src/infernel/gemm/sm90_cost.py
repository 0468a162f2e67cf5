"""A model of the time of Hopper's dense GEMMs. It chooses between the two kernels, and the tiles of the tiled one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from infernel.gemm.heuristics import Problem, WeightKind
from infernel.gemm.tuning import SM90_TILED, Sm90Tiling, TileCosts
from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target

STEP_BYTES, WARPGROUP_M = 128, 64
WIDE_M, WIDE_N = 128, 256
"""The one tile of `sm90_gemm_kernel`."""


def _costs(problem: Problem, target: Target) -> TileCosts:
    tuning = SM90_TILED[target]
    return tuning.block_scaled if problem.kind == WeightKind.BLOCK_SCALED else tuning.dense


def _steps(problem: Problem) -> int:
    return ceil_div(problem.k * problem.mma_bits // 8, STEP_BYTES)


def _stages(consumers: int, width: int, is_scaled: bool, is_split: bool, target: Target) -> int:
    """In half of an SM's shared memory if enough fit there, so that the next kernel can start beside this one."""
    tuning = SM90_TILED[target]
    stage = (WARPGROUP_M * consumers + width) * STEP_BYTES + 1056 * is_scaled
    # Barriers, and the epilogue's change of layout.
    spare = 1024 + (0 if is_split else consumers * min(width, 128) * 128)
    in_half = (target.shared_memory // 2 - 1024 - spare) // stage
    if in_half >= tuning.min_shared_stages + (not is_scaled and not is_split):
        return min(in_half, tuning.max_shared_stages)
    return (target.shared_memory - spare) // stage


def tilings(problem: Problem, target: Target) -> Iterator[Sm90Tiling]:
    tuning, is_scaled = SM90_TILED[target], problem.kind == WeightKind.BLOCK_SCALED
    for block_m, block_n, swap_ab in _costs(problem, target).tiles:
        if block_m < min(problem.m, WARPGROUP_M):
            continue
        consumers, width = (block_n // WARPGROUP_M, block_m) if swap_ab else (block_m // WARPGROUP_M, block_n)
        pairs_steps = is_scaled and consumers == 1 and width < 128
        accumulators = width // 2 * (1 + is_scaled + pairs_steps)
        idle = target.sm_count // problem.tile_count(block_m, block_n)
        most = clamp(min(idle, _steps(problem) // tuning.min_steps), 1, tuning.max_split_k)
        for split_k in sorted({1, max(most // 2, 1), most}):
            yield Sm90Tiling(
                block_m=block_m,
                block_n=block_n,
                swap_ab=swap_ab,
                split_k=split_k,
                num_stages=_stages(consumers, width, is_scaled, split_k > 1, target),
                group_m=tuning.group_m,
                pairs_steps=pairs_steps,
                consumer_registers=min(8 * ceil_div(accumulators, 8) + 104, 472 // consumers // 8 * 8),
                producer_registers=tuning.producer_registers - 8 * (consumers == 3),
            )


def _slowest(*times: float) -> float:
    """Limits that are near each other also delay each other."""
    return sum(time**4 for time in times) ** 0.25


def microseconds(tiling: Sm90Tiling | None, problem: Problem, target: Target) -> float:
    """An SM, L2 or memory limits the mainloops, and the epilogues and the reduction follow. None is the wide tile."""
    costs = _costs(problem, target)
    if tiling is None:
        block_m, block_n, split_k, step, epilogue = WIDE_M, WIDE_N, 1, costs.wide_step, costs.wide_epilogue
    else:
        block_m, block_n, split_k = tiling.block_m, tiling.block_n, tiling.split_k
        height, width = (block_n, block_m) if tiling.swap_ab else (block_m, block_n)
        mma = height * (costs.mma * width + costs.second_part * (width.bit_count() - 1)) / WARPGROUP_M
        serial = costs.step + costs.step_row * block_m + costs.step_column * block_n
        step = _slowest(mma, serial, costs.load / tiling.num_stages)
        epilogue = costs.epilogue + costs.result * block_m * block_n
    units, steps = problem.tile_count(block_m, block_n) * split_k, ceil_div(_steps(problem), split_k)
    waves, results = ceil_div(units, target.sm_count), problem.m * problem.n
    from_l2 = units * steps * (block_m + block_n) * STEP_BYTES / costs.l2_bytes
    from_memory = ((problem.m + problem.n) * problem.k * problem.mma_bits / 8 + 2 * results) / costs.memory_bytes
    reduction = costs.reduction + costs.partial_sum * split_k * results if split_k > 1 else 0
    return _slowest(waves * steps * step, from_l2, from_memory) + waves * epilogue + reduction


def choose_tiling(problem: Problem, target: Target, allows_wide: bool = False) -> Sm90Tiling | None:
    """None is the wide tile. M has two size classes between powers of two, so a warm-up meets every choice."""
    top = next_power_of_2(max(problem.m, 16))
    low, high = (top // 2, 5 * top // 8) if problem.m <= 5 * top // 8 else (5 * top // 8, top)
    return _quickest(replace(problem, m=high, batch=1), low, target, allows_wide)


@lru_cache(1024)
def _quickest(problem: Problem, low: int, target: Target, allows_wide: bool) -> Sm90Tiling | None:
    """Over some values of M above `low`, up to the problem's."""
    samples = [replace(problem, m=problem.m - (problem.m - low) * third // 3) for third in range(3)]
    choices: list[Sm90Tiling | None] = [*tilings(problem, target)]
    if allows_wide:
        # On that tile, `sm90_gemm_kernel` is the quicker of the two.
        choices = [x for x in choices if x and (x.block_m, x.block_n, x.split_k) != (WIDE_M, WIDE_N, 1)] + [None]
    return min(choices, key=lambda choice: sum(microseconds(choice, sample, target) for sample in samples))
