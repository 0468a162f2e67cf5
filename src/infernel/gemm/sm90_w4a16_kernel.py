"""Hopper's warp-specialised W4A16 GEMM for a GPTQ weight, in Gluon.

A producer warpgroup copies tiles. Each consumer warpgroup decodes 64 rows of the weight into WGMMA's left operand,
which may be in registers. A thread holds rows `r` and `r + 8` of that operand, and gives them to neighbours along N, so
that one access reads or writes both.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.gptq_operands import dequantize_in_ptx, pair_of
from infernel.device.operands import Window, split_halves
from infernel.device.pdl import await_inputs, prefetch
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    consumer_release,
    consumer_wait,
    copy_async,
    copy_rows,
    finish_copies,
    make_pipeline,
    make_tiles,
    make_vectors,
    mma_layout,
    producer_acquire,
    producer_commit_copies,
)
from infernel.gemm import sm90_w4a16_operands
from infernel.gemm.epilogue_device import Epilogue, apply_epilogue
from infernel.gemm.lowering import Gemm, lowered
from infernel.gemm.scheduler_device import persistent_programs, swizzle_tile
from infernel.gemm.split_k_kernel import plan_split_k
from infernel.gemm.tuning import SM90_W4A16, W4A16Tile
from infernel.runtime.plan import Launch, Plan, ceil_div, next_power_of_2
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant

WARPGROUP_N, BLOCK_K = gl.constexpr(sm90_w4a16_operands.WARPGROUP_N), gl.constexpr(sm90_w4a16_operands.BLOCK_K)
HALF_K = gl.constexpr(sm90_w4a16_operands.BLOCK_K // 2)
MAX_BLOCK_N = gl.constexpr(256)
MAX_MASKED_M = gl.constexpr(128)
"""A mask for more rows would not fit the producer's registers, so a last tile of more overlaps the one before it."""


@dataclass(frozen=True, kw_only=True)
class W4A16Config:
    block_m: int
    consumers: int
    """Warpgroups, which lie side by side along N."""
    split_k: int
    num_stages: int
    group_m: int
    prefetch_steps: int
    """Of the weight, into L2 while the kernel before still runs."""
    consumer_registers: int
    producer_registers: int


class Stages(NamedTuple):
    x: gl.shared_memory_descriptor
    """Two halves of K to a stage."""
    words: gl.shared_memory_descriptor
    """A tile for each consumer to a stage."""
    scales: gl.shared_memory_descriptor
    zeros: gl.shared_memory_descriptor


class Group(NamedTuple):
    """Both are `[1, N, 1]`."""

    zero: gl.tensor
    scale: gl.tensor


class OpenStage(NamedTuple):
    stage: gl.tensor
    group: Group
    first_half: gl.tensor
    """Of the weight, decoded."""


