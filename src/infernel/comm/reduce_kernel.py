"""The all-reduce kernel: one-shot or two-shot, alone or with an RMS norm."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from infernel.comm import reduce
from infernel.comm.barrier_device import calls_pointer, give_up, meet, signal_of
from infernel.comm.reduce import AllReduce
from infernel.runtime.backend import TritonBackend
from infernel.runtime.call import tensors_in
from infernel.runtime.launcher import Launcher
from infernel.runtime.plan import Launch, Plan, ceil_div, clamp, next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.template import Template

# By the number of ranks, the message size from which two-shot runs. With two it would move no fewer bytes.
TWO_SHOT_BYTES = {3: 2**20, 4: 2**19, 5: 2**19, 6: 2**18, 7: 2**18, 8: 2**18}
# What one program loads at a time, from all ranks together.
STEP_BYTES = 32768
WARPS = 8
ROW_BYTES_PER_WARP = 512
# Left to itself the assembler saves registers by waiting for some ranks' data before it asks for the rest.
REGISTERS = 128
# How many warps with that many registers an SM holds.
RESIDENT_WARPS = 65536 // (32 * REGISTERS)
# Over all ranks.
TOTAL_PROGRAMS = 256
# Where the barrier counts polls instead of reading a clock.
POLLS_PER_SECOND, INTERPRETED_POLLS_PER_SECOND = 1_000_000, 1000

HEADER_BYTES = tl.constexpr(reduce.HEADER_BYTES)
PEER_MISSING, SOURCE_UNREGISTERED = tl.constexpr(reduce.PEER_MISSING), tl.constexpr(reduce.SOURCE_UNREGISTERED)


@dataclass(frozen=True)
class Tiling:
    """It must be the same on all ranks, so it does not depend on the GPU. `*_columns` are powers of two."""

    ranks: int
    width: int
    """The elements of a tile, which is a row if there is a norm."""
    columns: int
    share: int
    """In two-shot, the elements of each tile that one rank sums. 0 in one-shot."""
    share_columns: int
    warps: int


def choose_tiling(ranks: int, size: int, itemsize: int, row_width: int | None) -> Tiling:
    two_shot = ranks in TWO_SHOT_BYTES and size >= TWO_SHOT_BYTES[ranks]
    # A ragged message is moved element by element, which takes more registers.
    step = STEP_BYTES // 4 if size % 16 else STEP_BYTES
    width = row_width or step // itemsize // (1 if two_shot else next_power_of_2(ranks))
    columns = next_power_of_2(width)
    share = ceil_div(width, 16 * ranks) * 16 if two_shot else 0
    warps = clamp(columns * itemsize // ROW_BYTES_PER_WARP, 1, 16) if row_width else WARPS
    return Tiling(ranks, width, columns, share, next_power_of_2(share), warps)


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
    total = parts[0].to(tl.float32)
    for peer in tl.static_range(1, len(inputs)):
        total += parts[peer].to(tl.float32)
    return total.to(inputs[0].dtype.element_ty)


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


@triton.jit(do_not_specialize=["rank", "unit_count", "stages", "patience"])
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
    patience: tl.int64,
    eps: tl.float32,
    WEIGHT_OFFSET: tl.constexpr,
    UNIT: tl.constexpr,
    TILING: tl.constexpr,
    IS_NVIDIA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program reduces every n-th tile. Its two barriers limit small messages, and the links large ones.

    One-shot: meet, sum all ranks' tiles, and meet again so that nobody's input changes while it is read.
    Two-shot: meet, sum this rank's share of each tile into every rank's scratch, meet, and read the scratch.
    A program touches only what its namesakes on the other ranks do, so no barrier spans the grid.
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
        met = meet(workspaces, own, rank, signal, patience, stages, 0, RANKS, IS_NVIDIA)
        tl.store(calls_pointer(own), calls)
    # Not sooner: a kernel that waits its turn on the SMs could keep a rank that shares them from arriving.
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
            met = meet(workspaces, own, rank, signal, patience, tl.full((), 1, tl.int32), 1, RANKS, IS_NVIDIA)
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
            met = meet(workspaces, own, rank, signal, patience, tl.zeros((), tl.int32), 1, RANKS, IS_NVIDIA)
    if not met:
        give_up(workspaces, tl.where(source != 0, PEER_MISSING, SOURCE_UNREGISTERED), RANKS)
        for tile in range(first, tiles, step):
            index, mask = _tile(tile, length, TILING)
            tl.store(out + index, tl.full(index.shape, float("nan"), tl.float32), mask)


def plan(call: AllReduce, target: Target) -> Plan:
    length, itemsize = call.x.numel(), call.x.element_size()
    if not length:
        return []
    row_width = None if call.weight is None else call.x.shape[-1]
    tiling = choose_tiling(call.world_size, length * itemsize, itemsize, row_width)
    unit = 1 if length * itemsize % 16 else 16 // itemsize
    ticks = (
        10**9
        if target.has(Feature.PTX)
        else INTERPRETED_POLLS_PER_SECOND
        if target.vendor == "interpreter"
        else POLLS_PER_SECOND
    )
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
        "patience": max(round(min(call.timeout * ticks, 2**62)), 1),
        "eps": call.eps,
        "WEIGHT_OFFSET": call.weight_offset,
        "UNIT": unit,
        "TILING": tiling,
        "IS_NVIDIA": target.has(Feature.PTX),
    }
    programs = min(ceil_div(length, tiling.width), TOTAL_PROGRAMS // call.world_size, reduce.MAX_PROGRAMS)
    if call.sm_share:
        # A program keeps its SM until its namesakes come, so all ranks' programs must be resident together.
        programs = min(programs, call.sm_share * (RESIDENT_WARPS // tiling.warps))
    options = {"maxnreg": REGISTERS} if target.has(Feature.PTX) else {}
    return [Launch(all_reduce_kernel, (programs,), arguments, tiling.warps, options=options)]


def load_kernels(world_size: int, dtype: torch.dtype, device: torch.device) -> None:
    """Compiles and loads both algorithms for aligned messages, and launches nothing.

    Otherwise a first call would do so while its peers spin, and loading can wait for the whole GPU.
    """
    target = TritonBackend().target_for(device)
    table = torch.empty(reduce.MAX_RANKS + 1, dtype=torch.int64, device=device)
    for size in {16, TWO_SHOT_BYTES.get(world_size, 16)}:
        x = torch.empty(size // dtype.itemsize, dtype=dtype, device=device)
        call = AllReduce(table, table, x, x, 0, world_size, True, 1.0, None, None, 0.0, 0.0)
        Launcher(Template(call, target), device).load(tensors_in(vars(call).values()))
