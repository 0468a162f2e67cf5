"""Hopper's warp-specialised W4A16 GEMM for a GPTQ or AWQ weight, in Gluon.

A producer warpgroup copies tiles. Each consumer warpgroup decodes 64 rows of the weight into WGMMA's left operand,
which may be in registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.operands import Window, with_rows
from infernel.device.pdl import await_inputs
from infernel.device.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    finish_copies,
    lines,
    make_pipeline,
    make_tiles,
    mma_layout,
    producer_acquire,
    producer_commit_copies,
)
from infernel.gemm import sm90_w4a16_cost, sm90_w4a16_operands
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue
from infernel.gemm.lowering import Gemm, lower
from infernel.gemm.scheduler_device import persistent_programs, swizzle_tile
from infernel.gemm.sm90_w4a16_device import (
    Group,
    copy_groups,
    copy_tile,
    copy_words,
    decode,
    in_column_order,
    limit,
    make_group_tiles,
    make_word_tiles,
    prefetch_words,
    read_group,
)
from infernel.gemm.split_k_kernel import plan_split_k
from infernel.gemm.tuning import W4A16Config
from infernel.runtime.plan import Launch, Plan, ceil_div
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

WARPGROUP_N, BLOCK_K = gl.constexpr(sm90_w4a16_operands.WARPGROUP_N), gl.constexpr(sm90_w4a16_operands.BLOCK_K)
HALF_K = gl.constexpr(sm90_w4a16_operands.BLOCK_K // 2)
MAX_MASKED_M = gl.constexpr(sm90_w4a16_cost.MAX_MASKED_M)


class Stages(NamedTuple):
    x: gl.shared_memory_descriptor
    """Two halves of K to a stage."""
    words: gl.shared_memory_descriptor
    """A stage has one tile for all consumers, or one for each if they are three."""
    scales: gl.shared_memory_descriptor
    zeros: gl.shared_memory_descriptor


class OpenStage(NamedTuple):
    stage: gl.tensor
    group: Group
    first_half: gl.tensor
    """Of the weight, decoded."""


@gluon.constexpr_function
def _result_layout(block_m: int) -> gl.DistributedLinearLayout:
    """Of `[M, N]`, for GPTQ. One access writes both of a thread's columns."""
    registers = [[0, 1], [1, 0], *([1 << bit, 0] for bit in range(3, block_m.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [block_m, 64])


@gluon.constexpr_function
def _steps(steps: int, split_k: int) -> int:
    """Of each split. The last one's may reach past K."""
    return -(-steps // split_k)


@gluon.constexpr_function
def _n_tiles(n: int, consumers: int) -> int:
    return -(-n // (consumers * WARPGROUP_N.value))


@gluon.jit
def _tile_origin(tile: gl.tensor, m: gl.tensor, CONFIG: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Where a tile starts along M and N, and its split of K."""
    N_TILES: gl.constexpr = _n_tiles(LAYOUT.n, CONFIG.consumers)
    m_tile, n_tile = swizzle_tile(tile // CONFIG.split_k, gl.cdiv(m, CONFIG.block_m), N_TILES, CONFIG.group_m)
    first_m = m_tile * CONFIG.block_m
    if CONFIG.block_m > MAX_MASKED_M:
        first_m = gl.minimum(first_m, m - CONFIG.block_m)
    return first_m, n_tile * (CONFIG.consumers * WARPGROUP_N), tile % CONFIG.split_k


@gluon.jit
def _tile_count(m: gl.tensor, CONFIG: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.cdiv(m, CONFIG.block_m) * (_n_tiles(LAYOUT.n, CONFIG.consumers) * CONFIG.split_k)


@gluon.jit
def _producer(pipeline: Pipeline, sources: gl.tuple, CONFIG: gl.constexpr, LAYOUT: gl.constexpr) -> None:
    x, words, scales, zeros, m = sources
    x_tiles, word_tiles, scale_rows, zero_rows = pipeline.tiles
    STEPS: gl.constexpr = _steps(LAYOUT.steps, CONFIG.split_k)
    COVERED_K: gl.constexpr = CONFIG.split_k * STEPS * BLOCK_K
    BLOCK_N: gl.constexpr = CONFIG.consumers * WARPGROUP_N
    PARTS: gl.constexpr = word_tiles.shape[0] // CONFIG.num_stages
    count = 0
    for tile in range(gl.program_id(0), _tile_count(m, CONFIG, LAYOUT), gl.num_programs(0)):
        first_m, first_n, split = _tile_origin(tile, m, CONFIG, LAYOUT)
        for step in range(split * STEPS, (split + 1) * STEPS):
            stage, first_k = producer_acquire(pipeline, count), step * BLOCK_K
            for part in gl.static_range(PARTS):
                target = word_tiles.index(PARTS * stage + part)
                copy_words(target, words, first_k, first_n + part * WARPGROUP_N, COVERED_K, BLOCK_N, LAYOUT)
            for half in gl.static_range(2):
                copy_tile(
                    x_tiles.index(2 * stage + half),
                    x,
                    first_m,
                    first_k + half * HALF_K,
                    m if CONFIG.block_m <= MAX_MASKED_M else None,
                    limit(LAYOUT.k, COVERED_K),
                    LAYOUT.x_stride,
                )
            copy_groups(
                scale_rows.index(stage), zero_rows.index(stage), scales, zeros, first_k, first_n, COVERED_K, LAYOUT
            )
            producer_commit_copies(pipeline, stage)
            count += 1
    finish_copies()


@gluon.jit
def _operand_like(CONFIG: gl.constexpr) -> gl.tensor:
    """Of half a stage."""
    return gl.zeros((WARPGROUP_N, HALF_K), gl.int16, gl.DotOperandLayout(0, mma_layout(CONFIG.block_m), 2))


@gluon.jit
def _read_group(
    pipeline: Pipeline,
    stage: gl.tensor,
    HALF: gl.constexpr,
    CONSUMER: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Group:
    SPANS: gl.constexpr = max(HALF_K // LAYOUT.span, 1)
    scales = pipeline.tiles.scales.index(stage).slice(HALF * SPANS, SPANS).slice(CONSUMER * WARPGROUP_N, WARPGROUP_N, 1)
    zeros = pipeline.tiles.zeros.index(stage).slice(HALF * SPANS, SPANS).slice(CONSUMER * 8, 8, 1)
    return read_group(scales, zeros, _operand_like(CONFIG), LAYOUT)


@gluon.jit
def _decode(
    pipeline: Pipeline,
    stage: gl.tensor,
    group: Group,
    HALF: gl.constexpr,
    CONSUMER: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """One half of a stage, as the left operand."""
    PARTS: gl.constexpr = pipeline.tiles.words.shape[0] // CONFIG.num_stages
    ROWS: gl.constexpr = HALF_K // LAYOUT.k_per_word
    COLUMNS: gl.constexpr = WARPGROUP_N // LAYOUT.n_per_word
    tile = pipeline.tiles.words.index(PARTS * stage + CONSUMER % PARTS)
    words = tile.slice(HALF * ROWS, ROWS).slice(CONSUMER // PARTS * COLUMNS, COLUMNS, 1)
    return decode(words, group, _operand_like(CONFIG), LAYOUT)


@gluon.jit
def _open_stage(
    pipeline: Pipeline, count: gl.tensor, CONSUMER: gl.constexpr, CONFIG: gl.constexpr, LAYOUT: gl.constexpr
) -> OpenStage:
    stage = consumer_wait(pipeline, count)
    group = _read_group(pipeline, stage, 0, CONSUMER, CONFIG, LAYOUT)
    return OpenStage(stage, group, _decode(pipeline, stage, group, 0, CONSUMER, CONFIG, LAYOUT))


@gluon.jit
def _issue_mmas(
    acc: gl.tensor,
    pipeline: Pipeline,
    opened: OpenStage,
    CONSUMER: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """The second half is decoded during the first's WGMMA."""
    stage, group, first = opened
    acc = warpgroup_mma(first, pipeline.tiles.x.index(2 * stage).permute((1, 0)), acc, is_async=True)
    if LAYOUT.span < BLOCK_K:
        group = _read_group(pipeline, stage, 1, CONSUMER, CONFIG, LAYOUT)
    second = _decode(pipeline, stage, group, 1, CONSUMER, CONFIG, LAYOUT)
    return warpgroup_mma(second, pipeline.tiles.x.index(2 * stage + 1).permute((1, 0)), acc, is_async=True)


@gluon.jit
def _mainloop(
    pipeline: Pipeline, count: gl.tensor, CONSUMER: gl.constexpr, CONFIG: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """No WGMMA is in flight between steps: the assembler would then wait for every one of them.

    Where WGMMAs take longer than decoding, a stage is opened during the last WGMMA of the one before.
    """
    STEPS: gl.constexpr = _steps(LAYOUT.steps, CONFIG.split_k)
    acc = gl.zeros((WARPGROUP_N, CONFIG.block_m), gl.float32, mma_layout(CONFIG.block_m))
    if CONFIG.block_m >= 128:
        opened = _open_stage(pipeline, count, CONSUMER, CONFIG, LAYOUT)
        for step in range(1, STEPS):
            pending, stage = (
                warpgroup_mma_wait(1, [_issue_mmas(acc, pipeline, opened, CONSUMER, CONFIG, LAYOUT)]),
                opened.stage,
            )
            opened = _open_stage(pipeline, count + step, CONSUMER, CONFIG, LAYOUT)
            # It is full already. The branch in this wait keeps the assembler from moving the decoding past the next.
            consumer_wait(pipeline, count + step)
            acc = warpgroup_mma_wait(0, [pending])
            consumer_release(pipeline, stage)
        acc = warpgroup_mma_wait(0, [_issue_mmas(acc, pipeline, opened, CONSUMER, CONFIG, LAYOUT)])
        consumer_release(pipeline, opened.stage)
    else:
        for step in range(STEPS):
            opened = _open_stage(pipeline, count + step, CONSUMER, CONFIG, LAYOUT)
            acc = warpgroup_mma_wait(0, [_issue_mmas(acc, pipeline, opened, CONSUMER, CONFIG, LAYOUT)])
            consumer_release(pipeline, opened.stage)
    return acc


@gluon.jit
def _windows(result: gl.tensor, rows: gl.tensor, first_n: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """Along M from the tile's first row, and along N."""
    row = gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))
    column = gl.arange(0, WARPGROUP_N, gl.SliceLayout(0, result.type.layout))
    is_column = column < (LAYOUT.n - first_n if LAYOUT.n % WARPGROUP_N else WARPGROUP_N)
    return Window(0, row, row < rows, 0), Window(0, first_n + column, is_column, 0)


@gluon.jit
def _consumer(
    pipeline: Pipeline, targets: gl.tuple, CONSUMER: gl.constexpr, CONFIG: gl.constexpr, LAYOUT: gl.constexpr
) -> None:
    """One warpgroup's columns of each tile. If K is split, `out` is the partial sums."""
    epilogue, out, m = targets
    count = 0
    for tile in range(gl.program_id(0), _tile_count(m, CONFIG, LAYOUT), gl.num_programs(0)):
        acc = _mainloop(pipeline, count, CONSUMER, CONFIG, LAYOUT)
        count += _steps(LAYOUT.steps, CONFIG.split_k)
        first_m, first_n, split = _tile_origin(tile, m, CONFIG, LAYOUT)
        first_n += CONSUMER * WARPGROUP_N
        if first_n < LAYOUT.n:
            result = in_column_order(acc, LAYOUT).permute(1, 0)
            if CONFIG.split_k == 1:
                m_own, n_own = _windows(result, m - first_m, first_n, LAYOUT)
                result = apply_epilogue(result, epilogue, with_rows(m_own, first_m + m_own.rows), n_own)
            result = result.to(out.dtype.element_ty)
            if LAYOUT.is_awq:  # A thread's columns are not neighbours.
                result = gl.convert_layout(result, lines(result.dtype.primitive_bitwidth))
            else:
                result = gl.convert_layout(result, _result_layout(CONFIG.block_m), assert_trivial=True)
            m_window, n_window = _windows(result, m - first_m, first_n, LAYOUT)
            rows = out + first_m.to(gl.int64) * LAYOUT.out_stride + split * LAYOUT.n + m_window.rows * LAYOUT.out_stride
            gl.store(
                rows[:, None] + n_window.rows[None, :], result, m_window.is_row[:, None] & n_window.is_row[None, :]
            )


@gluon.jit(do_not_specialize=["m"])
def sm90_w4a16_kernel(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    m: gl.int32,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One persistent program computes tile after tile of the result, each over one split of K.

    Decoding limits it for an M below 64, and the tensor cores do above.
    """
    x_tiles = make_tiles(x.dtype.element_ty, (2 * CONFIG.num_stages, CONFIG.block_m, HALF_K))
    BLOCK_N: gl.constexpr = CONFIG.consumers * WARPGROUP_N
    PARTS: gl.constexpr = 3 if CONFIG.consumers == 3 else 1
    word_tiles = make_word_tiles(PARTS * CONFIG.num_stages, BLOCK_K, BLOCK_N // PARTS, LAYOUT)
    COVERED_N: gl.constexpr = 4 * WARPGROUP_N if CONFIG.consumers == 3 else BLOCK_N
    scale_rows, zero_rows = make_group_tiles(x.dtype.element_ty, CONFIG.num_stages, BLOCK_K, COVERED_N, LAYOUT)
    pipeline = make_pipeline(
        Stages(x_tiles, word_tiles, scale_rows, zero_rows), CONFIG.num_stages, CONSUMERS=CONFIG.consumers
    )
    if PDL:
        STEPS: gl.constexpr = _steps(LAYOUT.steps, CONFIG.split_k)
        _, first_n, split = _tile_origin(gl.program_id(0), m, CONFIG, LAYOUT)
        prefetch_words(
            words, split * STEPS * BLOCK_K, first_n, min(CONFIG.prefetch_steps, STEPS) * BLOCK_K, BLOCK_N, LAYOUT
        )
    await_inputs(PDL)
    sources, targets = (x, words, scales, zeros, m), (epilogue, out, m)
    CONSUMERS: gl.constexpr = CONFIG.consumers
    # Triton unrolls comprehensions only over tuples. The two lists leave out the first partition, which is the default.
    gl.warp_specialize(
        [
            (_consumer, (pipeline, targets, index, CONFIG, LAYOUT))
            if index < CONSUMERS
            else (_producer, (pipeline, sources, CONFIG, LAYOUT))
            for index in (0, 1, 2, 3, 4)[: CONSUMERS + 1]
        ],
        [4] * CONSUMERS,
        [CONFIG.consumer_registers] * (CONSUMERS - 1) + [CONFIG.producer_registers],
    )


def _plan(gemm: Gemm, target: Target, config: W4A16Config) -> Plan:
    partials, reduction = plan_split_k(gemm, config.split_k, target)
    out_stride = gemm.out.stride(0) if partials is None else config.split_k * gemm.n
    arguments = sm90_w4a16_operands.arguments_of(gemm, partials or gemm.out, out_stride) | {"CONFIG": config}
    tiles = ceil_div(gemm.m, config.block_m) * (ceil_div(gemm.n, config.consumers * WARPGROUP_N.value) * config.split_k)
    return [*gemm.prologue, Launch(sm90_w4a16_kernel, (persistent_programs(tiles, target),), arguments), *reduction]


HOPPER_W4A16 = Variant(
    name="hopper_w4a16",
    needs=Feature.WGMMA,
    batch_invariant=False,
    lower=lower,
    declines=sm90_w4a16_operands.declines,
    configure=sm90_w4a16_cost.cheapest_config,
    plan=_plan,
)
