"""Bins values by edges, and searches a row's candidates for its cutoff. See `cutoff_kernel`."""

import triton
import triton.language as tl

from infernel.sampling.row_device import INFINITY, Source, absent, from_key, load_unrolled, to_key, weight_of

# A row's summary. Its cutoff lies in [LOW, HIGH), and a count or mass at an edge is that of the values from it up.
LOW, LOW_MASS, HIGH, HIGH_COUNT, HIGH_MASS = map(tl.constexpr, range(5))
# NESTED_TOP_P is a share of what top-k keeps. A limit that is off is infinite.
COUNT_LIMIT, MASS_LIMIT, NESTED_TOP_P, MIN_P_CUTOFF = map(tl.constexpr, range(5, 9))
ROW_MAX, ROW_SUM, SCALE_LOG2, IS_GREEDY = map(tl.constexpr, range(9, 13))


@triton.jit
def reaches_limit(count: tl.tensor, mass: tl.tensor, count_limit: tl.tensor, mass_limit: tl.tensor) -> tl.tensor:
    """Whether the values from an edge up leave no room for a lower one. The cutoff is the highest such edge."""
    return (mass > 0) & ((count >= count_limit) | (mass >= mass_limit))


@triton.jit
def add_to_histogram(
    source: Source,
    values: tl.tuple,
    edges: tl.tensor,
    row_max: tl.tensor,
    scale_log2: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
) -> tl.tuple:
    """Adds `values` to the `[edges, threads]` counts and masses of the values from each edge up."""
    # Adding these up by themselves first keeps the rounding errors of nearly equal weights from piling up.
    added = tl.zeros_like(masses)
    for index in tl.static_range(len(values)):
        is_above = tl.where(values[index][None, :] >= edges[:, None], 1.0, 0.0)
        counts += is_above
        added += is_above * weight_of(source, values[index], row_max, scale_log2)[None, :]
    return counts, masses + added


@triton.jit
def mass_from(
    source: Source, values: tl.tuple, edge: tl.tensor, row_max: tl.tensor, scale_log2: tl.tensor
) -> tl.tensor:
    """Each thread's mass of `values` from `edge` up."""
    mass = tl.zeros_like(values[0])
    for index in tl.static_range(len(values)):
        mass += tl.where(values[index] >= edge, weight_of(source, values[index], row_max, scale_log2), 0.0)
    return mass


