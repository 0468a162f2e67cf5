"""Finds each row's exact cutoff without sorting, in two passes that spread over the GPU and one short search.

1. `histogram_kernel` makes a cumulative histogram: the count and the mass of the values from each edge up.
2. `collect_kernel` finds the two edges between which the filters' limit falls, and copies out the values there.
3. `cutoff_device.search_cutoff`, in the op's own kernel, searches these candidates.

As in Floyd and Rivest's selection, the edges come from a sample of the row. They decide only how many candidates
there are, never the result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.runtime.plan import Launch, ceil_div
from infernel.runtime.target import Feature, Target
from infernel.runtime.view import Scratch
from infernel.sampling import cutoff_device as summary
from infernel.sampling.cutoff_device import add_to_histogram, mass_from, reaches_limit
from infernel.sampling.filters import Setting, may_limit_count, may_limit_mass
from infernel.sampling.row_device import (
    INFINITY,
    PerRow,
    Source,
    find_row,
    from_key,
    load_unrolled,
    load_values,
    lowest,
    per_row,
    read_scale_log2,
    read_setting,
    to_key,
    weight_of,
)
from infernel.sampling.tiling import choose_tiling, scratch_layout
from infernel.sampling.tuning import CutoffConfig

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
    """Its first columns, its end, and its first values. Each step prefetches those of the next."""
    column = chunk * TILING.chunk + tl.arange(0, TILING.scan_threads)
    end = tl.minimum((chunk + 1) * TILING.chunk, TILING.width)
    return column, end, load_unrolled(source, row, column, end, TILING.scan_threads, TILING.scan_unroll)


@triton.jit
def histogram_kernel(
    source: Source,
    temperature: PerRow,
    scratch: tl.tensor,
    TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program bins one chunk against some of the edges. Arithmetic limits it: 2 or 3 instructions an edge."""
    await_inputs(PDL)
    THREADS: tl.constexpr = TILING.scan_threads
    STEP: tl.constexpr = THREADS * TILING.scan_unroll
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, workspace = find_row(source, draw), scratch + draw * LAYOUT.size
    column, end, values = _begin_chunk(source, row, chunk, TILING)
    scale_log2 = read_scale_log2(temperature, draw)
    bins = tl.program_id(2) * TILING.bins_per_program + tl.arange(0, TILING.bins_per_program)
    edges = _choose_edges(source, row, bins, TILING)

    thread_maxes = tl.zeros((THREADS,), tl.float32) + lowest(source)
    counts = tl.zeros((TILING.bins_per_program, THREADS), tl.float32)
    masses = tl.zeros((TILING.bins_per_program, THREADS), tl.float32)
    for _ in range(chunk * TILING.chunk, end, STEP):
        column += STEP
        prefetched = load_unrolled(source, row, column, end, THREADS, TILING.scan_unroll)
        previous_maxes = thread_maxes
        for index in tl.static_range(TILING.scan_unroll):
            thread_maxes = tl.maximum(thread_maxes, values[index])
        if source.format.is_logits:
            masses *= weight_of(source, previous_maxes, thread_maxes, scale_log2)[None, :]
        counts, masses = add_to_histogram(source, values, edges, thread_maxes, scale_log2, counts, masses)
        values = prefetched

    chunk_max = tl.max(thread_maxes)
    if source.format.is_logits:
        masses *= weight_of(source, thread_maxes, chunk_max, scale_log2)[None, :]
    if TILING.has_top_k:
        count, mass = tl.split(tl.sum(tl.join(counts, masses), 1))
        tl.store(workspace + LAYOUT.counts + chunk * TILING.bins + bins, count)
    else:
        mass = tl.sum(masses, 1)
    tl.store(workspace + LAYOUT.masses + chunk * TILING.bins + bins, mass)
    tl.store(workspace + LAYOUT.chunk_maxes + chunk, chunk_max, tl.program_id(2) == 0)
    if chunk == 0:
        tl.store(workspace + LAYOUT.edges + bins, edges)


