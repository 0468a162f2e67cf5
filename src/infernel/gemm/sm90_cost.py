"""Chooses the tiles of `sm90_tiled_gemm_kernel` by a model of their cost."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from infernel.gemm.heuristics import Problem, WeightKind
from infernel.gemm.tuning import SM90_TILED, Sm90Tiling
from infernel.runtime.plan import ceil_div, next_power_of_2
from infernel.runtime.target import Target

STEP_BYTES = 128
# What the epilogue's change of layout, the scales and the barriers may take.
SPARE_SHARED_MEMORY = 34 * 1024


def planned(problem: Problem) -> Problem:
    """At the top of M's size class. There are two classes between powers of two, so a warm-up meets them all."""
    top = next_power_of_2(max(problem.m, 8))
    return replace(problem, m=3 * top // 4 if top >= 64 and problem.m <= 3 * top // 4 else top, batch=1)


def tilings(problem: Problem, target: Target) -> Iterator[Sm90Tiling]:
    tuning, is_scaled = SM90_TILED[target], problem.kind == WeightKind.BLOCK_SCALED
    for consumers, width, swap_ab in tuning.scaled_tiles if is_scaled else tuning.tiles:
        stage = (64 * consumers + width) * STEP_BYTES
        accumulators = width if is_scaled else width // 2
        tiling = Sm90Tiling(
            block_m=width if swap_ab else 64 * consumers,
            block_n=64 * consumers if swap_ab else width,
            swap_ab=swap_ab,
            num_stages=min((target.shared_memory - SPARE_SHARED_MEMORY) // stage, tuning.max_stages),
            group_m=tuning.group_m,
            prefetch_steps=tuning.prefetch_steps,
            consumer_registers=min(8 * ceil_div(accumulators, 8) + 104, 472 // consumers // 8 * 8),
            producer_registers=tuning.producer_registers - 8 * (consumers == 3),
        )
        idle = target.sm_count // problem.tile_count(tiling.block_m, tiling.block_n)
        for split_k in range(1, max(min(idle, tuning.max_split_k, _steps(problem) // tuning.min_steps), 1) + 1):
            yield replace(tiling, split_k=split_k)


def microseconds(tiling: Sm90Tiling, problem: Problem, target: Target) -> float:
    """A step takes as long as the busiest of an SM's tensor cores, its shared memory and its port to L2.

    The constants are estimates from the H100's datasheet, and are not fitted to timings.
    """
    rows = tiling.block_m + tiling.block_n
    area, left = tiling.block_m * tiling.block_n // 64, tiling.block_n if tiling.swap_ab else tiling.block_m
    cycles = max(2 * area, left + area + rows, 2.2 * rows)
    waves = ceil_div(problem.tile_count(tiling.block_m, tiling.block_n) * tiling.split_k, target.sm_count)
    mainloops = waves * ceil_div(_steps(problem), tiling.split_k) * cycles / 1700
    streaming = (problem.n + problem.m) * problem.k * problem.mma_bits / 8 / 3e6
    epilogues = waves * (0.3 + tiling.block_m * tiling.block_n / 25000)
    reduction = 1.5 + tiling.split_k * problem.m * problem.n / 4e5 if tiling.split_k > 1 else 0
    return max(mainloops, streaming) + epilogues + reduction


def _steps(problem: Problem) -> int:
    return ceil_div(problem.k * problem.mma_bits // 8, STEP_BYTES)


def choose_tiling(problem: Problem, target: Target) -> Sm90Tiling:
    return _quickest(planned(problem), target)


@lru_cache(1024)
def _quickest(problem: Problem, target: Target) -> Sm90Tiling:
    return min(tilings(problem, target), key=lambda tiling: microseconds(tiling, problem, target))


def against_tiled(problem: Problem, target: Target) -> str | None:
    return "x has at most 32 rows" if problem.m <= 32 else None
