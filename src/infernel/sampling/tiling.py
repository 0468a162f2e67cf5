"""How a row is shared among programs, and what they leave each other in scratch."""

from dataclasses import dataclass

from infernel.runtime.plan import ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.sampling.tuning import CUTOFF, CutoffConfig

# The search gives each chunk at least one thread.
MAX_CHUNKS = 64
MIN_CHUNK = 256
SUMMARY_SIZE = 16


@dataclass(frozen=True, kw_only=True)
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
    """Only then does the histogram have counts."""
    capacity: int
    """The candidates that one chunk can store."""
    scan_threads: int
    scan_unroll: int
    """The loads that a thread has in flight."""
    search_threads: int
    search_unroll: int
    probes: int
    """The cutoffs that one step of the search tries."""


@dataclass(frozen=True, kw_only=True)
class ScratchLayout:
    """Where each part starts in one draw's scratch. All of it is fp32, which holds every count exactly."""

    summary: int
    edges: int
    chunk_maxes: int
    sure_masses: int
    candidate_counts: int
    counts: int
    masses: int
    candidates: int
    size: int


def choose_config(draws: int, width: int, target: Target) -> CutoffConfig:
    tuning = CUTOFF[target]
    programs = target.planned_count(draws, tuning.invariant_rows) * ceil_div(width, tuning.large_batch.chunk)
    return tuning.small_batch if programs <= tuning.small_batch_waves * target.sm_count else tuning.large_batch


def choose_tiling(config: CutoffConfig, width: int, draws_per_row: int, has_top_k: bool, has_top_p: bool) -> Tiling:
    searches = has_top_k or has_top_p
    padded = next_power_of_2(width)
    chunk = max(clamp(padded, MIN_CHUNK, config.chunk), padded // MAX_CHUNKS)
    chunks = ceil_div(width, chunk)
    # Narrow rows take fewer bins, and draws that share rows less room, so that scratch stays below the input's size.
    bins = clamp(padded // 128, 2, config.top_k_bins if has_top_k else config.bins) if searches else 1
    room = int(width / chunks * config.candidate_share)
    scan_threads = min(config.scan_threads, chunk)
    return Tiling(
        width=width,
        chunk=chunk,
        chunks=chunks,
        padded_chunks=next_power_of_2(chunks),
        bins=bins,
        bins_per_program=min(bins, config.bins_per_program),
        has_top_k=has_top_k,
        capacity=max(1, room // next_power_of_2(draws_per_row)) if searches else 0,
        scan_threads=scan_threads,
        scan_unroll=min(config.scan_unroll, chunk // scan_threads),
        search_threads=min(config.search_threads, chunk),
        search_unroll=clamp(next_power_of_2(chunks), 1, config.search_unroll),
        probes=config.probes,
    )


def scratch_layout(tiling: Tiling) -> ScratchLayout:
    sizes = {
        "summary": SUMMARY_SIZE,
        "edges": tiling.bins,
        "chunk_maxes": tiling.chunks,
        "sure_masses": tiling.chunks,
        "candidate_counts": tiling.chunks,
        "counts": tiling.chunks * tiling.bins,
        "masses": tiling.chunks * tiling.bins,
        "candidates": tiling.chunks * tiling.capacity,
    }
    starts, end = {}, 0
    for name, size in sizes.items():
        starts[name] = end
        end += 4 * ceil_div(size, 4)  # Whole multiples of 16 bytes allow wide loads.
    return ScratchLayout(**starts, size=end)