@triton.jit
def _load_candidates(
    source: Source,
    row: tl.tensor,
    workspace: tl.tensor,
    start: tl.tensor,
    stored: tl.tensor,
    overflowed: tl.tensor,
    high: tl.tensor,
    TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tuple:
    """Each chunk's next candidates, from slot `start`. If some did not fit, the row itself stands in for them."""
    SLOTS: tl.constexpr = TILING.search_threads // TILING.padded_chunks
    thread = tl.arange(0, TILING.search_threads)
    chunk, slot = thread // SLOTS, start + thread % SLOTS
    if overflowed:
        end = tl.minimum((chunk + 1) * TILING.chunk, TILING.width)
        whole = load_unrolled(source, row, chunk * TILING.chunk + slot, end, SLOTS, TILING.search_unroll)
        below = ()
        for index in tl.static_range(TILING.search_unroll):
            below += (tl.where(whole[index] < high, whole[index], absent(source)),)  # type: ignore[assignment]
        result = below
    else:
        pointer = workspace + LAYOUT.candidates + chunk * TILING.capacity + slot
        values = ()
        for index in tl.static_range(TILING.search_unroll):
            values += (tl.load(pointer + index * SLOTS, slot < stored - index * SLOTS, absent(source)),)  # type: ignore[assignment]
        result = values
    return result


@triton.jit
def search_cutoff(
    source: Source, row: tl.tensor, workspace: tl.tensor, TILING: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tuple:
    """The lowest value that the filters keep, and the mass that they keep in each chunk.

    It is a k-ary search over the fp32 values as integer keys, with `TILING.probes` probes a step.
    """
    chunks = tl.arange(0, TILING.padded_chunks)
    kept = tl.load(workspace + LAYOUT.sure_masses + chunks, chunks < TILING.chunks, 0.0)
    cutoff = tl.load(workspace + MIN_P_CUTOFF)
    if TILING.bins > 1:
        SLOTS: tl.constexpr = TILING.search_threads // TILING.padded_chunks
        STEP: tl.constexpr = SLOTS * TILING.search_unroll
        chunk = tl.arange(0, TILING.search_threads) // SLOTS
        stored = tl.load(workspace + LAYOUT.candidate_counts + chunk, chunk < TILING.chunks, 0.0).to(tl.int32)
        row_max, scale_log2 = tl.load(workspace + ROW_MAX), tl.load(workspace + SCALE_LOG2)
        top = tl.load(workspace + HIGH)
        low = to_key(tl.load(workspace + LOW)).to(tl.int64)
        low_mass = tl.load(workspace + LOW_MASS)
        top_count, top_mass = tl.load(workspace + HIGH_COUNT), tl.load(workspace + HIGH_MASS)
        count_limit, mass_limit = tl.load(workspace + COUNT_LIMIT), tl.load(workspace + MASS_LIMIT)
        nested_top_p = tl.load(workspace + NESTED_TOP_P)
        found = tl.load(workspace + LAYOUT.candidate_counts + chunks, chunks < TILING.chunks, 0.0)
        low_count, longest = top_count + tl.sum(found), tl.max(found).to(tl.int32)
        overflowed = longest > TILING.capacity
        length = tl.where(overflowed, TILING.chunk, longest)
        probe = tl.arange(0, TILING.probes) + 1

        for _ in range(1 + (nested_top_p < INFINITY).to(tl.int32)):
            high, high_count = to_key(top).to(tl.int64), top_count
            # Each step shrinks the range of keys whatever the data, so NaN cannot keep it going.
            while (high - low > source.format.key_spacing) & (low_count - high_count > 1):
                stride = ((high - low).to(tl.uint32) // (TILING.probes + 1)).to(tl.int64)
                keys = tl.minimum(low + probe * tl.maximum(stride, 1), high - 1).to(tl.int32)
                edges = from_key(keys)
                counts = tl.zeros((TILING.probes, TILING.search_threads), tl.float32)
                masses = tl.zeros((TILING.probes, TILING.search_threads), tl.float32)
                for start in range(0, length, STEP):
                    values = _load_candidates(source, row, workspace, start, stored, overflowed, top, TILING, LAYOUT)
                    counts, masses = add_to_histogram(source, values, edges, row_max, scale_log2, counts, masses)
                count, mass = tl.split(tl.sum(tl.join(counts, masses), 1))
                count, mass = count + top_count, mass + top_mass
                reached = reaches_limit(count, mass, count_limit, mass_limit)
                low = tl.max(tl.where(reached, keys, low.to(tl.int32))).to(tl.int64)
                high = tl.min(tl.where(reached, high.to(tl.int32), keys)).to(tl.int64)
                low_count = tl.min(tl.where(reached, count, low_count))
                low_mass = tl.min(tl.where(reached, mass, low_mass))
                high_count = tl.max(tl.where(reached, high_count, count))
            mass_limit = nested_top_p * low_mass

        cutoff = tl.maximum(cutoff, from_key(low))
        sums = tl.zeros((TILING.search_threads,), tl.float32)
        for start in range(0, length, STEP):
            values = _load_candidates(source, row, workspace, start, stored, overflowed, top, TILING, LAYOUT)
            sums += mass_from(source, values, cutoff, row_max, scale_log2)
        kept += tl.sum(tl.reshape(sums, (TILING.padded_chunks, SLOTS)), 1)
    return cutoff, kept
