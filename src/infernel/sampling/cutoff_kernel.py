"""Finds each row's exact cutoff without sorting, in two passes that spread over the GPU and one short search.

1. `survey_kernel` counts and weighs the values from each of a few edges up.
2. `collect_kernel` finds the two edges between which the filters' limit falls, and copies out the values there.
3. `cutoff_device.settle_cutoff`, in the op's own kernel, searches these candidates.

The edges come from a sample of the row. They decide only how many candidates there are, never the result.
"""

from typing import Any

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.view import Scratch
from infernel.sampling import cutoff_device as summary
from infernel.sampling.cutoff_device import mass_from, reaches_limit, tally
from infernel.sampling.filters import Setting, may_limit_count, may_limit_mass
from infernel.sampling.row_device import (
    INFINITY,
    PerRow,
    Source,
    find_row,
    from_key,
    load_run,
    load_values,
    lowest,
    per_row,
    read_setting,
    read_sharpness,
    to_key,
    weigh,
)
from infernel.sampling.tiling import SCAN_REGISTERS, choose_tiling, offsets_of, warps_for

# The sample is this many evenly spaced pieces of a row, each as long as one 32-byte sector of fp32.
PIECES, PIECE = tl.constexpr(128), tl.constexpr(8)
# Logits further below the sample's largest, such as a large negative number used as a mask, get no bins.
LOGIT_SPAN = tl.constexpr(64.0)


