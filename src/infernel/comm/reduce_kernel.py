"""The all-reduce kernel: one-shot or two-shot, alone or with an RMS norm."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from infernel.comm import reduce
from infernel.comm.barrier_device import calls_pointer, give_up, peer_barrier, signal_of
from infernel.comm.reduce import AllReduce
from infernel.comm.tuning import ALL_REDUCE, AllReduceConfig
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

REGISTERS_PER_SM = 65536
# The barrier reads a clock on NVIDIA GPUs, and counts its polls elsewhere.
TICKS_PER_SECOND = {"nvidia": 10**9, "amd": 10**6, "interpreter": 1000}

HEADER_BYTES = tl.constexpr(reduce.HEADER_BYTES)
PEER_MISSING, SOURCE_UNREGISTERED = tl.constexpr(reduce.PEER_MISSING), tl.constexpr(reduce.SOURCE_UNREGISTERED)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """It must be the same on all ranks. `*_columns` are powers of two."""

    ranks: int
    width: int
    """The elements of a tile, which is a row if there is a norm."""
    columns: int
    share: int
    """In two-shot, the elements of each tile that one rank sums. 0 in one-shot."""
    share_columns: int


@triton.jit
def _pointer(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(address.to(like.dtype), 16)


@triton.jit
def _pointers(table: tl.tensor, like: tl.tensor, RANKS: tl.constexpr) -> tl.tuple:
    pointers: tl.tuple = ()
    for peer in tl.static_range(RANKS):
        pointers += (_pointer(tl.load(table + peer), like),)
    return pointers


@triton.jit
def _tile(tile: tl.tensor, length: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, TILING.columns)
    index = tl.cast(tile, tl.int64) * TILING.width + column
    return index, (column < TILING.width) & (index < length)


@triton.jit
def _sum(inputs: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In fp32 and in rank order, whatever the algorithm, and rounded once."""
    parts = [tl.load(pointer + index, mask, 0.0) for pointer in inputs]
    accumulator = parts[0].to(tl.float32)
    for peer in tl.static_range(1, len(inputs)):
        accumulator += parts[peer].to(tl.float32)
    return accumulator.to(inputs[0].dtype.element_ty)


