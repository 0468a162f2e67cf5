"""A model of the time of Hopper's dense GEMMs. It chooses between the two kernels, and the tiles of the tiled one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any

from infernel.gemm.heuristics import Problem, WeightKind
from infernel.gemm.tuning import SM90_GEMM, SM90_TILED, Sm90Tiling, Sm90WideConfig, TileCosts
from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target

STEP_BYTES, WARPGROUP_M = 128, 64
WIDE_M, WIDE_N = 128, 256
"""The one tile of `sm90_gemm_kernel`."""
POWER_OF_TWO_WEIGHT = 64
"""Of its loss against that of another M. Engines fill their batches up to one, so it is by far the most common."""

Choice = Sm90Tiling | Sm90WideConfig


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


def make_tiling(
    tile: tuple[int, int, bool], split_k: int, problem: Problem, target: Target, **options: Any
) -> Sm90Tiling:
    """With the stages and registers that suit it. `options` are further fields."""
    tuning, is_scaled = SM90_TILED[target], problem.kind == WeightKind.BLOCK_SCALED
    block_m, block_n, swap_ab = tile
    consumers, width = (block_n // WARPGROUP_M, block_m) if swap_ab else (block_m // WARPGROUP_M, block_n)
    if options.get("fuses_parts"):
        # Triton also assembles the kernel before it is narrowed.
        width = next_power_of_2(width)
    pairs_steps = is_scaled and consumers == 1 and width < 128
    accumulators = width // 2 * (1 + is_scaled + pairs_steps)
    return Sm90Tiling(
        block_m=block_m,
        block_n=block_n,
        swap_ab=swap_ab,
        split_k=split_k,
        num_stages=_stages(consumers, width, is_scaled, split_k > 1 and not options.get("reduces_in_pair"), target),
        group_m=tuning.group_m,
        pairs_steps=pairs_steps,
        consumer_registers=min(8 * ceil_div(accumulators, 8) + 104, 472 // consumers // 8 * 8),
        producer_registers=tuning.producer_registers - 8 * (consumers == 3),
        **options,
    )


def tilings(problem: Problem, target: Target) -> Iterator[Sm90Tiling]:
    tuning, costs = SM90_TILED[target], _costs(problem, target)
    for tile in costs.tiles:
        block_m, block_n, swap_ab = tile
        if block_m < min(problem.m, WARPGROUP_M):
            continue
        idle = target.sm_count // problem.tile_count(block_m, block_n)
        splits = _steps(problem) // tuning.min_steps
        most = clamp(min(idle, splits), 1, tuning.max_split_k)
        has_parts = (block_m if swap_ab else block_n).bit_count() > 1
        for fuses in sorted({False, costs.fuses_parts and has_parts}):
            for split_k in sorted({1, max(most // 2, 1), most}):
                for multicast in costs.multicasts:
                    yield make_tiling(tile, split_k, problem, target, multicast=multicast, fuses_parts=fuses)
            if costs.reduces_in_pair and splits > 1:
                yield make_tiling(tile, 2, problem, target, reduces_in_pair=True, fuses_parts=fuses)


def _slowest(*times: float) -> float:
    """Limits that are near each other also delay each other."""
    return sum(time**4 for time in times) ** 0.25


def microseconds(choice: Choice, problem: Problem, target: Target) -> float:
    """An SM, L2 or memory limits the mainloops, and the epilogues and the reduction follow."""
    costs, results = _costs(problem, target), problem.m * problem.n
    if isinstance(choice, Sm90WideConfig):
        block_m, block_n, split_k, step, epilogue = WIDE_M, WIDE_N, 1, costs.wide_step, costs.wide_epilogue
        reduction = 0.0
    else:
        block_m, block_n, split_k = choice.block_m, choice.block_n, choice.split_k
        height, width = (block_n, block_m) if choice.swap_ab else (block_m, block_n)
        has_second_part = width.bit_count() > 1 and not choice.fuses_parts
        mma = height * (costs.mma * width + costs.second_part * has_second_part) / WARPGROUP_M
        serial = costs.step + costs.step_row * block_m + costs.step_column * block_n
        step = _slowest(mma, serial, costs.load / choice.num_stages)
        epilogue = costs.epilogue + costs.result * block_m * block_n
        reduction = costs.reduction + costs.partial_sum * split_k * results if split_k > 1 else 0
        if choice.reduces_in_pair:
            epilogue, reduction = epilogue + costs.pair_reduction + costs.pair_sum * block_m * block_n, 0
    cluster_m, cluster_n = 1 + (choice.multicast == "weight"), 1 + (choice.multicast == "x")
    units, steps = (
        problem.tile_count(cluster_m * block_m, cluster_n * block_n) * split_k,
        ceil_div(_steps(problem), split_k),
    )
    waves = ceil_div(units, target.sm_count // (cluster_m * cluster_n))
    from_l2 = units * steps * (cluster_m * block_m + cluster_n * block_n) * STEP_BYTES / costs.l2_bytes
    from_memory = ((problem.m + problem.n) * problem.k * problem.mma_bits / 8 + 2 * results) / costs.memory_bytes
    start = costs.cluster if choice.multicast else 0
    return start + _slowest(waves * steps * step, from_l2, from_memory) + waves * epilogue + reduction


def choose_tiling(problem: Problem, target: Target, allows_wide: bool = False) -> Choice:
    """M has two size classes between powers of two, so a warm-up meets every choice."""
    top = next_power_of_2(max(problem.m, 16))
    below, boundary, above = _quickest(replace(problem, m=top, batch=1), target, allows_wide)
    return below if problem.m <= boundary else above


def _choices(problem: Problem, target: Target, allows_wide: bool) -> list[Choice]:
    if not allows_wide:
        return [*tilings(problem, target)]
    # On that tile, `sm90_gemm_kernel` is the quicker of the two.
    others = [x for x in tilings(problem, target) if (x.block_m, x.block_n, x.split_k) != (WIDE_M, WIDE_N, 1)]
    wide = [Sm90WideConfig(**vars(SM90_GEMM[target]), multicast=x) for x in _costs(problem, target).multicasts]
    return [*others, *wide]


@lru_cache(1024)
def _quickest(problem: Problem, target: Target, allows_wide: bool) -> tuple[Choice, int, Choice]:
    """For M above half of the problem's: the choice up to a boundary, that boundary, and the choice above it.

    The boundary goes where a wave more or less matters most. The squared loss keeps any one M from losing much.
    """
    samples = [replace(problem, m=problem.m * sixteenths // 16) for sixteenths in range(9, 17)]
    offered = [_choices(sample, target, allows_wide) for sample in samples]
    times = {x: [microseconds(x, sample, target) for sample in samples] for x in dict.fromkeys(chain(*offered))}
    least = [min(column) for column in zip(*times.values(), strict=True)]
    losses = {x: [(time / best - 1) ** 2 for time, best in zip(row, least, strict=True)] for x, row in times.items()}
    for row in losses.values():
        row[-1] *= POWER_OF_TWO_WEIGHT

    def best(start: int, end: int) -> tuple[float, Choice]:
        return min(((sum(losses[x][start:end]), x) for x in offered[end - 1]), key=itemgetter(0))

    pairs = [(best(0, cut), samples[cut - 1].m, best(cut, len(samples))) for cut in range(1, len(samples))]
    below, boundary, above = min(pairs, key=lambda pair: pair[0][0] + pair[2][0])
    return below[1], boundary, above[1]
