"""Hopper's GEMM for an NVFP4 weight and an M of at most 16, in Gluon.

One load brings a thread 32 neighbouring codes of a row. The tensor cores take them as four runs of 8, so the columns
of x are read in the same order.
"""

from dataclasses import dataclass

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.device.fp8 import Fp8Format, from_fp8
from infernel.device.nvfp4 import decode_e2m1, scale_word_offset
from infernel.device.nvfp4_operands import byte_of
from infernel.device.operands import split_halves
from infernel.device.pdl import await_inputs, prefetch
from infernel.gemm.epilogue_device import Epilogue
from infernel.gemm.lowering import Gemm, lower
from infernel.gemm.sm90_small_m_device import (
    BLOCK_K,
    BLOCK_N,
    SmallMConfig,
    configure_small_m,
    declines_m,
    indices,
    plan_small_m,
    reduce_and_store,
    small_m_mainloop,
    x_indices,
)
from infernel.runtime.plan import Plan, Reinterpreted, in_aligned_rows
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant


@dataclass(frozen=True, kw_only=True)
class Layout:
    k: int
    steps: int
    word_stride: int
    out_stride: int
    fp8: Fp8Format


@gluon.constexpr_function
def _words_layout(warps: int) -> gl.DistributedLinearLayout:
    """Of `[warps, quarters of a step, N, words of a quarter]`."""
    registers = [[0, 0, 0, 1], [0, 0, 0, 2], [0, 0, 1, 0], [0, 0, 2, 0]]
    lanes = [[0, 1, 0, 0], [0, 2, 0, 0], [0, 0, 4, 0], [0, 0, 8, 0], [0, 0, 16, 0]]
    by_warp = [[1 << bit, 0, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [warps, 4, 32, 4])


@gluon.jit
def _pointers(weight: gl.tuple, first: gl.tensor, WARPS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """To the first word and the two scales of each quarter, of a step for each warp; and whether that step exists."""
    codes, scale_pairs = weight
    warp, quarter, lane = indices(WARPS, 4, BLOCK_N, gl.SliceLayout(3, _words_layout(WARPS)))
    step, row = first + warp, gl.program_id(0) * BLOCK_N + lane
    words = codes + row.to(gl.int64) * LAYOUT.word_stride + (step * 4 + quarter) * 4
    scales = scale_pairs + 2 * scale_word_offset(row, 2 * step + quarter // 2, LAYOUT.k) + quarter % 2
    return words, scales, step < LAYOUT.steps


@gluon.jit
def _load(weight: gl.tuple, first: gl.tensor, WARPS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    words, scales, used = _pointers(weight, first, WARPS, LAYOUT)
    word = indices(4, BLOCK_N, 4, gl.SliceLayout(0, _words_layout(WARPS)))[2][None, :, :, :]
    return gl.load(words[:, :, :, None] + word, used[:, :, :, None], 0, cache_modifier=".cg"), gl.load(scales, used, 0)


@gluon.jit
def _decode_half(words: gl.tensor, scale: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """Two bytes of each word, along two new axes."""
    first, second = decode_e2m1(byte_of(words, FIRST, True)), decode_e2m1(byte_of(words, FIRST + 1, True))
    both = gl.join(scale, scale)
    return gl.join(split_halves(first, gl.float16) * both, split_halves(second, gl.float16) * both)


@gluon.jit
def _decode(loaded: gl.tuple, WARPS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The values times 2 ** -14, as `load_nvfp4` gives them."""
    words, scales = loaded
    word = indices(4, BLOCK_N, 4, gl.SliceLayout(0, _words_layout(WARPS)))[2][None, :, :, :]
    scale = from_fp8((scales[:, :, :, None] >> word // 2 * 8).to(gl.uint8), LAYOUT.fp8)
    values = gl.join(_decode_half(words, scale, 0), _decode_half(words, scale, 2))
    # From warp, quarter, N in two parts, word, and a code's place in its word from the lowest bit up.
    return values.reshape(WARPS, 4, 8, 4, 4, 2, 2, 2).permute(0, 3, 2, 4, 1, 7, 6, 5).reshape(WARPS, BLOCK_N, BLOCK_K)


@gluon.jit(do_not_specialize=["m"])
def sm90_nvfp4_small_m_kernel(
    x: gl.tensor,
    words: gl.tensor,
    scale_pairs: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    m: gl.int32,
    BLOCK_M: gl.constexpr,
    WARPS: gl.constexpr,
    LAYOUT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program computes 32 columns of the result, from an x that is decoded already. Memory latency limits it."""
    weight = words, scale_pairs
    if PDL:
        lines, _, used = _pointers(weight, 0, WARPS, LAYOUT)
        prefetch(gl.where(used, lines, words))
    await_inputs(PDL)
    warp, place, row = x_indices(BLOCK_M, WARPS)
    x_pointers = x + row * LAYOUT.k + (warp * BLOCK_K + place // 8 % 4 * 32 + place // 32 * 8 + place % 8)
    acc = small_m_mainloop(x_pointers, weight, m, _load, _decode, LAYOUT)
    reduce_and_store(acc, epilogue, out, m, LAYOUT.out_stride)


def _declines(gemm: Gemm, target: Target) -> str | None:
    codes = gemm.weight.arguments.codes
    if gemm.k % BLOCK_K.value or gemm.n % BLOCK_N.value:
        return f"weight's K is not a multiple of {BLOCK_K.value}, or its N of {BLOCK_N.value}"
    if not (isinstance(codes, Reinterpreted) and in_aligned_rows(1, codes.tensor)):
        return "the rows of weight are not dense and aligned to 16 bytes"
    if gemm.out.stride(1) != 1:
        return "the rows of out are not dense"
    if max(gemm.k, gemm.out.stride(0)) >= 2**26:
        return "the rows of x or out are too long for 32-bit offsets within a tile"
    return declines_m(gemm)


def _plan(gemm: Gemm, target: Target, config: SmallMConfig) -> Plan:
    words, scales, stored = gemm.weight.arguments
    layout = Layout(
        k=gemm.k,
        steps=gemm.k // BLOCK_K.value,
        word_stride=stored.codes.row,
        out_stride=gemm.out.stride(0),
        fp8=stored.fp8,
    )
    arguments = {
        "x": gemm.x.arguments.pointer,
        "words": words,
        "scale_pairs": Reinterpreted(scales.tensor, torch.int16),
        "epilogue": gemm.epilogue,
        "out": gemm.out,
        "m": gemm.m,
        "LAYOUT": layout,
    }
    return plan_small_m(sm90_nvfp4_small_m_kernel, arguments, gemm, config)


HOPPER_SMALL_M = Variant(
    name="hopper_small_m",
    needs=Feature.WGMMA,
    batch_invariant=False,
    lower=lower,
    declines=_declines,
    configure=configure_small_m,
    plan=_plan,
)