@triton.jit
def _normalise(
    total: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    eps: tl.tensor,
    WEIGHT_OFFSET: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    gain = tl.load(weight + tl.arange(0, TILING.columns), mask).to(tl.float32)
    if WEIGHT_OFFSET != 0:
        gain += WEIGHT_OFFSET
    z = total.to(tl.float32)
    if residual is not None:
        z += tl.load(residual + index, mask, 0.0).to(tl.float32)
        tl.store(residual + index, z, mask)
    return z * tl.rsqrt(tl.sum(z * z) / TILING.width + eps) * gain


@triton.jit(do_not_specialize=["rank", "unit_count", "stages", "timeout_ticks"])
def all_reduce_kernel(
    workspaces: tl.tensor,
    sources: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    rank: tl.int32,
    unit_count: tl.int64,
    stages: tl.int32,
    timeout_ticks: tl.int64,
    eps: tl.float32,
    WEIGHT_OFFSET: tl.constexpr,
    UNIT: tl.constexpr,
    TILING: tl.constexpr,
    HAS_PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program reduces every n-th tile. Its two barriers limit small messages, and the links large ones.

    One-shot: barrier, sum all ranks' tiles, and barrier again so that nobody's input changes while it is read.
    Two-shot: barrier, sum this rank's share of each tile into every rank's scratch, barrier, and read the scratch.
    A program touches only what the same-numbered ones of the other ranks do, so no barrier spans the grid.
    """
    RANKS: tl.constexpr = TILING.ranks
    SCRATCH: tl.constexpr = HEADER_BYTES * 8 // x.dtype.element_ty.primitive_bitwidth
    # No kernel writes these tables, so they are read while the one before still runs.
    own, source = tl.load(workspaces + rank), tl.load(sources + rank)
    inputs = _pointers(sources, x, RANKS)
    if PDL:
        gdc_wait()
    length = unit_count.to(tl.int64) * UNIT
    first, tiles, step = tl.program_id(0), tl.cdiv(length, TILING.width).to(tl.int32), tl.num_programs(0)
    calls = tl.load(calls_pointer(own)) + 1
    signal = signal_of(calls, length)
    met = source != 0
    if met:
        if stages != 0:
            for tile in range(first, tiles, step):
                index, mask = _tile(tile, length, TILING)
                tl.store(_pointer(source, x) + index, tl.load(x + index, mask), mask)
        met = peer_barrier(workspaces, own, rank, signal, timeout_ticks, stages, 0, RANKS, HAS_PTX)
        tl.store(calls_pointer(own), calls)
    # Not sooner: a kernel that waits on the SMs could keep a rank that shares them from arriving.
    if PDL:
        gdc_launch_dependents()
    if TILING.share > 0:
        if met:
            bases = _pointers(workspaces, x, RANKS)
            within = tl.arange(0, TILING.share_columns)
            column = rank * TILING.share + within
            for tile in range(first, tiles, step):
                part = tl.cast(tile, tl.int64) * TILING.width + column
                is_part = (within < TILING.share) & (column < TILING.width) & (part < length)
                summed = _sum(inputs, part, is_part)
                for peer in tl.static_range(RANKS):
                    tl.store(bases[peer] + SCRATCH + part, summed, is_part)
            met = peer_barrier(
                workspaces, own, rank, signal, timeout_ticks, tl.full((), 1, tl.int32), 1, RANKS, HAS_PTX
            )
    if met:
        for tile in range(first, tiles, step):
            index, mask = _tile(tile, length, TILING)
            if TILING.share > 0:
                total = tl.load(_pointer(own, x) + SCRATCH + index, mask, 0.0)
            else:
                total = _sum(inputs, index, mask)
            if weight is not None:
                total = _normalise(total, weight, residual, index, mask, eps, WEIGHT_OFFSET, TILING)
            tl.store(out + index, total, mask)
        if TILING.share == 0:
            met = peer_barrier(workspaces, own, rank, signal, timeout_ticks, tl.zeros((), tl.int32), 1, RANKS, HAS_PTX)
    if not met:
        give_up(workspaces, tl.where(source != 0, PEER_MISSING, SOURCE_UNREGISTERED), RANKS)
        for tile in range(first, tiles, step):
            index, mask = _tile(tile, length, TILING)
            tl.store(out + index, tl.full(index.shape, float("nan"), tl.float32), mask)


def _tiling(call: AllReduce, config: AllReduceConfig) -> Tiling:
    ranks, itemsize = call.world_size, call.x.itemsize
    size = call.x.numel() * itemsize
    two_shot = config.two_shot_bytes is not None and size >= config.two_shot_bytes
    if call.weight is None:
        # A ragged message is moved element by element, which takes more registers.
        step = config.step_bytes // 4 if size % 16 else config.step_bytes
        width = step // itemsize // (1 if two_shot else next_power_of_2(ranks))
    else:
        width = call.x.shape[-1]
    share = ceil_div(width, 16 * ranks) * 16 if two_shot else 0
    return Tiling(
        ranks=ranks, width=width, columns=next_power_of_2(width), share=share, share_columns=next_power_of_2(share)
    )


def _configure(call: AllReduce, target: Target) -> AllReduceConfig:
    return ALL_REDUCE[target][call.world_size]


def _plan(call: AllReduce, target: Target, config: AllReduceConfig) -> Plan:
    length, itemsize = call.x.numel(), call.x.element_size()
    tiling, warps = _tiling(call, config), config.num_warps
    if call.weight is not None:
        warps = clamp(tiling.columns * itemsize // config.row_bytes_per_warp, 1, 16)
    unit = 1 if length * itemsize % 16 else 16 // itemsize
    arguments = {
        "workspaces": call.workspaces,
        "sources": call.sources,
        "x": call.x,
        "out": call.out,
        "weight": call.weight,
        "residual": call.residual,
        "rank": call.rank,
        "unit_count": length // unit,
        "stages": int(call.stages),
        "timeout_ticks": max(round(min(call.timeout * TICKS_PER_SECOND[target.vendor], 2**62)), 1),
        "eps": call.eps,
        "WEIGHT_OFFSET": call.weight_offset,
        "UNIT": unit,
        "TILING": tiling,
        "HAS_PTX": target.has(Feature.PTX),
    }
    programs = min(ceil_div(length, tiling.width), config.total_programs // call.world_size, reduce.MAX_PROGRAMS)
    if call.sm_share:
        # A program keeps its SM until its peers come, so all ranks' programs must be resident together.
        programs_per_sm = REGISTERS_PER_SM // (32 * config.max_registers * warps)
        programs = min(programs, call.sm_share * programs_per_sm)
    options = {"maxnreg": config.max_registers} if target.has(Feature.PTX) else {}
    return [Launch(all_reduce_kernel, (programs,), arguments, warps, options=options)]


PORTABLE = Variant(name="portable", configure=_configure, plan=_plan)
