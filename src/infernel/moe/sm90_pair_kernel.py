"""Hopper's GEMM for blocks of 128 pairs, in Gluon, for 16-bit and block-scaled fp8 operands.

It is `sm90_gemm_kernel` with a producer warpgroup that gathers the rows of x, which TMA cannot. With an activation, a
tile's left half is the gate and its right half `up`.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from infernel.device.activation import glu
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    as_boxes,
    copy_async,
    copy_rows,
    expect_bytes,
    finish_copies,
    lines,
    make_pipeline,
    make_tiles,
    make_vectors,
    ping_pong_signal,
    ping_pong_wait,
    producer_acquire,
    producer_commit_copies,
    tma_descriptor,
    tma_load,
)
from infernel.gemm.epilogue_device import epilogue_of
from infernel.gemm.lowering import Gemm
from infernel.gemm.mainloop_device import SCALE_BLOCK, BlockScales
from infernel.gemm.sm90_gemm_device import (
    BLOCK_K_BYTES,
    BLOCK_M,
    BLOCK_N,
    HALF_N,
    WARPGROUP_M,
    Stages,
    block_scaled_mainloop,
    halves_of,
)
from infernel.gemm.sm90_gemm_kernel import declines_operands, fewest_m_tiles, plain_scale_step
from infernel.gemm.sm90_tiled_device import sum_parts
from infernel.gemm.tuning import SM90_GEMM, Sm90GemmConfig
from infernel.moe.heuristics import planned_rows
from infernel.moe.lowering import lower_grouped
from infernel.moe.pair_matmul import PairMatmul
from infernel.moe.scheduler_device import Blocks
from infernel.moe.sm90_pair_device import expert_of, pairs_at, used_blocks
from infernel.moe.tuning import GROUPED_GEMM
from infernel.runtime.plan import Launch, Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

FOUR_WARPS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@dataclass(frozen=True, kw_only=True)
class Layout:
    n: int
    n_tiles: int
    tile_stride: int
    half_stride: int
    """Rows of the weight from one tile to the next, and from a tile's left half to its right."""
    block_k: int
    steps: int
    x_stride: int
    out_stride: int


