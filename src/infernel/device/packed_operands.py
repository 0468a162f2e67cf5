"""Loaders, as `tile_device` defines them, for weights of less than 8 bits and for GPTQ's 8.

They decode whole registers at a time, and only reshape and broadcast what they load, so the compiler can do the work
in the tensor cores' own layout. Everything is loaded in units of 32 bits or more, which it will fetch ahead.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.fp8 import Fp8Format, fp8_format, from_fp8
from infernel.device.nvfp4 import decode_e2m1, scale_word_offsets
from infernel.device.operands import (
    Operand,
    Strides,
    Window,
    consecutive,
    gather_tile,
    load_tile,
    split_halves,
    strides_of,
)
from infernel.runtime.formats import group_size_of
from infernel.runtime.plan import Reinterpreted
from infernel.runtime.symbols import gcd
from infernel.runtime.target import Feature, Target

# The longest run of columns that is worth knowing to share a scale.
MAX_SPAN = 1024
# Makes up for the factor that two NVFP4 operands are loaded with. Applying it to each weight would slow the loop.
NVFP4_GAIN = 2.0**28
# The bits of two numbers whose last place is 1, so that a code put into the mantissa is added to them.
BF16_128, FP16_1024 = tl.constexpr(0x4300), tl.constexpr(0x6400)


@dataclass(frozen=True)
class GroupedLayout:
    """Of GPTQ's and AWQ's weights. Strides have the output features as rows."""

    depth: int
    features: int
    bits: int
    shuffled: bool
    zero_offset: int
    group_count: int
    group_size: int
    span: int
    """Aligned runs of this many columns, a power of two, lie in one group."""
    words: Strides
    scales: Strides
    paired_scales: Strides | None
    """Of the scales as 32-bit words, if they can be read so."""
    zeros: Strides
    groups_stride: int
    has_ptx: bool
    """Whether inline PTX for pairs of 16-bit floats can be used."""


class Grouped(NamedTuple):
    words: Any
    scales: Any
    zeros: Any
    groups: Any
    layout: Any


@dataclass(frozen=True)
class Nvfp4Layout:
    depth: int
    codes: Strides
    scale_words_per_matrix: int
    fp8: Fp8Format | None
    has_ptx: bool


class Nvfp4(NamedTuple):
    codes: Any
    scale_words: Any
    layout: Any


@dataclass(frozen=True)
class QserveLayout:
    depth: int
    features: int
    group_size: int
    span: int
    words: Strides
    """Its rows are bands of 32 features."""
    groups: Strides


class Qserve(NamedTuple):
    words: Any
    scale_words: Any
    zero_words: Any
    layout: Any


def gptq_operand(
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor | None,
    bits: int,
    shuffled: bool,
    zero_offset: int,
    target: Target,
    group_size: int | None = None,
) -> Operand:
    depth = weight.shape[-2] * 32 // bits
    return _grouped(load_gptq, weight, scales, zeros, groups, group_size, depth, bits, shuffled, zero_offset, target)


def awq_operand(
    weight: Tensor, scales: Tensor, zeros: Tensor, target: Target, group_size: int | None = None
) -> Operand:
    return _grouped(load_awq, weight, scales, zeros, None, group_size, weight.shape[-2], 4, True, 0, target)


def _grouped(
    load: Any,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor | None,
    group_size: int | None,
    depth: int,
    bits: int,
    shuffled: bool,
    zero_offset: int,
    target: Target,
) -> Operand:
    group_count, features = scales.shape[-2:]
    size = 1 if groups is not None else group_size_of(group_count, depth, group_size)
    span = MAX_SPAN if size == depth and groups is None else gcd(size, MAX_SPAN)
    words, steps, zero_steps = (strides_of(tensor, transposed=True) for tensor in (weight, scales, zeros))
    pairs = scales.itemsize == 2 and steps.row == 1 and not (steps.matrix | steps.column | scales.data_ptr() // 2) % 2
    paired = Strides(steps.matrix // 2, 1, steps.column // 2) if pairs else None
    strides = words, steps, paired, zero_steps, 0 if groups is None else groups.stride(0)
    layout = GroupedLayout(
        depth, features, bits, shuffled, zero_offset, group_count, size, span, *strides, target.has(Feature.PTX)
    )
    arguments = Grouped(weight, scales, zeros, groups, layout)
    return Operand(
        load, arguments, features, depth, scales.dtype, bits, per_element=bits == 3 or span < 16, by_feature=False
    )


def nvfp4_operand(codes: Tensor, scales: Tensor, target: Target) -> Operand:
    rows, depth = codes.shape[-2], 2 * codes.shape[-1]
    steps = strides_of(codes)
    as_words = steps.column == 1 and not (steps.matrix | steps.row | codes.data_ptr()) % 4
    strides = Strides(steps.matrix // 4, steps.row // 4, 1) if as_words else steps
    layout = Nvfp4Layout(
        depth, strides, strides_of(scales).matrix // 4, fp8_format(scales.dtype, target), target.has(Feature.PTX)
    )
    pointer = Reinterpreted(codes, torch.int32) if as_words else codes
    return Operand(
        load_nvfp4, Nvfp4(pointer, Reinterpreted(scales, torch.int32), layout), rows, depth, torch.float16, 4
    )


def qserve_operand(weight: Tensor, scales: Tensor | None, zeros: Tensor | None, group_size: int | None) -> Operand:
    features, depth = weight.shape[-2], 2 * weight.shape[-1]
    groups = 1 if scales is None else scales.shape[-2]
    strides = Strides(features * depth // 8, 4 * depth, 1), Strides(groups * features // 4, 1, features // 4)
    size = group_size_of(groups, depth, group_size)
    layout = QserveLayout(depth, features, size, gcd(size, MAX_SPAN), *strides)
    pointers = (None if tensor is None else Reinterpreted(tensor, torch.int32) for tensor in (weight, scales, zeros))
    return Operand(
        load_qserve, Qserve(next(pointers), next(pointers), next(pointers), layout), features, depth, torch.int8, 4
    )


@triton.jit
def _with_rows(window: Window, rows: tl.tensor) -> Window:
    return Window(window.matrix, rows, window.is_row, window.first)


@triton.jit
def _load_groups(
    weight: Grouped, window: Window, start: tl.tensor, zero_place: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:
    """Integer zero points and scales, `[rows, runs of columns, 1]`. `zero_place` is each row's bit position."""
    LAYOUT: tl.constexpr = weight.layout
    DTYPE: tl.constexpr = weight.scales.dtype.element_ty
    # With a single run the compiler loses track of the layout, and goes through shared memory.
    SPAN: tl.constexpr = min(LAYOUT.span, STEP // 2)
    column = start + tl.arange(0, STEP // SPAN) * SPAN
    is_group = column < LAYOUT.depth
    if weight.groups is None:
        group = column // LAYOUT.group_size
    else:
        group = tl.load(weight.groups + column * LAYOUT.groups_stride, is_group, 0)
        is_group &= (group >= 0) & (group < LAYOUT.group_count)
    if LAYOUT.paired_scales is None:
        scale = gather_tile(weight.scales, LAYOUT.scales, window, group, is_group)
    else:
        words = weight.scales.to(tl.pointer_type(tl.int32))
        pair = gather_tile(words, LAYOUT.paired_scales, _with_rows(window, window.rows >> 1), group, is_group)
        scale = (pair >> ((window.rows & 1) * 16)[:, None]).to(tl.int16).to(DTYPE, bitcast=True)
    zero = gather_tile(weight.zeros, LAYOUT.zeros, _with_rows(window, zero_place >> 5), group, is_group)
    zero = zero.to(tl.uint32, bitcast=True) >> (zero_place & 31).to(tl.uint32)[:, None]
    if LAYOUT.bits == 3:
        rest = gather_tile(weight.zeros, LAYOUT.zeros, _with_rows(window, (zero_place + 2) >> 5), group, is_group)
        # Where the code does not straddle words, this lands above its three bits.
        zero |= (rest << tl.minimum(32 - (zero_place & 31), 3)[:, None]).to(tl.uint32, bitcast=True)
    zero = (zero & ((1 << LAYOUT.bits) - 1)).to(tl.int32) + LAYOUT.zero_offset
    return zero[:, :, None], scale[:, :, None]


@triton.jit
def _dequantize(codes: tl.tensor, zero: tl.tensor, scale: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`(code - zero) * scale`. Both integers are read as mantissas, which is quicker than converting them."""
    ROWS: tl.constexpr = codes.shape[0]
    STEP: tl.constexpr = codes.shape[1]
    RUNS: tl.constexpr = scale.shape[1]
    CARRIER: tl.constexpr = tl.bfloat16 if scale.dtype == tl.bfloat16 and BITS < 8 else tl.float16
    UNIT: tl.constexpr = BF16_128 if tl.bfloat16 == CARRIER else FP16_1024
    biased = (codes | UNIT).to(tl.int16).to(CARRIER, bitcast=True).reshape(ROWS, RUNS, STEP // RUNS)
    centred = biased - (zero | UNIT).to(tl.int16).to(CARRIER, bitcast=True)
    return (centred.to(scale.dtype) * scale).reshape(ROWS, STEP)


@triton.jit
def _dequantize_pairs(pairs: tl.tensor, zero: tl.tensor, scale: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """The same for words that each have two neighbouring codes in the low bits of their halves."""
    BITS: tl.constexpr = LAYOUT.bits
    FITS: tl.constexpr = scale.dtype == tl.float16 or (scale.dtype == tl.bfloat16 and BITS < 8)
    if LAYOUT.has_ptx and LAYOUT.span > 1 and FITS:
        runs = pairs.reshape(pairs.shape[0], scale.shape[1], pairs.shape[1] // scale.shape[1])
        values = split_halves(dequantize_in_ptx(runs, zero, scale, BITS), scale.dtype)
        return values.reshape(pairs.shape[0], 2 * pairs.shape[1])
    else:
        codes = split_halves(pairs & (((1 << BITS) - 1) * 0x10001), tl.int16)
        return _dequantize(codes.reshape(pairs.shape[0], 2 * pairs.shape[1]), zero, scale, BITS)


@triton.jit
def dequantize_in_ptx(
    pairs: tl.tensor, zero: tl.tensor, scale: tl.tensor, BITS: tl.constexpr, place: tl.tensor = 0
) -> tl.tensor:
    """Words of two weights, in three instructions each. Left to itself, the compiler takes twice as many.

    In fp16 the codes may lie `place` bits up.
    """
    unit = BF16_128 if scale.dtype == tl.bfloat16 else FP16_1024 - (place << 10)
    mask = (((1 << BITS) - 1) << place) * 0x10001
    # Before Hopper, bf16 has no instruction but the fused multiply-add.
    ARITHMETIC: tl.constexpr = (
        "mov.b32 k, 0xBF80BF80; fma.rn.bf16x2 t, $2, k, t; mov.b32 k, 0x80008000; fma.rn.bf16x2 $0, t, $3, k;"
        if scale.dtype == tl.bfloat16
        else "sub.rn.f16x2 t, t, $2; mul.rn.f16x2 $0, t, $3;"
    )
    scales = scale.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
    return tl.inline_asm_elementwise(
        "{.reg .b32 t, k; lop3.b32 t, $1, $4, $5, 0xEA; " + ARITHMETIC + "}",
        "=r,r,r,r,r,r",
        [pairs, (zero << place | unit) * 0x10001, scales, mask, unit * 0x10001],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def pair_of(words: tl.tensor, pair: tl.tensor, BITS: tl.constexpr, SHUFFLED: tl.constexpr) -> tl.tensor:
    """Brings the `pair`-th two codes of GPTQ's words to the low bits of their halves."""
    if SHUFFLED and BITS != 8:
        return words >> (pair * BITS)
    else:
        codes = (words >> (pair * (2 * BITS))) & ((1 << (2 * BITS)) - 1)
        return codes | codes << (16 - BITS)


@triton.jit
def _three_bit_codes(weight: Grouped, window: Window, column: tl.tensor) -> tl.tensor:
    """A bit at a time, as `packing` does it."""
    item = column % 32
    codes = tl.zeros((window.rows.shape[0], column.shape[0]), tl.int32)
    for bit in tl.static_range(3):
        if weight.layout.shuffled:
            place = tl.where(item < 30, item // 10 * 32 + item % 10 // 2 * 3 + bit, 32 * bit + 15) + item % 2 * 16
        else:
            place = 3 * item + bit
        word = column // 32 * 3 + place // 32
        words = gather_tile(weight.words, weight.layout.words, window, word, column < weight.layout.depth)
        codes |= ((words >> (place % 32)[None, :]) & 1) << bit
    return codes


@triton.jit
def load_gptq(weight: Grouped, window: Window, start: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = weight.layout
    BITS: tl.constexpr = LAYOUT.bits
    ROWS: tl.constexpr = window.rows.shape[0]
    zero, scale = _load_groups(weight, window, start, window.rows * BITS, STEP)
    if BITS == 3:
        return _dequantize(_three_bit_codes(weight, window, start + tl.arange(0, STEP)), zero, scale, BITS)
    else:
        PER_WORD: tl.constexpr = 32 // BITS
        words = load_tile(
            weight.words, LAYOUT.words, window, start // PER_WORD, STEP // PER_WORD, LAYOUT.depth // PER_WORD
        )
        pairs = pair_of(words[:, :, None], tl.arange(0, PER_WORD // 2)[None, None, :], BITS, LAYOUT.shuffled)
        return _dequantize_pairs(pairs.reshape(ROWS, STEP // 2), zero, scale, LAYOUT)


@triton.jit
def load_awq(weight: Grouped, window: Window, start: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = weight.layout
    ROWS: tl.constexpr = window.rows.shape[0]
    eights = consecutive(window.matrix, window.first // 8, LAYOUT.features // 8, ROWS // 8)
    shift = _awq_place(tl.arange(0, 8))[None, :, None]
    zero, scale = _load_groups(weight, window, start, _awq_place(window.rows), STEP)
    # The tensor cores want neighbours along K in one register. `dequantize_awq`, whose tiles are short, does not.
    if STEP >= 64:
        column = start + 2 * tl.arange(0, STEP // 2)
        even = gather_tile(weight.words, LAYOUT.words, eights, column, column < LAYOUT.depth)[:, None, :] >> shift
        odd = (
            gather_tile(weight.words, LAYOUT.words, eights, column + 1, column + 1 < LAYOUT.depth)[:, None, :] >> shift
        )
        return _dequantize_pairs(((even & 0xFFFF) | (odd << 16)).reshape(ROWS, STEP // 2), zero, scale, LAYOUT)
    else:
        words = load_tile(weight.words, LAYOUT.words, eights, start, STEP, LAYOUT.depth)
        return _dequantize(((words[:, None, :] >> shift) & 15).reshape(ROWS, STEP), zero, scale, 4)


@triton.jit
def _awq_place(feature: tl.tensor) -> tl.tensor:
    return (feature >> 3) * 32 + (feature & 6) * 2 + (feature & 1) * 16


@triton.jit
def load_nvfp4(matrix: Nvfp4, window: Window, start: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return load_nvfp4_rows(matrix, window, window.rows, start, STEP)


@triton.jit
def load_nvfp4_rows(
    matrix: Nvfp4, window: Window, scale_rows: tl.tensor, start: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """The values times 2 ** -14, which fp16 still holds exactly, with the block scales of `scale_rows`."""
    LAYOUT: tl.constexpr = matrix.layout
    ROWS: tl.constexpr = window.rows.shape[0]
    if matrix.codes.dtype.element_ty == tl.int32:
        fours = load_tile(matrix.codes, LAYOUT.codes, window, start // 8, STEP // 8, LAYOUT.depth // 8)
        packed = byte_of(fours[:, :, None], tl.arange(0, 4)[None, None, :], LAYOUT.has_ptx)
    else:
        packed = load_tile(matrix.codes, LAYOUT.codes, window, start // 2, STEP // 2, LAYOUT.depth // 2)
    values = split_halves(decode_e2m1(packed), tl.float16).reshape(ROWS, STEP // 16, 16)
    word = start // 64 + tl.arange(0, STEP // 64)
    origin = matrix.scale_words + tl.cast(window.matrix, tl.int64) * LAYOUT.scale_words_per_matrix
    mask = window.is_row[:, None] & (word * 64 < LAYOUT.depth)[None, :]
    words = tl.load(origin + scale_word_offsets(scale_rows, word, LAYOUT.depth), mask, 0)
    scales = _split_bytes(words).to(tl.uint8, bitcast=True).reshape(ROWS, STEP // 16)
    if LAYOUT.depth % 64 != 0:
        # The padding may be NaN.
        scales = tl.where((start + tl.arange(0, STEP // 16) * 16 < LAYOUT.depth)[None, :], scales, 0)
    return (values * from_fp8(scales, LAYOUT.fp8)[:, :, None]).reshape(ROWS, STEP)


@triton.jit
def byte_of(words: tl.tensor, index: tl.tensor, HAS_PTX: tl.constexpr) -> tl.tensor:
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [words, index + 0x4440], tl.int32, True, 1
        )
    else:
        return (words >> 8 * index) & 255


@triton.jit
def _split_bytes(words: tl.tensor) -> tl.tensor:
    """int8, in memory order along two new last axes."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    return tl.join(even, tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))


@triton.jit
def load_qserve(weight: Qserve, window: Window, start: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """int8. A thread's 16 stored bytes are just what the tensor cores want from that thread."""
    LAYOUT: tl.constexpr = weight.layout
    ROWS: tl.constexpr = window.rows.shape[0]
    bands = consecutive(window.matrix, window.first // 32, LAYOUT.features // 32, ROWS // 32)
    words = load_tile(weight.words, LAYOUT.words, bands, 4 * start, 4 * STEP, 4 * LAYOUT.depth)
    words = (
        words.reshape(ROWS // 32, STEP // 32, 8, 4, 2, 2).permute(0, 5, 2, 1, 4, 3).reshape(ROWS // 32, 16, STEP // 4)
    )
    codes = (words[:, None, :, :] >> (4 * tl.arange(0, 2))[None, :, None, None]).reshape(ROWS, STEP // 4)
    if weight.scale_words is None:
        codes &= 0x0F0F0F0F
    else:
        SPAN: tl.constexpr = min(LAYOUT.span, STEP // 2)
        column = start + tl.arange(0, STEP // SPAN) * SPAN
        group, is_group = column // LAYOUT.group_size, column < LAYOUT.depth
        fours = _with_rows(window, (window.rows >> 5) * 8 + (window.rows & 7))
        shift = (window.rows & 24)[:, None]
        scale = ((gather_tile(weight.scale_words, LAYOUT.groups, fours, group, is_group) >> shift) & 255)[:, :, None]
        zero = ((gather_tile(weight.zero_words, LAYOUT.groups, fours, group, is_group) >> shift) & 255)[:, :, None]
        codes = codes.reshape(ROWS, STEP // SPAN, SPAN // 4)
        # Two bytes at a time, so that each wraps without carrying into its neighbour.
        even = (codes & 0x000F000F) * scale + zero * 0x10001
        odd = ((codes >> 8) & 0x000F000F) * scale + zero * 0x10001
        codes = ((even & 0x00FF00FF) | ((odd & 0x00FF00FF) << 8)).reshape(ROWS, STEP // 4)
    return _split_bytes(codes).reshape(ROWS, STEP)
