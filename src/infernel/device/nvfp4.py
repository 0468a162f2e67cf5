"""The NVFP4 codec as device functions, in software on every GPU."""

import triton
import triton.language as tl

from infernel.device.absmax import LARGEST, ROUNDER, divide
from infernel.device.fp8 import from_fp8, to_fp8


@triton.jit
def scale_word_offset(row: tl.tensor, word: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Where the swizzled scales of `[row, 64 * word : 64 * (word + 1)]` lie, in units of their four bytes."""
    start = (row // 128).to(tl.int64) * ((WIDTH + 63) // 64 * 128) + row % 32 * 4 + row % 128 // 32
    return start + word * 128


@triton.jit
def scale_word_offsets(row: tl.tensor, word: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The same for every row and word."""
    return scale_word_offset(row, 0, WIDTH)[:, None] + (word * 128)[None, :]


@triton.jit
def encode_nvfp4(x: tl.tensor, global_scale: tl.tensor, FP8: tl.constexpr) -> tl.tuple:
    """An fp32 tile as packed codes, and the bytes of its block scales."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    blocks = x.reshape(ROWS, COLUMNS // 16, 16)
    # An infinite one would turn zeros into NaN.
    global_scale = tl.where(global_scale > LARGEST, LARGEST, global_scale)
    scales = to_fp8(global_scale * (tl.max(tl.abs(blocks), 2) * (1 / 6)), FP8)
    rounded = from_fp8(scales, FP8).to(tl.float32)
    factor = tl.where(rounded == 0, 0.0, divide(1.0, rounded * divide(1.0, global_scale)))
    values = blocks * factor[:, :, None]
    # The code is a concave function of the size, in three straight pieces. Each sum rounds its piece once.
    size = tl.abs(values)
    code = tl.minimum(size * 2 + ROUNDER, size + (ROUNDER + 2))
    code = tl.minimum(code, tl.minimum(size * 0.5 + (ROUNDER + 4), ROUNDER + 7))
    codes = (code.to(tl.int32, bitcast=True) & 7) | ((values.to(tl.int32, bitcast=True) >> 28) & 8)
    even, odd = codes.reshape(ROWS, COLUMNS // 2, 2).split()
    return (even | (odd << 4)).to(tl.uint8), scales


@triton.jit
def decode_e2m1(packed: tl.tensor) -> tl.tensor:
    """Bytes to 32-bit words that hold their two codes as fp16, times 2 ** -14."""
    byte = packed.to(tl.uint32)
    # A product lays two copies of the byte so that one nibble falls into place in each half.
    return (((byte * (0x1001 << 9)) & 0x0E000E00) | (((byte * 0x1001) << 12) & 0x80008000)).to(tl.int32)
