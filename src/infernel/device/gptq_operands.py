"""The loaders of GPTQ's and AWQ's weights, as `operands` defines them.

They decode whole registers at a time, and only reshape and broadcast what they load, so the compiler can do the work
in the tensor cores' own layout. Everything is loaded in units of 32 bits or more, which it will fetch ahead.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.operands import (
    MAX_SPAN,
    Operand,
    Strides,
    Window,
    consecutive,
    gather_tile,
    load_tile,
    split_halves,
    strides_of,
    with_rows,
)
from infernel.runtime.formats import group_size_of
from infernel.runtime.symbols import gcd
from infernel.runtime.target import Feature, Target

# The bits of two numbers whose last place is 1, so that a code put into the mantissa is added to them.
BF16_128, FP16_1024 = tl.constexpr(0x4300), tl.constexpr(0x6400)


@dataclass(frozen=True)
class GroupQuantizedLayout:
    """Of GPTQ's and AWQ's weights. Strides have N as their rows."""

    k: int
    n: int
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


class GroupQuantized(NamedTuple):
    words: Any
    scales: Any
    zeros: Any
    groups: Any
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
    k = int(weight.shape[-2]) * 32 // int(bits)
    return _group_quantized(
        load_gptq, weight, scales, zeros, groups, group_size, k, bits, shuffled, zero_offset, target
    )


def awq_operand(
    weight: Tensor, scales: Tensor, zeros: Tensor, target: Target, group_size: int | None = None
) -> Operand:
    return _group_quantized(
        load_awq, weight, scales, zeros, None, group_size, int(weight.shape[-2]), 4, True, 0, target
    )


def _group_quantized(
    load: Any,
    weight: Tensor,
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor | None,
    group_size: int | None,
    k: int,
    bits: int,
    shuffled: bool,
    zero_offset: int,
    target: Target,
) -> Operand:
    group_count, n = map(int, scales.shape[-2:])
    size = 1 if groups is not None else group_size_of(group_count, k, group_size)
    span = MAX_SPAN if size == k and groups is None else gcd(size, MAX_SPAN)
    words, scale_strides, zero_strides = (strides_of(tensor, transposed=True) for tensor in (weight, scales, zeros))
    pairs = (
        scales.itemsize == 2
        and scale_strides.row == 1
        and not (scale_strides.matrix | scale_strides.column | scales.data_ptr() // 2) % 2
    )
    paired = Strides(scale_strides.matrix // 2, 1, scale_strides.column // 2) if pairs else None
    strides = words, scale_strides, paired, zero_strides, 0 if groups is None else groups.stride(0)
    layout = GroupQuantizedLayout(
        k, n, bits, shuffled, zero_offset, group_count, size, span, *strides, target.has(Feature.PTX)
    )
    arguments = GroupQuantized(weight, scales, zeros, groups, layout)
    return Operand(load, arguments, n, k, scales.dtype, bits, per_element=bits == 3 or span < 16, k_major=False)


@triton.jit
def _load_groups(
    weight: GroupQuantized, window: Window, start: tl.tensor, zero_place: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Integer zero points and scales, `[rows, runs of columns, 1]`. `zero_place` is each row's bit position."""
    LAYOUT: tl.constexpr = weight.layout
    DTYPE: tl.constexpr = weight.scales.dtype.element_ty
    # With a single run the compiler loses track of the layout, and goes through shared memory.
    SPAN: tl.constexpr = min(LAYOUT.span, BLOCK_K // 2)
    column = start + tl.arange(0, BLOCK_K // SPAN) * SPAN
    is_group = column < LAYOUT.k
    if weight.groups is None:
        group = column // LAYOUT.group_size
    else:
        group = tl.load(weight.groups + column * LAYOUT.groups_stride, is_group, 0)
        is_group &= (group >= 0) & (group < LAYOUT.group_count)
    if LAYOUT.paired_scales is None:
        scale = gather_tile(weight.scales, LAYOUT.scales, window, group, is_group)
    else:
        words = weight.scales.to(tl.pointer_type(tl.int32))
        pair = gather_tile(words, LAYOUT.paired_scales, with_rows(window, window.rows >> 1), group, is_group)
        scale = (pair >> ((window.rows & 1) * 16)[:, None]).to(tl.int16).to(DTYPE, bitcast=True)
    zero = gather_tile(weight.zeros, LAYOUT.zeros, with_rows(window, zero_place >> 5), group, is_group)
    zero = zero.to(tl.uint32, bitcast=True) >> (zero_place & 31).to(tl.uint32)[:, None]
    if LAYOUT.bits == 3:
        rest = gather_tile(weight.zeros, LAYOUT.zeros, with_rows(window, (zero_place + 2) >> 5), group, is_group)
        # Where the code does not straddle words, this lands above its three bits.
        zero |= (rest << tl.minimum(32 - (zero_place & 31), 3)[:, None]).to(tl.uint32, bitcast=True)
    zero = (zero & ((1 << LAYOUT.bits) - 1)).to(tl.int32) + LAYOUT.zero_offset
    return zero[:, :, None], scale[:, :, None]


@triton.jit
def _dequantize(codes: tl.tensor, zero: tl.tensor, scale: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """`(code - zero) * scale`. Both integers are read as mantissas, which is quicker than converting them."""
    ROWS: tl.constexpr = codes.shape[0]
    BLOCK_K: tl.constexpr = codes.shape[1]
    RUNS: tl.constexpr = scale.shape[1]
    CARRIER: tl.constexpr = tl.bfloat16 if scale.dtype == tl.bfloat16 and BITS < 8 else tl.float16
    UNIT: tl.constexpr = BF16_128 if tl.bfloat16 == CARRIER else FP16_1024
    biased = (codes | UNIT).to(tl.int16).to(CARRIER, bitcast=True).reshape(ROWS, RUNS, BLOCK_K // RUNS)
    centred = biased - (zero | UNIT).to(tl.int16).to(CARRIER, bitcast=True)
    return (centred.to(scale.dtype) * scale).reshape(ROWS, BLOCK_K)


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
def _three_bit_codes(weight: GroupQuantized, window: Window, column: tl.tensor) -> tl.tensor:
    """A bit at a time, as `packing` does it."""
    item = column % 32
    codes = tl.zeros((window.rows.shape[0], column.shape[0]), tl.int32)
    for bit in tl.static_range(3):
        if weight.layout.shuffled:
            place = tl.where(item < 30, item // 10 * 32 + item % 10 // 2 * 3 + bit, 32 * bit + 15) + item % 2 * 16
        else:
            place = 3 * item + bit
        word = column // 32 * 3 + place // 32
        words = gather_tile(weight.words, weight.layout.words, window, word, column < weight.layout.k)
        codes |= ((words >> (place % 32)[None, :]) & 1) << bit
    return codes


@triton.jit
def load_gptq(weight: GroupQuantized, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = weight.layout
    BITS: tl.constexpr = LAYOUT.bits
    ROWS: tl.constexpr = window.rows.shape[0]
    zero, scale = _load_groups(weight, window, start, window.rows * BITS, BLOCK_K)
    if BITS == 3:
        return _dequantize(_three_bit_codes(weight, window, start + tl.arange(0, BLOCK_K)), zero, scale, BITS)
    else:
        PER_WORD: tl.constexpr = 32 // BITS
        words = load_tile(
            weight.words, LAYOUT.words, window, start // PER_WORD, BLOCK_K // PER_WORD, LAYOUT.k // PER_WORD
        )
        pairs = pair_of(words[:, :, None], tl.arange(0, PER_WORD // 2)[None, None, :], BITS, LAYOUT.shuffled)
        return _dequantize_pairs(pairs.reshape(ROWS, BLOCK_K // 2), zero, scale, LAYOUT)


@triton.jit
def load_awq(weight: GroupQuantized, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = weight.layout
    ROWS: tl.constexpr = window.rows.shape[0]
    eights = consecutive(window.matrix, window.first // 8, LAYOUT.n // 8, ROWS // 8)
    shift = awq_place(tl.arange(0, 8))[None, :, None]
    zero, scale = _load_groups(weight, window, start, awq_place(window.rows), BLOCK_K)
    # The tensor cores want neighbours along K in one register. `dequantize_awq`, whose tiles are short, does not.
    if BLOCK_K >= 64:
        column = start + 2 * tl.arange(0, BLOCK_K // 2)
        even = gather_tile(weight.words, LAYOUT.words, eights, column, column < LAYOUT.k)[:, None, :] >> shift
        odd = gather_tile(weight.words, LAYOUT.words, eights, column + 1, column + 1 < LAYOUT.k)[:, None, :] >> shift
        return _dequantize_pairs(((even & 0xFFFF) | (odd << 16)).reshape(ROWS, BLOCK_K // 2), zero, scale, LAYOUT)
    else:
        words = load_tile(weight.words, LAYOUT.words, eights, start, BLOCK_K, LAYOUT.k)
        return _dequantize(((words[:, None, :] >> shift) & 15).reshape(ROWS, BLOCK_K), zero, scale, 4)


@triton.jit
def awq_place(row: tl.tensor) -> tl.tensor:
    return (row >> 3) * 32 + (row & 6) * 2 + (row & 1) * 16
