"""Hopper's GEMM for blocks of pairs and 4-bit experts, in Gluon.

A producer warpgroup takes tiles, copies their codes by TMA, and gathers the rows of x. Consumer warpgroups lie side by
side along N. x is WGMMA's right operand, whose width is free, so a block that is partly filled takes a narrower one.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from infernel.device.activation import glu
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    Pipeline,
    consumer_wait,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    producer_acquire,
    producer_commit,
    producer_commit_copies,
    register_limit,
    synchronize,
)
from infernel.gemm.epilogue_device import vector_stride
from infernel.moe.lowering import lower_grouped
from infernel.moe.pair_matmul import PairMatmul
from infernel.moe.scheduler_device import Blocks
from infernel.moe.sm90_packed_device import (
    MAX_MASKED_M,
    SPAN,
    Layout,
    Stages,
    mainloop,
    produce_tile,
    weight_row,
    x_layout,
)
from infernel.moe.sm90_packed_formats import CHUNK, SIDE_N, declines_format, format_of
from infernel.moe.sm90_pair_device import expert_of, pairs_at, used_blocks
from infernel.moe.tuning import SM90_GPTQ, SM90_MXFP4, PackedTile
from infernel.runtime.plan import Launch, Plan, ceil_div, in_aligned_rows, next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant
from infernel.runtime.view import Scratch

TILE, EXPERT, HALVINGS, FIELDS = map(gl.constexpr, (0, 1, 2, 4))
"""Of a stage's work. After the last tile comes -1, and so is the expert of a block that has none."""
IN_EVERY_THREAD = gl.constexpr(gl.BlockedLayout([FIELDS.value], [32], [4], [0]))
RESULT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
"""Of a side's `[M, N]`."""
STORED_M = gl.constexpr(32)


@dataclass(frozen=True, kw_only=True)
class Compiled(PackedTile):
    block_m: int
    heights: int
    """The widths of WGMMA that are compiled: `block_m`, its half, and so on."""
    num_stages: int
    scale_slots: int


@triton.jit
def clear_counter_kernel(counter: tl.tensor, PDL: tl.constexpr) -> None:
    """One program sets the tile counter to 0. The launch limits it."""
    await_inputs(PDL)
    tl.store(counter, 0)


