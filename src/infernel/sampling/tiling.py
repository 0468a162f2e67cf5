"""How a row is shared among programs, and what they leave each other in scratch."""

from dataclasses import dataclass
from itertools import accumulate

from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target

MAX_CHUNKS = 64
MIN_CHUNK = 256
# The chunk and the bins while the rows are too few to fill the GPU, and after that.
FEW_ROWS_CHUNK, FEW_ROWS_BINS = 2048, 64
MANY_ROWS_CHUNK, MANY_ROWS_BINS = 8192, 16
# Counting makes a bin dearer, and top-k's cutoff mostly lies above the whole sample.
MANY_ROWS_TOP_K_BINS = 8
# Rows count as few up to this many SMs' worth of long chunks.
FEW_ROWS_LOAD = 0.5
# Each bin costs a thread two registers.
BINS_PER_PROGRAM = 16
SCAN_WARPS, SCAN_RUN = 4, 8
# Lets an SM hold 1024 threads. Weighing logits needs more, so their survey has no limit.
SCAN_REGISTERS = 64
SEARCH_WARPS, SEARCH_RUN, SEARCH_PROBES = 8, 8, 4
# There is room for this fraction of a row as candidates.
CANDIDATE_SHARE = 1 / 3
SUMMARY_SIZE = 16
# In batch-invariant mode every batch is tiled as one of this many rows.
INVARIANT_ROWS = 256


@dataclass(frozen=True)
class Tiling:
    width: int
    chunk: int
    """The tokens of one program, a power of 2."""
    chunks: int
    padded_chunks: int
    bins: int
    """1 if there is no cutoff to search for."""
    bins_per_program: int
    has_top_k: bool
    """Only then does the survey count."""
    capacity: int
    """The candidates that one chunk can store."""
    scan_lanes: int
    scan_run: int
    """The loads that a thread has in flight."""
    search_lanes: int
    search_run: int
    probes: int
    """The cutoffs that one step of the search tries."""


@dataclass(frozen=True)
class Offsets:
    """Where each part starts in one row's scratch. All of it is fp32, which holds every count exactly."""

    summary: int
    edges: int
    peaks: int
    sure_masses: int
    candidate_counts: int
    counts: int
    masses: int
    candidates: int
    size: int


def choose_tiling(draws: int, rows: int, width: int, has_top_k: bool, has_top_p: bool, target: Target) -> Tiling:
    draws, rows = target.planned_count(draws, INVARIANT_ROWS), target.planned_count(rows, INVARIANT_ROWS)
    searches = has_top_k or has_top_p
    few = draws * ceil_div(width, MANY_ROWS_CHUNK) <= FEW_ROWS_LOAD * target.sm_count
    chunk, bins = (FEW_ROWS_CHUNK, FEW_ROWS_BINS) if few else (MANY_ROWS_CHUNK, MANY_ROWS_BINS)
    if has_top_k and not few:
        bins = MANY_ROWS_TOP_K_BINS
    padded = next_power_of_2(width)
    chunk = max(clamp(padded, MIN_CHUNK, chunk), padded // MAX_CHUNKS)
    chunks = ceil_div(width, chunk)
    # Narrow rows take fewer bins, and draws that share rows less room, so that scratch stays below the input's size.
    bins = clamp(padded // 128, 2, bins) if searches else 1
    capacity = max(1, int(width / chunks * CANDIDATE_SHARE) // next_power_of_2(ceil_div(draws, rows)))
    scan_lanes, search_lanes = min(32 * SCAN_WARPS, chunk), min(32 * SEARCH_WARPS, chunk)
    return Tiling(
        width=width,
        chunk=chunk,
        chunks=chunks,
        padded_chunks=next_power_of_2(chunks),
        bins=bins,
        bins_per_program=min(bins, BINS_PER_PROGRAM),
        has_top_k=has_top_k,
        capacity=capacity if searches else 0,
        scan_lanes=scan_lanes,
        scan_run=min(SCAN_RUN, chunk // scan_lanes),
        search_lanes=search_lanes,
        search_run=clamp(next_power_of_2(chunks), 1, SEARCH_RUN),
        probes=SEARCH_PROBES,
    )


def warps_for(lanes: int, target: Target) -> int:
    """One thread for each lane. AMD's warps have 64."""
    return max(1, lanes // (32 if target.has(Feature.PTX) else 64))


def offsets_of(tiling: Tiling) -> Offsets:
    chunks, bins = tiling.chunks, tiling.bins
    sizes = SUMMARY_SIZE, bins, chunks, chunks, chunks, chunks * bins, chunks * bins, chunks * tiling.capacity
    # Whole multiples of 16 bytes allow wide loads.
    return Offsets(0, *accumulate(4 * ceil_div(size, 4) for size in sizes))
