"""Addressing a paged KV cache from a kernel. `cache.layout` describes the layouts."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from infernel.device.fp8 import Fp8Format, encode_fp8, fp8_as_bytes, fp8_format
from infernel.device.scalars import read_scalar, scalar_argument
from infernel.device.strided import follows_tokens, loose, offsets_along
from infernel.runtime.plan import next_power_of_2
from infernel.runtime.symbols import gcd
from infernel.runtime.target import Target


@dataclass(frozen=True)
class Geometry:
    """Compiled in: with strides known only at run time, Triton neither vectorises nor pipelines the loads."""

    page_size: int
    heads: int
    head_size: int
    padded_size: int
    chunk: int
    block_stride: int
    slot_stride: int
    head_stride: int
    chunk_stride: int
    column_stride: int
    in_aligned_chunks: bool
    """SPLIT, with dense chunks whose size is a power of two that divides every other stride."""
    fp8: Fp8Format | None
    scale_stride: int | None = None
    """None unless each head has a scale of its own."""


class Cache(NamedTuple):
    """A kernel argument."""

    pointer: Any
    scale_pointer: Tensor | None
    scale: float
    geometry: Geometry
    head_stride: int | None = None
    """Loose, for packed keys that are head-major. The geometry's is then its unit."""


def geometry_of(cache: Tensor, target: Target) -> Geometry:
    view = cache.unsqueeze(3) if cache.ndim == 4 else cache.permute(0, 3, 1, 2, 4)
    _, page_size, heads, chunks, chunk = view.shape
    size = chunks * chunk
    block, slot, head, outer, inner = view.stride()
    aligned = chunks > 1 and inner == 1 and gcd(block, slot, head, outer, next_power_of_2(chunk)) == chunk
    fp8 = fp8_format(cache.dtype, target)
    return Geometry(page_size, heads, size, next_power_of_2(size), chunk, block, slot, head, outer, inner, aligned, fp8)


def cache_of(cache: Tensor, scale: Tensor | float, target: Target, *, is_packed: bool = False) -> Cache:
    geometry = geometry_of(cache, target)
    if geometry.fp8 and isinstance(scale, Tensor) and scale.numel() != 1:
        geometry = replace(geometry, scale_stride=scale.stride(0))
    head_stride = None
    if is_packed and geometry.page_size == 1 and follows_tokens(geometry.head_stride, geometry.block_stride):
        unit = gcd(16, geometry.block_stride, geometry.head_stride)
        # The stride of a lone slot is never used, but it follows the token count too.
        head_stride, geometry = loose(geometry.head_stride, unit), replace(geometry, slot_stride=0, head_stride=unit)
    return Cache(fp8_as_bytes(cache), *scalar_argument(scale if geometry.fp8 else 1.0), geometry, head_stride)


@triton.jit
def cache_scale(cache: Cache, head: tl.tensor) -> tl.tensor:
    if cache.geometry.scale_stride is None:
        return read_scalar(cache.scale_pointer, cache.scale)
    else:
        return tl.load(cache.scale_pointer + head.to(tl.int64) * cache.geometry.scale_stride).to(tl.float32)


@triton.jit
def _row_offsets(cache: Cache, block: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    LAYOUT: tl.constexpr = cache.geometry
    if cache.head_stride is not None:
        head = offsets_along(head, cache.head_stride)
    return (
        block.to(tl.int64) * LAYOUT.block_stride
        + slot.to(tl.int64) * LAYOUT.slot_stride
        + head.to(tl.int64) * LAYOUT.head_stride
    )


@triton.jit
def _column_offsets(column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.chunk == LAYOUT.head_size:
        return column.to(tl.int64) * LAYOUT.column_stride
    else:
        return (column // LAYOUT.chunk).to(tl.int64) * LAYOUT.chunk_stride + (column % LAYOUT.chunk).to(
            tl.int64
        ) * LAYOUT.column_stride


@triton.jit
def cache_pointers(cache: Cache, block: tl.tensor, slot: tl.tensor, head: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers with a row for each entry of `block` and `slot`. `head` is a scalar or a third such vector."""
    LAYOUT: tl.constexpr = cache.geometry
    inside = _column_offsets(column, LAYOUT)
    return cache.pointer + _row_offsets(cache, block, slot, head)[:, None] + inside[None, :]


@triton.jit
def load_chunked(
    cache: Cache, block: tl.tensor, slot: tl.tensor, head: tl.tensor, used: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Rows of a cache `in_aligned_chunks`, or zeros where not `used`.

    One chunk of many slots lies together, so the load is shaped `[chunk and slot, x]`: only then does Triton run
    both its threads and its shared memory along the slots.
    """
    LAYOUT: tl.constexpr = cache.geometry
    ROWS: tl.constexpr = used.shape[0]
    CHUNKS: tl.constexpr = COLUMNS // LAYOUT.chunk
    chunk = tl.arange(0, CHUNKS)[:, None]
    offsets = (_row_offsets(cache, block, slot, head)[None, :] + chunk.to(tl.int64) * LAYOUT.chunk_stride).reshape(
        CHUNKS * ROWS
    )
    mask = (used[None, :] & (chunk < LAYOUT.head_size // LAYOUT.chunk)).reshape(CHUNKS * ROWS)
    pointers = cache.pointer + tl.multiple_of(offsets, LAYOUT.chunk)[:, None] + tl.arange(0, LAYOUT.chunk)[None, :]
    chunks = tl.load(pointers, mask[:, None], 0).reshape(CHUNKS, ROWS, LAYOUT.chunk)
    return chunks.permute(1, 0, 2).reshape(ROWS, COLUMNS)


@triton.jit
def store_in_cache(
    cache: Cache,
    slot: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    CONSECUTIVE: tl.constexpr = False,
) -> None:
    """Stores rows at `slot = block * page_size + offset`, encoding them if the cache is fp8.

    CONSECUTIVE is a hint that neighbouring rows tend to have neighbouring slots.
    """
    LAYOUT: tl.constexpr = cache.geometry
    if LAYOUT.fp8 is not None:
        values = encode_fp8(values, cache_scale(cache, head[:, None]), LAYOUT.fp8)
    block, offset = slot // LAYOUT.page_size, slot % LAYOUT.page_size
    if CONSECUTIVE and LAYOUT.slot_stride == 1:
        # Flat, so that the threads run along the slots: given two dimensions, Triton's releases choose differently.
        COUNT: tl.constexpr = values.shape[0] * values.shape[1]
        offsets = _column_offsets(column, LAYOUT)[:, None] + _row_offsets(cache, block, offset, head)[None, :]
        tl.store(cache.pointer + offsets.reshape(COUNT), values.T.reshape(COUNT), mask.T.reshape(COUNT))
    else:
        tl.store(cache_pointers(cache, block, offset, head, column), values, mask)
