"""The producer of Hopper's paged attention: it gathers each work tile's queries, keys and values, and widens fp8.

A head is one or two *parts* whose widths are powers of two, such as 64 and 16 for 80, so little of it is padding.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from infernel.attention import hopper_device as hopper
from infernel.attention.hopper_device import WARPGROUP_M
from infernel.attention.tile_device import tokens_and_heads
from infernel.attention.work_list_device import END, FIRST_PAIR, FIRST_ROW, GROUP, LAST_PAIR, ORIGIN, SEQUENCE, START
from infernel.device.fp8 import from_fp8
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    acquire_by_barrier,
    as_boxes,
    copy_async,
    drain_by_barrier,
    expect_bytes,
    finish_copies,
    lines,
    producer_acquire,
    producer_commit,
    producer_commit_copies,
    synchronize,
    tma_load,
)

KEY_BARRIERS, VALUE_BARRIERS = gl.constexpr(5), gl.constexpr(11)
"""The first of up to three named barriers each, on which stages are released."""
WORK_COPIES = gl.constexpr(4)
"""For each consumer. A copy outlives its queries, so they are more than the queries' stages."""


class SharedStorage(NamedTuple):
    """The pipelines' tiles are tuples of parts."""

    query: Pipeline
    """Its stages go to the consumers in turn."""
    key: Pipeline
    value: Pipeline
    work_copies: gl.shared_memory_descriptor


class Source(NamedTuple):
    """Of keys or values."""

    cache: gl.tensor
    head_stride: gl.tensor
    """In multiples of 16 bytes."""
    staging: gl.tuple
    """The parts in which fp8 waits to be widened, or none."""
    boxes: gl.tuple
    """A TMA descriptor for each part, or none. It takes the cache for a matrix with a row for each slot."""


class Sequence(NamedTuple):
    group: gl.tensor
    pages: gl.tensor
    """Points to its row of the block table, if there is one."""
    origin: gl.tensor
    start: gl.tensor
    end: gl.tensor


@gluon.jit
def _copy_parts(parts: gl.tuple, stage: gl.tensor, rows: gl.tensor, used: gl.tensor, SIZE: gl.constexpr) -> None:
    """Rows that are not `used`, and columns from SIZE on, become zeros."""
    for part in gl.static_range(len(parts)):
        column = part * parts[0].shape[2] + gl.arange(
            0, parts[part].shape[2], gl.SliceLayout(0, rows.type.layout.parent)
        )
        mask = used[:, None]
        if part * parts[0].shape[2] + parts[part].shape[2] > SIZE:
            mask &= (column < SIZE)[None, :]
        source = (rows[:, None] + column[None, :]).to(gl.pointer_type(parts[part].dtype))
        copy_async(parts[part].index(stage), source, mask, cache_modifier=".cg")


