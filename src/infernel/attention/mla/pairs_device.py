"""Reads an 8-bit cache as 16-bit pairs of columns.

A latent is both a key and a value, so the tensor cores read it along both axes, and shared memory transposes only
16-bit elements. The pairs are split in registers, into a tile of the even columns and a tile of the odd ones.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from infernel.attention.mla.cache_device import Pages, page_pointers, slot_pointers
from infernel.device.fp8 import Fp8Format, fp8_format, from_fp8
from infernel.runtime.target import Feature, Target


@dataclass(frozen=True)
class Codes:
    fp8: Fp8Format | None
    """None for int8."""
    aligned: bool
    """Whether each pair is one 16-bit word."""
    even_asm: str | None
    """PTX that turns two pairs into two fp16 numbers. Triton's own casts take one element at a time."""
    odd_asm: str | None


def _assembly(dtype: torch.dtype, odd: int, target: Target) -> str | None:
    if (
        not target.has(Feature.PTX)
        or dtype == torch.float8_e4m3fnuz
        or (dtype == torch.float8_e4m3fn and not target.has(Feature.FP8))
    ):
        return None
    if dtype == torch.float8_e5m2:
        return f"prmt.b32 $0, $1, 0, {'0x3414' if odd else '0x2404'};"
    if dtype == torch.float8_e4m3fn:
        return (
            "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $1, 0, 0x3120; mov.b32 {even, odd}, sorted; "
            f"cvt.rn.f16x2.e4m3x2 $0, {'odd' if odd else 'even'}; }}"
        )
    # The fp16 number 0x6400 + n is 1024 + n, and flipping a code's sign bit adds 128. 0x6480 is the sum of the two.
    return (
        f"{{ .reg .b32 biased, bias; mov.b32 bias, 0x64806480; shr.u32 biased, $1, {8 * odd}; "
        "lop3.b32 biased, biased, 0x00FF00FF, bias, 0x6A; sub.f16x2 $0, biased, bias; }"
    )


def codes_of(caches: list[Tensor], sizes: list[int], target: Target) -> Codes | None:
    dtype = caches[0].dtype
    if dtype.itemsize > 1:
        return None
    offsets = [offset for cache in caches for offset in (*cache.stride()[:2], cache.data_ptr())]
    aligned = all(cache.stride(2) == 1 for cache in caches) and not any(value % 2 for value in [*offsets, *sizes])
    return Codes(fp8_format(dtype, target), aligned, _assembly(dtype, 0, target), _assembly(dtype, 1, target))


@triton.jit
def load_pairs(
    pages: Pages, where: tl.tuple, FIRST: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr, CODES: tl.constexpr
) -> tl.tensor:
    """`[keys, COLUMNS / 2]`: the SIZE columns from FIRST on, and zeros past them and for unused keys."""
    block, slot, used = where
    pair = tl.arange(0, COLUMNS // 2)
    if CODES.aligned:
        rows = (slot_pointers(pages, block, slot) + FIRST).to(tl.pointer_type(tl.uint16))
        return tl.load(rows[:, None] + pair[None, :], used[:, None] & (pair < SIZE // 2)[None, :], 0)
    else:
        pointers = page_pointers(pages, block, slot, FIRST + 2 * pair)
        even = tl.load(pointers, used[:, None] & (2 * pair < SIZE)[None, :], 0)
        odd = tl.load(pointers + pages.layout.column_stride, used[:, None] & (2 * pair + 1 < SIZE)[None, :], 0)
        return even.to(tl.uint8).to(tl.uint16) | (odd.to(tl.uint8).to(tl.uint16) << 8)


@triton.jit
def _decode(pairs: tl.tensor, SHIFT: tl.constexpr, ASM: tl.constexpr, FP8: tl.constexpr) -> tl.tensor:
    if ASM is not None:
        return tl.inline_asm_elementwise(ASM, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
    elif FP8 is not None:
        return from_fp8((pairs >> SHIFT).to(tl.uint8), FP8)
    else:
        return (pairs >> SHIFT).to(tl.uint8).to(tl.int8, bitcast=True).to(tl.float16)


@triton.jit
def split_pairs(pairs: tl.tensor, CODES: tl.constexpr) -> tl.tuple:
    """The even and the odd columns in fp16, which holds every code exactly."""
    return _decode(pairs, 0, CODES.even_asm, CODES.fp8), _decode(pairs, 8, CODES.odd_asm, CODES.fp8)
