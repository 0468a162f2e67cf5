"""Chooses the portable kernels' config from `tuning`'s tiles, and shrinks it to the GPU's shared memory."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from infernel.gemm.scaled import BLOCK
from infernel.gemm.tuning import GEMM, GemmConfig, Tile
from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target

# The least that `tl.dot` takes, and the least that every loader does.
MIN_BLOCK_M, MIN_BLOCK_K = 16, 64


class WeightKind(Enum):
    DENSE = auto()
    BLOCK_SCALED = auto()
    PACKED = auto()
    PER_ELEMENT = auto()
    """Packed, and slow to decode: see `Operand.per_element`."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    batch: int
    m: int
    n: int
    k: int
    x_bits: int
    weight_bits: int
    """Both as stored."""
    mma_bits: int
    kind: WeightKind
    k_major: bool
    is_integer: bool = False

    def tile_count(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * (self.batch * ceil_div(self.n, block_n))


def choose_config(problem: Problem, target: Target) -> GemmConfig:
    tuning = GEMM[target]
    problem = replace(problem, m=target.planned_count(problem.m, tuning.small_m))
    tile = usual_tile(problem, target) if against_large_tiles(problem, target) else large_tile(problem, target)
    config = fitted(tile, problem, target)
    # Two programs share an SM while they wait for decoding or scaling.
    is_light = config.block_m < 64 and config.num_warps == 4 and problem.kind != WeightKind.DENSE
    idle = target.sm_count * (2 if is_light else 1) // problem.tile_count(config.block_m, config.block_n)
    # A power of two, so that few values of M compile a kernel of their own.
    most = clamp(problem.k // tuning.min_k_per_split, 1, tuning.max_split_k)
    return replace(config, split_k=1 << int(clamp(idle, 1, most).bit_length()) - 1)


def against_large_tiles(problem: Problem, target: Target) -> str | None:
    """Why `usual_tile` is quicker than `large_tile`, if so."""
    tuning = GEMM[target]
    large = tuning.large_dense
    if not tuning.uses_large_tiles:
        return f"large tiles do not fit the registers of {target.arch}"
    if problem.kind == WeightKind.PER_ELEMENT:
        return "weight is decoded an element at a time"
    if problem.m <= large.max_block_m // 2:
        return f"x has too few rows for tiles of {large.max_block_m}"
    if problem.tile_count(large.max_block_m, large.block_n) < target.sm_count:
        return "out has too few large tiles to fill the GPU"
    return None


def large_tile(problem: Problem, target: Target) -> Tile:
    tuning = GEMM[target]
    if problem.kind != WeightKind.PACKED:
        return tuning.large_dense
    return tuning.large_packed_m256 if problem.m > 128 else tuning.large_packed_m128


def usual_tile(problem: Problem, target: Target) -> Tile:
    tuning = GEMM[target]
    if problem.kind == WeightKind.PER_ELEMENT:
        return tuning.per_element
    if problem.kind != WeightKind.PACKED:
        if problem.m > tuning.small_m:
            return tuning.dense_m128 if problem.m > 64 else tuning.dense_m64
        if problem.kind == WeightKind.BLOCK_SCALED:
            return tuning.block_scaled_small_m
        return tuning.dense_invariant if target.batch_invariant else tuning.dense_small_m
    if problem.m > tuning.small_m:
        return tuning.packed_16_bit if problem.mma_bits == 16 else tuning.packed_8_bit
    # A wave is two programs to an SM.
    if problem.batch * ceil_div(problem.n, tuning.packed_small_m.block_n) > 2 * target.sm_count:
        return tuning.packed_small_m
    if problem.k_major:
        return tuning.packed_one_wave_k_major
    return tuning.packed_one_wave_m32 if problem.m > 16 else tuning.packed_one_wave_m16


def fitted(tile: Tile, problem: Problem, target: Target) -> GemmConfig:
    """No larger than the problem, nor than shared memory allows."""
    is_block_scaled = problem.kind == WeightKind.BLOCK_SCALED
    block_k = tile.block_k or 8 * tile.block_k_bytes // problem.mma_bits
    config = GemmConfig(
        block_m=next_power_of_2(clamp(problem.m, MIN_BLOCK_M, tile.max_block_m)),
        block_n=tile.block_n,
        block_k=BLOCK if is_block_scaled else min(block_k, max(next_power_of_2(problem.k), MIN_BLOCK_K)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        swap_ab=tile.swap_ab,
        prefetch_lines=tile.prefetch_lines,
        prefetching_programs=tile.prefetching_per_sm * target.sm_count,
        release_steps=tile.release_steps,
    )
    while _shared_memory(config, problem, target) > target.shared_memory:
        if config.num_stages > 3:
            config = replace(config, num_stages=config.num_stages - 1)
        elif not is_block_scaled and config.block_k > MIN_BLOCK_K:
            config = replace(config, block_k=config.block_k // 2)
        elif config.num_stages > 2:
            config = replace(config, num_stages=2)
        elif config.block_m > MIN_BLOCK_M:
            config = replace(config, block_m=config.block_m // 2)
        else:
            break
    return config


def _shared_memory(config: GemmConfig, problem: Problem, target: Target) -> int:
    """An estimate from above: the stages with room for scales, and a widened copy of emulated fp8."""
    scale_bits = {WeightKind.DENSE: 0, WeightKind.BLOCK_SCALED: 1}.get(problem.kind, 4)
    stage = config.block_m * problem.x_bits + config.block_n * (problem.weight_bits + scale_bits)
    # Before Hopper, NVIDIA's tensor cores take both operands from registers.
    is_widened = problem.x_bits < problem.mma_bits and (target.has(Feature.TMA) or not target.has(Feature.PTX))
    widened = (config.block_m + config.block_n) * problem.mma_bits if is_widened else 0
    return (config.num_stages * stage + widened) * config.block_k // 8
