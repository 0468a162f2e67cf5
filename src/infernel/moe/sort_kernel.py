"""The counting sort's kernels. It uses no atomics on global memory, so the order is the same on every run."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from infernel.device.pdl import await_inputs
from infernel.device.strided import Heads, Vector, heads_of, matrix_pointers, store_at, vector_of
from infernel.moe.pairs_device import local_expert, pair_pointers
from infernel.moe.routing_tuning import COUNTING_SORT, ONE_LAUNCH_PAIRS, SortConfig
from infernel.moe.sort import SortByExpert
from infernel.quant.packing import SWIZZLE_ROWS
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import Scratch

_SCALE_ROWS = tl.constexpr(SWIZZLE_ROWS)


@dataclass(frozen=True, kw_only=True)
class Sorting:
    top_k: int
    first_expert: int
    expert_count: int
    bins: int
    block_size: int
    pads: bool
    clears_blocks: bool
    as_tokens: bool
    hidden: int
    intermediate: int
    rank_tile: int
    count_tile: int
    sum_rows: int
    pad_experts: int
    pad_slots: int


@triton.jit
def _experts(ids: Heads, pair: tl.tensor, end: tl.tensor, SORT: tl.constexpr) -> tl.tensor:
    stored = tl.load(pair_pointers(ids, pair, SORT.top_k), pair < end, 0)
    return tl.where(pair < end, local_expert(stored, SORT.first_expert, SORT.expert_count), -1)


@triton.jit
def _histogram(expert: tl.tensor, counts_it: tl.tensor, SORT: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(expert, 0), SORT.bins, counts_it & (expert >= 0))


@triton.jit(do_not_specialize=["pair_count", "span"])
def count_kernel(
    ids: Heads, histograms: tl.tensor, pair_count: tl.int32, span: tl.int32, SORT: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One program counts each expert's pairs in one span. Latency limits it."""
    await_inputs(PDL)
    begin = tl.program_id(0) * span
    end = tl.minimum(begin + span, pair_count)
    counts = tl.zeros((SORT.bins,), tl.int32)
    for start in range(begin, end, SORT.count_tile):
        pair = start + tl.arange(0, SORT.count_tile)
        counts += _histogram(_experts(ids, pair, end, SORT), pair < end, SORT)
    tl.store(histograms + tl.program_id(0) * SORT.bins + tl.arange(0, SORT.bins), counts)


@triton.jit
def _counts(
    ids: Heads, histograms: tl.tensor, pair_count: tl.tensor, span_count: tl.tensor, SORT: tl.constexpr
) -> tl.tuple:
    """Each expert's pairs: all of them, and those before this program's span."""
    counts = tl.zeros((SORT.bins,), tl.int32)
    before = tl.zeros((SORT.bins,), tl.int32)
    if histograms is None:
        for start in range(0, pair_count, SORT.count_tile):
            pair = start + tl.arange(0, SORT.count_tile)
            expert = _experts(ids, pair, pair_count, SORT)
            counts += _histogram(expert, pair < pair_count, SORT)
            if SORT.count_tile > SORT.rank_tile:
                before += _histogram(expert, pair < tl.program_id(0) * SORT.rank_tile, SORT)
    else:
        for first in range(0, span_count, SORT.sum_rows):
            row = (first + tl.arange(0, SORT.sum_rows))[:, None]
            tile = tl.load(histograms + row * SORT.bins + tl.arange(0, SORT.bins)[None, :], row < span_count, 0)
            counts += tl.sum(tile, 0)
            before += tl.sum(tl.where(row < tl.program_id(0), tile, 0), 0)
    return counts, before


