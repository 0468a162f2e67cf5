"""The two ends of the pipeline in Hopper's GEMM for pairs and 4-bit experts, for one tile, in Gluon.

A stage has one or more chunks of K. Four chunks are a *span*, and its first stage also has the span's scales. A
tile has two *sides* along N: with an activation, the gate and `up`. A consumer decodes 32 rows of each into WGMMA's
left operand. A thread holds rows `r` and `r + 8` of that operand, and takes them from the same place in the two sides.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from infernel.device.operands import split_halves
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    as_boxes,
    consumer_release,
    consumer_wait,
    copy_async,
    expect_bytes,
    mma_layout,
    producer_acquire,
    producer_commit,
    producer_commit_copies,
    reinterpret,
    synchronize,
    tma_load,
)
from infernel.moe.sm90_packed_formats import CHUNK, ROWS, SIDE_N

SPAN = gl.constexpr(4)
MAX_MASKED_M = gl.constexpr(64)
"""Masks for more rows would slow the producer, so there padding reads some row of x."""
SCALES = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
"""The producer's hold on `[N, chunks of a span]`."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    n: int
    k: int
    n_tiles: int
    steps: int
    """Stages to a tile."""
    tile_step: int
    side_step: int
    row_step: int
    """Rows of the weight from one tile to the next, from its first side to its second, and within a side."""
    box_n: int
    """The rows of a side that one TMA copy brings."""
    k_major: bool
    row_stride: int
    x_stride: int
    x_scale_stride: int
    bias_strides: tuple[int, int]


class Stages(NamedTuple):
    x: Any
    """A tile for each chunk."""
    codes: Any
    """The boxes of one side, and then those of the other."""
    scales: Any
    work: Any
    """In a tile's first stage, which tile it is."""


class OpenSpan(NamedTuple):
    stage: gl.tensor
    scales: gl.tensor
    """`[32 rows, chunks, sides]`."""
    first_chunk: gl.tensor
    """Of the weight, decoded."""


@gluon.constexpr_function
def x_layout(permuted: bool) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]) if permuted else LINES.value


@gluon.constexpr_function
def _words_layout(permuted: bool) -> gl.DistributedLinearLayout:
    """Of `[N, words of a chunk]`."""
    own, of_thread = ([[0, 4]], [[0, 1], [0, 2]]) if permuted else ([[0, 1], [0, 2], [0, 4]], [[0, 0], [0, 0]])
    return gl.DistributedLinearLayout(own, [*of_thread, [1, 0], [2, 0], [4, 0]], [[8, 0], [16, 0]], [], [32, 8])


