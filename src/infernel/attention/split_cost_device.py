"""The work list's cost model: how many splits each sequence's tiles get."""

from typing import NamedTuple

import triton
import triton.language as tl

from infernel.attention.scheduler_device import key_range


class Demand(NamedTuple):
    """What each sequence asks for. Costs are in steps of a wide tile."""

    tiles: tl.tensor
    """For all groups of heads."""
    rows: tl.tensor
    """Of its largest tile."""
    steps: tl.tensor
    """Of its longest tile."""
    longest: tl.tensor
    shortest: tl.tensor
    is_narrow: tl.tensor
    segments: tl.tensor
    """That its queries see, in batch-invariant mode."""


@triton.jit
def _spanned(start: tl.tensor, end: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    return tl.maximum(end - 1, start) // UNIT - start // UNIT + 1


@triton.jit
def demand_of(
    length: tl.tensor, queries: tl.tensor, capacity: tl.tensor, SPEC: tl.constexpr, CONFIG: tl.constexpr
) -> Demand:
    pairs = tl.maximum(queries, 0) * SPEC.group_size
    rows, first_position = tl.minimum(pairs, SPEC.block_m), length - queries
    start, first_end = key_range(first_position, 0, rows, length, capacity, SPEC)
    last_start, end = key_range(first_position, pairs - rows, pairs, length, capacity, SPEC)
    first_steps, last_steps = _spanned(start, first_end, SPEC.block_n), _spanned(last_start, end, SPEC.block_n)
    steps, is_narrow = tl.maximum(first_steps, last_steps), pairs <= CONFIG.narrow_rows
    unit = tl.where(pairs == 0, 0.0, tl.where(is_narrow, CONFIG.narrow_step, 1.0))
    tiles = tl.cdiv(pairs, SPEC.block_m) * SPEC.groups
    segments = steps if SPEC.segment is None else _spanned(start, end, SPEC.segment)
    return Demand(tiles, rows, steps, steps * unit, tl.minimum(first_steps, last_steps) * unit, is_narrow, segments)


@triton.jit
def four_sums(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tuple:
    """In one reduction, since every one delays the attention kernel."""
    left, right = tl.split(tl.sum(tl.join(tl.join(first, second), tl.join(third, fourth)), 0))
    return tl.split(left) + tl.split(right)


@triton.jit
def longest_split(
    demand: Demand, share: tl.tensor, is_mixed: tl.tensor, SIZE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """For each sequence, the steps above which its tiles are split.

    A batch takes each program's `share` of the work, or the waves of its longest tiles if that is more. This tries
    every number of splits for those.
    """
    worst, worst_wide = tl.split(tl.max(tl.join(demand.longest, tl.where(demand.is_narrow, 0.0, demand.longest)), 0))
    worst = tl.maximum(worst, 0.1)
    # A causal sequence's tiles lengthen evenly, so only some are within a quarter of the longest.
    fraction = (demand.longest - 0.75 * worst + 0.5) / (demand.longest - demand.shortest + 0.5)
    tiles = tl.ceil(demand.tiles * tl.minimum(tl.maximum(fraction, 0.0), 1.0))
    length = (demand.shortest + tl.minimum(demand.longest, 0.75 * worst)) / 2
    others = (demand.tiles - tiles) * length
    count, work, rest, rest_squares = four_sums(tiles, tiles * demand.longest, others, others * length)
    rows, rest_mean = tl.sum(tiles * demand.rows) / tl.maximum(count, 1.0), (rest_squares + 0.01) / (rest + 0.1)

    choice = tl.arange(0, CONFIG.max_splits)
    splits = choice + 1.0
    overhead = CONFIG.tile_cost + tl.where(choice > 0, rows * CONFIG.row_cost, 0.0)
    time = share + count * (splits * overhead - CONFIG.tile_cost) / SIZE.programs
    # The other tiles join the waves once the splits are about as short as they are.
    rest = tl.where(rest_mean * splits > 0.6 * worst, rest, 0.0)
    items = tl.maximum(count * splits + rest / rest_mean * tl.ceil(rest_mean * splits / worst), 1.0)
    waves = tl.ceil((items - 0.5) / SIZE.programs)
    time = tl.maximum(time, tl.maximum(waves * ((work + rest) / items + overhead), worst / splits + overhead))
    # Each split also costs the merge a little, which settles ties.
    time += tl.where(choice > 0, CONFIG.merge_cost + splits / 64, 0.0)
    # The two kinds overlap only if tiles are short enough for programs to change between them.
    least = tl.where(is_mixed & (share > CONFIG.mixed_length), worst * CONFIG.mixed_waves / tl.maximum(share, 1.0), 0.0)
    time = tl.where(splits < least, 2 * time, time)
    fits = (splits * count * rows <= SIZE.scratch_rows) & (splits * count <= SIZE.max_parts)
    time = tl.where((choice == 0) | (fits & (splits * CONFIG.min_split <= worst)), time, float("inf"))
    # Positive floats are ordered as their bits are, and the choice rides in the lowest.
    best = tl.min(time.to(tl.int32, bitcast=True) // CONFIG.max_splits * CONFIG.max_splits + choice)
    longest = worst / (best % CONFIG.max_splits + 1)
    # Cut as finely as a long decode, a prompt's chunk would flood scratch, or not fit it and stay whole.
    coarse = tl.where(worst_wide < 0.75 * worst, CONFIG.coarse_share * share + CONFIG.coarse_extra, 0.0)
    # In integers, so that every copy that the compiler makes agrees. The nudge keeps a whole number from rounding up.
    wide = tl.ceil(tl.maximum(longest, coarse) - 0.01).to(tl.int32)
    narrow = tl.ceil(longest / CONFIG.narrow_step - 0.01).to(tl.int32)
    return tl.maximum(tl.where(demand.is_narrow, narrow, wide), 1)


@triton.jit
def allot_splits(
    demand: Demand, most_steps: tl.tensor, SPEC: tl.constexpr, SIZE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """For each sequence: its tiles' splits, and the parts (above bit 32) and scratch rows of the sequences before."""
    splits = (demand.steps + most_steps - 1) // most_steps
    if SPEC.segment is None:
        splits = tl.minimum(splits, CONFIG.max_splits)
    else:
        splits = tl.where(splits > 1, demand.segments, 1)
    parts = tl.where(splits > 1, demand.tiles.to(tl.int64) * splits, 0)
    parts = tl.where((parts <= SIZE.max_parts) & (parts * demand.rows <= SIZE.scratch_rows), parts, 0)
    wanted = (parts << 32) + parts * demand.rows
    taken = tl.cumsum(wanted, 0)
    fits = (parts > 0) & (taken >> 32 <= SIZE.max_parts) & (taken.to(tl.int32) <= SIZE.scratch_rows)
    return tl.where(fits, splits, 1), taken - wanted