@triton.jit
def _merge_histograms(
    source: Source, workspace: tl.tensor, scale_log2: tl.tensor, TILING: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The row's largest value, and its count and mass from each edge up."""
    chunks = tl.arange(0, TILING.padded_chunks)
    is_chunk = chunks < TILING.chunks
    place = chunks[:, None] * TILING.bins + tl.arange(0, TILING.bins)[None, :]
    chunk_maxes = tl.load(workspace + LAYOUT.chunk_maxes + chunks, is_chunk, lowest(source))
    masses = tl.load(workspace + LAYOUT.masses + place, is_chunk[:, None], 0.0)
    counts = tl.zeros((TILING.bins,), tl.float32)
    if TILING.has_top_k:
        counts = tl.sum(tl.load(workspace + LAYOUT.counts + place, is_chunk[:, None], 0.0), 0)
    row_max = tl.max(chunk_maxes)
    # The key after that of -0 is that of 0, which is no larger.
    row_max = tl.where(row_max == 0, 0.0, row_max)
    if source.format.is_logits:
        masses *= weight_of(source, chunk_maxes, row_max, scale_log2)[:, None]
    return row_max, counts, tl.sum(masses, 0)


@triton.jit
def _bracket_cutoff(
    source: Source,
    draw: tl.tensor,
    workspace: tl.tensor,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    scale_log2: tl.tensor,
    JOINT: tl.constexpr,
    TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """The row's summary, in the order of its fields."""
    bins = tl.arange(0, TILING.bins)
    edges = tl.load(workspace + LAYOUT.edges + bins)
    count_limit, share, ratio = read_setting(top_k, draw), read_setting(top_p, draw), read_setting(min_p, draw)
    is_greedy = tl.full((), False, tl.int1)
    if temperature is not None:
        is_greedy = ~(read_setting(temperature, draw) > 0)
    row_max, counts, masses = _merge_histograms(source, workspace, scale_log2, TILING, LAYOUT)
    row_sum = tl.max(masses)

    has_top_k = (count_limit >= 0) & (count_limit < TILING.width) & ~is_greedy
    has_top_p = (share < 1) & ~is_greedy
    is_nested = has_top_k & has_top_p & (not JOINT)
    count_limit = tl.where(has_top_k, count_limit, INFINITY)
    mass_limit = tl.where(has_top_p & ~is_nested, share * row_sum if source.format.is_logits else share, INFINITY)
    ratio = tl.where(is_greedy, 1.0, tl.where(ratio > 0, tl.minimum(ratio, 1.0), 0.0))
    if source.format.is_logits:
        min_p_cutoff = tl.where(ratio < 1, row_max + tl.log2(ratio) / scale_log2, row_max)
    else:
        min_p_cutoff = ratio * row_max

    # If no edge reaches a limit, the bracket is empty and all lies above it. A nested top-p needs all of top-k's set.
    reached = reaches_limit(counts, masses, count_limit, mass_limit)
    is_above = ~tl.where(is_nested, True, reached)
    low = tl.max(tl.where(reached, edges, lowest(source)))
    high = tl.min(tl.where(is_above, edges, INFINITY))
    high = tl.minimum(high, from_key(to_key(row_max) + 1))
    return (
        low,
        tl.min(tl.where(reached, masses, row_sum)),
        high,
        tl.max(tl.where(is_above, counts, 0.0)),
        tl.max(tl.where(is_above, masses, 0.0)),
        count_limit,
        mass_limit,
        tl.where(is_nested, share, INFINITY),
        tl.maximum(min_p_cutoff, lowest(source)),
        row_max,
        row_sum,
        scale_log2,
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
    LAYOUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program stores a chunk's candidates, and the mass that is sure to be kept. Memory bandwidth limits it."""
    await_inputs(PDL)
    THREADS: tl.constexpr = TILING.scan_threads
    STEP: tl.constexpr = THREADS * TILING.scan_unroll
    draw, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, workspace = find_row(source, draw), scratch + draw * LAYOUT.size
    column, end, values = _begin_chunk(source, row, chunk, TILING)
    scale_log2 = read_scale_log2(temperature, draw)
    fields = _bracket_cutoff(
        source, draw, workspace, temperature, top_k, top_p, min_p, scale_log2, JOINT, TILING, LAYOUT
    )
    if chunk == 0:
        for field in tl.static_range(len(fields)):
            tl.store(workspace + field, fields[field])
    low, high, row_max = fields[summary.LOW], fields[summary.HIGH], fields[summary.ROW_MAX]
    sure = tl.maximum(high, fields[summary.MIN_P_CUTOFF])

    candidates = workspace + LAYOUT.candidates + chunk * TILING.capacity
    sure_masses = tl.zeros((THREADS,), tl.float32)
    stored = 0
    for _ in range(chunk * TILING.chunk, end, STEP):
        column += STEP
        prefetched = load_unrolled(source, row, column, end, THREADS, TILING.scan_unroll)
        sure_masses += mass_from(source, values, sure, row_max, scale_log2)
        if TILING.bins > 1:
            found = tl.zeros((THREADS,), tl.int32)
            for index in tl.static_range(TILING.scan_unroll):
                found += ((values[index] >= low) & (values[index] < high)).to(tl.int32)
            slot = stored + tl.cumsum(found, 0) - found
            stored += tl.sum(found)
            if stored <= TILING.capacity:
                for index in tl.static_range(TILING.scan_unroll):
                    is_candidate = (values[index] >= low) & (values[index] < high)
                    tl.store(candidates + slot, values[index], is_candidate)
                    slot += is_candidate.to(tl.int32)
        values = prefetched
    tl.store(workspace + LAYOUT.sure_masses + chunk, tl.sum(sure_masses))
    tl.store(workspace + LAYOUT.candidate_counts + chunk, stored)


class CutoffPlan(NamedTuple):
    passes: list[Launch]
    search_arguments: dict[str, Any]
    """What a kernel needs to call `search_cutoff` after the passes."""
    search_warps: int


def plan_cutoff(
    source: Source,
    draws: int,
    target: Target,
    config: CutoffConfig,
    *,
    top_k: Setting,
    top_p: Setting,
    min_p: Setting = 0.0,
    temperature: Setting | None = None,
    joint: bool = False,
) -> CutoffPlan:
    rows, width = source.pointer.shape
    draws_per_row = target.planned_count(ceil_div(draws, rows), 1) if source.format.has_rows else 1
    tiling = choose_tiling(config, width, draws_per_row, may_limit_count(top_k, width), may_limit_mass(top_p))
    layout = scratch_layout(tiling)
    shared = {"source": source, "scratch": Scratch(draws * layout.size), "TILING": tiling, "LAYOUT": layout}
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    arguments = shared | {name: per_row(setting) for name, setting in settings.items()} | {"JOINT": joint}
    warps = ceil_div(tiling.scan_threads, target.warp_size)
    options = {"maxnreg": config.scan_registers} if target.has(Feature.PTX) and not source.format.is_logits else {}
    groups = tiling.bins // tiling.bins_per_program
    passes = [
        Launch(histogram_kernel, (draws, tiling.chunks, groups), arguments, warps, options=options),
        Launch(collect_kernel, (draws, tiling.chunks), arguments, warps),
    ]
    return CutoffPlan(passes, shared, ceil_div(tiling.search_threads, target.warp_size))
