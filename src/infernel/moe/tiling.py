"""Launch choices for the experts' products. They are laid out for an H100."""

import math
from dataclasses import replace

from infernel.gemm.tiling import Problem, Tiling, fit_tiling, preferred_tiling
from infernel.runtime.plan import clamp, next_power_of_2
from infernel.runtime.target import Target

# Tiles are this much taller than an expert's average share, so that few experts need a second pass over their weight.
HEADROOM = 1.5
MIN_HEIGHT, MAX_HEIGHT = 16, 128
# Up to this height a tile only streams its weight. So many bytes of each row to a step let two programs share an SM,
# and one reads while the other finds its rows or finishes.
STREAM_HEIGHT = 32
STREAM_FEATURES = 64
STREAM_BYTES = 256
STREAM_STAGES = 4
# Features and stages of the tiles that the tensor cores limit, on a GPU that has the registers for them.
LARGE_FEATURES = 256
LARGE_STAGES = 4
BAND = 4


def planned_rows(row_count: int) -> int:
    """Every choice is made for this many rows. Were they to change at different counts, a warm-up would miss some."""
    return next_power_of_2(row_count)


def tile_height(row_count: int, expert_count: int, target: Target) -> int:
    return height_for(target.planned_count(math.ceil(HEADROOM * planned_rows(row_count) / expert_count), MIN_HEIGHT))


def height_for(rows: int) -> int:
    return clamp(next_power_of_2(rows), MIN_HEIGHT, MAX_HEIGHT)


def choose_tiling(problem: Problem, is_gated: bool, target: Target) -> Tiling:
    """For `problem.batch` tiles that are `problem.tokens` tall. K is never split: the experts fill the GPU."""
    tiling = preferred_tiling(problem, target)
    is_dense = problem.kind in ("dense", "block_scaled")
    if problem.dot_bits == 32:
        # Without tensor cores, each thread holds its operands in registers.
        tiling = Tiling(min(problem.tokens, 64), 64, 16, 4, 2, False)
    elif is_dense and problem.tokens <= STREAM_HEIGHT:
        features, step, stages = STREAM_FEATURES, 8 * STREAM_BYTES // problem.dot_bits, STREAM_STAGES
        if problem.kind == "block_scaled":
            # The gate and `up` have scales of their own, so each needs a whole product's rows.
            features, step = features * (2 if is_gated else 1), 128
            stages = stages + 1 if is_gated else 2 * stages
        tiling = Tiling(problem.tokens, features, step, 4, stages, True)
    elif is_dense and tiling.features == 256:
        tiling = replace(tiling, features=LARGE_FEATURES, stages=LARGE_STAGES)
    return fit_tiling(replace(tiling, band=BAND), problem, target)
