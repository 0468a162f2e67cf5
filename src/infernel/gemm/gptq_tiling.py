"""The operands that Hopper's two kernels for 4-bit GPTQ weights take, and the tiles of the one for many tokens.

The choice depends only on the power of two that holds the tokens, so a warm-up meets every kernel.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from infernel.device.operands import Operand
from infernel.device.packed_operands import load_gptq
from infernel.gemm.loop_device import Epilogue
from infernel.gemm.tiling import allows_gluon
from infernel.runtime.plan import ceil_div, in_aligned_rows, next_power_of_2
from infernel.runtime.target import Target
from infernel.runtime.view import Scratch

# The columns of K that are decoded together. They lie in one group.
STEP = 128
WARPGROUP_FEATURES = 64
FEW_TOKENS = 16
# By the tokens of a tile: the microseconds of one warpgroup's step on an H100, and the most warpgroups whose sums fit
# its registers.
TILES = {32: (0.19, 4), 64: (0.24, 4), 128: (0.42, 3), 256: (0.7, 2)}
# Of a thread that multiplies, by the number of warpgroups. With the copier's, they add up to an SM's registers.
MULTIPLY_REGISTERS, COPY_REGISTERS = {2: 224, 3: 152, 4: 104}, 56
MAX_STAGES = 8


@dataclass(frozen=True)
class Layout:
    features: int
    steps: int
    steps_per_group: int
    shuffled: bool
    zero_offset: int
    x_stride: int
    word_stride: int
    scale_stride: int
    zero_stride: int
    out_stride: int


@dataclass(frozen=True)
class RingTiling:
    """Of `many_tokens_kernel`."""

    tokens: int
    warpgroups: int
    feature_tiles: int
    splits: int
    stages: int
    registers: int


def suits(x: Operand, weight: Operand, out: Tensor, target: Target) -> bool:
    """4 bits in aligned rows, whole warpgroups of features, and groups of whole steps."""
    if weight.load is not load_gptq or not allows_gluon(target):
        return False
    words, scales, zeros, _, layout = weight.arguments
    halves = [tensor for tensor in (x.arguments[0], scales, out) if isinstance(tensor, Tensor)]
    return (
        layout.bits == 4
        and layout.span >= STEP
        and layout.depth % STEP == 0
        and layout.features % WARPGROUP_FEATURES == 0
        and in_aligned_rows(2, *halves)
        and in_aligned_rows(4, words, zeros)
        # Offsets within a tile have 32 bits.
        and max(words.stride(0), out.stride(0), 8 * layout.features) < 2**23
    )


def arguments_of(
    x: Operand, weight: Operand, epilogue: Epilogue, out: Tensor | Scratch, out_stride: int
) -> dict[str, Any]:
    words, scales, zeros, _, stored = weight.arguments
    steps = x.depth // STEP
    strides = x.arguments[-1].row_stride, words.stride(0), scales.stride(0), zeros.stride(0), out_stride
    return {
        "x": x.arguments[0],
        "words": words,
        "scales": scales,
        "zeros": zeros,
        "epilogue": epilogue,
        "out": out,
        "token_count": x.rows,
        "L": Layout(weight.rows, steps, stored.group_size // STEP, stored.shuffled, stored.zero_offset, *strides),
    }


def choose_ring_tiling(token_count: int, features: int, depth: int, target: Target) -> RingTiling:
    """The quickest by an estimate, in which a last wave that is partly filled costs as much as any other."""
    count, steps = max(next_power_of_2(token_count), min(TILES)), depth // STEP

    def microseconds(choice: tuple[int, int, int]) -> float:
        tokens, warpgroups, splits = choice
        tiles = count // tokens * ceil_div(features, warpgroups * WARPGROUP_FEATURES) * splits
        tile = steps // splits * warpgroups * TILES[tokens][0] + 1 + tokens / 128
        return ceil_div(tiles, target.sm_count) * tile + (splits > 1) * (1.5 + splits * count * features / 4e5)

    # The largest tile has no mask, so it must be filled.
    choices = [
        (tokens, warpgroups, splits)
        for tokens, warpgroups, splits in product(TILES, MULTIPLY_REGISTERS, (1, 2, 4, 8))
        if tokens <= count and (tokens, count) != (256, 256) and warpgroups <= TILES[tokens][1] and steps % splits == 0
    ]
    tokens, warpgroups, splits = min(choices, key=microseconds)
    width = warpgroups * WARPGROUP_FEATURES
    stage_bytes = STEP * (2 * tokens + width // 2) + 1024
    stages = min(target.shared_memory // stage_bytes, MAX_STAGES)
    return RingTiling(tokens, warpgroups, ceil_div(features, width), splits, stages, MULTIPLY_REGISTERS[warpgroups])
