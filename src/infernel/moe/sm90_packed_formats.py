"""The 4-bit formats of Hopper's GEMM for pairs, in Gluon. Each is a `Format`: where its codes lie, and four functions.

A *chunk* is 64 columns of K, and a row's scales for it travel in one word.

- `load_scales(scales, expert, row, chunk, mask)` starts the loads for those words.
- `prefetch_scales(scales, expert, row)` brings later ones into L2.
- `pack_scales(scales, loaded, row)` makes the words of what was loaded, a while later.
- `decode(scales, words, packed, PERMUTED)` turns a chunk of 32 rows into pairs of 16-bit floats, laid out as `PAIRS`.

WGMMA wants each of four threads to have one pair of every eight columns, so all four read every word. If PERMUTED, a
thread instead takes every fourth word whole, and the columns of x are put in that order.
"""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.device.gptq_operands import dequantize_in_ptx
from infernel.device.operands import Strides, strides_of
from infernel.device.pdl import prefetch
from infernel.device.pipeline import tma_descriptor
from infernel.moe.weights import ExpertWeights
from infernel.runtime.formats import MXFP4_BLOCK, group_size_of
from infernel.runtime.plan import Reinterpreted, TmaDescriptor, in_aligned_rows

CHUNK, SIDE_N = gl.constexpr(64), gl.constexpr(32)
PAIRS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 0, 1, 0], [0, 0, 2, 0], [0, 1, 0, 0]],
        [[0, 0, 0, 1], [0, 0, 0, 2], [1, 0, 0, 0], [2, 0, 0, 0], [4, 0, 0, 0]],
        [[8, 0, 0, 0], [16, 0, 0, 0]],
        [],
        [32, 2, 4, 4],
    )
)
"""Of `[N, halves of a chunk, registers, threads]`."""
WORDS = gl.constexpr(gl.SliceLayout(2, PAIRS))
ROWS = gl.constexpr(gl.SliceLayout(1, gl.SliceLayout(2, WORDS)))


@dataclass(frozen=True, kw_only=True)
class Format:
    codes: TmaDescriptor
    box_n: int
    """The rows of the weight in one of its boxes."""
    k_major: bool
    row_stride: int
    """Of the codes, if K-major."""
    scales: tuple[Any, ...]
    load_scales: Any
    prefetch_scales: Any
    pack_scales: Any
    decode: Any


@dataclass(frozen=True, kw_only=True)
class Mxfp4Layout:
    blocks: int
    strides: Strides


class Mxfp4Scales(NamedTuple):
    exponents: Any
    """Two at a time, if they can be read so."""
    layout: Any


@dataclass(frozen=True, kw_only=True)
class GptqLayout:
    groups: int
    chunks_per_group: int
    scales: Strides
    zeros: Strides


class GptqScales(NamedTuple):
    scales: Any
    zeros: Any
    layout: Any


@gluon.jit
def _pointers(matrix: gl.tensor, STRIDES: gl.constexpr, expert: gl.tensor, row: gl.tensor, column: gl.tensor) -> Any:
    return matrix + expert.to(gl.int64) * STRIDES.matrix + (row * STRIDES.row + column * STRIDES.column)


@gluon.jit
def _along(AXIS: gl.constexpr) -> gl.tensor:
    """The indices along the last axis of `WORDS`, or its middle one."""
    if AXIS == 2:
        return gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(0, WORDS)))[None, :][None, :, :]
    else:
        return gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(2, WORDS)))[None, :][:, :, None]


@gluon.jit
def _registers() -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, gl.SliceLayout(3, PAIRS)))
    return gl.arange(0, 4, LAYOUT)[None, :][None, :, :][:, :, :, None]


@gluon.jit
def _permute_bytes(low: gl.tensor, high: gl.tensor, selector: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], gl.int32, True, 1)


@gluon.jit
def _load_mxfp4_scales(
    scales: Mxfp4Scales, expert: gl.tensor, row: gl.tensor, chunk: gl.tensor, mask: gl.tensor
) -> gl.tensor:
    LAYOUT: gl.constexpr = scales.layout
    if scales.exponents.dtype.element_ty == gl.int16:
        return gl.load(_pointers(scales.exponents, LAYOUT.strides, expert, row, chunk), mask, 0)
    else:
        first = _pointers(scales.exponents, LAYOUT.strides, expert, row, 2 * chunk)
        second = gl.load(first + LAYOUT.strides.column, mask & (2 * chunk + 1 < LAYOUT.blocks), 0)
        return gl.join(gl.load(first, mask, 0), second)