@gluon.jit
def _producer(
    pipeline: Pipeline,
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    blocks: Blocks,
    block_count: gl.tensor,
    pair_count: gl.tensor,
    OPTIONS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Padding is not read, and becomes zeros."""
    x_tiles, weight_tiles, x_scales, weight_scales = pipeline.tiles
    lane = gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, lines(x_tiles.dtype.primitive_bitwidth)))
    count = 0
    for tile in range(gl.program_id(0), used_blocks(blocks, block_count) * LAYOUT.n_tiles, gl.num_programs(0)):
        block, first_n = tile // LAYOUT.n_tiles, tile % LAYOUT.n_tiles * LAYOUT.tile_stride
        expert, _ = expert_of(blocks, block)
        upper, is_upper = pairs_at(blocks, block * BLOCK_M + lane, pair_count)
        lower, is_lower = pairs_at(blocks, block * BLOCK_M + WARPGROUP_M + lane, pair_count)
        upper, lower = upper // OPTIONS.rows_per_x, lower // OPTIONS.rows_per_x
        if scales is not None:
            pair, _is_pair = pairs_at(blocks, block * BLOCK_M + gl.arange(0, BLOCK_M, FOUR_WARPS), pair_count)
            x_scale = scales.x + (pair // OPTIONS.rows_per_scale).to(gl.int64) * scales.x_row_stride
            n_block = (first_n + gl.arange(0, 2, FOUR_WARPS) * LAYOUT.half_stride) // SCALE_BLOCK
            weight_scale = (
                scales.weight + expert.to(gl.int64) * scales.weight_matrix_stride + n_block * scales.weight_row_stride
            )
        for step in range(LAYOUT.steps):
            stage, column = producer_acquire(pipeline, count), step * LAYOUT.block_k
            landed = expect_bytes(pipeline, stage, BLOCK_N * BLOCK_K_BYTES)
            for half in gl.static_range(2):
                if scales is None:
                    target = as_boxes(weight_tiles.index(stage), HALF_N).index(half)
                else:
                    target = weight_tiles.index(2 * stage + half)
                tma_load(weight, [expert * LAYOUT.n + first_n + half * LAYOUT.half_stride, column], landed, target)
            copy_rows(x_tiles.index(2 * stage), x + column + upper.to(gl.int64) * LAYOUT.x_stride, is_upper)
            copy_rows(x_tiles.index(2 * stage + 1), x + column + lower.to(gl.int64) * LAYOUT.x_stride, is_lower)
            if scales is not None:
                copy_async(x_scales.index(stage), x_scale)
                copy_async(weight_scales.index(stage), weight_scale)
                x_scale += scales.x_block_stride if x_scale_step is None else x_scale_step
                weight_scale += scales.weight_block_stride
            producer_commit_copies(pipeline, stage)
            count += 1
    finish_copies()


@gluon.jit
def _store(rows: gl.tensor, is_pair: gl.tensor, is_expert: gl.tensor, half: gl.tensor) -> None:
    result = gl.convert_layout(half.to(rows.dtype.element_ty), LINES)
    pointers = rows[:, None] + gl.arange(0, HALF_N, gl.SliceLayout(0, LINES))[None, :]
    if is_expert:
        gl.store(pointers, result, is_pair[:, None])
    else:
        gl.store(pointers, 0.0, is_pair[:, None])


@gluon.jit
def _consumer(
    pipeline: Pipeline,
    out: gl.tensor,
    blocks: Blocks,
    block_count: gl.tensor,
    pair_count: gl.tensor,
    CONSUMER: gl.constexpr,
    OPTIONS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """One half of each tile, along M."""
    IS_SCALED: gl.constexpr = pipeline.tiles.weight.shape[1] == HALF_N
    if CONSUMER == 1 and IS_SCALED:
        ping_pong_signal(CONSUMER)
    count = 0
    for tile in range(gl.program_id(0), used_blocks(blocks, block_count) * LAYOUT.n_tiles, gl.num_programs(0)):
        if IS_SCALED:
            left, right = block_scaled_mainloop(pipeline, count, CONSUMER, LAYOUT)
        else:
            left, right = halves_of(sum_parts(pipeline, (pipeline.tiles.weight,), count, LAYOUT.steps, CONSUMER)[0], 16)
        count += LAYOUT.steps
        block, first_n = tile // LAYOUT.n_tiles, tile % LAYOUT.n_tiles * LAYOUT.tile_stride
        slot = block * BLOCK_M + CONSUMER * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LINES))
        pair, is_pair = pairs_at(blocks, slot, pair_count)
        _, is_expert = expert_of(blocks, block)
        rows = out + first_n + pair.to(gl.int64) * LAYOUT.out_stride
        if OPTIONS.activation is None:
            _store(rows, is_pair, is_expert, left)
            _store(rows + HALF_N, is_pair, is_expert, right)
        else:
            _store(rows, is_pair, is_expert, glu(left, right, OPTIONS.activation, OPTIONS.limit))
    if CONSUMER == 0 and IS_SCALED:
        ping_pong_wait(CONSUMER)


@gluon.jit(do_not_specialize=["x_scale_step", "block_count", "pair_count"])
def sm90_pair_gemm_kernel(
    x: gl.tensor,
    weight: tma.tensor_descriptor,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    blocks: Blocks,
    out: gl.tensor,
    block_count: gl.int32,
    pair_count: gl.int32,
    OPTIONS: gl.constexpr,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One persistent program computes tile after tile of 128 pairs by 256 rows of an expert's weight.

    The tensor cores limit it once experts have a few blocks each, and reading the weights does before that.
    """
    STAGES: gl.constexpr = CONFIG.num_stages
    BOX_N: gl.constexpr = BLOCK_N if scales is None else HALF_N
    stages = Stages(
        make_tiles(x.dtype.element_ty, (2 * STAGES, WARPGROUP_M, LAYOUT.block_k)),
        make_tiles(weight.dtype, (BLOCK_N // BOX_N * STAGES, BOX_N, LAYOUT.block_k)),
        make_vectors(gl.float32, (STAGES, BLOCK_M)),
        make_vectors(gl.float32, (STAGES, 2)),
    )
    # TMA, and the threads that gather.
    pipeline = make_pipeline(stages, STAGES, 129)
    fence_async_shared()
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_consumer, (pipeline, out, blocks, block_count, pair_count, 0, OPTIONS, LAYOUT)),
            (_consumer, (pipeline, out, blocks, block_count, pair_count, 1, OPTIONS, LAYOUT)),
            (_producer, (pipeline, x, weight, scales, x_scale_step, blocks, block_count, pair_count, OPTIONS, LAYOUT)),
        ],
        [4, 4],
        [CONFIG.consumer_registers, CONFIG.producer_registers],
    )