@gluon.constexpr_function
def _pairs_layout() -> gl.DistributedLinearLayout:
    """Of `[words along K, N, pairs of a word]`. Four threads read each word, and each takes one pair."""
    registers = [[0, 1, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    lanes = [[0, 0, 1], [0, 0, 2], [0, 2, 0], [0, 4, 0], [0, 8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16, 0], [0, 32, 0]], [], [8, 64, 4])


@gluon.constexpr_function
def _result_layout(block_m: int) -> gl.DistributedLinearLayout:
    """Of `[M, N]`."""
    registers = [[0, 1], [1, 0], *([1 << bit, 0] for bit in range(3, block_m.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 16], [0, 32]], [], [block_m, 64])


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
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    STEPS: gl.constexpr = LAYOUT.steps // CONFIG.split_k
    row = gl.arange(0, CONFIG.block_m, gl.SliceLayout(1, LINES))
    word = gl.arange(0, BLOCK_K // 8, gl.SliceLayout(1, WORDS))
    pair = gl.arange(0, MAX_BLOCK_N, gl.BlockedLayout([2], [32], [4], [0]))
    eight = gl.arange(0, MAX_BLOCK_N // 8, gl.BlockedLayout([1], [32], [4], [0]))
    count = 0
    for tile in range(gl.program_id(0), _tile_count(m, CONFIG, LAYOUT), gl.num_programs(0)):
        first_m, first_n, split = _tile_origin(tile, m, CONFIG, LAYOUT)
        x_rows = x + first_m.to(gl.int64) * LAYOUT.x_stride + row.to(gl.int64) * LAYOUT.x_stride
        for step in range(split * STEPS, (split + 1) * STEPS):
            stage, group = producer_acquire(pipeline, count), gl.cast(step // LAYOUT.steps_per_group, gl.int64)
            word_rows = (
                words + gl.cast(step, gl.int64) * (BLOCK_K // 8 * LAYOUT.word_stride) + word * LAYOUT.word_stride
            )
            for consumer in gl.static_range(CONFIG.consumers):
                first = gl.minimum(first_n + consumer * WARPGROUP_N, LAYOUT.n - WARPGROUP_N)
                copy_rows(
                    word_tiles.index(CONFIG.consumers * stage + consumer),
                    word_rows + gl.multiple_of(first, WARPGROUP_N),
                )
            for half in gl.static_range(2):
                target, rows = x_tiles.index(2 * stage + half), x_rows + step * BLOCK_K + half * HALF_K
                copy_rows(target, rows, row < m - first_m if CONFIG.block_m <= MAX_MASKED_M else None)
            copy_async(
                scale_rows.index(stage),
                scales + group * LAYOUT.scale_stride + first_n + pair,
                first_n + pair < LAYOUT.n,
            )
            in_row = first_n // 8 + eight
            copy_async(zero_rows.index(stage), zeros + group * LAYOUT.zero_stride + in_row, in_row < LAYOUT.n // 8)
            producer_commit_copies(pipeline, stage)
            count += 1
    finish_copies()


@gluon.jit
def _read_group(pipeline: Pipeline, stage: gl.tensor, CONSUMER: gl.constexpr, LAYOUT: gl.constexpr) -> Group:
    ALONG_N: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, _pairs_layout()))
    EIGHTS: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1]], [[0, 0], [0, 0], [0, 2], [0, 4], [1, 0]], [[2, 0], [4, 0]], [], [8, 8]
    )
    scale = pipeline.tiles.scales.index(stage).slice(CONSUMER * WARPGROUP_N, WARPGROUP_N).load(ALONG_N)
    packed = pipeline.tiles.zeros.index(stage).slice(CONSUMER * 8, 8).load(gl.SliceLayout(1, EIGHTS))
    codes = (packed[:, None] >> 4 * gl.arange(0, 8, gl.SliceLayout(0, EIGHTS))[None, :]) & 15
    zero = gl.convert_layout(codes.reshape(WARPGROUP_N), ALONG_N, assert_trivial=True) + LAYOUT.zero_offset
    return Group(zero[None, :][:, :, None], scale[None, :][:, :, None])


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
    PAIRS: gl.constexpr = _pairs_layout()
    words = (
        pipeline.tiles.words.index(CONFIG.consumers * stage + CONSUMER)
        .slice(8 * HALF, 8)
        .load(gl.SliceLayout(2, PAIRS))
    )
    pair = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, PAIRS)))[None, :][None, :, :]
    zero, scale = group
    values = split_halves(
        dequantize_in_ptx(pair_of(words[:, :, None], pair, 4, LAYOUT.shuffled), zero, scale, 4), scale.dtype
    )
    rows = values.reshape(8, 4, 8, 2, 8).permute(1, 3, 2, 0, 4).reshape(WARPGROUP_N, HALF_K)
    return gl.convert_layout(rows, gl.DotOperandLayout(0, mma_layout(CONFIG.block_m), 2), assert_trivial=True)


@gluon.jit
def _open_stage(
    pipeline: Pipeline, count: gl.tensor, CONSUMER: gl.constexpr, CONFIG: gl.constexpr, LAYOUT: gl.constexpr
) -> OpenStage:
    stage = consumer_wait(pipeline, count)
    group = _read_group(pipeline, stage, CONSUMER, LAYOUT)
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
    second = _decode(pipeline, stage, group, 1, CONSUMER, CONFIG, LAYOUT)
    return warpgroup_mma(second, pipeline.tiles.x.index(2 * stage + 1).permute((1, 0)), acc, is_async=True)


