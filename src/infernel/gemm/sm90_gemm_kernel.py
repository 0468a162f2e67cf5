"""Hopper's warp-specialised GEMM, dense and grouped, in Gluon, for int8, fp8, block-scaled fp8 and 16-bit operands.

A producer warp has TMA fetch tiles, and two consumer warpgroups multiply them.
"""

from dataclasses import dataclass

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from infernel.device.operands import load_dense
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    Pipeline,
    copy_async,
    expect_bytes,
    finish_copies,
    make_pipeline_by_stage,
    make_tiles,
    make_vectors,
    mma_layout,
    ping_pong_signal,
    ping_pong_wait,
    producer_acquire,
    producer_commit_copies,
    tma_descriptor,
    tma_load,
)
from infernel.gemm.epilogue_device import Epilogue
from infernel.gemm.lowering import Gemm, lower
from infernel.gemm.mainloop_device import SCALE_BLOCK, BlockScales
from infernel.gemm.scheduler_device import persistent_programs, swizzle_tile
from infernel.gemm.sm90_cost import choose_tiling
from infernel.gemm.sm90_gemm_device import (
    BLOCK_K_BYTES,
    BLOCK_M,
    BLOCK_N,
    HALF_N,
    WARPGROUP_M,
    Held,
    Output,
    Stages,
    block_scaled_mainloop,
    dense_mainloop,
    finish_half,
    store_half,
    store_held,
)
from infernel.gemm.tuning import SM90_GEMM, Sm90GemmConfig
from infernel.runtime.plan import Launch, Plan, in_aligned_rows
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All but what follows M."""

    matrices: int
    n_tiles: int
    group_m: int
    block_k: int
    steps: int
    out_stride: int
    offsets_stride: int
    counts_stride: int


@gluon.jit
def _segment(offsets: gl.tensor, counts: gl.tensor, matrix: gl.tensor, m: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """Where a matrix's rows of x start and end, and its number of tiles."""
    if offsets is None:
        start, end = m * 0, m
    else:
        first = gl.load(offsets + matrix * LAYOUT.offsets_stride).to(gl.int64)
        if counts is None:
            last = gl.load(offsets + (matrix + 1) * LAYOUT.offsets_stride).to(gl.int64)
        else:
            last = first + gl.load(counts + matrix * LAYOUT.counts_stride)
        start = gl.minimum(gl.maximum(first, 0), m).to(gl.int32)
        end = gl.minimum(gl.maximum(last, start), m).to(gl.int32)
    return start, end, gl.cdiv(end - start, BLOCK_M) * LAYOUT.n_tiles


