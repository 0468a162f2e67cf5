"""The loader of MXFP4 weights, as `operands` defines one: E2M1 codes, and a power of two for every 32 along K."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.device.nvfp4 import decode_e2m1
from infernel.device.nvfp4_operands import e2m1_codes, load_e2m1_bytes
from infernel.device.operands import Operand, Strides, Window, gather_tile, split_halves, strides_of
from infernel.runtime.formats import MXFP4_BLOCK
from infernel.runtime.plan import Reinterpreted
from infernel.runtime.target import Feature, Target

BLOCK = tl.constexpr(MXFP4_BLOCK)


@dataclass(frozen=True)
class Mxfp4Layout:
    k: int
    codes: Strides
    gaps: Strides | None
    """Of a row's codes as a matrix of blocks by bytes, if those two axes cannot be joined."""
    scales: Strides
    """In bytes, also where the scales are read as words."""
    has_ptx: bool


class Mxfp4(NamedTuple):
    codes: Any
    scales: Any
    layout: Any


def mxfp4_operand(codes: Tensor, scales: Tensor, target: Target) -> Operand:
    """Of stacks: `[experts, N, K / 2]` or `[experts, N, K / 32, 16]`, and `[experts, N, K / 32]`."""
    n, k, gaps = int(codes.shape[1]), MXFP4_BLOCK * int(scales.shape[2]), None
    if codes.ndim == 3 or codes.stride(2) == codes.shape[3] * codes.stride(3):
        pointer, strides = e2m1_codes(codes.flatten(2))
    else:
        pointer, strides, gaps = codes, Strides(int(codes.stride(0)), int(codes.stride(1)), 1), strides_of(codes)
    span = 1 + sum((size - 1) * stride for size, stride in zip(scales.shape, scales.stride(), strict=True))
    # The compiler fetches ahead only words. gpt-oss's rows of 90 scales start anywhere in one.
    scale_pointer = scales if span % 4 or scales.data_ptr() % 4 else Reinterpreted(scales, torch.int32)
    layout = Mxfp4Layout(k, strides, gaps, strides_of(scales), target.has(Feature.PTX))
    return Operand(load_mxfp4, Mxfp4(pointer, scale_pointer, layout), n, k, torch.bfloat16, 4)


@triton.jit
def _load_scales(matrix: Mxfp4, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """The bits of each block's scale as a bf16."""
    STRIDES: tl.constexpr = matrix.layout.scales
    block = start // BLOCK + tl.arange(0, BLOCK_K // BLOCK)
    row = tl.cast(window.matrix, tl.int64) * STRIDES.matrix + window.rows.to(tl.int64) * STRIDES.row
    place = row[:, None] + (block.to(tl.int64) * STRIDES.column)[None, :]
    mask = window.is_row[:, None] & (block < matrix.layout.k // BLOCK)[None, :]
    if matrix.scales.dtype.element_ty == tl.int32:
        exponent = tl.load(matrix.scales + (place >> 2), mask, 0) >> (place.to(tl.int32) & 3) * 8 & 255
    else:
        exponent = tl.load(matrix.scales + place, mask, 0).to(tl.int32)
    return tl.maximum(exponent << 7, 0x40)  # 2 ** -127 is subnormal.


@triton.jit
def _dequantize_in_ptx(packed: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Bytes to words of two bf16. A code's bits, laid into one, are its value times 2 ** -126."""
    # One factor could not hold both that and the scale. Before Hopper, bf16 has no instruction but the FMA.
    return tl.inline_asm_elementwise(
        "{.reg .b32 t, k, z; mul.lo.u32 t, $1, 0x40040; and.b32 t, t, 0x03C003C0;"
        " mul.lo.u32 t, t, 65; and.b32 t, t, 0x81C081C0; mov.b32 k, 0x7E807E80; mov.b32 z, 0x80008000;"
        " fma.rn.bf16x2 t, t, k, z; fma.rn.bf16x2 $0, t, $2, z;}",
        "=r,r,r",
        [packed.to(tl.int32), scale * 0x10001],
        tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def load_mxfp4(matrix: Mxfp4, window: Window, start: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = matrix.layout
    ROWS: tl.constexpr = window.rows.shape[0]
    if LAYOUT.gaps is None:
        packed = load_e2m1_bytes(matrix.codes, window, start, BLOCK_K, LAYOUT)
    else:
        byte = (start // 2 + tl.arange(0, BLOCK_K // 2)).to(tl.int64)
        place = byte // (BLOCK // 2) * LAYOUT.gaps.row + byte % (BLOCK // 2) * LAYOUT.gaps.column
        packed = gather_tile(matrix.codes, LAYOUT.codes, window, place, byte < LAYOUT.k // 2)
    packed = packed.reshape(ROWS, BLOCK_K // BLOCK, BLOCK // 2)
    scale = _load_scales(matrix, window, start, BLOCK_K)[:, :, None]
    if LAYOUT.has_ptx:
        values = split_halves(_dequantize_in_ptx(packed, scale), tl.bfloat16)
    else:
        codes = split_halves(decode_e2m1(packed), tl.float16).to(tl.float32) * 2.0**14
        values = (codes * (scale << 16).to(tl.float32, bitcast=True)[:, :, :, None]).to(tl.bfloat16)
    return values.reshape(ROWS, BLOCK_K)
