"""Products of a few tokens and a 4-bit GPTQ weight on Hopper, in Gluon.

One load brings a thread a word of each of its four features.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from infernel.device.operands import Operand, split_halves
from infernel.device.packed_operands import dequantize_in_ptx, pair_of
from infernel.device.pdl import await_inputs, prefetch
from infernel.gemm import gptq_tiling
from infernel.gemm.few_tokens_device import FEATURES, STEP, indices, launch_few, store_sums, sums_layout
from infernel.gemm.loop_device import Epilogue
from infernel.runtime.plan import Launch
from infernel.runtime.target import Target


@gluon.constexpr_function
def _pairs_layout(warps: int) -> gl.DistributedLinearLayout:
    """Of `[warps, words along K, features, pairs of a word]`."""
    registers = [[0, 0, 1, 0], [0, 0, 2, 0], [0, 4, 0, 0], [0, 8, 0, 0], [0, 0, 0, 1], [0, 0, 0, 2]]
    lanes = [[0, 1, 0, 0], [0, 2, 0, 0], [0, 0, 4, 0], [0, 0, 8, 0], [0, 0, 16, 0]]
    by_warp = [[1 << bit, 0, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [warps, 16, 32, 4])


@gluon.jit
def _load_weights(weight: gl.tuple, first: gl.tensor, WARPS: gl.constexpr, L: gl.constexpr) -> gl.tuple:
    """The words, scales and packed zero points of a step for each warp, from step `first`."""
    words, scales, zeros = weight
    warp, word, feature = indices(WARPS, STEP // 8, FEATURES, gl.SliceLayout(3, _pairs_layout(WARPS)))
    step = first + warp
    group, used = (step // L.steps_per_group).to(gl.int64), step < L.steps
    return (
        gl.load(
            words + step.to(gl.int64) * (STEP // 8 * L.word_stride) + (word * L.word_stride + feature),
            used,
            0,
            cache_modifier=".cg",
        ),
        gl.load(scales + group * L.scale_stride + feature, used, 0),
        gl.load(zeros + group * L.zero_stride + feature // 8, used, 0),
    )


@gluon.jit
def _decode(loaded: gl.tuple, LEFT: gl.constexpr, WARPS: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    words, scale, zeros = loaded
    PAIRS: gl.constexpr = _pairs_layout(WARPS)
    feature = indices(WARPS, STEP // 8, FEATURES, gl.SliceLayout(3, PAIRS))[2]
    zero = ((zeros >> feature % 8 * 4) & 15) + L.zero_offset
    pair = indices(STEP // 8, FEATURES, 4, gl.SliceLayout(0, PAIRS))[2][None, :, :, :]
    # fp16's mantissa is long enough to take a word's second pair where it lies.
    place = pair % 2 * (4 if L.shuffled and scale.dtype == gl.float16 else 0)
    pairs = pair_of(words[:, :, :, None], pair - place // 4, 4, L.shuffled)
    values = split_halves(dequantize_in_ptx(pairs, zero[:, :, :, None], scale[:, :, :, None], 4, place), scale.dtype)
    rows = values.reshape(WARPS, STEP // 8, 8, 4, 8).permute(0, 3, 2, 1, 4).reshape(WARPS, FEATURES, STEP)
    return gl.convert_layout(rows, LEFT, assert_trivial=True)


@gluon.jit(do_not_specialize=["token_count"])
def few_tokens_kernel(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    epilogue: Epilogue,
    out: gl.tensor,
    token_count: gl.int32,
    TOKENS: gl.constexpr,
    WARPS: gl.constexpr,
    L: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program computes 32 features of all tokens, and its warps take turns along K. Memory latency limits it."""
    PRODUCT: gl.constexpr = sums_layout(WARPS)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 8)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, 8)
    first_feature = gl.program_id(0) * FEATURES
    weight = words + first_feature, scales + first_feature, zeros + first_feature // 8
    if PDL:
        line = gl.arange(0, WARPS * (STEP // 8), gl.BlockedLayout([1], [32], [WARPS], [0]))
        prefetch(weight[0] + gl.minimum(line, L.steps * (STEP // 8) - 1).to(gl.int64) * L.word_stride)
    await_inputs(PDL)
    warp, column, token = indices(WARPS, STEP, TOKENS, RIGHT)
    rows = x + token.to(gl.int64) * L.x_stride + (warp * STEP + column)
    total = gl.zeros((WARPS, FEATURES, TOKENS), gl.float32, PRODUCT)
    ahead = _load_weights(weight, 0, WARPS, L)
    for first in range(0, L.steps, WARPS):
        tile = gl.load(rows + first * STEP, (token < token_count) & (first + warp < L.steps), 0)
        loaded, ahead = ahead, _load_weights(weight, first + WARPS, WARPS, L)
        total = mma_v2(_decode(loaded, LEFT, WARPS, L), tile, total)
    store_sums(total, epilogue, out, token_count, L.out_stride)


def launch(x: Operand, weight: Operand, epilogue: Epilogue, out: Tensor, target: Target) -> Launch:
    return launch_few(
        few_tokens_kernel, gptq_tiling.arguments_of(x, weight, epilogue, out, out.stride(0)), x, weight, target
    )