@gluon.jit
def _blocks(sequence: Sequence, step: gl.tensor, GEOMETRY: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = lines(16 if GEOMETRY.fp8 is None else 8)
    key = step * SPEC.block_n + gl.arange(0, SPEC.block_n, gl.SliceLayout(1, LAYOUT))
    if SPEC.table_stride is None:
        return (sequence.origin + key) // GEOMETRY.page_size
    elif SPEC.shifted:
        page = (sequence.origin + key) // GEOMETRY.page_size
        return gl.load(sequence.pages + page.to(gl.int64) * SPEC.table_stride, key < sequence.end, 0)
    else:
        return hopper.load_blocks(sequence.pages, step, sequence.end, GEOMETRY.page_size, SPEC, LAYOUT)


@gluon.jit
def _rows(
    cache: gl.tensor, block: gl.tensor, sequence: Sequence, step: gl.tensor, GEOMETRY: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """A pointer to each of a step's rows, and whether to read it."""
    key = gl.arange(0, SPEC.block_n, block.type.layout)
    rows, used = hopper.cached_rows(cache, block, step, sequence.end, GEOMETRY)
    if SPEC.table_stride is None and GEOMETRY.page_size == 1:
        # Written so that the pointers differ by constants, and take no registers.
        cache += (sequence.origin + step * SPEC.block_n).to(gl.int64) * GEOMETRY.block_stride
        rows = cache + key.to(gl.int64) * GEOMETRY.block_stride
    elif SPEC.shifted:
        slot = (sequence.origin + step * SPEC.block_n + key) % GEOMETRY.page_size
        rows = cache + block.to(gl.int64) * GEOMETRY.block_stride + slot.to(gl.int64) * GEOMETRY.slot_stride
    if SPEC.window is not None:
        used &= key >= sequence.start - step * SPEC.block_n
    return rows, used


@gluon.jit
def _look_up(sequence: Sequence, step: gl.tensor, GEOMETRY: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """The blocks of a step's keys: a vector of them all, or with TMA one for each box."""
    blocks: gl.tuple = ()
    if SPEC.box_rows is None:
        blocks = (_blocks(sequence, step, GEOMETRY, SPEC),)
    else:
        for box in gl.static_range(SPEC.block_n // SPEC.box_rows):
            key = step * SPEC.block_n + box * SPEC.box_rows
            if SPEC.table_stride is None:
                blocks += (sequence.origin + key,)
            else:
                entry = sequence.pages + (key // GEOMETRY.page_size).to(gl.int64) * SPEC.table_stride
                blocks += (gl.load(entry, key < sequence.end, 0).to(gl.int32),)
    return blocks


@gluon.jit
def _load_boxes(
    pipeline: Pipeline,
    stage: gl.tensor,
    boxes: gl.tuple,
    blocks: gl.tuple,
    head: gl.tensor,
    step: gl.tensor,
    GEOMETRY: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """`head` is the offset of the KV head in a block."""
    ROW: gl.constexpr = GEOMETRY.slot_stride if GEOMETRY.page_size > 1 else GEOMETRY.block_stride
    full = expect_bytes(pipeline, stage, 2 * SPEC.block_n * GEOMETRY.head_size)
    for part in gl.static_range(len(boxes)):
        pieces = as_boxes(pipeline.tiles[part].index(stage), SPEC.box_rows)
        for box in gl.static_range(len(blocks)):
            slot = (step * SPEC.block_n + box * SPEC.box_rows) % GEOMETRY.page_size
            row = blocks[box] * (GEOMETRY.block_stride // ROW) + slot + (head // ROW).to(gl.int32)
            for line in gl.static_range(gl.constexpr(pieces.shape[0]) // len(blocks)):
                column = (head % ROW).to(gl.int32) + part * pipeline.tiles[0].shape[2] + line * pieces.shape[2]
                tma_load(boxes[part], [row, column], full, pieces.index(line * len(blocks) + box))


@gluon.jit
def _start_tile(
    pipeline: Pipeline,
    source: Source,
    count: gl.tensor,
    blocks: gl.tuple,
    sequence: Sequence,
    step: gl.tensor,
    BARRIERS: gl.constexpr,
    GEOMETRY: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Starts copying a step's tile into the pipeline, or into the source's staging if it has any."""
    head = sequence.group * source.head_stride * (16 if GEOMETRY.fp8 is not None else 8)
    if SPEC.box_rows is None:
        rows, used = _rows(source.cache + head, blocks[0], sequence, step, GEOMETRY, SPEC)
        if len(source.staging) > 0:
            _copy_parts(source.staging, 0, rows, used, GEOMETRY.head_size)
        else:
            stage = acquire_by_barrier(pipeline, count, BARRIERS, SPEC.threads)
            _copy_parts(pipeline.tiles, stage, rows, used, GEOMETRY.head_size)
            producer_commit_copies(pipeline, stage)
    else:
        stage = acquire_by_barrier(pipeline, count, BARRIERS, SPEC.threads)
        if (step * SPEC.block_n >= sequence.start) & ((step + 1) * SPEC.block_n <= sequence.end):
            _load_boxes(pipeline, stage, source.boxes, blocks, head, step, GEOMETRY, SPEC)
        else:
            # TMA cannot zero the slots past either end.
            key = gl.arange(0, SPEC.block_n, gl.SliceLayout(1, LINES))
            block = gl.zeros_like(key)
            for box in gl.static_range(len(blocks)):
                block = gl.where(key // SPEC.box_rows == box, blocks[box], block)
            rows, used = _rows(source.cache + head, block, sequence, step, GEOMETRY, SPEC)
            _copy_parts(pipeline.tiles, stage, rows, used, GEOMETRY.head_size)
            producer_commit(pipeline, stage)
        producer_commit_copies(pipeline, stage)
    if GEOMETRY.fp8 is not None:
        async_copy.commit_group()


@gluon.constexpr_function
def _whole_rows(columns: int) -> gl.BlockedLayout:
    """Its threads read bytes and write 16-bit values with no bank conflicts."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.jit
def _widen_tile(
    pipeline: Pipeline,
    staging: gl.tuple,
    count: gl.tensor,
    BARRIERS: gl.constexpr,
    FP8: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Moves the tile that was started before the last from `staging` into the pipeline."""
    async_copy.wait_group(1)
    stage = acquire_by_barrier(pipeline, count, BARRIERS, SPEC.threads)
    synchronize()
    for part in gl.static_range(len(staging)):
        codes = staging[part].index(0).load(_whole_rows(staging[part].shape[2]))
        pipeline.tiles[part].index(stage).store(from_fp8(codes, FP8))
    fence_async_shared()
    synchronize()
    producer_commit(pipeline, stage)


@gluon.jit
def _pass_work(shared: SharedStorage, count: gl.tensor, work: gl.tensor) -> gl.tensor:
    """Starts copying a work tile for the `count`-th turn of a consumer, and returns the stage for its queries."""
    stage = producer_acquire(shared.query, count)
    hopper.copy_work(shared.work_copies.index(count % shared.work_copies.shape[0]), work)
    return stage


@gluon.jit
def producer(
    shared: SharedStorage,
    key_source: Source,
    value_source: Source,
    inputs: gl.tuple,
    work_list: gl.tensor,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """Takes work tiles until none is left. Keys go a step ahead of values, in the order in which they are used."""
    queries, keys, values, _ = shared
    query, query_stride, block_table, table_row_stride = inputs
    key_staging, value_staging = key_source.staging, value_source.staging
    CONSUMERS: gl.constexpr = SPEC.block_m // WARPGROUP_M
    QUERY_BITS: gl.constexpr = query.dtype.element_ty.primitive_bitwidth
    work, turn, count = hopper.first_work(work_list, SIZE), 0, 0
    while gl.load(work + LAST_PAIR) > 0:
        group, first_row = gl.load(work + GROUP), gl.load(work + FIRST_ROW)
        first_pair, last_pair = gl.load(work + FIRST_PAIR), gl.load(work + LAST_PAIR)
        pages = block_table + gl.load(work + SEQUENCE) * table_row_stride
        sequence = Sequence(group, pages, gl.load(work + ORIGIN), gl.load(work + START), gl.load(work + END))
        step, steps = hopper.count_steps(sequence.start, sequence.end, SPEC)
        block = _look_up(sequence, step, KEYS, SPEC)
        for consumer in gl.static_range(CONSUMERS):
            pair = first_pair + consumer * WARPGROUP_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, lines(QUERY_BITS)))
            token, head = tokens_and_heads(first_row, pair, group, SPEC)
            rows = hopper.rows_at(query, token, head, query_stride, HEAD_STRIDES.query, 128 // QUERY_BITS)
            stage = _pass_work(shared, turn + consumer, work)
            _copy_parts(queries.tiles, stage, rows, pair < last_pair, KEYS.head_size)
            producer_commit_copies(queries, stage)
            if consumer == 0:
                # The first consumer is a turn ahead, and need not wait for the others to give up their queries.
                _start_tile(keys, key_source, count, block, sequence, step, KEY_BARRIERS, KEYS, SPEC)
        if len(value_staging) > 0:
            _start_tile(values, value_source, count, block, sequence, step, VALUE_BARRIERS, VALUES, SPEC)
        for left in range(steps - 1, -1, -1):
            next_block = _look_up(sequence, gl.maximum(step - 1, 0), KEYS, SPEC)
            if len(key_staging) > 0:
                _widen_tile(keys, key_staging, count, KEY_BARRIERS, KEYS.fp8, SPEC)
            if left > 0:
                _start_tile(keys, key_source, count + 1, next_block, sequence, step - 1, KEY_BARRIERS, KEYS, SPEC)
            elif len(value_staging) > 0:
                async_copy.commit_group()
            if len(value_staging) == 0:
                _start_tile(values, value_source, count, block, sequence, step, VALUE_BARRIERS, VALUES, SPEC)
            else:
                _widen_tile(values, value_staging, count, VALUE_BARRIERS, VALUES.fp8, SPEC)
                if left > 0:
                    _start_tile(
                        values, value_source, count + 1, next_block, sequence, step - 1, VALUE_BARRIERS, VALUES, SPEC
                    )
            block, step, count = next_block, step - 1, count + 1
        work, turn = hopper.next_work(work_list, SIZE), turn + CONSUMERS
    for consumer in gl.static_range(CONSUMERS):
        producer_commit_copies(queries, _pass_work(shared, turn + consumer, work))
    finish_copies()
    drain_by_barrier(keys, count, KEY_BARRIERS, SPEC.threads)
    drain_by_barrier(values, count, VALUE_BARRIERS, SPEC.threads)
