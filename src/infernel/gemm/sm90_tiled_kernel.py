"""Hopper's GEMM for shapes that 128 x 256 tiles do not suit, in Gluon, for the same operands as `sm90_gemm_kernel`.

A producer warp has TMA fetch tiles, which fills what lies past M, N or K with zeros. Each consumer warpgroup multiplies
64 rows of WGMMA's left operand by all of the right one. Either may be the weight.
"""

from dataclasses import replace
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from infernel.device.operands import Window
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    copy_async,
    expect_bytes,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    producer_acquire,
    producer_commit_copies,
    tma_descriptor,
    tma_load,
)
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue, epilogue_of, prefetch_epilogue
from infernel.gemm.lowering import Gemm, lowered
from infernel.gemm.mainloop_device import SCALE_BLOCK, BlockScales
from infernel.gemm.scheduler_device import persistent_programs
from infernel.gemm.sm90_cost import against_tiled, choose_tiling
from infernel.gemm.sm90_gemm_device import BLOCK_K_BYTES, WARPGROUP_M, Stages
from infernel.gemm.sm90_gemm_kernel import declines_tma, plain_scale_step
from infernel.gemm.sm90_tiled_device import MAX_CONSUMERS, promoting_mainloop, summing_mainloop
from infernel.gemm.split_k_kernel import plan_split_k
from infernel.gemm.tuning import Sm90Tiling
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FOUR_WARPS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Work(NamedTuple):
    """None is compiled in, so a model's matrices share their kernels."""

    m: gl.tensor
    n: gl.tensor
    steps: gl.tensor
    splits: gl.tensor


@gluon.constexpr_function
def _covering(count: int) -> int:
    return 1 << (count - 1).bit_length()


@gluon.constexpr_function
def _consumers(tiling: Sm90Tiling) -> int:
    return int(tiling.block_n if tiling.swap_ab else tiling.block_m) // WARPGROUP_M.value


@gluon.constexpr_function
def _width(tiling: Sm90Tiling) -> int:
    """Rows of the right operand."""
    return int(tiling.block_m if tiling.swap_ab else tiling.block_n)


@gluon.jit
def _unit_count(work: Work, TILING: gl.constexpr) -> gl.tensor:
    """A unit is a tile over one split of K."""
    return gl.cdiv(work.m, TILING.block_m) * gl.cdiv(work.n, TILING.block_n) * work.splits


@gluon.jit
def _locate(unit: gl.tensor, work: Work, TILING: gl.constexpr) -> gl.tuple:
    """Where it starts along M and N, its split, and its first and last step. The order is `swizzle_tile`'s."""
    m_tiles, n_tiles = gl.cdiv(work.m, TILING.block_m), gl.cdiv(work.n, TILING.block_n)
    split, tile = unit // (m_tiles * n_tiles), unit % (m_tiles * n_tiles)
    group, place = tile // (TILING.group_m * n_tiles), tile % (TILING.group_m * n_tiles)
    height = gl.minimum(m_tiles - group * TILING.group_m, TILING.group_m)
    first_m, first_n = (group * TILING.group_m + place % height) * TILING.block_m, place // height * TILING.block_n
    return first_m, first_n, split, split * work.steps // work.splits, (split + 1) * work.steps // work.splits


