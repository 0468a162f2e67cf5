"""Copies GPTQ's and AWQ's 4-bit weights to shared memory as they are stored, and decodes them from there, in Gluon.

The tensor cores' left operand wants a *pair* of neighbours along K in each register. A GPTQ word has four pairs of one
column of the result. AWQ's words run along N, so `ldmatrix.trans` reads their 16-bit halves: it puts those of two rows
of K into a register, which then has a pair of each of four columns. The operand's rows are the columns in whatever
order that leaves them, and `in_column_order` undoes it.

Every layout here follows from the operand's. A tensor called `like` only lends its shape and layout.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.device.gptq_operands import awq_place, dequantize_in_ptx, pair_of
from infernel.device.operands import split_halves
from infernel.device.pdl import prefetch
from infernel.device.pipeline import copy_async
from infernel.gemm import sm90_w4a16_operands

WARPGROUP_N = gl.constexpr(sm90_w4a16_operands.WARPGROUP_N)


class Group(NamedTuple):
    """Both are `[spans, N]`."""

    zero: gl.tensor
    scale: gl.tensor


@gluon.constexpr_function
def _copy_layout(columns: int, bits: int, warps: int) -> gl.BlockedLayout:
    vector = min(128 // bits, columns)
    lanes = min(columns // vector, 32)
    across = min(columns // (vector * lanes), warps)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.constexpr_function
def limit(size: int, covered_in: int, unit: int = 1) -> int | None:
    """The size in units for `copy_tile`, or None if tiles of that extent need no mask."""
    return -(-size // unit) if size % covered_in else None


@gluon.jit
def copy_tile(
    tile: gl.shared_memory_descriptor,
    matrix: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    STRIDE: gl.constexpr,
    REPEATS: gl.constexpr = 1,
) -> None:
    """Starts copying, with zeros past `rows` and `columns` unless those are None. A stored row counts REPEATS times."""
    LAYOUT: gl.constexpr = _copy_layout(tile.shape[1], tile.dtype.primitive_bitwidth, gl.num_warps())
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    if REPEATS == 1:
        pointers = matrix + (gl.cast(first_row, gl.int64) * STRIDE + first_column) + row * STRIDE + column
    else:
        pointers = matrix + first_column + ((first_row + row) // REPEATS).to(gl.int64) * STRIDE + column
    if rows is None:
        copy_async(tile, pointers, None if columns is None else column < columns - first_column)
    elif columns is None:
        copy_async(tile, pointers, row < rows - first_row)
    else:
        copy_async(tile, pointers, (row < rows - first_row) & (column < columns - first_column))


@gluon.constexpr_function
def _words_in_banks(columns: int, is_awq: bool) -> gl.SwizzledSharedLayout:
    """Only `ldmatrix` needs a swizzle."""
    return gl.SwizzledSharedLayout(8, *((max(64 // columns, 1), min(columns // 8, 8)) if is_awq else (1, 1)), [1, 0])


@gluon.jit
def make_word_tiles(
    COUNT: gl.constexpr, K: gl.constexpr, N: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.shared_memory_descriptor:
    COLUMNS: gl.constexpr = N // LAYOUT.n_per_word
    return gl.allocate_shared_memory(
        gl.int16 if LAYOUT.is_awq else gl.int32,
        (COUNT, K // LAYOUT.k_per_word, COLUMNS),
        _words_in_banks(COLUMNS, LAYOUT.is_awq),
    )


@gluon.jit
def make_group_tiles(
    DTYPE: gl.constexpr, COUNT: gl.constexpr, K: gl.constexpr, N: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Of the scales and the zero points, with a row for each span."""
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return (
        gl.allocate_shared_memory(DTYPE, (COUNT, K // LAYOUT.span, N), PLAIN),
        gl.allocate_shared_memory(gl.int32, (COUNT, K // LAYOUT.span, N // 8), PLAIN),
    )


@gluon.jit
def copy_words(
    tile: gl.shared_memory_descriptor,
    words: gl.tensor,
    first_k: gl.tensor,
    first_n: gl.tensor,
    COVERED_K: gl.constexpr,
    BLOCK_N: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Tiles cover K in multiples of COVERED_K, and N in multiples of BLOCK_N."""
    ROWS: gl.constexpr = limit(LAYOUT.k, COVERED_K, LAYOUT.k_per_word)
    COLUMNS: gl.constexpr = limit(LAYOUT.n, BLOCK_N, LAYOUT.n_per_word)
    first_row, first_column = first_k // LAYOUT.k_per_word, first_n // LAYOUT.n_per_word
    copy_tile(tile, words, first_row, first_column, ROWS, COLUMNS, LAYOUT.word_stride)


@gluon.jit
def copy_groups(
    scale_tile: gl.shared_memory_descriptor,
    zero_tile: gl.shared_memory_descriptor,
    scales: gl.tensor,
    zeros: gl.tensor,
    first_k: gl.tensor,
    first_n: gl.tensor,
    COVERED_K: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    SPANS: gl.constexpr = limit(LAYOUT.k, COVERED_K, LAYOUT.span)
    first = first_k // LAYOUT.span
    copy_tile(scale_tile, scales, first, first_n, SPANS, LAYOUT.n, LAYOUT.scale_stride, LAYOUT.spans_per_group)
    copy_tile(zero_tile, zeros, first, first_n // 8, SPANS, LAYOUT.n // 8, LAYOUT.zero_stride, LAYOUT.spans_per_group)


@gluon.jit
def prefetch_words(
    words: gl.tensor, first_k: gl.tensor, first_n: gl.tensor, K: gl.constexpr, N: gl.constexpr, LAYOUT: gl.constexpr
) -> None:
    """Brings a tile's share of K whole rows into L2. AWQ's tiles are narrower than a line, so shares are contiguous."""
    PER_LINE: gl.constexpr = 256 if LAYOUT.is_awq else 32
    PER_ROW: gl.constexpr = (LAYOUT.n + PER_LINE - 1) // PER_LINE
    ROWS: gl.constexpr = K // LAYOUT.k_per_word
    THREADS: gl.constexpr = 32 * gl.num_warps()
    for first in gl.static_range(0, ROWS * N // PER_LINE, THREADS):
        thread = gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        line = first_n // N * (ROWS * N // PER_LINE) + gl.minimum(first + thread, ROWS * N // PER_LINE - 1)
        row = gl.minimum(first_k // LAYOUT.k_per_word + line // PER_ROW, LAYOUT.k // LAYOUT.k_per_word - 1)
        prefetch(words + row.to(gl.int64) * LAYOUT.word_stride + line % PER_ROW * (PER_LINE // LAYOUT.n_per_word))


@gluon.constexpr_function
def _bit_order(is_awq: bool, to_rows: bool) -> list[int]:
    """Of an axis for each bit of a row or a column, from the highest, and one more axis.

    A row's bits 0 to 2 choose a lane, bit 3 a register, and the rest a warp. They stand for those bits of the result's
    column that give a thread neighbouring columns of GPTQ, or columns from one half of a word of AWQ.
    """
    column_bits = (0, 3, 4, 1, 2, 5) if is_awq else (1, 2, 3, 0, 4, 5)
    sources = column_bits if to_rows else [column_bits.index(bit) for bit in range(6)]
    return [*(5 - source for source in reversed(sources)), 6]


@gluon.jit
def _reorder(tile: gl.tensor, TO_ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    ORDER: gl.constexpr = _bit_order(LAYOUT.is_awq, TO_ROWS)
    return tile.reshape(2, 2, 2, 2, 2, 2, tile.shape[1]).permute(ORDER.value).reshape(tile.shape)


@gluon.jit
def in_column_order(tile: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """From `[rows of the operand, _]` to `[N, _]`. It moves nothing."""
    return _reorder(tile, False, LAYOUT)


@gluon.jit
def _pairs_like(operand: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """`[K / 2, N]`."""
    return in_column_order(operand, LAYOUT).reshape(WARPGROUP_N, operand.shape[1] // 2, 2).permute(1, 0, 2).split()[0]


@gluon.jit
def _unrepeated(like: gl.tensor, ROWS: gl.constexpr, COLUMNS: gl.constexpr, RUN: gl.constexpr) -> gl.tensor:
    """Like the tile from which `_repeat` makes `like`."""
    runs = like.reshape(ROWS * COLUMNS // RUN, like.numel // (ROWS * COLUMNS), RUN)
    return gl.zeros((runs.shape[0], RUN), gl.int32, gl.SliceLayout(1, runs.type.layout)).reshape(ROWS, COLUMNS)


@gluon.jit
def _repeat(tile: gl.tensor, like: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """Each run of so many elements as often as fills `like`. It moves nothing."""
    runs = like.reshape(tile.numel // RUN, like.numel // tile.numel, RUN)
    once = gl.convert_layout(tile.reshape(runs.shape[0], RUN), gl.SliceLayout(1, runs.type.layout), assert_trivial=True)
    repeated = gl.broadcast(once[:, None, :], runs)[0].reshape(like.shape)
    return gl.convert_layout(repeated, like.type.layout, assert_trivial=True)


@gluon.jit
def _index(like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout)).expand_dims(1 - AXIS)


@gluon.jit
def read_group(
    scales: gl.shared_memory_descriptor, zeros: gl.shared_memory_descriptor, operand: gl.tensor, LAYOUT: gl.constexpr
) -> Group:
    """In the threads that decode that operand."""
    SPANS: gl.constexpr = scales.shape[0]
    N: gl.constexpr = scales.shape[1]
    scale = scales.load(_unrepeated(_pairs_like(operand, LAYOUT), SPANS, N, N).type.layout)
    packed = _repeat(zeros.load(_unrepeated(scale, SPANS, N // 8, 1).type.layout), scale, 1)
    column = _index(scale, 1) & 7
    return Group((packed >> (awq_place(column) if LAYOUT.is_awq else 4 * column) & 15) + LAYOUT.zero_offset, scale)


@gluon.jit
def _read_words(words: gl.shared_memory_descriptor, like: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """The register that has each pair, and which of its four that is."""
    ROWS: gl.constexpr = words.shape[0]
    COLUMNS: gl.constexpr = words.shape[1]
    if LAYOUT.is_awq:
        both = _unrepeated(like, ROWS // 2, COLUMNS, 2)
        halves = words.load(gl.join(both, both).permute(0, 2, 1).reshape(ROWS, COLUMNS).type.layout)
        even, odd = halves.reshape(ROWS // 2, 2, COLUMNS).permute(0, 2, 1).split()
        packed = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [even, odd], gl.int32, True, 1)
        loaded, pair = _repeat(packed, like, 2), _index(like, 1) >> 1 & 3
    else:
        loaded = _repeat(words.load(_unrepeated(like, ROWS, COLUMNS, COLUMNS).type.layout), like, COLUMNS)
        pair = _index(like, 0) & 3
    return loaded, pair


@gluon.jit
def decode(words: gl.shared_memory_descriptor, group: Group, operand: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """The weights, in the shape and layout of `operand`."""
    like = _pairs_like(operand, LAYOUT)
    loaded, pair = _read_words(words, like, LAYOUT)
    zero, scale = _repeat(group.zero, like, WARPGROUP_N), _repeat(group.scale, like, WARPGROUP_N)
    # fp16's mantissa is long enough to take an odd pair where it lies, which saves a shift if one thread has both.
    if LAYOUT.is_awq and scale.dtype == gl.float16:
        pairs = dequantize_in_ptx(loaded >> (pair & 2) * 4, zero, scale, 4, (pair & 1) * 4)
    else:
        pairs = dequantize_in_ptx(pair_of(loaded, pair, 4, LAYOUT.shuffled), zero, scale, 4)
    by_n = split_halves(pairs, scale.dtype).permute(1, 0, 2).reshape(operand.shape)
    return gl.convert_layout(_reorder(by_n, True, LAYOUT), operand.type.layout, assert_trivial=True)
