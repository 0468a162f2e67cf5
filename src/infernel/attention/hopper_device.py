"""What Hopper's attention kernels share, in Gluon: taking a work tile, its softmax, and storing its result.

The producer warpgroup reads a work tile from the list. The consumers read a copy in shared memory, which comes with
the queries. Keys are walked backwards, so that the steps which need a causal mask come first.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.attention.scheduler_device import Batch
from infernel.attention.split_kv_kernel import scratch_pointers
from infernel.attention.tile_device import tokens_and_heads
from infernel.attention.work_list_device import (
    END,
    FIELDS,
    FIRST_PAIR,
    FIRST_POSITION,
    FIRST_ROW,
    GROUP,
    LAST_PAIR,
    PART,
    SPLITS,
    START,
    TILE_COUNTER,
    work_tile_at,
)
from infernel.device.pipeline import LINES, copy_async, mma_layout
from infernel.device.softmax import LN_2, LOWEST
from infernel.device.strided import follows_tokens
from infernel.runtime.plan import in_aligned_rows

WARPGROUP_M = gl.constexpr(64)
"""The (token, head) pairs of one warpgroup."""
QUADS = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
"""An element for each of the four threads that share a row of an accumulator."""


@dataclass(frozen=True)
class HeadStrides:
    """From `row_strides`."""

    query: int | None
    out: int | None
    lse: int | None


def row_strides(tensor: Tensor | None, unit: int) -> tuple[int, int | None]:
    """For `rows_at`: the token stride in multiples of `unit`, and the head stride to compile in.

    A head stride that follows the token count is None, and rides in the upper 32 bits of the first.
    """
    token_stride, head_stride = (0, 0) if tensor is None else tensor.stride()[:2]
    if follows_tokens(head_stride, token_stride) and head_stride // unit < 2**31:
        return (head_stride // unit << 32) | token_stride // unit, None
    return token_stride // unit, head_stride


def rows_of(call: Batch) -> dict[str, Any]:
    """A kernel's arguments for the queries and the results."""
    query_stride, query_head_stride = row_strides(call.query, 16 // call.query.itemsize)
    out_stride, out_head_stride = row_strides(call.out, 8)
    lse_stride, lse_head_stride = row_strides(call.lse, 1)
    return {
        "query": call.query,
        "query_stride": query_stride,
        "out": call.out,
        "out_stride": out_stride,
        "lse": call.lse,
        "lse_stride": lse_stride,
        "HEAD_STRIDES": HeadStrides(query_head_stride, out_head_stride, lse_head_stride),
    }


def misaligned(itemsize: int, **tensors: Tensor | None) -> str | None:
    """Why a producer cannot copy one of these 16 bytes at a time, if so."""
    for name, tensor in tensors.items():
        if tensor is not None and not (in_aligned_rows(itemsize, tensor) and tensor.shape[-1] * itemsize % 16 == 0):
            return f"{name} is not {8 * itemsize}-bit, with dense rows that start and end at multiples of 16 bytes"
    return None


def slot_matrix(cache: Tensor) -> tuple[tuple[int, int], int] | None:
    """The shape and row stride of a matrix in which each slot of each head is a run of one row, if there is one."""
    (blocks, page_size, heads, size), (block_stride, slot_stride, head_stride, _) = cache.shape, cache.stride()
    stride = slot_stride if page_size > 1 else block_stride
    if blocks == 0 or stride < size or block_stride % stride:
        return None
    rows, columns = (blocks - 1) * (block_stride // stride) + page_size, (heads - 1) * head_stride + size
    if columns > stride:
        if head_stride % stride:
            return None
        rows, columns = rows + (heads - 1) * (head_stride // stride), size
    return ((rows, columns), stride) if rows < 2**31 else None


class Outputs(NamedTuple):
    """`lse` travels apart, since it may be None: see `constants.check_nesting`."""

    out: gl.tensor
    out_stride: gl.tensor
    lse_stride: gl.tensor
    scratch: gl.tensor


@gluon.jit
def first_work(work_list: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """A pointer to the fields of this program's first work tile."""
    return work_tile_at(work_list, gl.program_id(0), SIZE)


@gluon.jit
def next_work(work_list: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    return work_tile_at(work_list, gl.num_programs(0) + gl.atomic_add(work_list + TILE_COUNTER, 1, sem="relaxed"), SIZE)


@gluon.jit
def copy_work(copy: gl.shared_memory_descriptor, work: gl.tensor) -> None:
    """Starts copying a work tile for the consumers."""
    field = gl.arange(0, FIELDS, gl.BlockedLayout([1], [32], [4], [0]))
    copy_async(copy, work + field)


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
def rows_at(
    pointer: gl.tensor,
    token: gl.tensor,
    head: gl.tensor,
    stride: gl.tensor,
    HEAD_STRIDE: gl.constexpr,
    UNIT: gl.constexpr,
) -> gl.tensor:
    """A pointer to each (token, head) pair's row, with the strides from `row_strides`."""
    token, head = token.to(gl.int64), head.to(gl.int64)
    if HEAD_STRIDE is None:
        return pointer + (token * stride.to(gl.int32) + head * (stride >> 32).to(gl.int32)) * UNIT
    else:
        return pointer + token * stride * UNIT + head * HEAD_STRIDE


@gluon.jit
def load_blocks(
    pages: gl.tensor,
    step: gl.tensor,
    end: gl.tensor,
    PAGE_SIZE: gl.constexpr,
    SPEC: gl.constexpr,
    LAYOUT: gl.constexpr = LINES,
) -> gl.tensor:
    """The block of each of a step's keys. With a window, it must not be followed for a key before the first."""
    key = gl.arange(0, SPEC.block_n, gl.SliceLayout(1, LAYOUT))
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
def own_pairs(work: gl.shared_memory_descriptor, FIRST_M: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Those of the warpgroup whose rows start at FIRST_M, along the rows of LAYOUT."""
    return read(work, FIRST_PAIR) + FIRST_M + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, LAYOUT))


class Sight(NamedTuple):
    """What a warpgroup's rows see."""

    position: gl.tensor
    end: gl.tensor
    first_whole: gl.tensor
    last_whole: gl.tensor
    """The steps from the one to the other need no mask."""


@gluon.jit
def sight_of(work: gl.shared_memory_descriptor, FIRST_M: gl.constexpr, SPEC: gl.constexpr) -> Sight:
    first_position, first_pair, end = read(work, FIRST_POSITION), read(work, FIRST_PAIR) + FIRST_M, read(work, END)
    seen_by_all = gl.minimum(first_position + first_pair // SPEC.group_size + (1 + SPEC.lookahead), end)
    first_whole = read(work, START)
    if SPEC.window is not None:
        latest = first_position + (first_pair + WARPGROUP_M - 1) // SPEC.group_size
        first_whole = gl.maximum(first_whole, latest + 1 - SPEC.window)
    position = first_position + own_pairs(work, FIRST_M, mma_layout(SPEC.block_n)) // SPEC.group_size
    return Sight(position, end, gl.cdiv(first_whole, SPEC.block_n), gl.maximum(seen_by_all, 0) // SPEC.block_n - 1)


@gluon.jit
def masked(scores: gl.tensor, sight: Sight, step: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    column = gl.arange(0, SPEC.block_n, gl.SliceLayout(0, scores.type.layout))
    # Only bits 1 and 2 of a column depend on the thread. The rest are then constants, and take no registers.
    fixed, own = (column & ~6)[None, :], (column & 6)[None, :] + step * SPEC.block_n
    if step > sight.last_whole:
        last = gl.minimum(sight.position + SPEC.lookahead, sight.end - 1)
        scores = gl.where(fixed <= last[:, None] - own, scores, float("-inf"))
    if SPEC.window is not None and step < sight.first_whole:
        scores = gl.where(fixed > (sight.position - SPEC.window)[:, None] - own, scores, float("-inf"))
    return scores


@gluon.jit
def no_keys_yet(SPEC: gl.constexpr) -> gl.tuple:
    """Row maxes, and each thread's share of the row sums."""
    PER_ROW: gl.constexpr = gl.SliceLayout(1, mma_layout(SPEC.block_n))
    return gl.full((WARPGROUP_M,), LOWEST, gl.float32, PER_ROW), gl.zeros((WARPGROUP_M, 4), gl.float32, QUADS)


@gluon.jit
def down_rows(factor: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """One for each row, broadcast over the tile."""
    return gl.broadcast(
        gl.convert_layout(factor, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None], tile
    )[0]


@gluon.jit
def exponents(scores: gl.tensor, row_max: gl.tensor, gain: gl.tensor) -> gl.tuple:
    """Those of the weights, the new row max, and the rescale factor. `gain` is one for each row."""
    new_max = gl.maximum(row_max, gl.max(scores, 1) * gain)
    return gl.fma(scores, down_rows(gain, scores), down_rows(-new_max, scores)), new_max, gl.exp2(row_max - new_max)


@gluon.jit
def add_weights(sums: gl.tensor, rescale: gl.tensor, weights: gl.tensor) -> gl.tensor:
    own = gl.sum(gl.sum(weights.reshape(WARPGROUP_M, weights.shape[1] // 8, 4, 2), 3), 1)
    return gl.fma(sums, down_rows(rescale, sums), gl.convert_layout(own, QUADS, assert_trivial=True))


@gluon.jit
def online_softmax(scores: gl.tensor, row_max: gl.tensor, sums: gl.tensor, gain: gl.tensor) -> gl.tuple:
    """The weights, the row max, the shares of the row sum, and the rescale factor."""
    powers, row_max, rescale = exponents(scores, row_max, gain)
    weights = gl.exp2(powers)
    return weights, row_max, add_weights(sums, rescale, weights), rescale


@gluon.jit
def whole_sums(sums: gl.tensor, row_max: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(sums, 1), row_max.type.layout, assert_trivial=True)


@gluon.jit
def scale_rows(acc: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return acc * down_rows(factor, acc)


@gluon.jit
def store_statistics(
    row_max: gl.tensor,
    row_sum: gl.tensor,
    work: gl.shared_memory_descriptor,
    lse: gl.tensor,
    outputs: Outputs,
    FIRST_M: gl.constexpr,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """With `store_result`, what `split_kv_kernel.store_split` does for the rows from FIRST_M."""
    pair = own_pairs(work, FIRST_M, mma_layout(SPEC.block_n))
    is_row = pair < read(work, LAST_PAIR)
    if read(work, SPLITS) > 1:
        row = pair + (read(work, PART) - read(work, FIRST_PAIR))
        maxes, sums, _ = scratch_pointers(outputs.scratch, row, SPEC, SIZE.scratch_rows)
        gl.store(maxes, row_max, is_row)
        gl.store(sums, row_sum, is_row)
    elif lse is not None:
        token, head = tokens_and_heads(read(work, FIRST_ROW), pair, read(work, GROUP), SPEC)
        logs = rows_at(lse, token, head, outputs.lse_stride, HEAD_STRIDES.lse, 1)
        gl.store(logs, (row_max + gl.log2(row_sum)) * LN_2, is_row)


@gluon.jit
def scratch_tile(
    scratch: gl.tensor, first: gl.tensor, tile: gl.tensor, SPEC: gl.constexpr, SIZE: gl.constexpr
) -> gl.tensor:
    """Pointers like `tile`, to the results in a warpgroup's rows of scratch from `first`."""
    row = first + gl.arange(0, WARPGROUP_M, gl.SliceLayout(1, tile.type.layout))
    results = scratch_pointers(scratch, row, SPEC, SIZE.scratch_rows)[2]
    return results[:, None] + gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]


@gluon.constexpr_function
def _sectors(columns: int) -> gl.DistributedLinearLayout:
    """An accumulator's layout after neighbouring threads swap words: a row's four threads then hold 32 bytes."""
    further = [[0, 1 << bit] for bit in range(4, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [8, 0], *further], lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def store_result(
    result: gl.tensor,
    work: gl.shared_memory_descriptor,
    outputs: Outputs,
    FIRST_M: gl.constexpr,
    FIRST_COLUMN: gl.constexpr,
    SPEC: gl.constexpr,
    SIZE: gl.constexpr,
    HEAD_STRIDES: gl.constexpr,
) -> None:
    """Straight from the registers, which leaves shared memory to the next work tile's queries."""
    if read(work, SPLITS) > 1:
        results = scratch_tile(outputs.scratch, read(work, PART) + FIRST_M, result, SPEC, SIZE) + FIRST_COLUMN
        gl.store(
            results, result, (own_pairs(work, FIRST_M, mma_layout(result.shape[1])) < read(work, LAST_PAIR))[:, None]
        )
    else:
        LAYOUT: gl.constexpr = _sectors(result.shape[1])
        rounded = gl.convert_layout(result.to(outputs.out.dtype.element_ty), LAYOUT)
        pair = own_pairs(work, FIRST_M, LAYOUT)
        token, head = tokens_and_heads(read(work, FIRST_ROW), pair, read(work, GROUP), SPEC)
        rows = rows_at(outputs.out, token, head, outputs.out_stride, HEAD_STRIDES.out, 8)
        column = FIRST_COLUMN + gl.arange(0, result.shape[1], gl.SliceLayout(0, LAYOUT))
        mask = (pair < read(work, LAST_PAIR))[:, None]
        if FIRST_COLUMN + result.shape[1] > SPEC.value_size:
            mask &= (column < SPEC.value_size)[None, :]
        gl.store(rows[:, None] + column[None, :], rounded, mask)
