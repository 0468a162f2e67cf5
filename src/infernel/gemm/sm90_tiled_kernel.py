"""Hopper's GEMM for shapes that 128 x 256 tiles do not suit, in Gluon, for the same operands as `sm90_gemm_kernel`.

A producer warp has TMA fetch tiles, which fills what lies past M, N or K with zeros. Each consumer warpgroup multiplies
64 rows of WGMMA's left operand by all of the right one. Either may be the weight.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from infernel.device.cluster import address_of, join_pipelines, leave_pair, leave_pipelines, load_box, rank, stand_by
from infernel.device.operands import Window
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    Pipeline,
    copy_async,
    emit,
    expect_bytes,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    narrowing,
    ping_pong_signal,
    ping_pong_wait,
    producer_acquire,
    producer_commit_copies,
    register_limit,
    rows_of_tile,
    tma_descriptor,
)
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue, epilogue_of, prefetch_epilogue
from infernel.gemm.lowering import Gemm, lower
from infernel.gemm.mainloop_device import SCALE_BLOCK, BlockScales
from infernel.gemm.scheduler_device import persistent_programs, swizzle_tile
from infernel.gemm.sm90_cost import can_fuse, choose_tiling
from infernel.gemm.sm90_gemm_device import BLOCK_K_BYTES, WARPGROUP_M, Stages
from infernel.gemm.sm90_gemm_kernel import declines_operands, declines_tma, plain_scale_step
from infernel.gemm.sm90_tiled_device import MAX_CONSUMERS, parts_of, promote_parts, sum_in_pair, sum_parts
from infernel.gemm.split_k_kernel import plan_split_k
from infernel.gemm.tuning import GEMM, Sm90Tiling
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.ptx_edits import EditedKernel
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


@gluon.constexpr_function
def _part(tiling: Sm90Tiling, index: int) -> int:
    """The width of the right operand's first or second part."""
    width = _width(tiling)
    first = 1 << width.bit_length() - 1
    return width - first if index else first


@gluon.constexpr_function
def _sharers(tiling: Sm90Tiling) -> int:
    """Programs whose tiles lie one above the other, and share their loads of the weight."""
    return 2 if tiling.multicasts_weight else 1


@gluon.jit
def _units(work: Work, TILING: gl.constexpr) -> gl.tuple:
    """This program's, as a range. A unit is the sharers' tiles over one split of K."""
    SHARERS: gl.constexpr = _sharers(TILING)
    count = gl.cdiv(work.m, SHARERS * TILING.block_m) * gl.cdiv(work.n, TILING.block_n) * work.splits
    return gl.program_id(0) // SHARERS, count, gl.num_programs(0) // SHARERS