@gluon.jit
def _producer(
    pipeline: Pipeline,
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    work: Work,
    TILING: gl.constexpr,
) -> None:
    left_tiles, right_tiles, x_scales, weight_scales = pipeline.tiles
    CONSUMERS: gl.constexpr = _consumers(TILING)
    count = 0
    for unit in range(gl.program_id(0), _unit_count(work, TILING), gl.num_programs(0)):
        first_m, first_n, _, begin, end = _locate(unit, work, TILING)
        first_left, first_right = first_n if TILING.swap_ab else first_m, first_m if TILING.swap_ab else first_n
        if scales is not None:
            x_step = scales.x_block_stride if x_scale_step is None else x_scale_step
            row = gl.minimum(first_m + gl.arange(0, x_scales.shape[1], ONE_WARP), work.m - 1)
            x_scale = scales.x + row.to(gl.int64) * scales.x_row_stride + begin.to(gl.int64) * x_step
            own_n = first_n + gl.arange(0, MAX_CONSUMERS, ONE_WARP) * (WARPGROUP_M if TILING.swap_ab else 0)
            block = gl.minimum(own_n // SCALE_BLOCK, scales.n_blocks - 1).to(gl.int64)
            weight_scale = scales.weight + block * scales.weight_row_stride + begin * scales.weight_block_stride
        for step in range(begin, end):
            stage, column = producer_acquire(pipeline, count), step * left_tiles.shape[2]
            landed = expect_bytes(pipeline, stage, (TILING.block_m + TILING.block_n) * BLOCK_K_BYTES)
            tma_load(right, [first_right, column], landed, right_tiles.index(stage))
            for consumer in gl.static_range(CONSUMERS):
                target = left_tiles.index(CONSUMERS * stage + consumer)
                tma_load(left, [first_left + consumer * WARPGROUP_M, column], landed, target)
            if scales is not None:
                copy_async(x_scales.index(stage), x_scale)
                copy_async(weight_scales.index(stage), weight_scale)
                producer_commit_copies(pipeline, stage)
                x_scale += x_step
                weight_scale += scales.weight_block_stride
            count += 1
    finish_copies()


@gluon.jit
def _windows(
    first_m: gl.tensor, first_n: gl.tensor, work: Work, SHAPE: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tuple:
    """Along M and N, in those two layouts."""
    row, column = first_m + gl.arange(0, SHAPE[0], ROWS), first_n + gl.arange(0, SHAPE[1], COLUMNS)
    return Window(0, row, row < work.m, 0), Window(0, column, column < work.n, 0)


@gluon.jit
def _windows_of(tile: gl.tensor, first_m: gl.tensor, first_n: gl.tensor, work: Work) -> gl.tuple:
    LAYOUT: gl.constexpr = tile.type.layout
    return _windows(first_m, first_n, work, tile.shape, gl.SliceLayout(1, LAYOUT), gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _consumer(
    pipeline: Pipeline,
    epilogue: Epilogue,
    out: gl.tensor,
    out_stride: gl.tensor,
    work: Work,
    CONSUMER: gl.constexpr,
    IS_SCALED: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """If K is split, `out` is the partial sums."""
    SHAPE: gl.constexpr = (_width(TILING), WARPGROUP_M) if TILING.swap_ab else (WARPGROUP_M, _width(TILING))
    count = 0
    for unit in range(gl.program_id(0), _unit_count(work, TILING), gl.num_programs(0)):
        first_m, first_n, split, begin, end = _locate(unit, work, TILING)
        if TILING.swap_ab:
            first_n += CONSUMER * WARPGROUP_M
        else:
            first_m += CONSUMER * WARPGROUP_M
        if TILING.split_k == 1:
            m_lines, n_lines = _windows(first_m, first_n, work, SHAPE, FOUR_WARPS, FOUR_WARPS)
            prefetch_epilogue(epilogue, m_lines, n_lines)
        if IS_SCALED:
            acc = promoting_mainloop(pipeline, count, end - begin, CONSUMER, TILING.swap_ab)
        else:
            acc = summing_mainloop(pipeline, count, end - begin, CONSUMER)
        count += end - begin
        result = acc.permute(1, 0) if TILING.swap_ab else acc
        if TILING.split_k == 1:
            m_own, n_own = _windows_of(result, first_m, first_n, work)
            result = gl.convert_layout(apply_epilogue(result, epilogue, m_own, n_own).to(out.dtype.element_ty), LINES)
        m_window, n_window = _windows_of(result, first_m, first_n, work)
        lines = out + m_window.rows.to(gl.int64) * out_stride + split * work.n
        gl.store(lines[:, None] + n_window.rows[None, :], result, m_window.is_row[:, None] & n_window.is_row[None, :])


@gluon.jit
def _prefetch_weight(
    weight: gl.tensor, stride: gl.tensor, k: gl.tensor, work: Work, BLOCK_K: gl.constexpr, TILING: gl.constexpr
) -> None:
    """The first steps of this program's first unit, into L2."""
    _, first_n, _, begin, _ = _locate(gl.program_id(0), work, TILING)
    line = gl.arange(0, _covering(TILING.block_n) * TILING.prefetch_steps, FOUR_WARPS)
    row = gl.minimum(first_n + gl.minimum(line // TILING.prefetch_steps, TILING.block_n - 1), work.n - 1)
    column = gl.minimum((begin + line % TILING.prefetch_steps) * BLOCK_K, k - 1)
    prefetch(weight + row.to(gl.int64) * stride + column)


@gluon.jit(do_not_specialize=["x_scale_step", "weight_stride", "m", "k", "splits"])
def sm90_tiled_gemm_kernel(
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    epilogue: Epilogue,
    weight: gl.tensor,
    weight_stride: gl.int64,
    out: gl.tensor,
    out_stride: gl.tensor,
    m: gl.int32,
    n: gl.tensor,
    k: gl.int32,
    splits: gl.int32,
    TILING: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One persistent program computes tile after tile of the result, each over one split of K.

    The rate at which an SM can load limits tiles under 128 x 128, and the tensor cores limit larger ones.
    """
    STAGES: gl.constexpr = TILING.num_stages
    CONSUMERS: gl.constexpr = _consumers(TILING)
    BLOCK_K: gl.constexpr = 8 * BLOCK_K_BYTES // left.dtype.primitive_bitwidth
    IS_SCALED: gl.constexpr = scales is not None
    stages = Stages(
        make_tiles(left.dtype, (CONSUMERS * STAGES, WARPGROUP_M, BLOCK_K)),
        make_tiles(right.dtype, (STAGES, _width(TILING), BLOCK_K)),
        make_vectors(gl.float32, (STAGES, _covering(TILING.block_m) if IS_SCALED else 1)),
        make_vectors(gl.float32, (STAGES, MAX_CONSUMERS)),
    )
    # TMA, and the threads that copy scales.
    pipeline = make_pipeline(stages, STAGES, 33 if IS_SCALED else 1, CONSUMERS)
    fence_async_shared()
    work = Work(m, gl.to_tensor(n), gl.cdiv(k, BLOCK_K), splits)
    if PDL and TILING.prefetch_steps:
        _prefetch_weight(weight, weight_stride, k, work, BLOCK_K, TILING)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_consumer, (pipeline, epilogue, out, out_stride, work, index, IS_SCALED, TILING))
            if index < CONSUMERS
            else (_producer, (pipeline, left, right, scales, x_scale_step, work, TILING))
            for index in (0, 1, 2, 3, 4)[: CONSUMERS + 1]
        ],
        [4] * (CONSUMERS - 1) + [1],
        [TILING.consumer_registers] * (CONSUMERS - 1) + [TILING.producer_registers],
    )


def _declines(gemm: Gemm, target: Target) -> str | None:
    return declines_tma(gemm) or (None if gemm.out.stride(1) == 1 else "the rows of out are not dense")


def _plan(gemm: Gemm, target: Target, tiling: Sm90Tiling) -> Plan:
    x, weight = gemm.x.arguments, gemm.weight.arguments
    block_k = BLOCK_K_BYTES.value // gemm.x.dtype.itemsize
    split_k = min(tiling.split_k, ceil_div(gemm.k, block_k))
    partials, reduction = plan_split_k(gemm, split_k, target)
    sides = [(x.pointer, (gemm.m, gemm.k), x.layout.row_stride)]
    sides.insert(0 if tiling.swap_ab else 1, (weight.pointer, (gemm.n, gemm.k), weight.layout.row_stride))
    arguments = {
        "left": tma_descriptor(*sides[0], (WARPGROUP_M.value, block_k)),
        "right": tma_descriptor(*sides[1], (_width(tiling), block_k)),
        "scales": gemm.block_scales,
        "x_scale_step": plain_scale_step(gemm),
        "epilogue": epilogue_of() if partials else gemm.epilogue,
        "weight": weight.pointer,
        "weight_stride": weight.layout.row_stride,
        "out": partials or gemm.out,
        "out_stride": split_k * gemm.n if partials else gemm.out.stride(0),
        "m": gemm.m,
        "n": gemm.n,
        "k": gemm.k,
        "splits": split_k,
        "TILING": replace(tiling, split_k=min(split_k, 2)),  # Only whether K is split is compiled in.
    }
    programs = persistent_programs(gemm.problem().tile_count(tiling.block_m, tiling.block_n) * split_k, target)
    # Unless it is told, Triton gives a warp-specialised kernel all of an SM's registers.
    registers = _consumers(tiling) * tiling.consumer_registers + tiling.producer_registers
    options = {"maxnreg": 8 * ceil_div(registers, 8 * (_consumers(tiling) + 1))}
    return [Launch(sm90_tiled_gemm_kernel, (programs,), arguments, options=options), *reduction]


HOPPER_TILED = Variant(
    name="hopper_tiled",
    needs=Feature.WGMMA,
    batch_invariant=False,
    declines=lowered(_declines),
    defers=lowered(lambda gemm, target: against_tiled(gemm.problem(), target)),
    configure=lowered(lambda gemm, target: choose_tiling(gemm.problem(), target)),
    plan=lowered(_plan),
)
