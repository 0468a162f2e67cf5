"""A model of the time of Hopper's dense GEMMs. It chooses between the two kernels, and the tiles of the tiled one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, pairwise
from operator import itemgetter

from infernel.gemm.heuristics import Problem, WeightKind
from infernel.gemm.tuning import GEMM, SM90_TILED, Sm90Tiling, TileCosts
from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target

STEP_BYTES, WARPGROUP_M = 128, 64
WIDE_M, WIDE_N = 128, 256
"""The one tile of `sm90_gemm_kernel`."""
POWER_OF_TWO_WEIGHT = 64
"""Of its loss against that of another M. Engines fill their batches up to one, so it is by far the most common."""
NEW_KERNEL = 0.002
"""What a choice must save in loss to be worth compiling another kernel."""

Tile = tuple[int, int, bool]


def _costs(problem: Problem, target: Target) -> TileCosts:
    tuning = SM90_TILED[target]
    return tuning.block_scaled if problem.kind == WeightKind.BLOCK_SCALED else tuning.dense


def _steps(problem: Problem) -> int:
    return ceil_div(problem.k * problem.mma_bits // 8, STEP_BYTES)


def can_fuse(width: int, problem: Problem) -> bool:
    """Whether a right operand has two parts that one WGMMA can take. Triton halves an integer one of 256 columns."""
    is_one_wgmma = problem.kind != WeightKind.BLOCK_SCALED and (width < 128 or not problem.is_integer)
    return is_one_wgmma and width.bit_count() > 1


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


def make_tiling(tile: Tile, split_k: int, problem: Problem, target: Target, **edits: bool) -> Sm90Tiling:
    """With the stages and registers that suit it. `edits` are the fields that need `EDITABLE_PTX`."""
    tuning, is_scaled = SM90_TILED[target], problem.kind == WeightKind.BLOCK_SCALED
    block_m, block_n, swap_ab = tile
    consumers, width = (block_n // WARPGROUP_M, block_m) if swap_ab else (block_m // WARPGROUP_M, block_n)
    if edits.get("fuses_parts"):
        # Triton also assembles the kernel before it is narrowed.
        width = next_power_of_2(width)
    pairs_steps = is_scaled and consumers == 1 and width < 128
    accumulators = width // 2 * (1 + is_scaled + pairs_steps)
    return Sm90Tiling(
        block_m=block_m,
        block_n=block_n,
        swap_ab=swap_ab,
        split_k=split_k,
        num_stages=_stages(consumers, width, is_scaled, split_k > 1 and not edits.get("reduces_in_pair"), target),
        group_m=1 if edits.get("reduces_in_pair") else tuning.group_m,
        pairs_steps=pairs_steps,
        consumer_registers=min(8 * ceil_div(accumulators, 8) + 104, 472 // consumers // 8 * 8),
        producer_registers=tuning.producer_registers - 8 * (consumers == 3),
        **edits,
    )


def tilings(problem: Problem, target: Target) -> Iterator[Sm90Tiling]:
    tuning, costs, edits = SM90_TILED[target], _costs(problem, target), target.has(Feature.EDITABLE_PTX)
    for tile in dict.fromkeys(costs.tiles + costs.fused_tiles):
        block_m, block_n, swap_ab = tile
        # If one tile holds all of M, memory limits it, and the stages that fusing takes are worth more.
        fuses = edits and problem.m > block_m and tile in costs.fused_tiles
        fuses = fuses and can_fuse(block_m if swap_ab else block_n, problem)
        if block_m < min(problem.m, WARPGROUP_M) or not (fuses or tile in costs.tiles):
            continue
        tiling = partial(make_tiling, tile, problem=problem, target=target)
        idle = target.sm_count // problem.tile_count(block_m, block_n)
        most = clamp(min(idle, _steps(problem) // tuning.min_steps), 1, tuning.max_split_k)
        yield tiling(1, fuses_parts=fuses)
        if tile in costs.tiles:
            yield from map(tiling, sorted({most // 2, most} - {0, 1}))
        if edits and tile in costs.paired_tiles and most > 1:
            yield tiling(2, reduces_in_pair=True, fuses_parts=fuses)
        if edits and tile in costs.multicast_tiles and problem.m > 2 * block_m:
            yield tiling(1, multicasts_weight=True)


def _slowest(*times: float) -> float:
    """Limits that are near each other also delay each other."""
    return sum(time**4 for time in times) ** 0.25


def microseconds(tiling: Sm90Tiling | None, problem: Problem, target: Target) -> float:
    """An SM, power, L2 or memory limits the mainloops. Epilogues and the reduction follow. None is the wide tile."""
    costs, results, once = _costs(problem, target), problem.m * problem.n, 0.0
    if tiling is None:
        block_m, block_n, split_k, step, epilogue = WIDE_M, WIDE_N, 1, costs.wide_step, costs.wide_epilogue
    else:
        block_m, block_n, split_k = tiling.block_m, tiling.block_n, tiling.split_k
        height, width = (block_n, block_m) if tiling.swap_ab else (block_m, block_n)
        has_second_part = width.bit_count() > 1 and not tiling.fuses_parts
        mma = height * (costs.mma * width + costs.second_part * has_second_part) / WARPGROUP_M
        serial = costs.step + costs.step_row * block_m + costs.step_column * block_n
        step = _slowest(mma, serial, costs.load / tiling.num_stages)
        epilogue = costs.epilogue + costs.result * block_m * block_n
        if tiling.reduces_in_pair:
            epilogue += costs.pair_sum * block_m * block_n
        elif split_k > 1:
            reduction = costs.small_m_reduction if problem.m <= GEMM[target].small_m else costs.reduction
            once = reduction + costs.partial_sum * split_k * results
    sharers = 2 if tiling and tiling.multicasts_weight else 1
    units, steps = problem.tile_count(sharers * block_m, block_n) * split_k, ceil_div(_steps(problem), split_k)
    waves = ceil_div(units, target.sm_count // sharers)
    in_power = units * steps * sharers * block_m * block_n * costs.power
    # A pair's two SMs share their path to L2, so it gains nothing from idle ones.
    loaders = waves * target.sm_count if tiling and tiling.reduces_in_pair else units
    from_l2 = loaders * steps * (sharers * block_m + block_n) * STEP_BYTES / costs.l2_bytes
    from_memory = ((problem.m + problem.n) * problem.k * problem.mma_bits / 8 + 2 * results) / costs.memory_bytes
    mainloops = _slowest(waves * steps * step, in_power, from_l2, from_memory)
    if waves > 1:
        mainloops = max(mainloops, units * steps * sharers * (block_m + block_n) * STEP_BYTES / costs.drifting_bytes)
    return mainloops + waves * epilogue + once


def choose_tiling(problem: Problem, target: Target, allows_wide: bool = False) -> Sm90Tiling | None:
    """None is the wide tile."""
    top = next_power_of_2(max(problem.m, 16))
    classes = _size_classes(replace(problem, m=top, batch=1), target, allows_wide)
    return next(choice for most, choice in classes if problem.m <= most)


def _choices(problem: Problem, target: Target, allows_wide: bool) -> list[Sm90Tiling | None]:
    choices: list[Sm90Tiling | None] = [*tilings(problem, target)]
    if allows_wide:
        # On that tile, `sm90_gemm_kernel` is the quicker of the two.
        choices = [x for x in choices if x and (x.block_m, x.block_n, x.split_k) != (WIDE_M, WIDE_N, 1)] + [None]
    return choices


@lru_cache(1024)
def _size_classes(problem: Problem, target: Target, allows_wide: bool) -> list[tuple[int, Sm90Tiling | None]]:
    """For M above half of the problem's: the largest M of each class, and its choice.

    A warm-up meets only the first M and the last, so those bring in one choice each. The last one's holds from a cut
    onwards. Before the cut an M takes the first one's, or any choice of a smaller M if that is quicker.
    """
    half = problem.m // 2
    samples = [replace(problem, m=problem.m * sixteenths // 16) for sixteenths in range(9, 17)]
    lower = [replace(problem, m=1 << power) for power in range(WIDE_M.bit_length() - 1, half.bit_length())]
    known = [*dict.fromkeys(x for each in lower for _, x in _size_classes(each, target, allows_wide))]
    choices = dict.fromkeys(chain(known, *(_choices(sample, target, allows_wide) for sample in samples)))
    times = {x: [microseconds(x, sample, target) for sample in samples] for x in choices}
    least = [min(column) for column in zip(*times.values(), strict=True)]
    # Squared, so that no one M loses much.
    losses = {x: [(time / best - 1) ** 2 for time, best in zip(row, least, strict=True)] for x, row in times.items()}
    ends = [sample.m for sample in samples]
    for row in losses.values():
        row[-1] *= POWER_OF_TWO_WEIGHT
    early = {x: [min(column) for column in zip(*map(losses.__getitem__, [x, *known]), strict=True)] for x in losses}

    def best(rows: dict[Sm90Tiling | None, list[float]], span: slice) -> tuple[float, Sm90Tiling | None]:
        return min(((sum(row[span]) + NEW_KERNEL * (x not in known), x) for x, row in rows.items()), key=itemgetter(0))

    options = [(best(early, slice(cut)), cut, best(losses, slice(cut, None))) for cut in range(1, len(ends))]
    (_, first), cut, (_, last) = min(options, key=lambda option: option[0][0] + option[2][0])
    chosen = [first, *(min([first, *known], key=lambda x: losses[x][i]) for i in range(cut))]
    chosen += [last] * (len(ends) - cut)
    classes = [*zip([half + 1, *ends], chosen, strict=True)]
    return [this for this, after in pairwise(classes) if this[1] != after[1]] + classes[-1:]