@gluon.jit
def _prefetch_mxfp4_scales(scales: Mxfp4Scales, expert: gl.tensor, row: gl.tensor) -> None:
    LAYOUT: gl.constexpr = scales.layout
    COUNT: gl.constexpr = LAYOUT.blocks * 8 // scales.exponents.dtype.element_ty.primitive_bitwidth
    prefetch(_pointers(scales.exponents, LAYOUT.strides, expert, row, COUNT // 2))


@gluon.jit
def _pack_mxfp4_scales(scales: Mxfp4Scales, loaded: gl.tensor, row: gl.tensor) -> gl.tensor:
    """Both as bf16, in which 2 ** -127 is subnormal."""
    if loaded.dtype != gl.int16:
        first, second = loaded.split()
        loaded = first.to(gl.int16) | second.to(gl.int16) << 8
    return gl.inline_asm_elementwise(
        "{.reg .b32 t, k; cvt.u32.u16 t, $1; prmt.b32 t, t, 0, 0x4140; shl.b32 t, t, 7;"
        " mov.b32 k, 0x400040; max.u16x2 $0, t, k;}",
        "=r,h",
        [loaded],
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _decode_mxfp4(scales: Mxfp4Scales, words: gl.tensor, packed: gl.tensor, PERMUTED: gl.constexpr) -> gl.tensor:
    """A code's bits, laid into a bf16, are its value times 2 ** -126. One factor could not hold that and the scale.

    A byte's two magnitudes and two signs go to the low half of a word, where one multiplication moves all four home.
    """
    if PERMUTED:
        own = gl.convert_layout(words.reshape(SIDE_N, 2, 4), WORDS, assert_trivial=True)
    else:
        even, odd = words.reshape(SIDE_N, 2, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        selector = 0x40 + 0x11 * _along(2)
        low = _permute_bytes(_in_every_thread(first), _in_every_thread(second), selector)
        high = _permute_bytes(_in_every_thread(third), _in_every_thread(fourth), selector)
        own = _permute_bytes(low, high, 0x5410)
    magnitudes, signs = (own & 0x77777777)[:, :, None, :], (own >> 2 & 0x22222222)[:, :, None, :]
    scale = (packed[:, None][:, :, None] >> 16 * _along(1)).to(gl.int16)[:, :, None, :]
    # A selector of 8 spreads a magnitude's top bit, which is 0.
    return gl.inline_asm_elementwise(
        "{.reg .b32 t, k; prmt.b32 t, $1, $2, $3; mul.lo.u32 t, t, 0x40040; and.b32 t, t, 0x81C081C0;"
        " mov.b32 k, 0x7E807E80; mul.rn.bf16x2 t, t, k; mov.b32 k, {$4, $4}; mul.rn.bf16x2 $0, t, k;}",
        "=r,r,r,r,h",
        [magnitudes, signs, 0x8840 + 0x11 * _registers(), scale],
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _in_every_thread(words: gl.tensor) -> gl.tensor:
    return gl.convert_layout(words, gl.SliceLayout(2, WORDS), assert_trivial=True)[:, :, None]


@gluon.jit
def _load_gptq_scales(
    scales: GptqScales, expert: gl.tensor, row: gl.tensor, chunk: gl.tensor, mask: gl.tensor
) -> gl.tensor:
    LAYOUT: gl.constexpr = scales.layout
    group = chunk // LAYOUT.chunks_per_group
    scale = gl.load(_pointers(scales.scales, LAYOUT.scales, expert, row, group), mask, 0)
    zeros = gl.load(_pointers(scales.zeros, LAYOUT.zeros, expert, row >> 3, group), mask, 0)
    return scale, zeros


@gluon.jit
def _prefetch_gptq_scales(scales: GptqScales, expert: gl.tensor, row: gl.tensor) -> None:
    LAYOUT: gl.constexpr = scales.layout
    group = row % SIDE_N * LAYOUT.groups // SIDE_N
    prefetch(_pointers(scales.scales, LAYOUT.scales, expert, row, group))
    prefetch(_pointers(scales.zeros, LAYOUT.zeros, expert, row >> 3, group))


@gluon.jit
def _pack_gptq_scales(scales: GptqScales, loaded: gl.tuple, row: gl.tensor) -> gl.tensor:
    scale, zeros = loaded
    return scale.to(gl.uint16, bitcast=True).to(gl.int32) | (zeros >> (row & 7) * 4 & 15) << 16


@gluon.jit
def _decode_gptq(scales: GptqScales, words: gl.tensor, packed: gl.tensor, PERMUTED: gl.constexpr) -> gl.tensor:
    gl.static_assert(PERMUTED)
    own = gl.convert_layout(words.reshape(SIDE_N, 2, 4), WORDS, assert_trivial=True)
    pairs = own[:, :, None, :] >> 4 * _registers()
    both = packed[:, None][:, :, None][:, :, None, :]
    return dequantize_in_ptx(pairs, both >> 16, both.to(gl.int16).to(scales.scales.dtype.element_ty, bitcast=True), 4)


def _group_size(weights: ExpertWeights) -> int:
    assert weights.scales is not None
    return group_size_of(int(weights.scales.shape[1]), int(weights.k), weights.group_size)


def declines_format(weights: ExpertWeights, interleaved: bool) -> str | None:
    codes = weights.values
    if not (weights.is_mxfp4 or weights.is_packed):
        return "weight does not have 4 bits"
    if weights.is_packed and interleaved:
        return "the rows of an int4 weight are interleaved"
    if weights.is_packed and (weights.k % CHUNK.value or _group_size(weights) % CHUNK.value):
        return f"weight's K or group_size is not a multiple of {CHUNK.value}"
    if not (codes.is_contiguous() and in_aligned_rows(codes.itemsize, codes)):
        return "weight is not contiguous and aligned to 16 bytes"
    for tensor in weights.scales, weights.zeros:
        if tensor is not None and max(tensor.stride(axis) * tensor.shape[axis] for axis in (1, 2)) >= 2**30:
            return "an expert's scales are too far apart for 32-bit offsets"
    return None if codes.shape[0] * codes.shape[1] < 2**31 else "weight has too many rows for TMA"


def format_of(weights: ExpertWeights, side_n: int, block_k: int, interleaved: bool) -> Format:
    codes, scales, zeros = weights.values, weights.scales, weights.zeros
    experts, n, k = int(codes.shape[0]), int(weights.n), int(weights.k)
    assert scales is not None
    if zeros is not None:
        layout = GptqLayout(
            groups=int(scales.shape[1]),
            chunks_per_group=_group_size(weights) // CHUNK.value,
            scales=strides_of(scales, transposed=True),
            zeros=strides_of(zeros, transposed=True),
        )
        return Format(
            codes=tma_descriptor(codes, (experts * k // 8, n), n, (block_k // 8, SIDE_N.value)),
            box_n=SIDE_N.value,
            k_major=False,
            row_stride=0,
            scales=GptqScales(scales, zeros, layout),
            load_scales=_load_gptq_scales,
            prefetch_scales=_prefetch_gptq_scales,
            pack_scales=_pack_gptq_scales,
            decode=_decode_gptq,
        )
    steps, blocks = strides_of(scales), k // MXFP4_BLOCK
    in_pairs = steps.column == 1 and not (steps.matrix | steps.row | blocks | scales.data_ptr()) % 2
    strides = Strides(steps.matrix // 2, steps.row // 2, 1) if in_pairs else steps
    # With two rows as one, a box has only the gate's or only those of `up`.
    box_n = gcd(side_n, 256)
    row_bytes = k if interleaved else k // 2
    return Format(
        codes=tma_descriptor(codes, (experts * n * k // 2 // row_bytes, row_bytes), row_bytes, (box_n, block_k // 2)),
        box_n=box_n,
        k_major=True,
        row_stride=k // 2,
        scales=Mxfp4Scales(
            Reinterpreted(scales, torch.int16) if in_pairs else scales,
            Mxfp4Layout(blocks=blocks, strides=strides),
        ),
        load_scales=_load_mxfp4_scales,
        prefetch_scales=_prefetch_mxfp4_scales,
        pack_scales=_pack_mxfp4_scales,
        decode=_decode_mxfp4,
    )