def _as_dense(call: PairMatmul, target: Target) -> Gemm:
    grouped = lower_grouped(call, target)
    return Gemm(grouped.x, grouped.weight, epilogue_of(), call.out.flatten(0, 1), grouped.block_scales)


def _declines(call: PairMatmul, target: Target) -> str | None:
    if not call.weights().has_block_scales and (call.weight_scales is not None or call.x_scales is not None):
        return "the scales are not for blocks of 128 x 128"
    if call.bias is not None or call.pair_weights is not None or call.interleaved:
        return "it takes no bias, pair_weights or interleaved rows"
    if call.block_size != BLOCK_M.value:
        return f"block_size is not {BLOCK_M.value}"
    return declines_operands(_as_dense(call, target)) if call.out.is_contiguous() else "out is not contiguous"


def _defers(call: PairMatmul, target: Target) -> str | None:
    problem, share = lower_grouped(call, target).problem(target), GROUPED_GEMM[target].hopper_above_share
    if call.weight_scales is None and planned_rows(call.pair_count()) <= share * call.weight.shape[0]:
        return f"the experts average at most {share} pairs"
    return "x has too few rows to fill the GPU" if problem.batch < fewest_m_tiles(problem.n, target) else None


def _plan(call: PairMatmul, target: Target, config: Sm90GemmConfig) -> Plan:
    grouped, gemm = lower_grouped(call, target), _as_dense(call, target)
    x, weight, block_k = gemm.x.arguments, gemm.weight.arguments, BLOCK_K_BYTES.value // gemm.x.dtype.itemsize
    layout = Layout(
        n=gemm.n,
        n_tiles=gemm.n // BLOCK_N.value,
        tile_stride=(HALF_N if call.activation else BLOCK_N).value,
        half_stride=gemm.n // 2 if call.activation else HALF_N.value,
        block_k=block_k,
        steps=gemm.k // block_k,
        x_stride=x.layout.row_stride,
        out_stride=grouped.options.width,
    )
    stack = grouped.tiles.expert_count * gemm.n, gemm.k
    arguments: dict[str, Any] = {
        "x": x.pointer,
        "weight": tma_descriptor(weight.pointer, stack, weight.layout.row_stride, (HALF_N.value, block_k)),
        "scales": gemm.block_scales,
        "x_scale_step": plain_scale_step(gemm),
        "blocks": grouped.tiles.arguments,
        "out": call.out,
        "block_count": grouped.tiles.block_count,
        "pair_count": grouped.tiles.row_count,
        "OPTIONS": grouped.options,
        "LAYOUT": layout,
        "CONFIG": config,
    }
    return [Launch(sm90_pair_gemm_kernel, (target.sm_count,), arguments)]


HOPPER = Variant(
    name="hopper",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=_declines,
    defers=_defers,
    configure=SM90_GEMM,
    plan=_plan,
)