@gluon.jit
def _mainloop(
    pipeline: Pipeline, count: gl.tensor, CONSUMER: gl.constexpr, CONFIG: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """No WGMMA is in flight between steps: the assembler would then wait for every one of them.

    Where WGMMAs take longer than decoding, a stage is opened during the last WGMMA of the one before.
    """
    STEPS: gl.constexpr = LAYOUT.steps // CONFIG.split_k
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
def _consumer(
    pipeline: Pipeline, targets: gl.tuple, CONSUMER: gl.constexpr, CONFIG: gl.constexpr, LAYOUT: gl.constexpr
) -> None:
    """One warpgroup's columns of each tile. If K is split, `out` is the partial sums."""
    epilogue, out, m = targets
    RESULT: gl.constexpr = _result_layout(CONFIG.block_m)
    count = 0
    for tile in range(gl.program_id(0), _tile_count(m, CONFIG, LAYOUT), gl.num_programs(0)):
        acc = _mainloop(pipeline, count, CONSUMER, CONFIG, LAYOUT)
        count += LAYOUT.steps // CONFIG.split_k
        by_row = acc.reshape(4, 2, 8, CONFIG.block_m).permute(3, 0, 2, 1).reshape(CONFIG.block_m, WARPGROUP_N)
        result = gl.convert_layout(by_row, RESULT, assert_trivial=True)
        first_m, first_n, split = _tile_origin(tile, m, CONFIG, LAYOUT)
        row, first_n = gl.arange(0, CONFIG.block_m, gl.SliceLayout(1, RESULT)), first_n + CONSUMER * WARPGROUP_N
        column = first_n + gl.arange(0, WARPGROUP_N, gl.SliceLayout(0, RESULT))
        if first_n < LAYOUT.n:
            is_row = row < m - first_m
            if CONFIG.split_k == 1:
                result = apply_epilogue(
                    result, epilogue, Window(0, first_m + row, is_row, 0), Window(0, column, column >= 0, 0)
                )
            lines = out + first_m.to(gl.int64) * LAYOUT.out_stride + split * LAYOUT.n + row * LAYOUT.out_stride
            gl.store(lines[:, None] + column[None, :], result, is_row[:, None])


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
    word_tiles = gl.allocate_shared_memory(
        gl.int32,
        (CONFIG.consumers * CONFIG.num_stages, BLOCK_K // 8, WARPGROUP_N),
        gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
    )
    scale_rows = make_vectors(scales.dtype.element_ty, (CONFIG.num_stages, MAX_BLOCK_N))
    zero_rows = make_vectors(gl.int32, (CONFIG.num_stages, MAX_BLOCK_N // 8))
    pipeline = make_pipeline(
        Stages(x_tiles, word_tiles, scale_rows, zero_rows), CONFIG.num_stages, CONSUMERS=CONFIG.consumers
    )
    if PDL:
        STEPS: gl.constexpr = LAYOUT.steps // CONFIG.split_k
        _, first_n, split = _tile_origin(gl.program_id(0), m, CONFIG, LAYOUT)
        line = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        column = gl.minimum(first_n + gl.minimum(line % 8, 2 * CONFIG.consumers - 1) * 32, LAYOUT.n - 32)
        for step in gl.static_range(min(CONFIG.prefetch_steps, STEPS)):
            prefetch(
                words + ((split * STEPS + step) * (BLOCK_K // 8) + line // 8).to(gl.int64) * LAYOUT.word_stride + column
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


def _configure(gemm: Gemm, target: Target) -> W4A16Config:
    """The quickest by an estimate, in which a last wave that is partly filled costs as much as any other.

    It depends only on the power of two that holds M, so a warm-up meets every kernel.
    """
    tuning, steps = SM90_W4A16[target], gemm.k // BLOCK_K.value
    m = next_power_of_2(max(gemm.m, min(tile.block_m for tile in tuning.tiles)))

    def microseconds(tile: W4A16Tile, consumers: int, split_k: int) -> float:
        tiles = m // tile.block_m * ceil_div(gemm.n, consumers * WARPGROUP_N.value) * split_k
        mainloop = steps // split_k * consumers * tile.step_microseconds
        each = mainloop + tuning.tile_microseconds + tile.block_m / tuning.stored_rows_per_microsecond
        reduction = tuning.reduce_microseconds + split_k * m * gemm.n / tuning.partial_sums_per_microsecond
        return ceil_div(tiles, target.sm_count) * each + (reduction if split_k > 1 else 0)

    # A tile with no mask must be filled by every M of the size class.
    tiles = [tile for tile in tuning.tiles if tile.block_m <= (m // 2 if tile.block_m > MAX_MASKED_M.value else m)]
    choices = [
        (tile, consumers, split_k)
        for tile, consumers, split_k in product(tiles, tuning.consumer_registers, tuning.split_k_choices)
        if consumers <= tile.max_consumers and steps % split_k == 0
    ]
    tile, consumers, split_k = min(choices, key=lambda choice: microseconds(*choice))
    # Tiles of x and of the weight, and room for the scales, zero points and barriers.
    stage_bytes = BLOCK_K.value * (2 * tile.block_m + consumers * WARPGROUP_N.value // 2) + 1024
    return W4A16Config(
        block_m=tile.block_m,
        consumers=consumers,
        split_k=split_k,
        num_stages=min(target.shared_memory // stage_bytes, tuning.max_stages),
        group_m=tuning.group_m,
        prefetch_steps=tuning.prefetch_steps,
        consumer_registers=tuning.consumer_registers[consumers],
        producer_registers=tuning.producer_registers,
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
    declines=lowered(sm90_w4a16_operands.declines),
    configure=lowered(_configure),
    plan=lowered(_plan),
)