@gluon.jit
def weight_row(first: gl.tensor, side: gl.tensor, place: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """At a place in one side of the tile that starts at row `first`."""
    return first + side * LAYOUT.side_step + place * LAYOUT.row_step


@gluon.jit
def _scaled_row(first: gl.tensor, slot: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A stage's scales go by consumer, and then by side."""
    return weight_row(first, slot // SIDE_N % 2, slot // (2 * SIDE_N) * SIDE_N + slot % SIDE_N, LAYOUT)


@gluon.jit
def _start_stage(
    pipeline: Pipeline,
    stage: gl.tensor,
    source: gl.tuple,
    chunk: gl.tensor,
    COLUMNS: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Starts copying that many columns of K, from a chunk on."""
    codes, expert, first, x_rows, is_pair = source
    BOXES: gl.constexpr = CONFIG.consumers * SIDE_N // LAYOUT.box_n
    landed = expect_bytes(pipeline, stage, CONFIG.consumers * SIDE_N * CONFIG.block_k)
    for box in gl.static_range(2 * BOXES):
        target = pipeline.tiles.codes.index(2 * BOXES * stage + box)
        row = weight_row(first, box // BOXES, box % BOXES * LAYOUT.box_n, LAYOUT)
        if LAYOUT.k_major:
            column = box // BOXES % LAYOUT.row_step * LAYOUT.row_stride + chunk * (CHUNK // 2)
            tma_load(codes, [(expert * LAYOUT.n + row) // LAYOUT.row_step, column], landed, target)
        else:
            tma_load(codes, [expert * (LAYOUT.k // 8) + chunk * (CHUNK // 8), row], landed, target)
    column = gl.arange(0, CHUNK, gl.SliceLayout(0, x_layout(CONFIG.permuted)))
    if CONFIG.permuted:
        column = gl.max_contiguous(gl.multiple_of((column & 33) + (column >> 2 & 6) + (column & 6) * 4, 2), 2)
    pointers = x_rows[:, None] + column[None, :] + chunk * CHUNK
    for own in gl.static_range((COLUMNS + CHUNK - 1) // CHUNK):
        mask = is_pair[:, None] if is_pair.shape[0] <= MAX_MASKED_M else None
        if COLUMNS - own * CHUNK < CHUNK:
            mask = is_pair[:, None] & (gl.arange(0, CHUNK, column.type.layout) < CHUNK // 2)[None, :]
        x_tile = as_boxes(pipeline.tiles.x.index(CONFIG.block_k // CHUNK * stage + own), is_pair.shape[0]).index(0)
        copy_async(x_tile, pointers + own * CHUNK, mask, cache_modifier="" if CONFIG.permuted else ".cg")
    producer_commit_copies(pipeline, stage)


@gluon.jit
def _produce_span(
    pipeline: Pipeline,
    count: gl.tensor,
    source: gl.tuple,
    scales: gl.tuple,
    loaded: gl.tuple,
    row: gl.tensor,
    work: gl.tensor,
    span: gl.tensor,
    COLUMNS: gl.constexpr,
    PACK_SCALES: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    for start in gl.static_range(0, COLUMNS, CONFIG.block_k):
        stage = producer_acquire(pipeline, count + span * (SPAN * CHUNK // CONFIG.block_k) + start // CONFIG.block_k)
        chunk = span * SPAN + start // CHUNK
        _start_stage(pipeline, stage, source, chunk, min(COLUMNS - start, CONFIG.block_k), CONFIG, LAYOUT)
        if start == 0:
            packed = gl.convert_layout(PACK_SCALES(scales, loaded, row), SCALES, assert_trivial=True)
            pipeline.tiles.scales.index(stage).store(packed)
            pipeline.tiles.work.index(stage).store(work)
            synchronize()
        producer_commit(pipeline, stage)


@gluon.jit
def produce_tile(
    pipeline: Pipeline,
    count: gl.tensor,
    source: gl.tuple,
    scales: gl.tuple,
    work: gl.tensor,
    LOAD_SCALES: gl.constexpr,
    PREFETCH_SCALES: gl.constexpr,
    PACK_SCALES: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Rows of scales may start anywhere, so they go through registers, which are loaded a span ahead."""
    _, expert, first, _, _ = source
    SLOTS: gl.constexpr = pipeline.tiles.scales.shape[1]
    LAST: gl.constexpr = (LAYOUT.k - 1) // (SPAN * CHUNK)
    slot = gl.arange(0, SLOTS, gl.SliceLayout(1, SCALES))[:, None]
    row = _scaled_row(first, slot, LAYOUT)
    is_row = (slot < 2 * SIDE_N * CONFIG.consumers) & (row < LAYOUT.n)
    chunk = gl.arange(0, SPAN, gl.SliceLayout(0, SCALES))[None, :]
    loaded = LOAD_SCALES(scales, expert, row, chunk, is_row & (chunk * CHUNK < LAYOUT.k))
    line = gl.minimum(gl.arange(0, SLOTS, gl.BlockedLayout([1], [32], [4], [0])), 2 * SIDE_N * CONFIG.consumers - 1)
    PREFETCH_SCALES(scales, expert, gl.minimum(_scaled_row(first, line, LAYOUT), LAYOUT.n - 1))
    for span in range(LAST):
        _produce_span(
            pipeline, count, source, scales, loaded, row, work, span, SPAN * CHUNK, PACK_SCALES, CONFIG, LAYOUT
        )
        ahead = (span + 1) * SPAN + chunk
        loaded = LOAD_SCALES(scales, expert, row, ahead, is_row & (ahead * CHUNK < LAYOUT.k))
    REST: gl.constexpr = LAYOUT.k - LAST * SPAN * CHUNK
    _produce_span(pipeline, count, source, scales, loaded, row, work, LAST, REST, PACK_SCALES, CONFIG, LAYOUT)


@gluon.jit
def _read_words(
    pipeline: Pipeline,
    side: gl.tensor,
    OWN: gl.constexpr,
    CONSUMER: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """A consumer's codes for a stage's OWN-th chunk. Sides are counted through all the stages."""
    FIRST: gl.constexpr = CONSUMER * SIDE_N
    box = pipeline.tiles.codes.index(side * (CONFIG.consumers * SIDE_N // LAYOUT.box_n) + FIRST // LAYOUT.box_n)
    if LAYOUT.k_major:
        SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(CONFIG.block_k // 2, 32, 2)
        words = reinterpret(box, gl.int32, (LAYOUT.box_n, CONFIG.block_k // 8), SWIZZLED)
        return words.slice(FIRST % LAYOUT.box_n, SIDE_N).slice(8 * OWN, 8, 1).load(_words_layout(CONFIG.permuted))
    else:
        return box.slice(8 * OWN, 8).permute((1, 0)).load(_words_layout(CONFIG.permuted))


@gluon.jit
def _decode(
    pipeline: Pipeline,
    stage: gl.tensor,
    scales: gl.tuple,
    packed: gl.tensor,
    INDEX: gl.constexpr,
    HEIGHT: gl.constexpr,
    CONSUMER: gl.constexpr,
    DECODE: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """A span's INDEX-th chunk, as the left operand."""
    OWN: gl.constexpr = INDEX % (CONFIG.block_k // CHUNK)
    of_chunk = packed.permute(0, 2, 1).reshape(SIDE_N, 2, 2, 2).split()[INDEX % 2].split()[INDEX // 2].split()
    sides = [
        DECODE(
            scales,
            _read_words(pipeline, 2 * stage + side, OWN, CONSUMER, CONFIG, LAYOUT),
            gl.convert_layout(of_chunk[side], ROWS, assert_trivial=True),
            CONFIG.permuted,
        )
        for side in (0, 1)
    ]
    values = split_halves(gl.join(sides[0], sides[1]), pipeline.tiles.x.dtype)
    rows = values.reshape(4, 8, CHUNK // 2, 2, 2).permute(0, 3, 1, 2, 4).reshape(2 * SIDE_N, CHUNK)
    return gl.convert_layout(rows, gl.DotOperandLayout(0, mma_layout(HEIGHT), 2), assert_trivial=True)


@gluon.jit
def _open_span(
    pipeline: Pipeline,
    stage: gl.tensor,
    scales: gl.tuple,
    HEIGHT: gl.constexpr,
    CONSUMER: gl.constexpr,
    DECODE: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> OpenSpan:
    WHOLE_ROWS: gl.constexpr = gl.BlockedLayout([1, SPAN], [8, 4], [4, 1], [1, 0])
    words = pipeline.tiles.scales.index(stage)
    sides = [words.slice((2 * CONSUMER + side) * SIDE_N, SIDE_N).load(WHOLE_ROWS) for side in (0, 1)]
    packed = gl.join(sides[0], sides[1])
    return OpenSpan(
        stage, packed, _decode(pipeline, stage, scales, packed, 0, HEIGHT, CONSUMER, DECODE, CONFIG, LAYOUT)
    )


@gluon.jit
def _issue_span(
    acc: gl.tensor,
    pipeline: Pipeline,
    count: gl.tensor,
    opened: OpenSpan,
    scales: gl.tuple,
    CHUNKS: gl.constexpr,
    CONSUMER: gl.constexpr,
    DECODE: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """Each chunk is decoded during the WGMMA of the one before. The last is left in flight, with its stage."""
    HEIGHT: gl.constexpr = acc.shape[1]
    PER_STAGE: gl.constexpr = CONFIG.block_k // CHUNK
    stage, packed, left = opened
    for index in gl.static_range(CHUNKS):
        before = stage
        if index > 0:
            if index % PER_STAGE == 0:
                stage = consumer_wait(pipeline, count + index // PER_STAGE)
            left = _decode(pipeline, stage, scales, packed, index, HEIGHT, CONSUMER, DECODE, CONFIG, LAYOUT)
        right = as_boxes(pipeline.tiles.x.index(PER_STAGE * stage + index % PER_STAGE), HEIGHT).index(0)
        acc = warpgroup_mma_wait(1, [warpgroup_mma(left, right.permute((1, 0)), acc, is_async=True)])
        if index > 0 and index % PER_STAGE == 0:
            consumer_release(pipeline, before)
    return acc, stage


@gluon.jit
def mainloop(
    pipeline: Pipeline,
    count: gl.tensor,
    stage: gl.tensor,
    scales: gl.tuple,
    HEIGHT: gl.constexpr,
    CONSUMER: gl.constexpr,
    DECODE: gl.constexpr,
    CONFIG: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tensor:
    """A consumer's `[64, HEIGHT]` of the tile that starts in `stage`, which is full.

    No WGMMA is in flight between spans: the assembler would then wait for every one of them.
    """
    LAST: gl.constexpr = (LAYOUT.k - 1) // (SPAN * CHUNK)
    acc = gl.zeros((2 * SIDE_N, HEIGHT), gl.float32, mma_layout(HEIGHT))
    opened = _open_span(pipeline, stage, scales, HEIGHT, CONSUMER, DECODE, CONFIG, LAYOUT)
    for _ in range(LAST):
        pending, held = _issue_span(acc, pipeline, count, opened, scales, SPAN, CONSUMER, DECODE, CONFIG, LAYOUT)
        count += SPAN * CHUNK // CONFIG.block_k
        opened = _open_span(pipeline, consumer_wait(pipeline, count), scales, HEIGHT, CONSUMER, DECODE, CONFIG, LAYOUT)
        # It is full already. The branch in this wait keeps the assembler from moving the decoding past the next.
        consumer_wait(pipeline, count)
        acc = warpgroup_mma_wait(0, [pending])
        consumer_release(pipeline, held)
    REST: gl.constexpr = (LAYOUT.k + CHUNK - 1) // CHUNK - LAST * SPAN
    last, stage = _issue_span(acc, pipeline, count, opened, scales, REST, CONSUMER, DECODE, CONFIG, LAYOUT)
    acc = warpgroup_mma_wait(0, [last])
    consumer_release(pipeline, stage)
    return acc
