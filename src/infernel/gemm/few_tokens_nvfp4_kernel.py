"""Products of a few tokens and an NVFP4 weight on Hopper, in Gluon.

One load brings a thread 32 neighbouring codes of a feature. The tensor cores take them as four runs of 8, so the
columns of x are read in the same order.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from infernel.device.fp8 import Fp8Format, from_fp8
from infernel.device.nvfp4 import decode_e2m1, scale_word_offset
from infernel.device.operands import Operand, split_halves
from infernel.device.packed_operands import byte_of
from infernel.device.pdl import await_inputs, prefetch
from infernel.gemm.few_tokens_device import FEATURES, STEP, indices, launch_few, store_sums, sums_layout
from infernel.gemm.loop_device import Epilogue
from infernel.runtime.plan import Launch, Reinterpreted, in_aligned_rows
from infernel.runtime.target import Target


@dataclass(frozen=True)
class Layout:
    depth: int
    steps: int
    word_stride: int
    out_stride: int
    fp8: Fp8Format


@gluon.constexpr_function
def _words_layout(warps: int) -> gl.DistributedLinearLayout:
    """Of `[warps, quarters of a step, features, words of a quarter]`."""
    registers = [[0, 0, 0, 1], [0, 0, 0, 2], [0, 0, 1, 0], [0, 0, 2, 0]]
    lanes = [[0, 1, 0, 0], [0, 2, 0, 0], [0, 0, 4, 0], [0, 0, 8, 0], [0, 0, 16, 0]]
    by_warp = [[1 << bit, 0, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [warps, 4, 32, 4])


@gluon.jit
def _pointers(weight: gl.tuple, first: gl.tensor, WARPS: gl.constexpr, L: gl.constexpr) -> gl.tuple:
    """To the first word and the two scales of each quarter, of a step for each warp; and whether that step exists."""
    warp, quarter, lane = indices(WARPS, 4, FEATURES, gl.SliceLayout(3, _words_layout(WARPS)))
    step, feature = first + warp, gl.program_id(0) * FEATURES + lane
    words = weight[0] + feature.to(gl.int64) * L.word_stride + (step * 4 + quarter) * 4
    scales = weight[1] + 2 * scale_word_offset(feature, 2 * step + quarter // 2, L.depth) + quarter % 2
    return words, scales, step < L.steps


@gluon.jit
def _load_weights(weight: gl.tuple, first: gl.tensor, WARPS: gl.constexpr, L: gl.constexpr) -> gl.tuple:
    words, scales, used = _pointers(weight, first, WARPS, L)
    word = indices(4, FEATURES, 4, gl.SliceLayout(0, _words_layout(WARPS)))[2][None, :, :, :]
    return gl.load(words[:, :, :, None] + word, used[:, :, :, None], 0, cache_modifier=".cg"), gl.load(scales, used, 0)


@gluon.jit
def _decode_half(words: gl.tensor, scale: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """Two bytes of each word, along two new axes."""
    first, second = decode_e2m1(byte_of(words, FIRST, True)), decode_e2m1(byte_of(words, FIRST + 1, True))
    both = gl.join(scale, scale)
    return gl.join(split_halves(first, gl.float16) * both, split_halves(second, gl.float16) * both)


@gluon.jit
def _decode(loaded: gl.tuple, LEFT: gl.constexpr, WARPS: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    """The values times 2 ** -14, as `load_nvfp4` gives them."""
    words, scales = loaded
    word = indices(4, FEATURES, 4, gl.SliceLayout(0, _words_layout(WARPS)))[2][None, :, :, :]
    scale = from_fp8((scales[:, :, :, None] >> word // 2 * 8).to(gl.uint8), L.fp8)
    values = gl.join(_decode_half(words, scale, 0), _decode_half(words, scale, 2))
    # From warp, quarter, feature in two parts, word, and a code's place in its word from the lowest bit up.
    rows = values.reshape(WARPS, 4, 8, 4, 4, 2, 2, 2).permute(0, 3, 2, 4, 1, 7, 6, 5).reshape(WARPS, FEATURES, STEP)
    return gl.convert_layout(rows, LEFT, assert_trivial=True)


@gluon.jit(do_not_specialize=["token_count"])
def few_tokens_nvfp4_kernel(
    x: gl.tensor,
    words: gl.tensor,
    scale_pairs: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    token_count: gl.int32,
    TOKENS: gl.constexpr,
    WARPS: gl.constexpr,
    L: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program computes 32 features of all tokens, whose x is decoded already. Memory latency limits it."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, sums_layout(WARPS), 8)
    weight = words, scale_pairs
    if PDL:
        lines, _, used = _pointers(weight, 0, WARPS, L)
        prefetch(gl.where(used, lines, words))
    await_inputs(PDL)
    warp, place, token = indices(WARPS, STEP, TOKENS, gl.DotOperandLayout(1, sums_layout(WARPS), 8))
    rows = x + token * L.depth + (warp * STEP + place // 8 % 4 * 32 + place // 32 * 8 + place % 8)
    total = gl.zeros((WARPS, FEATURES, TOKENS), gl.float32, sums_layout(WARPS))
    ahead = _load_weights(weight, 0, WARPS, L)
    for first in range(0, L.steps, WARPS):
        tile = gl.load(rows + first * STEP, (token < token_count) & (first + warp < L.steps), 0)
        loaded, ahead = ahead, _load_weights(weight, first + WARPS, WARPS, L)
        total = mma_v2(_decode(loaded, LEFT, WARPS, L), tile, total)
    store_sums(total, epilogue, out, token_count, L.out_stride)


def suits(weight: Operand, out: Tensor) -> bool:
    """Codes in aligned rows, whole programs of features and whole steps."""
    codes = weight.arguments[0]
    return (
        isinstance(codes, Reinterpreted)
        and in_aligned_rows(1, codes.tensor)
        and weight.rows % FEATURES.value == 0
        and weight.depth % STEP.value == 0
        and out.stride(1) == 1
        # Offsets within a tile have 32 bits.
        and max(weight.depth, out.stride(0)) < 2**26
    )


def launch(x: Operand, weight: Operand, epilogue: Epilogue, out: Tensor, target: Target) -> Launch:
    """`x` is in scratch."""
    words, scales, stored = weight.arguments
    arguments = {
        "x": x.arguments[0],
        "words": words,
        "scale_pairs": Reinterpreted(scales.tensor, torch.int16),
        "epilogue": epilogue,
        "out": out,
        "token_count": x.rows,
        "L": Layout(x.depth, x.depth // STEP.value, stored.codes.row, out.stride(0), stored.fp8),
    }
    return launch_few(few_tokens_nvfp4_kernel, arguments, x, weight, target)