@triton.jit
def _runs(counts: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Where each expert's slots start and end."""
    sizes = (counts + (BLOCK - 1)) // BLOCK * BLOCK
    ends = tl.cumsum(sizes, 0)
    return ends - sizes, ends


@triton.jit
def _store_offsets(offsets: Vector, counts: tl.tensor, BLOCK: tl.constexpr, SORT: tl.constexpr) -> None:
    if offsets is not None:
        expert = tl.arange(0, SORT.bins)
        _, ends = _runs(counts, BLOCK)
        store_at(offsets, expert + 1, ends, expert < SORT.expert_count)
        tl.store(offsets.pointer, 0)


@triton.jit
def _store_shapes(shapes: Heads, counts: tl.tensor, N: tl.constexpr, K: tl.constexpr, SORT: tl.constexpr) -> None:
    if shapes is not None:
        expert = tl.arange(0, SORT.bins)
        tl.store(matrix_pointers(shapes, expert, 0), counts, expert < SORT.expert_count)
        tl.store(matrix_pointers(shapes, expert, 1), N, expert < SORT.expert_count)
        tl.store(matrix_pointers(shapes, expert, 2), K, expert < SORT.expert_count)


@triton.jit
def _fill_tail(
    vector: Vector,
    begin: tl.tensor,
    end: tl.tensor,
    value: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    SORT: tl.constexpr,
) -> None:
    TILE: tl.constexpr = SORT.pad_experts * SORT.pad_slots
    for start in range(begin + part * TILE, end, parts * TILE):
        index = start + tl.arange(0, TILE)
        store_at(vector, index, value, index < end)


@triton.jit(do_not_specialize=["pair_count", "span", "span_count", "slot_count", "block_count", "padding"])
def place_kernel(
    ids: Heads,
    histograms: tl.tensor,
    pairs: Vector,
    slots: Heads,
    offsets: Vector,
    block_experts: Vector,
    total: tl.tensor,
    scale_offsets: Vector,
    gate_up_shapes: Heads,
    down_shapes: Heads,
    pair_count: tl.int32,
    span: tl.int32,
    span_count: tl.int32,
    slot_count: tl.int32,
    block_count: tl.int32,
    padding: tl.int32,
    SORT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program places the pairs of one span, or, past the spans, pads a few experts' runs. Latency limits it."""
    await_inputs(PDL)
    BLOCK: tl.constexpr = SORT.block_size
    counts, before = _counts(ids, histograms, pair_count, span_count, SORT)
    starts, ends = _runs(counts, BLOCK)
    part = tl.program_id(0) - span_count
    if part < 0:
        cursors = starts + before
        begin = tl.program_id(0) * span
        end = tl.minimum(begin + span, pair_count)
        lane = tl.arange(0, SORT.rank_tile)
        for start in range(begin, end, SORT.rank_tile):
            pair = start + lane
            expert = _experts(ids, pair, end, SORT)
            # Summed along the first axis, which lies within a thread.
            is_ahead = (expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])
            slot = tl.gather(cursors, tl.maximum(expert, 0), 0) + tl.sum(is_ahead.to(tl.int32), 0)
            store_at(pairs, slot, pair // SORT.top_k if SORT.as_tokens else pair, expert >= 0)
            if slots is not None:
                tl.store(pair_pointers(slots, pair, SORT.top_k), tl.where(expert >= 0, slot, -1), pair < end)
            if block_experts is not None:
                store_at(block_experts, slot // BLOCK, expert, (expert >= 0) & (slot % BLOCK == 0))
            if histograms is not None:
                cursors += _histogram(expert, pair < end, SORT)
    else:
        parts = tl.num_programs(0) - span_count
        used = tl.max(ends, 0)
        if SORT.pads:
            if BLOCK > 1:
                own = part * SORT.pad_experts + tl.arange(0, SORT.pad_experts)
                inside = tl.minimum(own, SORT.bins - 1)
                first = tl.gather(starts + counts, inside, 0)
                last = tl.where(own < SORT.expert_count, tl.gather(ends, inside, 0), 0)
                for step in range(0, BLOCK - 1, SORT.pad_slots):
                    spare = first[:, None] + (step + tl.arange(0, SORT.pad_slots))[None, :]
                    store_at(pairs, spare, padding, spare < last[:, None])
            _fill_tail(pairs, used, slot_count, padding, part, parts, SORT)
        if SORT.clears_blocks:
            _fill_tail(block_experts, used // BLOCK, block_count, -1, part, parts, SORT)
        # The last has the least to fill.
        if part == parts - 1:
            if total is not None:
                tl.store(total, used)
            _store_offsets(offsets, counts, BLOCK, SORT)
            _store_offsets(scale_offsets, counts, _SCALE_ROWS, SORT)
            _store_shapes(gate_up_shapes, counts, 2 * SORT.intermediate, SORT.hidden, SORT)
            _store_shapes(down_shapes, counts, SORT.hidden, SORT.intermediate, SORT)


def _sorting(call: SortByExpert, config: SortConfig, count_tile: int) -> Sorting:
    bins = max(next_power_of_2(call.expert_count), config.rank_tile)
    return Sorting(
        top_k=max(call.ids.shape[1], 1),
        first_expert=call.first_expert or 0,
        expert_count=call.expert_count,
        bins=bins,
        block_size=call.block_size,
        pads=call.padding is not None,
        clears_blocks=call.clears_blocks and call.block_experts is not None,
        as_tokens=call.as_tokens,
        hidden=call.hidden,
        intermediate=call.intermediate,
        rank_tile=config.rank_tile,
        count_tile=count_tile,
        sum_rows=clamp(config.sum_tile // bins, 1, config.max_spans),
        pad_experts=config.pad_experts,
        pad_slots=config.pad_slots,
    )


def _launches(call: SortByExpert, config: SortConfig, sorting: Sorting, span: int, counts_first: bool) -> Plan:
    pair_count = call.ids.numel()
    span_count = ceil_div(pair_count, span)
    shared = {
        "ids": heads_of(call.ids),
        "histograms": Scratch(span_count * sorting.bins, torch.int32) if counts_first else None,
        "pair_count": pair_count,
        "span": span,
        "SORT": sorting,
    }
    arguments = {
        **{name: vector_of(getattr(call, name)) for name in ("pairs", "offsets", "block_experts", "scale_offsets")},
        **{name: heads_of(getattr(call, name)) for name in ("slots", "gate_up_shapes", "down_shapes")},
        "total": call.total,
        "span_count": span_count,
        "slot_count": call.pairs.shape[0],
        "block_count": 0 if call.block_experts is None else call.block_experts.shape[0],
        "padding": call.padding or 0,
    }
    parts = ceil_div(call.expert_count, config.pad_experts) if sorting.pads else 1
    place = Launch(place_kernel, (span_count + parts,), shared | arguments, config.num_warps)
    return [Launch(count_kernel, (span_count,), shared, config.num_warps), place] if counts_first else [place]


def _plan_one_launch(call: SortByExpert, target: Target, config: SortConfig) -> Plan:
    count_tile = config.rank_tile if call.ids.numel() <= config.rank_tile else config.count_tile
    return _launches(call, config, _sorting(call, config, count_tile), config.rank_tile, counts_first=False)


def _plan_two_launches(call: SortByExpert, target: Target, config: SortConfig) -> Plan:
    span = config.rank_tile * ceil_div(max(call.ids.numel(), 1), config.rank_tile * config.max_spans)
    return _launches(call, config, _sorting(call, config, config.count_tile), span, counts_first=True)


def _has_many_pairs(call: SortByExpert, target: Target) -> str | None:
    most = ONE_LAUNCH_PAIRS[target]
    return f"ids has over {most} pairs, which every program would count" if call.ids.numel() > most else None


ONE_LAUNCH = Variant(name="one_launch", defers=_has_many_pairs, configure=COUNTING_SORT, plan=_plan_one_launch)
PORTABLE = Variant(name="portable", configure=COUNTING_SORT, plan=_plan_two_launches)