@gluon.jit
def _tile_origin(tile: gl.tensor, start: gl.tensor, end: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """Where a tile starts along M and N."""
    m_tile, n_tile = swizzle_tile(tile, gl.cdiv(end - start, BLOCK_M), LAYOUT.n_tiles, LAYOUT.group_m)
    return start + m_tile * BLOCK_M, n_tile * BLOCK_N


@gluon.jit
def _producer(
    pipeline: Pipeline,
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    offsets: gl.tensor,
    counts: gl.tensor,
    m: gl.tensor,
    LAYOUT: gl.constexpr,
) -> None:
    """A tile may take rows of the next matrix along. Their results are not stored."""
    x_tiles, weight_tiles, x_scales, weight_scales = pipeline.tiles
    BOX_N: gl.constexpr = weight_tiles.shape[1]
    SINGLY: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    tile, count = gl.program_id(0), 0
    for matrix in range(LAYOUT.matrices):
        start, end, tiles = _segment(offsets, counts, matrix, m, LAYOUT)
        while tile < tiles:
            first_m, first_n = _tile_origin(tile, start, end, LAYOUT)
            first_row = matrix * (LAYOUT.n_tiles * BLOCK_N) + first_n
            if scales is not None:
                row = gl.minimum(first_m + gl.arange(0, BLOCK_M, SINGLY), end - 1)
                x_scale = scales.x + row.to(gl.int64) * scales.x_row_stride
                blocks = (first_n // SCALE_BLOCK + gl.arange(0, 2, SINGLY)).to(gl.int64) * scales.weight_row_stride
                weight_scale = scales.weight + gl.cast(matrix, gl.int64) * scales.weight_matrix_stride + blocks
            for step in range(LAYOUT.steps):
                stage, column = producer_acquire(pipeline, count + step), step * LAYOUT.block_k
                landed = expect_bytes(pipeline, stage, (BLOCK_M + BLOCK_N) * BLOCK_K_BYTES)
                for part in gl.static_range(BLOCK_N // BOX_N):
                    target = weight_tiles.index(BLOCK_N // BOX_N * stage + part)
                    tma_load(weight, [first_row + part * BOX_N, column], landed, target)
                for half in gl.static_range(2):
                    tma_load(x, [first_m + half * WARPGROUP_M, column], landed, x_tiles.index(2 * stage + half))
                if scales is not None:
                    copy_async(x_scales.index(stage), x_scale)
                    copy_async(weight_scales.index(stage), weight_scale)
                    producer_commit_copies(pipeline, stage)
                    x_scale += scales.x_block_stride if x_scale_step is None else x_scale_step
                    weight_scale += scales.weight_block_stride
            tile, count = tile + gl.num_programs(0), count + LAYOUT.steps
        tile -= tiles
    finish_copies()


@gluon.jit
def _consumer(
    pipeline: Pipeline,
    staging: gl.shared_memory_descriptor,
    epilogue: Epilogue,
    output: Output,
    offsets: gl.tensor,
    counts: gl.tensor,
    m: gl.tensor,
    CONSUMER: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """One half of each tile, along M."""
    IS_SCALED: gl.constexpr = pipeline.tiles.weight.shape[1] == HALF_N
    HOLDS: gl.constexpr = not IS_SCALED and LAYOUT.steps > 1
    if CONSUMER == 1 and IS_SCALED:
        ping_pong_signal(CONSUMER)
    tile, count = gl.program_id(0), 0
    BITS: gl.constexpr = pipeline.tiles.x.dtype.primitive_bitwidth
    held = Held(gl.zeros((WARPGROUP_M, HALF_N), staging.dtype, mma_layout(HALF_N, BITS)), 0, 0, 0)
    for matrix in range(LAYOUT.matrices):
        start, end, tiles = _segment(offsets, counts, matrix, m, LAYOUT)
        while tile < tiles:
            first_m, first_n = _tile_origin(tile, start, end, LAYOUT)
            first_m += CONSUMER * WARPGROUP_M
            if IS_SCALED:
                left, right = block_scaled_mainloop(pipeline, count, CONSUMER, LAYOUT)
            else:
                left, right = dense_mainloop(pipeline, count, held, staging.index(CONSUMER), output, CONSUMER, LAYOUT)
            left = finish_half(left, epilogue, first_m, end, first_n).to(staging.dtype)
            right = finish_half(right, epilogue, first_m, end, first_n + HALF_N).to(staging.dtype)
            store_half(left, staging.index(CONSUMER), output, first_m, first_n, end, LAYOUT)
            if HOLDS:
                held = Held(right, first_m, first_n + HALF_N, end)
            else:
                store_half(right, staging.index(CONSUMER), output, first_m, first_n + HALF_N, end, LAYOUT)
            tile, count = tile + gl.num_programs(0), count + LAYOUT.steps
        tile -= tiles
    if HOLDS:
        store_held(held, staging.index(CONSUMER), output, LAYOUT)
    tma.store_wait(0)
    if CONSUMER == 0 and IS_SCALED:
        ping_pong_wait(CONSUMER)


@gluon.jit(do_not_specialize=["x_scale_step", "m"])
def sm90_gemm_kernel(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    scales: BlockScales,
    x_scale_step: gl.tensor,
    epilogue: Epilogue,
    out_descriptor: tma.tensor_descriptor,
    out: gl.tensor,
    offsets: gl.tensor,
    counts: gl.tensor,
    m: gl.int32,
    LAYOUT: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One persistent program computes tile after tile of 128 x 256, matrix by matrix.

    The tensor cores limit it, at the clock that the GPU's power limit allows.
    """
    STAGES: gl.constexpr = CONFIG.num_stages
    BOX_N: gl.constexpr = BLOCK_N if scales is None else HALF_N
    # TMA, and the threads that copy scales.
    PRODUCERS: gl.constexpr = 1 if scales is None else 33
    x_tiles = make_tiles(x.dtype, (2 * STAGES, WARPGROUP_M, LAYOUT.block_k))
    weight_tiles = make_tiles(weight.dtype, (BLOCK_N // BOX_N * STAGES, BOX_N, LAYOUT.block_k))
    staging = make_tiles(out_descriptor.dtype, (2, WARPGROUP_M, HALF_N))
    x_scales, weight_scales = make_vectors(gl.float32, (STAGES, BLOCK_M)), make_vectors(gl.float32, (STAGES, 2))
    # `make_pipeline` would move the first consumer's loop by 32 bytes, which costs up to 3% with block scales.
    pipeline = make_pipeline_by_stage(Stages(x_tiles, weight_tiles, x_scales, weight_scales), STAGES, PRODUCERS)
    fence_async_shared()
    await_inputs(PDL)
    output = Output(out_descriptor, out)
    gl.warp_specialize(
        [
            (_consumer, (pipeline, staging, epilogue, output, offsets, counts, m, 0, LAYOUT)),
            (_consumer, (pipeline, staging, epilogue, output, offsets, counts, m, 1, LAYOUT)),
            (_producer, (pipeline, x, weight, scales, x_scale_step, offsets, counts, m, LAYOUT)),
        ],
        [4, 1],
        [CONFIG.consumer_registers, CONFIG.producer_registers],
    )


def declines_tma(gemm: Gemm) -> str | None:
    """For a dense weight. To TMA a stack of weights is one tall matrix, and no rows may overlap."""
    size, stack = gemm.x.dtype.itemsize, gemm.weight.arguments.pointer
    if size > 2:
        return "x is fp32"
    if gemm.x.stored_bits != 8 * size:
        return "x is in an fp8 format that is widened in software"
    if gemm.out.ndim != 2:
        return "x has a batch dimension"
    if isinstance(stack, Tensor) and stack.ndim == 3 and stack.stride(0) != gemm.n * stack.stride(1):
        return "the matrices of weight do not follow one another"
    for name, operand in ("x", gemm.x), ("weight", gemm.weight):
        tensor, row_stride = operand.arguments.pointer, operand.arguments.layout.row_stride
        if row_stride < gemm.k or (isinstance(tensor, Tensor) and not in_aligned_rows(size, tensor)):
            return f"the rows of {name} are not dense, apart and aligned to 16 bytes"
    return None


def declines_operands(gemm: Gemm) -> str | None:
    size = gemm.x.dtype.itemsize
    if reason := declines_tma(gemm):
        return reason
    if gemm.n % BLOCK_N.value or gemm.k * size % BLOCK_K_BYTES.value:
        return f"weight's K is not a multiple of {BLOCK_K_BYTES.value // size}, or its N of {BLOCK_N.value}"
    if not in_aligned_rows(2, gemm.out):
        return "out is not fp16 or bf16, in dense rows that are aligned to 16 bytes"
    return None


def plain_scale_step(gemm: Gemm) -> int | None:
    """Decoding a loose stride in the kernel costs 4% of a block-scaled GEMM on an H100, so it also goes in plain."""
    stride = gemm.block_scales and gemm.block_scales.x_block_stride
    return stride >> 4 if isinstance(stride, int) else None


def fewest_m_tiles(n: int, target: Target) -> int:
    """The kernel pays once tiles of half its size would take more than one wave."""
    return target.sm_count // (2 * (n // BLOCK_N.value)) + 1


def launch_sm90_gemm(
    gemm: Gemm,
    programs: int,
    config: Sm90GemmConfig,
    matrices: int = 1,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
) -> Launch:
    """`offsets` has each matrix's first row of x, and `counts` its rows unless they reach the next matrix's."""
    x, weight, out_stride = gemm.x.arguments, gemm.weight.arguments, int(gemm.out.stride(0))
    block_k = BLOCK_K_BYTES.value // gemm.x.dtype.itemsize
    weight_box = BLOCK_N.value if gemm.block_scales is None else HALF_N.value, block_k
    layout = Layout(
        matrices=matrices,
        n_tiles=gemm.n // BLOCK_N.value,
        group_m=config.group_m,
        block_k=block_k,
        steps=gemm.k // block_k,
        out_stride=out_stride,
        offsets_stride=0 if offsets is None else offsets.stride(0),
        counts_stride=0 if counts is None else counts.stride(0),
    )
    arguments = {
        "x": tma_descriptor(x.pointer, (gemm.m, gemm.k), x.layout.row_stride, (WARPGROUP_M.value, block_k)),
        "weight": tma_descriptor(weight.pointer, (matrices * gemm.n, gemm.k), weight.layout.row_stride, weight_box),
        "scales": gemm.block_scales,
        "x_scale_step": plain_scale_step(gemm),
        "epilogue": gemm.epilogue,
        "out_descriptor": tma_descriptor(gemm.out, (gemm.m, gemm.n), out_stride, (WARPGROUP_M.value, HALF_N.value)),
        "out": None if offsets is None else gemm.out,
        "offsets": offsets,
        "counts": counts,
        "m": gemm.m,
        "LAYOUT": layout,
        "CONFIG": config,
    }
    return Launch(sm90_gemm_kernel, (programs,), arguments)


def _declines(gemm: Gemm, target: Target) -> str | None:
    return declines_operands(gemm.with_dense_weight(target))


def _defers(gemm: Gemm, target: Target) -> str | None:
    if gemm.weight.load is load_dense:
        is_quickest = choose_tiling(gemm.problem(), target, allows_wide=True) is None
        return None if is_quickest else "tiles of another shape fill the GPU better"
    limit = max(WARPGROUP_M.value, (fewest_m_tiles(gemm.n, target) - 1) * BLOCK_M.value)
    if gemm.m <= limit:
        return f"x has at most {limit} rows, too few to fill the GPU"
    return gemm.against_dense_weight(target)


def _plan(gemm: Gemm, target: Target, config: Sm90GemmConfig) -> Plan:
    gemm = gemm.with_dense_weight(target)
    programs = persistent_programs(gemm.problem().tile_count(BLOCK_M.value, BLOCK_N.value), target)
    return [*gemm.prologue, launch_sm90_gemm(gemm, programs, config)]


HOPPER = Variant(
    name="hopper",
    needs=Feature.WGMMA,
    batch_invariant=False,
    lower=lower,
    declines=_declines,
    defers=_defers,
    configure=SM90_GEMM,
    plan=_plan,
)