@triton.jit
def _choose_edges(source: Source, row: tl.tensor, bins: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Rising, and even in log-probability over the sample's range. The first admits every token that is present."""
    if TILING.bins == 1:
        return tl.zeros(bins.shape, tl.float32) + lowest(source)
    else:
        index = tl.arange(0, PIECES * PIECE)
        column = (index // PIECE * TILING.width // (PIECES * PIECE)) * PIECE + index % PIECE
        values = load_values(source, row, column, column < TILING.width)
        high = tl.maximum(tl.max(values), lowest(source))
        steps = TILING.bins - 1 - bins
        if source.format.is_logits:
            low = tl.min(tl.where(values >= high - LOGIT_SPAN, values, high))
            edges = high - steps * ((high - low) / (TILING.bins - 1))
        else:
            low = tl.min(tl.where(values > 0, values, high))
            edges = from_key(to_key(high) - steps * ((to_key(high) - to_key(low)) // (TILING.bins - 1)))
        return tl.where(bins == 0, lowest(source), edges)


@triton.jit
def _begin_chunk(source: Source, row: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """Its first columns, its end, and its first run. Each run is loaded ahead, while the work before it goes on."""
    column = chunk * TILING.chunk + tl.arange(0, TILING.scan_lanes)
    end = tl.minimum((chunk + 1) * TILING.chunk, TILING.width)
    return column, end, load_run(source, row, column, end, TILING.scan_lanes, TILING.scan_run)


@triton.jit
def survey_kernel(
    source: Source,
    temperature: PerRow,
    scratch: tl.tensor,
    TILING: tl.constexpr,
    AT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program tallies one chunk against some of the edges. Arithmetic limits it: 2 or 3 instructions an edge."""
    await_inputs(PDL)
    LANES: tl.constexpr = TILING.scan_lanes
    STEP: tl.constexpr = LANES * TILING.scan_run
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, space = find_row(source, draw), scratch + draw * AT.size
    column, end, values = _begin_chunk(source, row, chunk, TILING)
    sharpness = read_sharpness(temperature, draw)
    bins = tl.program_id(2) * TILING.bins_per_program + tl.arange(0, TILING.bins_per_program)
    edges = _choose_edges(source, row, bins, TILING)

    peaks = tl.zeros((LANES,), tl.float32) + lowest(source)
    counts = tl.zeros((TILING.bins_per_program, LANES), tl.float32)
    masses = tl.zeros((TILING.bins_per_program, LANES), tl.float32)
    for _ in range(chunk * TILING.chunk, end, STEP):
        column += STEP
        following = load_run(source, row, column, end, LANES, TILING.scan_run)
        before = peaks
        for index in tl.static_range(TILING.scan_run):
            peaks = tl.maximum(peaks, values[index])
        if source.format.is_logits:
            masses *= weigh(source, before, peaks, sharpness)[None, :]
        counts, masses = tally(source, values, edges, peaks, sharpness, counts, masses)
        values = following

    peak = tl.max(peaks)
    if source.format.is_logits:
        masses *= weigh(source, peaks, peak, sharpness)[None, :]
    if TILING.has_top_k:
        count, mass = tl.split(tl.sum(tl.join(counts, masses), 1))
        tl.store(space + AT.counts + chunk * TILING.bins + bins, count)
    else:
        mass = tl.sum(masses, 1)
    tl.store(space + AT.masses + chunk * TILING.bins + bins, mass)
    tl.store(space + AT.peaks + chunk, peak, tl.program_id(2) == 0)
    if chunk == 0:
        tl.store(space + AT.edges + bins, edges)


@triton.jit
def _add_up_survey(
    source: Source, space: tl.tensor, sharpness: tl.tensor, TILING: tl.constexpr, AT: tl.constexpr
) -> tl.tuple:
    """The row's largest value, and its count and mass from each edge up."""
    chunks = tl.arange(0, TILING.padded_chunks)
    is_chunk = chunks < TILING.chunks
    place = chunks[:, None] * TILING.bins + tl.arange(0, TILING.bins)[None, :]
    peaks = tl.load(space + AT.peaks + chunks, is_chunk, lowest(source))
    masses = tl.load(space + AT.masses + place, is_chunk[:, None], 0.0)
    counts = tl.zeros((TILING.bins,), tl.float32)
    if TILING.has_top_k:
        counts = tl.sum(tl.load(space + AT.counts + place, is_chunk[:, None], 0.0), 0)
    peak = tl.max(peaks)
    # The key after that of -0 is that of 0, which is no larger.
    peak = tl.where(peak == 0, 0.0, peak)
    if source.format.is_logits:
        masses *= weigh(source, peaks, peak, sharpness)[:, None]
    return peak, counts, tl.sum(masses, 0)


@triton.jit
def _bracket_cutoff(
    source: Source,
    draw: tl.tensor,
    space: tl.tensor,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    sharpness: tl.tensor,
    JOINT: tl.constexpr,
    TILING: tl.constexpr,
    AT: tl.constexpr,
) -> tl.tuple:
    """The row's summary, in the order of its fields."""
    bins = tl.arange(0, TILING.bins)
    edges = tl.load(space + AT.edges + bins)
    count_limit, share, ratio = read_setting(top_k, draw), read_setting(top_p, draw), read_setting(min_p, draw)
    is_greedy = tl.full((), False, tl.int1)
    if temperature is not None:
        is_greedy = ~(read_setting(temperature, draw) > 0)
    peak, counts, masses = _add_up_survey(source, space, sharpness, TILING, AT)
    total = tl.max(masses)

    has_top_k = (count_limit >= 0) & (count_limit < TILING.width) & ~is_greedy
    has_top_p = (share < 1) & ~is_greedy
    is_nested = has_top_k & has_top_p & (not JOINT)
    count_limit = tl.where(has_top_k, count_limit, INFINITY)
    mass_limit = tl.where(has_top_p & ~is_nested, share * total if source.format.is_logits else share, INFINITY)
    ratio = tl.where(is_greedy, 1.0, tl.where(ratio > 0, tl.minimum(ratio, 1.0), 0.0))
    if source.format.is_logits:
        floor = tl.where(ratio < 1, peak + tl.log2(ratio) / sharpness, peak)
    else:
        floor = ratio * peak

    # If no edge reaches a limit, the bracket is empty and all lies above it. A nested top-p needs all of top-k's set.
    reached = reaches_limit(counts, masses, count_limit, mass_limit)
    is_above = ~tl.where(is_nested, True, reached)
    low = tl.max(tl.where(reached, edges, lowest(source)))
    high = tl.min(tl.where(is_above, edges, INFINITY))
    high = tl.minimum(high, from_key(to_key(peak) + 1))
    return (
        low,
        tl.min(tl.where(reached, masses, total)),
        high,
        tl.max(tl.where(is_above, counts, 0.0)),
        tl.max(tl.where(is_above, masses, 0.0)),
        count_limit,
        mass_limit,
        tl.where(is_nested, share, INFINITY),
        tl.maximum(floor, lowest(source)),
        peak,
        total,
        sharpness,
        is_greedy.to(tl.float32),
    )


@triton.jit
def collect_kernel(
    source: Source,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    scratch: tl.tensor,
    JOINT: tl.constexpr,
    TILING: tl.constexpr,
    AT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program stores a chunk's candidates, and the mass that is sure to be kept. Memory bandwidth limits it."""
    await_inputs(PDL)
    LANES: tl.constexpr = TILING.scan_lanes
    STEP: tl.constexpr = LANES * TILING.scan_run
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, space = find_row(source, draw), scratch + draw * AT.size
    column, end, values = _begin_chunk(source, row, chunk, TILING)
    sharpness = read_sharpness(temperature, draw)
    fields = _bracket_cutoff(source, draw, space, temperature, top_k, top_p, min_p, sharpness, JOINT, TILING, AT)
    if chunk == 0:
        for field in tl.static_range(len(fields)):
            tl.store(space + field, fields[field])
    low, high, peak = fields[summary.LOW], fields[summary.HIGH], fields[summary.PEAK]
    sure = tl.maximum(high, fields[summary.FLOOR])

    candidates = space + AT.candidates + chunk * TILING.capacity
    sure_masses = tl.zeros((LANES,), tl.float32)
    stored = 0
    for _ in range(chunk * TILING.chunk, end, STEP):
        column += STEP
        following = load_run(source, row, column, end, LANES, TILING.scan_run)
        sure_masses += mass_from(source, values, sure, peak, sharpness)
        if TILING.bins > 1:
            found = tl.zeros((LANES,), tl.int32)
            for index in tl.static_range(TILING.scan_run):
                found += ((values[index] >= low) & (values[index] < high)).to(tl.int32)
            slot = stored + tl.cumsum(found, 0) - found
            stored += tl.sum(found)
            if stored <= TILING.capacity:
                for index in tl.static_range(TILING.scan_run):
                    is_candidate = (values[index] >= low) & (values[index] < high)
                    tl.store(candidates + slot, values[index], is_candidate)
                    slot += is_candidate.to(tl.int32)
        values = following
    tl.store(space + AT.sure_masses + chunk, tl.sum(sure_masses))
    tl.store(space + AT.candidate_counts + chunk, stored)


def plan_passes(
    source: Source,
    draws: int,
    target: Target,
    top_k: Setting,
    top_p: Setting,
    min_p: Setting = 0.0,
    temperature: Setting | None = None,
    joint: bool = False,
) -> tuple[Plan, dict[str, Any]]:
    """The two passes, and the arguments that a kernel needs to call `settle_cutoff` after them."""
    rows, width = source.pointer.shape
    tiling = choose_tiling(draws, rows, width, may_limit_count(top_k, width), may_limit_mass(top_p), target)
    offsets = offsets_of(tiling)
    shared = {"source": source, "scratch": Scratch(draws * offsets.size), "TILING": tiling, "AT": offsets}
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    arguments = shared | {name: per_row(setting) for name, setting in settings.items()} | {"JOINT": joint}
    warps = warps_for(tiling.scan_lanes, target)
    options = {"maxnreg": SCAN_REGISTERS} if target.has(Feature.PTX) and not source.format.is_logits else {}
    groups = tiling.bins // tiling.bins_per_program
    passes = [
        Launch(survey_kernel, (draws, tiling.chunks, groups), arguments, warps, options=options),
        Launch(collect_kernel, (draws, tiling.chunks), arguments, warps),
    ]
    return passes, shared
