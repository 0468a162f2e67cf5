"""Hopper's W4A16 GEMM for a GPTQ weight and an M of at most 16, in Gluon.

One load brings a thread a word of each of its four rows of the weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from infernel.device.gptq_operands import dequantize_in_ptx, pair_of
from infernel.device.operands import split_halves
from infernel.device.pdl import await_inputs, prefetch
from infernel.gemm import sm90_w4a16_operands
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
from infernel.runtime.plan import Plan
from infernel.runtime.target import Feature, Target
from infernel.runtime.variants import Variant


@gluon.constexpr_function
def _pairs_layout(warps: int) -> gl.DistributedLinearLayout:
    """Of `[warps, words along K, N, pairs of a word]`."""
    registers = [[0, 0, 1, 0], [0, 0, 2, 0], [0, 4, 0, 0], [0, 8, 0, 0], [0, 0, 0, 1], [0, 0, 0, 2]]
    lanes = [[0, 1, 0, 0], [0, 2, 0, 0], [0, 0, 4, 0], [0, 0, 8, 0], [0, 0, 16, 0]]
    by_warp = [[1 << bit, 0, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [warps, 16, 32, 4])


@gluon.jit
def _load(weight: gl.tuple, first: gl.tensor, WARPS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """The words, scales and packed zero points of a step for each warp, from step `first`."""
    words, scales, zeros = weight
    warp, word, lane = indices(WARPS, BLOCK_K // 8, BLOCK_N, gl.SliceLayout(3, _pairs_layout(WARPS)))
    step = first + warp
    group, used = (step // LAYOUT.spans_per_group).to(gl.int64), step < LAYOUT.steps
    return (
        gl.load(
            words + step.to(gl.int64) * (BLOCK_K // 8 * LAYOUT.word_stride) + (word * LAYOUT.word_stride + lane),
            used,
            0,
            cache_modifier=".cg",
        ),
        gl.load(scales + group * LAYOUT.scale_stride + lane, used, 0),
        gl.load(zeros + group * LAYOUT.zero_stride + lane // 8, used, 0),
    )


@gluon.jit
def _decode(loaded: gl.tuple, WARPS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    words, scale, zeros = loaded
    PAIRS: gl.constexpr = _pairs_layout(WARPS)
    lane = indices(WARPS, BLOCK_K // 8, BLOCK_N, gl.SliceLayout(3, PAIRS))[2]
    zero = ((zeros >> lane % 8 * 4) & 15) + LAYOUT.zero_offset
    pair = indices(BLOCK_K // 8, BLOCK_N, 4, gl.SliceLayout(0, PAIRS))[2][None, :, :, :]
    # fp16's mantissa is long enough to take a word's second pair where it lies.
    place = pair % 2 * (4 if LAYOUT.shuffled and scale.dtype == gl.float16 else 0)
    pairs = pair_of(words[:, :, :, None], pair - place // 4, 4, LAYOUT.shuffled)
    values = split_halves(dequantize_in_ptx(pairs, zero[:, :, :, None], scale[:, :, :, None], 4, place), scale.dtype)
    return values.reshape(WARPS, BLOCK_K // 8, 8, 4, 8).permute(0, 3, 2, 1, 4).reshape(WARPS, BLOCK_N, BLOCK_K)


@gluon.jit(do_not_specialize=["m"])
def sm90_w4a16_small_m_kernel(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    m: gl.int32,
    BLOCK_M: gl.constexpr,
    WARPS: gl.constexpr,
    LAYOUT: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program computes 32 columns of the result, and its warps split K. Memory latency limits it."""
    first_n = gl.program_id(0) * BLOCK_N
    words, scales, zeros = words + first_n, scales + first_n, zeros + first_n // 8
    if PDL:
        line = gl.arange(0, WARPS * (BLOCK_K // 8), gl.BlockedLayout([1], [32], [WARPS], [0]))
        prefetch(words + gl.minimum(line, LAYOUT.steps * (BLOCK_K // 8) - 1).to(gl.int64) * LAYOUT.word_stride)
    await_inputs(PDL)
    warp, column, row = x_indices(BLOCK_M, WARPS)
    x_pointers = x + row.to(gl.int64) * LAYOUT.x_stride + (warp * BLOCK_K + column)
    acc = small_m_mainloop(x_pointers, (words, scales, zeros), m, _load, _decode, LAYOUT)
    reduce_and_store(acc, epilogue, out, m, LAYOUT.out_stride)


def _declines(gemm: Gemm, target: Target) -> str | None:
    if reason := sm90_w4a16_operands.declines(gemm, target) or declines_m(gemm):
        return reason
    if gemm.k % BLOCK_K.value or gemm.n % BLOCK_N.value or gemm.weight.arguments.layout.span < BLOCK_K.value:
        return f"weight's K or group_size is not a multiple of {BLOCK_K.value}, or its N of {BLOCK_N.value}"
    return None


def _plan(gemm: Gemm, target: Target, config: SmallMConfig) -> Plan:
    arguments = sm90_w4a16_operands.arguments_of(gemm, gemm.out, gemm.out.stride(0))
    return plan_small_m(sm90_w4a16_small_m_kernel, arguments, gemm, config)


HOPPER_SMALL_M = Variant(
    name="hopper_small_m",
    needs=Feature.WGMMA,
    batch_invariant=False,
    lower=lower,
    declines=_declines,
    configure=configure_small_m,
    plan=_plan,
)
