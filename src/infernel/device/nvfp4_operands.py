"""The loader of NVFP4 matrices, as `operands` defines one."""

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
    load_tile,
    split_bytes,
    split_halves,
    strides_of,
)
from infernel.runtime.plan import Reinterpreted
from infernel.runtime.target import Feature, Target

# Makes up for the factor that two NVFP4 operands are loaded with. Applying it to each weight would slow the loop.
NVFP4_GAIN = 2.0**28


@dataclass(frozen=True)
class Nvfp4Layout:
    k: int
    codes: Strides
    scale_words_per_matrix: int
    fp8: Fp8Format | None
    has_ptx: bool


class Nvfp4(NamedTuple):
    codes: Any
    scale_words: Any
    layout: Any


def e2m1_codes(codes: Tensor) -> tuple[Tensor | Reinterpreted, Strides]:
    """Bytes of two codes, as words if they can be read so."""
    steps = strides_of(codes)
    if steps.column != 1 or (steps.matrix | steps.row | codes.data_ptr()) % 4:
        return codes, steps
    return Reinterpreted(codes, torch.int32), Strides(steps.matrix // 4, steps.row // 4, 1)


def nvfp4_operand(codes: Tensor, scales: Tensor, target: Target, *, is_weight: bool = False) -> Operand:
    rows, k = int(codes.shape[-2]) if is_weight else codes.shape[-2], 2 * int(codes.shape[-1])
    pointer, strides = e2m1_codes(codes)
    layout = Nvfp4Layout(
        k, strides, strides_of(scales).matrix // 4, fp8_format(scales.dtype, target), target.has(Feature.PTX)
    )
    return Operand(load_nvfp4, Nvfp4(pointer, Reinterpreted(scales, torch.int32), layout), rows, k, torch.float16, 4)


@triton.jit
def load_nvfp4(matrix: Nvfp4, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    return load_nvfp4_rows(matrix, window, window.rows, start, BLOCK_K)


@triton.jit
def load_nvfp4_rows(
    matrix: Nvfp4, window: Window, scale_rows: tl.tensor, start: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The values times 2 ** -14, which fp16 still holds exactly, with the block scales of `scale_rows`."""
    LAYOUT: tl.constexpr = matrix.layout
    ROWS: tl.constexpr = window.rows.shape[0]
    packed = load_e2m1_bytes(matrix.codes, window, start, BLOCK_K, LAYOUT)
    values = split_halves(decode_e2m1(packed), tl.float16).reshape(ROWS, BLOCK_K // 16, 16)
    word = start // 64 + tl.arange(0, BLOCK_K // 64)
    origin = matrix.scale_words + tl.cast(window.matrix, tl.int64) * LAYOUT.scale_words_per_matrix
    mask = window.is_row[:, None] & (word * 64 < LAYOUT.k)[None, :]
    words = tl.load(origin + scale_word_offsets(scale_rows, word, LAYOUT.k), mask, 0)
    scales = split_bytes(words).to(tl.uint8, bitcast=True).reshape(ROWS, BLOCK_K // 16)
    if LAYOUT.k % 64 != 0:
        # The padding may be NaN.
        scales = tl.where((start + tl.arange(0, BLOCK_K // 16) * 16 < LAYOUT.k)[None, :], scales, 0)
    return (values * from_fp8(scales, LAYOUT.fp8)[:, :, None]).reshape(ROWS, BLOCK_K)


@triton.jit
def load_e2m1_bytes(
    codes: tl.tensor, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Each row's BLOCK_K / 2 bytes, in order, along one axis or two."""
    if codes.dtype.element_ty == tl.int32:
        fours = load_tile(codes, LAYOUT.codes, window, start // 8, BLOCK_K // 8, LAYOUT.k // 8)
        return byte_of(fours[:, :, None], tl.arange(0, 4)[None, None, :], LAYOUT.has_ptx)
    else:
        return load_tile(codes, LAYOUT.codes, window, start // 2, BLOCK_K // 2, LAYOUT.k // 2)


@triton.jit
def byte_of(words: tl.tensor, index: tl.tensor, HAS_PTX: tl.constexpr) -> tl.tensor:
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [words, index + 0x4440], tl.int32, True, 1
        )
    else:
        return (words >> 8 * index) & 255
