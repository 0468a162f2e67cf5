"""Chooses the grouped GEMM's tiles. K is never split: the experts fill the GPU."""

import math
from dataclasses import replace

from infernel.gemm.heuristics import MIN_BLOCK_M, Problem, WeightKind, fitted, usual_tile
from infernel.gemm.tuning import GEMM, GemmConfig, Tile
from infernel.moe.tuning import GROUPED_GEMM
from infernel.runtime.plan import clamp, next_power_of_2
from infernel.runtime.target import Target

MAX_BLOCK_M = 128
MAX_BLOCK_SIZE = 256
"""Of sorted pairs, for a kernel that skips a block's padding."""


def planned_rows(row_count: int) -> int:
    """Every choice is made for this many rows. Were they to change at different counts, a warm-up would miss some."""
    return next_power_of_2(row_count)


def choose_block_m(row_count: int, expert_count: int, target: Target, most: int = MAX_BLOCK_M) -> int:
    share = math.ceil(GROUPED_GEMM[target].headroom * planned_rows(row_count) / int(expert_count))
    return block_m_for(target.planned_count(share, MIN_BLOCK_M), most)


def block_m_for(rows: int, most: int = MAX_BLOCK_M) -> int:
    return clamp(next_power_of_2(rows), MIN_BLOCK_M, most)


def usual_grouped_tile(problem: Problem, is_gated: bool, target: Target) -> Tile:
    """For `problem.batch` tiles that are `problem.m` tall."""
    tuning, is_small = GROUPED_GEMM[target], problem.m <= GEMM[target].small_m
    if problem.mma_bits == 32:
        return tuning.fp32
    if is_small and problem.kind == WeightKind.DENSE:
        return tuning.gated_dense_small_m if is_gated else tuning.dense_small_m
    if is_small and problem.kind == WeightKind.BLOCK_SCALED:
        tile = tuning.gated_block_scaled_small_m if is_gated else tuning.block_scaled_small_m
        is_few = target.planned_count(problem.batch, tuning.few_tiles + 1) <= tuning.few_tiles
        return replace(tile, num_stages=tuning.deep_stages[is_gated], prefetching_per_sm=0) if is_few else tile
    return usual_tile(problem, target)


def grouped_config(tile: Tile, problem: Problem, target: Target) -> GemmConfig:
    return replace(fitted(tile, problem, target), group_m=GROUPED_GEMM[target].group_m)
