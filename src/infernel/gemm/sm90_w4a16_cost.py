"""Chooses the tiles of `sm90_w4a16_kernel` by a model of their cost."""

from collections.abc import Iterator
from itertools import product

from infernel.gemm.lowering import Gemm
from infernel.gemm.sm90_w4a16_operands import BLOCK_K, WARPGROUP_N, is_awq
from infernel.gemm.tuning import SM90_W4A16, W4A16Config
from infernel.runtime.plan import ceil_div, next_power_of_2
from infernel.runtime.target import Target

# A mask for more rows would not fit the producer's registers, so a last tile of more overlaps the one before it.
MAX_MASKED_M = 128
# A consumer may hold two.
MIN_STAGES = 3
BARRIER_BYTES = 512
# A consumer's results for an AWQ weight pass through shared memory, at most so many at a time.
REORDERED = 2048


def cheapest_config(gemm: Gemm, target: Target) -> W4A16Config:
    """One for all of M's size class, judged at both ends: a tile that suits the last M may cost the first a wave."""
    first, last = _size_class(gemm.m)
    return min(
        _configs(gemm, first, target),
        key=lambda config: _microseconds(config, first, gemm, target) + _microseconds(config, last, gemm, target),
    )


def _size_class(m: int) -> tuple[int, int]:
    """Its first and last M. A doubling has at most two classes, so a warm-up on its ends meets both."""
    top = next_power_of_2(max(m, 16))
    width = max(top // 4, 16)
    last = top - width if m <= top - width else top
    return last - width + 1, last


def _configs(gemm: Gemm, least_m: int, target: Target) -> Iterator[W4A16Config]:
    """No split of K is empty, and `least_m` fills a tile that has no mask."""
    tuning, steps = SM90_W4A16[target], ceil_div(gemm.k, BLOCK_K)
    splits = [count for count in range(1, tuning.max_split_k + 1) if (count - 1) * ceil_div(steps, count) < steps]
    for (block_m, tile), consumers, split_k in product(tuning.tiles.items(), tuning.consumer_registers, splits):
        stages = _most_stages(gemm, target, block_m, consumers, split_k)
        if block_m <= max(least_m, MAX_MASKED_M) and consumers <= tile.max_consumers and stages >= MIN_STAGES:
            yield W4A16Config(
                block_m=block_m,
                consumers=consumers,
                split_k=split_k,
                num_stages=min(stages, tuning.max_stages),
                group_m=tuning.group_m,
                prefetch_steps=tuning.prefetch_steps,
                consumer_registers=tuning.consumer_registers[consumers],
                producer_registers=tuning.producer_registers,
            )


def _microseconds(config: W4A16Config, m: int, gemm: Gemm, target: Target) -> float:
    """A last wave that is partly filled costs as much as any other."""
    tuning, split_k = SM90_W4A16[target], config.split_k
    step = tuning.step_microseconds + config.consumers * tuning.tiles[config.block_m].consumer_microseconds
    each = ceil_div(gemm.k, split_k * BLOCK_K) * step + tuning.tile_microseconds
    tiles = ceil_div(m, config.block_m) * ceil_div(gemm.n, config.consumers * WARPGROUP_N) * split_k
    reduction = tuning.reduce_microseconds + split_k * m * gemm.n / tuning.partial_sums_per_microsecond
    return ceil_div(tiles, target.sm_count) * each + (reduction if split_k > 1 else 0)


def _most_stages(gemm: Gemm, target: Target, block_m: int, consumers: int, split_k: int) -> int:
    """A stage has x, the weight, and for each span and column a scale of 16 bits and a zero point of 4."""
    block_n, spans = consumers * WARPGROUP_N, ceil_div(BLOCK_K, gemm.weight.arguments.layout.span)
    stage = BLOCK_K * (2 * block_m + block_n // 2) + spans * next_power_of_2(block_n) * 5 // 2
    reordered = consumers * REORDERED * (gemm.out.itemsize if split_k == 1 else 4) if is_awq(gemm) else 0
    return (target.shared_memory - BARRIER_BYTES - reordered) // stage