@gluon.jit
def _halvings(blocks: Blocks, block: gl.tensor, pair_count: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """How often a block can be cut to its first half, and lose only padding."""
    halvings = 0
    if CONFIG.heights > 1:
        IN_EVERY_WARP: gl.constexpr = gl.BlockedLayout([CONFIG.block_m // 32], [32], [4], [0])
        lane = gl.arange(0, CONFIG.block_m, IN_EVERY_WARP)
        last = gl.max(gl.where(pairs_at(blocks, block * CONFIG.block_m + lane, pair_count)[1], lane, 0), 0)
        for more in gl.static_range(1, CONFIG.heights):
            halvings += (last < CONFIG.block_m >> more).to(gl.int32)
    return halvings


@gluon.jit
def _producer(
    pipeline: Pipeline,
    x: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: gl.tuple,
    blocks: Blocks,
    counter: gl.tensor,
    block_count: gl.tensor,
    pair_count: gl.tensor,
    LOAD_SCALES: gl.constexpr,
    PREFETCH_SCALES: gl.constexpr,
    PACK_SCALES: gl.constexpr,
    OPTIONS: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    field = gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [4], [0]))
    tile_count = used_blocks(blocks, block_count) * LAYOUT.n_tiles
    tile, count = gl.program_id(0), 0
    while tile < tile_count:
        block, first = tile // LAYOUT.n_tiles, tile % LAYOUT.n_tiles * LAYOUT.tile_step
        expert, is_expert = expert_of(blocks, block)
        wanted = _halvings(blocks, block, pair_count, CONFIG)
        work = gl.where(field == TILE, tile, gl.where(field == HALVINGS, wanted, gl.where(is_expert, expert, -1)))
        for halvings in gl.static_range(CONFIG.heights):
            if halvings == wanted:
                lane = gl.arange(0, CONFIG.block_m >> halvings, gl.SliceLayout(1, x_layout(CONFIG.permuted)))
                pair, is_pair = pairs_at(blocks, block * CONFIG.block_m + lane, pair_count)
                if lane.shape[0] > MAX_MASKED_M:
                    pair = gl.where(is_pair, pair, gl.minimum(lane, pair_count - 1))
                x_rows = x + (pair // OPTIONS.rows_per_x).to(gl.int64) * LAYOUT.x_stride
                source = codes, expert, first, x_rows, is_pair
                produce_tile(
                    pipeline, count, source, scales, work, LOAD_SCALES, PREFETCH_SCALES, PACK_SCALES, CONFIG, LAYOUT
                )
        count += LAYOUT.steps
        if counter is None:
            tile += gl.num_programs(0)
        else:
            tile = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    stage = producer_acquire(pipeline, count)
    pipeline.tiles.work.index(stage).store(gl.full_like(field, -1))
    synchronize()
    producer_commit(pipeline, stage)
    producer_commit(pipeline, stage)
    producer_commit_copies(pipeline, stage)
    finish_copies()


@gluon.jit
def _read(work: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, FIELDS, IN_EVERY_THREAD) == FIELD, work, 0), 0)


@gluon.jit
def _store(
    out: gl.tensor,
    pair: gl.tensor,
    pair_count: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    side: gl.tensor,
    WIDTH: gl.constexpr,
) -> None:
    """A piece at a time, since the change of layout takes shared memory."""
    M: gl.constexpr = side.shape[0]
    if M > STORED_M:
        halves = side.reshape(2, M // 2, SIDE_N).permute(1, 2, 0).split()
        for half in gl.static_range(2):
            _store(out, _half_of(pair, half), pair_count, expert, first, halves[half], WIDTH)
    else:
        result = gl.convert_layout(gl.where(expert >= 0, side.to(out.dtype.element_ty), 0.0), RESULT)
        column = first + gl.arange(0, SIDE_N, gl.SliceLayout(0, RESULT))
        rows, is_pair = out + pair.to(gl.int64) * WIDTH, (pair >= 0) & (pair < pair_count)
        gl.store(rows[:, None] + column[None, :], result, is_pair[:, None] & (column < WIDTH)[None, :])


@gluon.jit
def _half_of(vector: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    half = vector.reshape(2, vector.shape[0] // 2).permute(1, 0).split()[HALF]
    return gl.convert_layout(half, vector.type.layout, assert_trivial=True)


@gluon.jit
def _consume_tile(
    pipeline: Pipeline,
    count: gl.tensor,
    stage: gl.tensor,
    work: gl.tensor,
    scales: gl.tuple,
    x_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    blocks: Blocks,
    pair_count: gl.tensor,
    M: gl.constexpr,
    CONSUMER: gl.constexpr,
    DECODE: gl.constexpr,
    OPTIONS: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """The block's first M slots. What the epilogue needs is loaded first, so that the mainloop hides its latency."""
    tile, expert = _read(work, TILE), _read(work, EXPERT)
    first_slot, n_tile = tile // LAYOUT.n_tiles * CONFIG.block_m, tile % LAYOUT.n_tiles
    slot = first_slot + gl.arange(0, M, gl.SliceLayout(1, RESULT))
    pair = gl.load(blocks.pairs + slot.to(gl.int64) * blocks.layout.pairs_stride)
    if bias is not None:
        lane = gl.arange(0, 2 * SIDE_N, gl.SliceLayout(1, mma_layout(M)))
        row = weight_row(
            n_tile * LAYOUT.tile_step, lane // 8 % 2, CONSUMER * SIDE_N + lane // 16 * 8 + lane % 8, LAYOUT
        )
        place = expert.to(gl.int64) * LAYOUT.bias_strides[0] + row.to(gl.int64) * LAYOUT.bias_strides[1]
        addend = gl.load(bias + place, (row < LAYOUT.n) & (expert >= 0), 0)
    acc = mainloop(pipeline, count, stage, scales, M, CONSUMER, DECODE, CONFIG, LAYOUT)
    if x_scales is not None:
        scaled, _ = pairs_at(blocks, first_slot + gl.arange(0, M, gl.SliceLayout(0, mma_layout(M))), pair_count)
        x_scale = gl.load(x_scales + (scaled // OPTIONS.rows_per_scale).to(gl.int64) * LAYOUT.x_scale_stride)
        acc *= x_scale.to(gl.float32)[None, :]
    if bias is not None:
        acc += addend.to(gl.float32)[:, None]
    first, second = acc.reshape(4, 2, 8, M).permute(3, 0, 2, 1).reshape(M, SIDE_N, 2).split()
    if OPTIONS.activation is None:
        column = n_tile * LAYOUT.tile_step + CONSUMER * SIDE_N
        _store(out, pair, pair_count, expert, column, first, OPTIONS.width)
        _store(out, pair, pair_count, expert, column + LAYOUT.side_step, second, OPTIONS.width)
    else:
        column = (n_tile * CONFIG.consumers + CONSUMER) * SIDE_N
        _store(
            out, pair, pair_count, expert, column, glu(first, second, OPTIONS.activation, OPTIONS.limit), OPTIONS.width
        )


@gluon.jit
def _consumer(
    pipeline: Pipeline,
    scales: gl.tuple,
    x_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    blocks: Blocks,
    pair_count: gl.tensor,
    CONSUMER: gl.constexpr,
    DECODE: gl.constexpr,
    OPTIONS: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    count = gl.to_tensor(0)
    stage = consumer_wait(pipeline, count)
    work = pipeline.tiles.work.index(stage).load(IN_EVERY_THREAD)
    while _read(work, TILE) >= 0:
        for halvings in gl.static_range(CONFIG.heights):
            if CONFIG.heights == 1 or halvings == _read(work, HALVINGS):
                _consume_tile(
                    pipeline,
                    count,
                    stage,
                    work,
                    scales,
                    x_scales,
                    bias,
                    out,
                    blocks,
                    pair_count,
                    CONFIG.block_m >> halvings,
                    CONSUMER,
                    DECODE,
                    OPTIONS,
                    CONFIG,
                    LAYOUT,
                )
        count += LAYOUT.steps
        stage = consumer_wait(pipeline, count)
        work = pipeline.tiles.work.index(stage).load(IN_EVERY_THREAD)


@gluon.jit(do_not_specialize=["block_count", "pair_count"])
def sm90_packed_pair_kernel(
    x: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: gl.tuple,
    x_scales: gl.tensor,
    bias: gl.tensor,
    blocks: Blocks,
    counter: gl.tensor,
    out: gl.tensor,
    block_count: gl.int32,
    pair_count: gl.int32,
    LOAD_SCALES: gl.constexpr,
    PREFETCH_SCALES: gl.constexpr,
    PACK_SCALES: gl.constexpr,
    DECODE: gl.constexpr,
    OPTIONS: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One persistent program computes tile after tile: a block of pairs by 64 rows of the weight for each consumer.

    Reading and decoding the weight limit blocks of few pairs, and the tensor cores limit those of many.
    """
    STAGES: gl.constexpr = CONFIG.num_stages
    CONSUMERS: gl.constexpr = CONFIG.consumers
    BOX_ROWS: gl.constexpr = codes.block_type.shape[0]
    BOX_COLUMNS: gl.constexpr = codes.block_type.shape[1]
    stages = Stages(
        make_tiles(x.dtype.element_ty, (CONFIG.block_k // CHUNK * STAGES, CONFIG.block_m, CHUNK)),
        make_tiles(codes.dtype, (2 * CONSUMERS * SIDE_N // LAYOUT.box_n * STAGES, BOX_ROWS, BOX_COLUMNS)),
        gl.allocate_shared_memory(
            gl.int32, (STAGES, CONFIG.scale_slots, SPAN), gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
        ),
        make_vectors(gl.int32, (STAGES, FIELDS)),
    )
    # TMA, the threads that gather, and the producer's own stores.
    pipeline = make_pipeline(stages, STAGES, 130, CONSUMERS)
    fence_async_shared()
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (
                _consumer,
                (pipeline, scales, x_scales, bias, out, blocks, pair_count, index, DECODE, OPTIONS, CONFIG, LAYOUT),
            )
            if index < CONSUMERS
            else (
                _producer,
                (
                    pipeline,
                    x,
                    codes,
                    scales,
                    blocks,
                    counter,
                    block_count,
                    pair_count,
                    LOAD_SCALES,
                    PREFETCH_SCALES,
                    PACK_SCALES,
                    OPTIONS,
                    CONFIG,
                    LAYOUT,
                ),
            )
            for index in (0, 1, 2, 3, 4)[: CONSUMERS + 1]
        ],
        [4] * CONSUMERS,
        [CONFIG.consumer_registers] * (CONSUMERS - 1) + [CONFIG.producer_registers],
    )


def _tiles(call: PairMatmul, target: Target) -> dict[int, PackedTile]:
    return (SM90_MXFP4 if call.weights().is_mxfp4 else SM90_GPTQ)[target]


def _declines(call: PairMatmul, target: Target) -> str | None:
    if reason := declines_format(call.weights(), bool(call.activation and call.interleaved)):
        return reason
    if call.pair_weights is not None:
        return "it takes no pair_weights"
    if int(call.block_size) not in _tiles(call, target):
        return f"block_size is not {' or '.join(map(str, _tiles(call, target)))}"
    if not in_aligned_rows(2, call.x):
        return "the rows of x are not dense and aligned to 16 bytes"
    if not call.out.is_contiguous() or call.out.data_ptr() % 16 or call.out.shape[2] % 8:
        return "out is not contiguous and aligned to 16 bytes, with a multiple of 8 columns"
    return None


def _configure(call: PairMatmul, target: Target) -> PackedTile:
    return _tiles(call, target)[int(call.block_size)]


def _compiled(call: PairMatmul, target: Target, tile: PackedTile) -> Compiled:
    block_m, rows = int(call.block_size), 2 * SIDE_N.value * tile.consumers
    scale_slots = next_power_of_2(rows)
    stage_bytes = tile.block_k * (2 * block_m + rows // 2) + 4 * SPAN.value * scale_slots
    # Each consumer's results pass through there. Triton leaves gaps, and the driver takes 1 KiB for a program.
    spare = tile.consumers * (STORED_M.value * SIDE_N.value * call.out.itemsize + 1024) + 1024 * tile.programs_per_sm
    stages = (target.shared_memory // tile.programs_per_sm - spare) // stage_bytes
    return Compiled(
        **vars(tile),
        block_m=block_m,
        heights=(block_m // tile.min_block_m).bit_length(),
        num_stages=min(stages, tile.max_stages),
        scale_slots=scale_slots,
    )


def _plan(call: PairMatmul, target: Target, tile: PackedTile) -> Plan:
    grouped, config = lower_grouped(call, target), _compiled(call, target, tile)
    n, k, width = grouped.weight.rows, grouped.weight.k, grouped.options.width
    interleaved, side_n = bool(call.activation and call.interleaved), SIDE_N.value * tile.consumers
    stored = format_of(call.weights(), side_n, tile.block_k, interleaved)
    steps = (2 * side_n, 1, 2) if interleaved else (side_n, width, 1) if call.activation else (2 * side_n, side_n, 1)
    layout = Layout(
        n=n,
        k=k,
        n_tiles=ceil_div(n, 2 * side_n),
        steps=ceil_div(k, tile.block_k),
        tile_step=steps[0],
        side_step=steps[1],
        row_step=steps[2],
        box_n=stored.box_n,
        k_major=stored.k_major,
        row_stride=stored.row_stride,
        x_stride=call.x.stride(0),
        x_scale_stride=vector_stride(call.x_scales),
        bias_strides=(0, 0) if call.bias is None else (call.bias.stride(0), call.bias.stride(1)),
    )
    counter = Scratch(1, torch.int32) if tile.counts_tiles else None
    arguments: dict[str, Any] = {
        "x": call.x,
        "codes": stored.codes,
        "scales": stored.scales,
        "x_scales": call.x_scales,
        "bias": call.bias,
        "blocks": grouped.tiles.arguments,
        "counter": counter,
        "out": call.out,
        "block_count": grouped.tiles.block_count,
        "pair_count": grouped.tiles.row_count,
        "LOAD_SCALES": stored.load_scales,
        "PREFETCH_SCALES": stored.prefetch_scales,
        "PACK_SCALES": stored.pack_scales,
        "DECODE": stored.decode,
        "OPTIONS": grouped.options,
        "CONFIG": config,
        "LAYOUT": layout,
    }
    options = register_limit(tile.consumers, tile.consumer_registers, tile.producer_registers)
    gemm = Launch(sm90_packed_pair_kernel, (target.sm_count * tile.programs_per_sm,), arguments, options=options)
    return [gemm] if counter is None else [Launch(clear_counter_kernel, (1,), {"counter": counter}, 1), gemm]


HOPPER_PACKED = Variant(
    name="hopper_packed",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=_declines,
    configure=_configure,
    plan=_plan,
)
