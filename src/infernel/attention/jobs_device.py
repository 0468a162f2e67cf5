"""What Hopper's attention kernels share, in Gluon: drawing a job, its softmax, and storing its result.

The gathering warpgroup reads a job from the list. The others read a note of it, which comes with the queries.
A job's keys are walked backwards, so that the steps which need a mask come first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.attention.jobs_kernel import END, FIELDS, FIRST_PAIR, FIRST_POSITION, FIRST_ROW, LAST_PAIR, START, TAG
from infernel.attention.splits_kernel import scratch_pointers
from infernel.device.pipeline import (
    LINES,
    copy_async,
    finish_copies,
    mma_layout,
    producer_acquire,
    producer_commit_copies,
)
from infernel.device.softmax import LN_2, LOWEST

ROWS = gl.constexpr(64)
"""The (token, head) pairs of one warpgroup."""


@gluon.jit
def first_job(jobs: gl.tensor, last_job: gl.tensor) -> gl.tensor:
    return jobs + gl.minimum(gl.program_id(0), last_job) * FIELDS


@gluon.jit
def next_job(jobs: gl.tensor, tickets: gl.tensor, last_job: gl.tensor) -> gl.tensor:
    return jobs + gl.minimum(gl.num_programs(0) + gl.atomic_add(tickets, 1, sem="relaxed"), last_job) * FIELDS


@gluon.jit
def begin_job(queries: gl.tuple, notes: gl.shared_memory_descriptor, drawn: gl.tensor, job: gl.tensor) -> gl.tensor:
    """Starts copying the note of the `drawn`-th job, and returns the stage for its queries."""
    stage = producer_acquire(queries, drawn)
    copy_async(notes.index(stage), job + gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [4], [0])))
    return stage


@gluon.jit
def end_jobs(queries: gl.tuple, notes: gl.shared_memory_descriptor, drawn: gl.tensor, no_job: gl.tensor) -> None:
    producer_commit_copies(queries, begin_job(queries, notes, drawn, no_job))
    finish_copies()


@gluon.jit
def read(note: gl.shared_memory_descriptor, FIELD: gl.constexpr) -> gl.tensor:
    IN_EVERY_THREAD: gl.constexpr = gl.BlockedLayout([FIELDS], [32], [4], [0])
    return gl.sum(gl.where(gl.arange(0, FIELDS, IN_EVERY_THREAD) == FIELD, note.load(IN_EVERY_THREAD), 0), 0)


@gluon.jit
def count_steps(start: gl.tensor, end: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """The last step, where the walk begins, and how many there are. An empty range takes one, with all of it masked."""
    last = gl.maximum(end - 1, start) // S.keys
    return last, last - start // S.keys + 1


@gluon.jit
def tokens_and_heads(first_row: gl.tensor, pair: gl.tensor, group: gl.tensor, S: gl.constexpr) -> gl.tuple:
    return (first_row + pair // S.group_size).to(gl.int64), (group * S.group_size + pair % S.group_size).to(gl.int64)


@gluon.jit
def rows_at(
    pointer: gl.tensor,
    token: gl.tensor,
    head: gl.tensor,
    stride: gl.tensor,
    HEAD_STRIDE: gl.constexpr,
    UNIT: gl.constexpr,
) -> gl.tensor:
    """A pointer to each (token, head) pair's row, with the strides from `jobs_kernel.row_strides`."""
    if HEAD_STRIDE is None:
        return pointer + (token * stride.to(gl.int32) + head * (stride >> 32).to(gl.int32)) * UNIT
    else:
        return pointer + token * stride * UNIT + head * HEAD_STRIDE