@gluon.jit
def _locate(unit: gl.tensor, work: Work, TILING: gl.constexpr) -> gl.tuple:
    """Where it starts along M and N, its split, and its first and last step."""
    SHARERS: gl.constexpr = _sharers(TILING)
    m_tiles, n_tiles = gl.cdiv(work.m, SHARERS * TILING.block_m), gl.cdiv(work.n, TILING.block_n)
    if TILING.reduces_in_pair:
        split, tile = unit & 1, unit >> 1
    else:
        split, tile = unit // (m_tiles * n_tiles), unit % (m_tiles * n_tiles)
    m_tile, n_tile = swizzle_tile(tile, m_tiles, n_tiles, TILING.group_m // SHARERS)
    if TILING.multicasts_weight:
        m_tile = 2 * m_tile + rank()
    first_m, first_n = m_tile * TILING.block_m, n_tile * TILING.block_n
    # TMA is slow to fill rows with zeros, so the last tile overlaps the one before. Both store the same bits.
    first_m = gl.maximum(gl.minimum(first_m, work.m - TILING.block_m), 0)
    return first_m, first_n, split, split * work.steps // work.splits, (split + 1) * work.steps // work.splits


@gluon.jit
def _part_tile(
    parts: gl.tuple, stage: gl.tensor, PART: gl.constexpr, TILING: gl.constexpr
) -> gl.shared_memory_descriptor:
    if TILING.fuses_parts:
        return rows_of_tile(parts[0].index(stage), PART * _part(TILING, 0), _part(TILING, PART))
    else:
        return parts[PART].index(stage)


@gluon.jit
def _load_tiles(
    pipeline: Pipeline,
    count: gl.tensor,
    left: tma.tensor_descriptor,
    rights: gl.tuple,
    first_m: gl.tensor,
    first_n: gl.tensor,
    step: gl.tensor,
    TILING: gl.constexpr,
) -> gl.tensor:
    left_tiles, parts, _, _ = pipeline.tiles
    CONSUMERS: gl.constexpr = _consumers(TILING)
    SHARES_LEFT: gl.constexpr = TILING.multicasts_weight and TILING.swap_ab
    SHARES_RIGHT: gl.constexpr = TILING.multicasts_weight and not TILING.swap_ab
    first_left, first_right = first_n if TILING.swap_ab else first_m, first_m if TILING.swap_ab else first_n
    stage, column = producer_acquire(pipeline, count), step * left_tiles.shape[2]
    landed = expect_bytes(pipeline, stage, (TILING.block_m + TILING.block_n) * BLOCK_K_BYTES)
    for part in gl.static_range(len(rights)):
        row = first_right + part * _part(TILING, 0)
        load_box(rights[part], row, column, landed, _part_tile(parts, stage, part, TILING), count, SHARES_RIGHT)
    for consumer in gl.static_range(CONSUMERS):
        target = left_tiles.index(CONSUMERS * stage + consumer)
        load_box(left, first_left + consumer * WARPGROUP_M, column, landed, target, count, SHARES_LEFT)
    return stage


@gluon.jit
def _producer(
    pipeline: Pipeline,
    left: tma.tensor_descriptor,
    rights: gl.tuple,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    work: Work,
    TILING: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    x_scales, weight_scales = pipeline.tiles.x_scales, pipeline.tiles.weight_scales
    count = 0
    join_pipelines(TILING.multicasts_weight)
    first_unit, units, stride = _units(work, TILING)
    for unit in range(first_unit, units, stride):
        first_m, first_n, _, begin, end = _locate(unit, work, TILING)
        if scales is not None:
            x_step = scales.x_block_stride if x_scale_step is None else x_scale_step
            row = gl.minimum(first_m + gl.arange(0, x_scales.shape[1], ONE_WARP), work.m - 1)
            x_scale = scales.x + row.to(gl.int64) * scales.x_row_stride + begin.to(gl.int64) * x_step
            own_n = first_n + gl.arange(0, MAX_CONSUMERS, ONE_WARP) * (WARPGROUP_M if TILING.swap_ab else SCALE_BLOCK)
            block = gl.minimum(own_n // SCALE_BLOCK, scales.n_blocks - 1).to(gl.int64)
            weight_scale = scales.weight + block * scales.weight_row_stride + begin * scales.weight_block_stride
        # Always true. Without the test, the assembler moves the wait before `_locate`'s divisions.
        if first_m | first_n | begin | end >= 0:
            await_inputs(PDL)
        for step in range(begin, end):
            stage = _load_tiles(pipeline, count, left, rights, first_m, first_n, step, TILING)
            if scales is not None:
                copy_async(x_scales.index(stage), x_scale)
                copy_async(weight_scales.index(stage), weight_scale)
                producer_commit_copies(pipeline, stage)
                x_scale += x_step
                weight_scale += scales.weight_block_stride
            count += 1
    finish_copies()
    leave_pipelines(pipeline, count, TILING.multicasts_weight)
    if TILING.reduces_in_pair:
        stand_by()


@gluon.jit
def _bystander(TILING: gl.constexpr) -> None:
    join_pipelines(TILING.multicasts_weight)
    if TILING.reduces_in_pair:
        stand_by()


@gluon.constexpr_function
def _lines(columns: int) -> gl.BlockedLayout:
    across = min(columns // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])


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
def _store(
    result: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    out_stride: gl.tensor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    work: Work,
    TILING: gl.constexpr,
) -> None:
    if TILING.split_k == 1:
        m_own, n_own = _windows_of(result, first_m, first_n, work)
        result = gl.convert_layout(
            apply_epilogue(result, epilogue, m_own, n_own).to(out.dtype.element_ty), _lines(result.shape[1])
        )
    m_window, n_window = _windows_of(result, first_m, first_n, work)
    lines = out + m_window.rows.to(gl.int64) * out_stride
    gl.store(lines[:, None] + n_window.rows[None, :], result, m_window.is_row[:, None] & n_window.is_row[None, :])


@gluon.jit
def _consumer(
    pipeline: Pipeline,
    epilogue: Epilogue,
    out: gl.tensor,
    out_stride: gl.tensor,
    work: Work,
    outbox: gl.tensor,
    CONSUMER: gl.constexpr,
    IS_SCALED: gl.constexpr,
    TILING: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """If a second kernel adds up the splits, `out` is the partial sums."""
    WIDTH: gl.constexpr = _covering(_width(TILING))
    SHAPE: gl.constexpr = (WIDTH, WARPGROUP_M) if TILING.swap_ab else (WARPGROUP_M, WIDTH)
    BITS: gl.constexpr = pipeline.tiles.x.dtype.primitive_bitwidth
    count = 0
    TAKES_TURNS: gl.constexpr = IS_SCALED and _consumers(TILING) > 1
    if TAKES_TURNS and _consumers(TILING) - 1 == CONSUMER:
        ping_pong_signal(CONSUMER, CONSUMER + 1)
    join_pipelines(TILING.multicasts_weight)
    first_unit, units, stride = _units(work, TILING)
    for unit in range(first_unit, units, stride):
        first_m, first_n, split, begin, end = _locate(unit, work, TILING)
        if TILING.swap_ab:
            first_n += CONSUMER * WARPGROUP_M
        else:
            first_m += CONSUMER * WARPGROUP_M
        if TILING.split_k == 1:
            m_lines, n_lines = _windows(first_m, first_n, work, SHAPE, FOUR_WARPS, FOUR_WARPS)
            prefetch_epilogue(epilogue, m_lines, n_lines)
        await_inputs(PDL)
        if IS_SCALED:
            accs = promote_parts(pipeline, count, end - begin, SCALE_BLOCK - first_n % SCALE_BLOCK, CONSUMER, TILING)
        else:
            accs = sum_parts(pipeline, pipeline.tiles.weight, count, end - begin, CONSUMER)
        if TILING.fuses_parts:
            accs = parts_of(accs[0], _part(TILING, 1), BITS)
        count += end - begin
        if TILING.reduces_in_pair:
            accs = sum_in_pair(accs, outbox + CONSUMER * 2 * WARPGROUP_M * _width(TILING), BITS, _consumers(TILING))
        target = out if TILING.reduces_in_pair else out + split * work.n
        for part in gl.static_range(len(accs)):
            start = part * _part(TILING, 0) + (split * accs[part].shape[1] if TILING.reduces_in_pair else 0)
            if TILING.swap_ab:
                _store(accs[part].permute(1, 0), epilogue, target, out_stride, first_m + start, first_n, work, TILING)
            else:
                _store(accs[part], epilogue, target, out_stride, first_m, first_n + start, work, TILING)
    if TAKES_TURNS and CONSUMER == 0:
        ping_pong_wait(CONSUMER)
    if TILING.reduces_in_pair:
        leave_pair()


@partial(EditedKernel, do_not_specialize=["x_scale_step", "m", "k", "splits"])
def sm90_tiled_gemm_kernel(
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    right_rest: tma.tensor_descriptor,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    out_stride: gl.tensor,
    m: gl.int32,
    n: gl.tensor,
    k: gl.int32,
    splits: gl.int32,
    TILING: gl.constexpr,
    EDITS_PTX: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One persistent program computes tile after tile of the result, each over one split of K.

    The rate at which an SM can load limits tiles under 128 x 128, and the tensor cores limit larger ones.
    """
    STAGES: gl.constexpr = TILING.num_stages
    CONSUMERS: gl.constexpr = _consumers(TILING)
    BLOCK_K: gl.constexpr = 8 * BLOCK_K_BYTES // left.dtype.primitive_bitwidth
    IS_SCALED: gl.constexpr = scales is not None
    rights = (right,) if right_rest is None else (right, right_rest)
    parts: gl.tuple = ()
    if TILING.fuses_parts:
        emit(narrowing(_width(TILING)))
        parts += (make_tiles(right.dtype, (STAGES, 2 * _part(TILING, 0), BLOCK_K)),)
    else:
        for part in gl.static_range(len(rights)):
            parts += (make_tiles(right.dtype, (STAGES, _part(TILING, part), BLOCK_K)),)
    stages = Stages(
        make_tiles(left.dtype, (CONSUMERS * STAGES, WARPGROUP_M, BLOCK_K)),
        parts,
        make_vectors(gl.float32, (STAGES, _covering(TILING.block_m) if IS_SCALED else 1)),
        make_vectors(gl.float32, (STAGES, MAX_CONSUMERS)),
    )
    # TMA, and the threads that copy scales.
    pipeline = make_pipeline(stages, STAGES, 33 if IS_SCALED else 1, CONSUMERS * _sharers(TILING))
    fence_async_shared()
    outbox = 0
    if TILING.reduces_in_pair:
        # The stages are free by the time that a pair adds up its splits.
        outbox = address_of(_part_tile(parts, 0, 0, TILING), right, pipeline.full.index(0))
    work = Work(m, gl.to_tensor(n), gl.cdiv(k, BLOCK_K), splits)
    OTHERS: gl.constexpr = 3 if TILING.multicasts_weight or TILING.reduces_in_pair else 1
    gl.warp_specialize(
        [
            (_consumer, (pipeline, epilogue, out, out_stride, work, outbox, index, IS_SCALED, TILING, PDL))
            if index < CONSUMERS
            else (_producer, (pipeline, left, rights, scales, x_scale_step, work, TILING, PDL))
            if index == CONSUMERS
            else (_bystander, (TILING,))
            for index in (0, 1, 2, 3, 4, 5, 6)[: CONSUMERS + OTHERS]
        ],
        [4] * (CONSUMERS - 1) + [1, 2, 1][:OTHERS],
        [TILING.consumer_registers] * (CONSUMERS - 1) + [TILING.producer_registers] * OTHERS,
    )


def _declines(gemm: Gemm, target: Target) -> str | None:
    return declines_tma(gemm) or (None if gemm.out.stride(1) == 1 else "the rows of out are not dense")


def _configure(gemm: Gemm, target: Target) -> Sm90Tiling:
    """With the size classes by which the wide kernel deferred, if it did."""
    problem = gemm.problem()
    tiling = choose_tiling(problem, target, not declines_operands(gemm)) or choose_tiling(problem, target)
    assert tiling
    return tiling


def _defers(gemm: Gemm, target: Target) -> str | None:
    """Streaming a weight, the portable kernel is as quick, but for block scales."""
    small_m = GEMM[target].small_m
    return f"x has at most {small_m} rows" if gemm.block_scales is None and gemm.m <= small_m else None


def _applicable(tiling: Sm90Tiling, gemm: Gemm, steps: int) -> Sm90Tiling:
    """Without what these operands leave no room for."""
    fuses_parts = tiling.fuses_parts and can_fuse(_width(tiling), gemm.problem())
    split_k = min(tiling.split_k, steps)
    reduces_in_pair = tiling.reduces_in_pair and bool(split_k == 2)
    if reduces_in_pair:
        if tiling.multicasts_weight:
            raise ValueError("reduces_in_pair and multicasts_weight exclude each other")
        room = tiling.num_stages * _part(tiling, 0) * (1 + fuses_parts) * BLOCK_K_BYTES.value
        if room < 2 * tiling.block_m * tiling.block_n:
            raise ValueError(f"reduces_in_pair needs more than {tiling.num_stages} stages to hold the sums")
    return replace(tiling, split_k=split_k, reduces_in_pair=reduces_in_pair, fuses_parts=fuses_parts)


def _programs(gemm: Gemm, tiling: Sm90Tiling, target: Target) -> int:
    sharers = _sharers(tiling)
    units = gemm.problem().tile_count(sharers * tiling.block_m, tiling.block_n) * tiling.split_k
    if tiling.reduces_in_pair:
        # The sums overwrite the stages, so no program may go on to another tile.
        return units
    # A GPC has an even number of SMs, so all pairs run at once. If not they would queue: none waits for another.
    return sharers * persistent_programs(units, replace(target, sm_count=target.sm_count // sharers))


def _plan(gemm: Gemm, target: Target, tiling: Sm90Tiling) -> Plan:
    x, weight = gemm.x.arguments, gemm.weight.arguments
    block_k = BLOCK_K_BYTES.value // gemm.x.dtype.itemsize
    tiling = _applicable(tiling, gemm, ceil_div(gemm.k, block_k))
    split_k, edits_ptx = tiling.split_k, tiling.multicasts_weight or tiling.reduces_in_pair or tiling.fuses_parts
    if edits_ptx and not target.has(Feature.EDITABLE_PTX):
        raise ValueError("multicasts_weight, reduces_in_pair and fuses_parts need EDITABLE_PTX, which the target lacks")
    partials, reduction = plan_split_k(gemm, 1 if tiling.reduces_in_pair else split_k, target)
    sides = [(x.pointer, (gemm.m, gemm.k), x.layout.row_stride)]
    sides.insert(0 if tiling.swap_ab else 1, (weight.pointer, (gemm.n, gemm.k), weight.layout.row_stride))
    arguments = {
        "left": tma_descriptor(*sides[0], (WARPGROUP_M.value, block_k)),
        "right": tma_descriptor(*sides[1], (_part(tiling, 0), block_k)),
        "right_rest": tma_descriptor(*sides[1], (_part(tiling, 1), block_k)) if _part(tiling, 1) else None,
        "scales": gemm.block_scales,
        "x_scale_step": plain_scale_step(gemm),
        "epilogue": epilogue_of() if partials else gemm.epilogue,
        "out": partials or gemm.out,
        "out_stride": split_k * gemm.n if partials else gemm.out.stride(0),
        "m": gemm.m,
        "n": gemm.n,
        "k": gemm.k,
        "splits": split_k,
        "TILING": replace(tiling, split_k=2 if partials else 1),  # Only whether there are any is compiled in.
        "EDITS_PTX": edits_ptx,
    }
    options = register_limit(_consumers(tiling), tiling.consumer_registers, tiling.producer_registers)
    return [Launch(sm90_tiled_gemm_kernel, (_programs(gemm, tiling, target),), arguments, options=options), *reduction]


HOPPER_TILED = Variant(
    name="hopper_tiled",
    needs=Feature.WGMMA,
    batch_invariant=False,
    lower=lower,
    declines=_declines,
    defers=_defers,
    configure=_configure,
    plan=_plan,
)
