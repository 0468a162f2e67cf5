"""What Hopper's attention kernels share, in Gluon: taking a work tile, its softmax, and storing its result.

The producer warpgroup reads a work tile from the list. The consumers read a copy in shared memory, which comes with
the queries. Keys are walked backwards, so that the steps which need a mask come first.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.attention.persistent_kernel import (
    END,
    FIELDS,
    FIRST_PAIR,
    FIRST_POSITION,
    FIRST_ROW,
    LAST_PAIR,
    START,
    TAG,
)
from infernel.attention.split_kv_kernel import scratch_pointers
from infernel.device.pipeline import (
    LINES,
    Pipeline,
    copy_async,
    finish_copies,
    mma_layout,
    producer_acquire,
    producer_commit_copies,
)
from infernel.device.softmax import LN_2, LOWEST

WARPGROUP_M = gl.constexpr(64)
"""The (token, head) pairs of one warpgroup."""


class TileScheduler(NamedTuple):
    """From `persistent_kernel.plan_persistent`."""

    work_tiles: gl.tensor
    tile_counter: gl.tensor
    last_tile: gl.tensor


class Outputs(NamedTuple):
    """`lse` travels apart, since it may be None: see `constants.check_nesting`."""

    out: gl.tensor
    out_stride: gl.tensor
    lse_stride: gl.tensor
    scratch: gl.tensor


@gluon.jit
def first_work(scheduler: TileScheduler) -> gl.tensor:
    """A pointer to the fields of this program's first work tile."""
    return scheduler.work_tiles + gl.minimum(gl.program_id(0), scheduler.last_tile) * FIELDS


@gluon.jit
def next_work(scheduler: TileScheduler) -> gl.tensor:
    number = gl.num_programs(0) + gl.atomic_add(scheduler.tile_counter, 1, sem="relaxed")
    return scheduler.work_tiles + gl.minimum(number, scheduler.last_tile) * FIELDS


@gluon.jit
def begin_work(queries: Pipeline, copies: gl.shared_memory_descriptor, taken: gl.tensor, work: gl.tensor) -> gl.tensor:
    """Starts copying the `taken`-th work tile for the consumers, and returns the stage for its queries."""
    stage = producer_acquire(queries, taken)
    copy_async(copies.index(stage), work + gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [4], [0])))
    return stage


@gluon.jit
def producer_tail(queries: Pipeline, copies: gl.shared_memory_descriptor, taken: gl.tensor, no_work: gl.tensor) -> None:
    """Stops the consumers."""
    producer_commit_copies(queries, begin_work(queries, copies, taken, no_work))
    finish_copies()


@gluon.jit
def read(work: gl.shared_memory_descriptor, FIELD: gl.constexpr) -> gl.tensor:
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([FIELDS], [32], [4], [0])
    return gl.sum(gl.where(gl.arange(0, FIELDS, IN_EVERY_THREAD) == FIELD, work.load(IN_EVERY_THREAD), 0), 0)