@gluon.jit
def load_blocks(
    pages: gl.tensor, step: gl.tensor, end: gl.tensor, PAGE_SIZE: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    """The block of each of a step's keys."""
    key = gl.arange(0, S.keys, gl.SliceLayout(1, LINES))
    if S.keys % PAGE_SIZE == 0:
        # Written so that the pointers differ by constants, and take no registers.
        pages += (step * (S.keys // PAGE_SIZE)).to(gl.int64) * S.table_stride
        page = key // PAGE_SIZE
    else:
        page = (step * S.keys + key) // PAGE_SIZE
    return gl.load(pages + page.to(gl.int64) * S.table_stride, key < end - step * S.keys, 0)


@gluon.jit
def cached_rows(cache: gl.tensor, block: gl.tensor, step: gl.tensor, end: gl.tensor, G: gl.constexpr) -> gl.tuple:
    """A pointer to each of a step's rows, and whether to read it: past `end` it may hold NaN, which survives a 0."""
    KEYS: gl.constexpr = block.shape[0]
    key = gl.arange(0, KEYS, block.type.layout)
    slot = (key if KEYS % G.page_size == 0 else step * KEYS + key) % G.page_size
    return cache + block.to(gl.int64) * G.block_stride + slot.to(gl.int64) * G.slot_stride, key < end - step * KEYS


@gluon.jit
def plan_walk(note: gl.shared_memory_descriptor, FIRST: gl.constexpr, S: gl.constexpr) -> gl.tuple:
    """For the rows from FIRST: the steps, how many need a mask, and each row's last visible key in the first."""
    first_pair, end = read(note, FIRST_PAIR) + FIRST, read(note, END)
    reach = read(note, FIRST_POSITION) + S.lookahead
    step, steps = count_steps(read(note, START), end, S)
    pair = first_pair + gl.arange(0, ROWS, gl.SliceLayout(1, mma_layout(S.keys)))
    seen_by_all = gl.maximum(reach + first_pair // S.group_size + 1, 0) // S.keys
    masked_steps = gl.minimum(gl.maximum(step - seen_by_all, 0) + 1, steps)
    return steps, masked_steps, gl.minimum(reach + pair // S.group_size, end - 1) - step * S.keys


@gluon.jit
def no_keys_yet(S: gl.constexpr) -> gl.tuple:
    """Peaks and totals."""
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(S.keys))
    return gl.full((ROWS,), LOWEST, gl.float32, PER_ROW), gl.zeros((ROWS,), gl.float32, PER_ROW)


@gluon.jit
def weigh(scores: gl.tensor, peak: gl.tensor, total: gl.tensor, gain: gl.tensor, limit: gl.tensor) -> gl.tuple:
    """The online softmax's weights, peak, total and decay. `limit`, unless None, is each row's last visible column."""
    if limit is not None:
        column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        # Only bits 1 and 2 of a column depend on the thread. The rest are then constants, and take no registers.
        scores = gl.where((column & ~6)[None, :] <= limit[:, None] - (column & 6)[None, :], scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * gain)
    weights = gl.exp2(scores * gain - new_peak[:, None])
    decay = gl.exp2(peak - new_peak)
    return weights, new_peak, total * decay + gl.sum(weights, 1), decay


@gluon.jit
def scale_rows(mixed: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return mixed * gl.convert_layout(factor, gl.SliceLayout(1, mixed.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def inverse(total: gl.tensor) -> gl.tensor:
    return 1 / gl.where(total == 0, 1.0, total)


@gluon.jit
def store_statistics(
    peak: gl.tensor,
    total: gl.tensor,
    note: gl.shared_memory_descriptor,
    lse: gl.tensor,
    lse_stride: gl.tensor,
    scratch: gl.tensor,
    FIRST: gl.constexpr,
    S: gl.constexpr,
    W: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """With `store_result`, what `splits_kernel.store_split` does for the rows from FIRST."""
    job, row = read(note, TAG) // 2, FIRST + gl.arange(0, ROWS, total.type.layout)
    pair = read(note, FIRST_PAIR) + row
    is_row = pair < read(note, LAST_PAIR)
    if read(note, TAG) % 2 == 1:
        peaks, totals, _ = scratch_pointers(scratch, job // S.groups, job % S.groups, row, S, W)
        gl.store(peaks, peak, is_row)
        gl.store(totals, total, is_row)
    elif lse is not None:
        token, head = tokens_and_heads(read(note, FIRST_ROW), pair, job % S.groups, S)
        gl.store(rows_at(lse, token, head, lse_stride, HEAD_STRIDES.lse, 1), (peak + gl.log2(total)) * LN_2, is_row)


@gluon.jit
def store_result(
    result: gl.tensor,
    note: gl.shared_memory_descriptor,
    staging: gl.shared_memory_descriptor,
    out: gl.tensor,
    out_stride: gl.tensor,
    scratch: gl.tensor,
    FIRST: gl.constexpr,
    FIRST_COLUMN: gl.constexpr,
    S: gl.constexpr,
    W: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """A finished result passes through `staging`, to leave in whole lines."""
    job, first_pair, last_pair = read(note, TAG) // 2, read(note, FIRST_PAIR), read(note, LAST_PAIR)
    if read(note, TAG) % 2 == 1:
        row = FIRST + gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))
        _, _, parts = scratch_pointers(scratch, job // S.groups, job % S.groups, row, S, W)
        columns = FIRST_COLUMN + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
        gl.store(parts[:, None] + columns[None, :], result, (first_pair + row < last_pair)[:, None])
    else:
        staging.store(result.to(staging.dtype))
        pair = first_pair + FIRST + gl.arange(0, ROWS, gl.SliceLayout(1, LINES))
        token, head = tokens_and_heads(read(note, FIRST_ROW), pair, job % S.groups, S)
        lines = rows_at(out, token, head, out_stride, HEAD_STRIDES.out, 8) + FIRST_COLUMN
        column = gl.arange(0, result.shape[1], gl.SliceLayout(0, LINES))
        gl.store(lines[:, None] + column[None, :], staging.load(LINES), (pair < last_pair)[:, None])