@gluon.jit
def count_steps(start: gl.tensor, end: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """The last step, where the walk begins, and how many there are. An empty range takes one, with all of it masked."""
    last = gl.maximum(end - 1, start) // SPEC.block_n
    return last, last - start // SPEC.block_n + 1


@gluon.jit
def tokens_and_heads(first_row: gl.tensor, pair: gl.tensor, group: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    return (first_row + pair // SPEC.group_size).to(gl.int64), (group * SPEC.group_size + pair % SPEC.group_size).to(
        gl.int64
    )


@gluon.jit
def rows_at(
    pointer: gl.tensor,
    token: gl.tensor,
    head: gl.tensor,
    stride: gl.tensor,
    HEAD_STRIDE: gl.constexpr,
    UNIT: gl.constexpr,
) -> gl.tensor:
    """A pointer to each (token, head) pair's row, with the strides from `persistent_kernel.row_strides`."""
    if HEAD_STRIDE is None:
        return pointer + (token * stride.to(gl.int32) + head * (stride >> 32).to(gl.int32)) * UNIT
    else:
        return pointer + token * stride * UNIT + head * HEAD_STRIDE


@gluon.jit
def load_blocks(
    pages: gl.tensor, step: gl.tensor, end: gl.tensor, PAGE_SIZE: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """The block of each of a step's keys."""
    key = gl.arange(0, SPEC.block_n, gl.SliceLayout(1, LINES))
    if SPEC.block_n % PAGE_SIZE == 0:
        # Written so that the pointers differ by constants, and take no registers.
        pages += (step * (SPEC.block_n // PAGE_SIZE)).to(gl.int64) * SPEC.table_stride
        page = key // PAGE_SIZE
    else:
        page = (step * SPEC.block_n + key) // PAGE_SIZE
    return gl.load(pages + page.to(gl.int64) * SPEC.table_stride, key < end - step * SPEC.block_n, 0)


@gluon.jit
def cached_rows(
    cache: gl.tensor, block: gl.tensor, step: gl.tensor, end: gl.tensor, GEOMETRY: gl.constexpr
) -> gl.tuple:
    """A pointer to each of a step's rows, and whether to read it: past `end` it may hold NaN, which survives a 0."""
    BLOCK_N: gl.constexpr = block.shape[0]
    key = gl.arange(0, BLOCK_N, block.type.layout)
    slot = (key if BLOCK_N % GEOMETRY.page_size == 0 else step * BLOCK_N + key) % GEOMETRY.page_size
    rows = cache + block.to(gl.int64) * GEOMETRY.block_stride + slot.to(gl.int64) * GEOMETRY.slot_stride
    return rows, key < end - step * BLOCK_N


@gluon.jit
def plan_walk(work: gl.shared_memory_descriptor, FIRST_M: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """For the rows from FIRST_M: the steps, how many need a mask, and each row's last visible key in the first."""
    first_pair, end = read(work, FIRST_PAIR) + FIRST_M, read(work, END)
    reach = read(work, FIRST_POSITION) + SPEC.lookahead
    step, steps = count_steps(read(work, START), end, SPEC)
    pair = first_pair + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, mma_layout(SPEC.block_n)))
    seen_by_all = gl.maximum(reach + first_pair // SPEC.group_size + 1, 0) // SPEC.block_n
    masked_steps = gl.minimum(gl.maximum(step - seen_by_all, 0) + 1, steps)
    return steps, masked_steps, gl.minimum(reach + pair // SPEC.group_size, end - 1) - step * SPEC.block_n


@gluon.jit
def no_keys_yet(SPEC: gl.constexpr) -> gl.tuple:
    """Row maxes and row sums."""
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(SPEC.block_n))
    return gl.full((WARPGROUP_M,), LOWEST, gl.float32, PER_ROW), gl.zeros((WARPGROUP_M,), gl.float32, PER_ROW)


@gluon.jit
def online_softmax(
    scores: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, gain: gl.tensor, limit: gl.tensor
) -> gl.tuple:
    """The weights, row max, row sum and rescale factor. `limit`, unless None, is each row's last visible column."""
    if limit is not None:
        column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        # Only bits 1 and 2 of a column depend on the thread. The rest are then constants, and take no registers.
        scores = gl.where((column & ~6)[None, :] <= limit[:, None] - (column & 6)[None, :], scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * gain)
    weights = gl.exp2(scores * gain - new_max[:, None])
    rescale = gl.exp2(row_max - new_max)
    return weights, new_max, row_sum * rescale + gl.sum(weights, 1), rescale


@gluon.jit
def scale_rows(acc: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return acc * gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def inverse(row_sum: gl.tensor) -> gl.tensor:
    return 1 / gl.where(row_sum == 0, 1.0, row_sum)


@gluon.jit
def store_statistics(
    row_max: gl.tensor,
    row_sum: gl.tensor,
    work: gl.shared_memory_descriptor,
    lse: gl.tensor,
    outputs: Outputs,
    FIRST_M: gl.constexpr,
    SPEC: gl.constexpr,
    SCHEDULE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """With `store_result`, what `split_kv_kernel.store_split` does for the rows from FIRST_M."""
    number, row = read(work, TAG) // 2, FIRST_M + gl.arange(0, WARPGROUP_M, row_sum.type.layout)
    pair = read(work, FIRST_PAIR) + row
    is_row = pair < read(work, LAST_PAIR)
    if read(work, TAG) % 2 == 1:
        maxes, sums, _ = scratch_pointers(
            outputs.scratch, number // SPEC.groups, number % SPEC.groups, row, SPEC, SCHEDULE
        )
        gl.store(maxes, row_max, is_row)
        gl.store(sums, row_sum, is_row)
    elif lse is not None:
        token, head = tokens_and_heads(read(work, FIRST_ROW), pair, number % SPEC.groups, SPEC)
        gl.store(
            rows_at(lse, token, head, outputs.lse_stride, HEAD_STRIDES.lse, 1),
            (row_max + gl.log2(row_sum)) * LN_2,
            is_row,
        )


@gluon.jit
def store_result(
    result: gl.tensor,
    work: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    outputs: Outputs,
    FIRST_M: gl.constexpr,
    FIRST_COLUMN: gl.constexpr,
    SPEC: gl.constexpr,
    SCHEDULE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """A finished result passes through `staging`, to leave in whole lines."""
    number, first_pair, last_pair = read(work, TAG) // 2, read(work, FIRST_PAIR), read(work, LAST_PAIR)
    if read(work, TAG) % 2 == 1:
        row = FIRST_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, result.type.layout))
        _, _, parts = scratch_pointers(
            outputs.scratch, number // SPEC.groups, number % SPEC.groups, row, SPEC, SCHEDULE
        )
        columns = FIRST_COLUMN + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
        gl.store(parts[:, None] + columns[None, :], result, (first_pair + row < last_pair)[:, None])
    else:
        staging.store(result.to(staging.dtype))
        pair = first_pair + FIRST_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LINES))
        token, head = tokens_and_heads(read(work, FIRST_ROW), pair, number % SPEC.groups, SPEC)
        lines = rows_at(outputs.out, token, head, outputs.out_stride, HEAD_STRIDES.out, 8) + FIRST_COLUMN
        column = gl.arange(0, result.shape[1], gl.SliceLayout(0, LINES))
        gl.store(lines[:, None] + column[None, :], staging.load(LINES), (pair < last_pair)[:, None])
